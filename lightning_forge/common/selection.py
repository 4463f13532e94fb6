"""Selecting the submodules to compile or shard: by name, glob or class, or as the model's repeated blocks."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable

from torch import nn

from lightning_forge.common.arguments import as_tuple
from lightning_forge.common.names import qualified_name, suggest

Pattern = str | type[nn.Module]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def as_patterns(argument: str, value: object) -> tuple[Pattern, ...]:
    """Return one pattern or a list of them as a tuple, or raise `TypeError`."""
    patterns = as_tuple(value)
    for pattern in patterns:
        if not isinstance(pattern, str) and not (isinstance(pattern, type) and issubclass(pattern, nn.Module)):
            raise TypeError(f"`{argument}` takes submodule names, globs and nn.Module classes, not {pattern!r}.")
    return patterns


def select(module: nn.Module, patterns: Iterable[Pattern], argument: str) -> dict[str, nn.Module]:
    """Return the submodules that match, by name and in the model's order.

    A string is a submodule's name, a glob over names (`*` stays within one level, `**` spans any number), or a
    class's name or import path. Raises `ValueError` for a pattern that matches nothing.
    """
    named = {name: child for name, child in module.named_modules(remove_duplicate=False) if name}
    chosen: set[int] = set()
    for pattern in patterns:
        matches = {id(child) for name, child in named.items() if _matches(pattern, name, child)}
        if not matches:
            raise ValueError(_no_match(argument, pattern, named))
        chosen |= matches
    return {name: child for name, child in module.named_modules() if id(child) in chosen}


def outermost(selected: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Drop the submodules that lie inside another selected one."""

    def is_nested(name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[:end]) in selected for end in range(1, len(parts)))

    return {name: child for name, child in selected.items() if not is_nested(name)}


def _matches(pattern: Pattern, name: str, child: nn.Module) -> bool:
    if isinstance(pattern, type):
        return isinstance(child, pattern)
    if _glob(pattern.split("."), name.split(".")):
        return True
    # An import path may name a re-export (`torch.nn.Linear`), so only its package and last part must agree.
    package, _, class_name = pattern.rpartition(".")
    return any(
        cls.__name__ == class_name and (not package or qualified_name(cls).startswith(f"{package}."))
        for cls in type(child).__mro__
    )


def _glob(pattern: list[str], parts: list[str]) -> bool:
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return _glob(pattern[1:], parts) or _glob(pattern, parts[1:]) or len(pattern) == 1
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _glob(pattern[1:], parts[1:])


def _no_match(argument: str, pattern: Pattern, named: dict[str, nn.Module]) -> str:
    shown = pattern if isinstance(pattern, str) else pattern.__name__
    folded = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in named))
    folded.sort(key=lambda name: name.count("."))
    listed = ", ".join(folded[:20]) + (", ..." if len(folded) > 20 else "")
    classes = {type(child).__name__ for child in named.values()}
    return (
        f"`{argument}`: {shown!r} matches no submodule.{suggest(shown, [*folded, *classes])} "
        f"The model has: {listed or 'no submodules'}."
    )


def repeated_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost repeated blocks, by name and in the model's order.

    A block is a callable submodule that is made of other layers, has parameters, and has a sibling of its class.
    One that holds a stack of repeated blocks itself, such as a ResNet's stage, gives way to those.
    """
    found = {id(block) for block in _blocks_under(module)}
    return {name: child for name, child in module.named_modules() if id(child) in found}


def _blocks_under(parent: nn.Module) -> list[nn.Module]:
    children = list(parent.children())
    counts = Counter(_kind(child) for child in children)
    in_stack = isinstance(parent, (*_CONTAINERS, nn.Sequential))
    blocks: list[nn.Module] = []
    for child in children:
        inner = _blocks_under(child)
        repeats = counts[_kind(child)] > 1 and _is_composite(child)
        whole = (in_stack and not _is_stage(child, inner)) if inner else (in_stack or not _is_small(child, parent))
        if repeats and whole:
            blocks.append(child)
        else:
            blocks.extend(inner)
    return blocks


def _kind(module: nn.Module) -> str:
    # FSDP2 gives every module that it shards a subclass of its own, named after the original.
    return type(module).__name__.removeprefix("FSDP")


def _is_composite(module: nn.Module) -> bool:
    if isinstance(module, _CONTAINERS) or type(module).forward is nn.Module.forward:
        return False
    return next(module.children(), None) is not None and next(module.parameters(), None) is not None


def _is_small(child: nn.Module, parent: nn.Module) -> bool:
    """Whether `child` and its like hold under half of `parent`, as two heads beside a backbone do."""
    alike = sum(_size(other) for other in parent.children() if _kind(other) == _kind(child))
    return 2 * alike < _size(parent)


def _is_stage(module: nn.Module, inner: list[nn.Module]) -> bool:
    """Whether `module` is little more than a stack of the blocks `inner`, each with layers of layers."""
    deep = all(any(_is_composite(part) for part in block.modules() if part is not block) for block in inner)
    stacked = isinstance(module, nn.Sequential) and {id(block) for block in inner} <= set(map(id, module.children()))
    return stacked or (deep and 4 * sum(map(_size, inner)) >= 3 * _size(module))


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())
