"""Finding a model's repeated blocks, the units that are compiled or sharded one by one."""

from collections import Counter

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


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
