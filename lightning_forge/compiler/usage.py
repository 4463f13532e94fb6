"""Reading from a method's bytecode how it uses its module's attributes.

The answers only choose how to compile. Code that the reading misses costs a recompile or a graph break.
"""

import contextlib
import dataclasses
import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "lightning_fabric.")


@dataclasses.dataclass
class Usage:
    """Attribute names, by what a method and the helpers on its class do with them."""

    read: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)
    # Those that are only ever appended to, and after how many subscripts: 1 for `self.outputs[key].append(...)`.
    appended: dict[str, int] = dataclasses.field(default_factory=dict)


def usage_of(method: Callable[..., Any], module: nn.Module) -> Usage:
    """Return how `method` uses attributes."""
    usage = Usage()
    depths: dict[str, set[int | None]] = {}
    for code in _reachable(method, type(module)):
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            if instruction.opname in _LOADS:
                depths.setdefault(instruction.argval, set()).add(_append_depth(instructions, index + 1))
            elif instruction.opname == "STORE_ATTR":
                usage.assigned.add(instruction.argval)
    usage.read = set(depths)
    for name, (depth, *others) in depths.items():
        if depth is not None and not others and name not in usage.assigned:
            usage.appended[name] = depth
    return usage


def own_function(cls: type, name: str) -> Any:
    """Return the attribute `name` of `cls`, unless it comes from torch's or Lightning's base classes."""
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    return None if owner is None or owner.__module__.startswith(_FRAMEWORKS) else vars(owner)[name]


def _append_depth(instructions: list[dis.Instruction], index: int) -> int | None:
    following = instructions[index]
    if following.opname in _LOADS:
        return 0 if following.argval in ("append", "extend") else None
    if following.opname.startswith("LOAD_"):
        subscript = instructions[index + 1]
        if subscript.opname == "BINARY_SUBSCR" or subscript.argrepr == "[]":
            depth = _append_depth(instructions, index + 2)
            return None if depth is None else depth + 1
    return None


def _reachable(method: object, cls: type) -> Iterator[types.CodeType]:
    seen: dict[int, object] = {}
    pending = [method]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, types.CodeType):
            yield item
            pending += [constant for constant in item.co_consts if isinstance(constant, types.CodeType)]
            pending += [vars(base).get(name) for name in item.co_names for base in _own_bases(cls)]
        elif isinstance(item, types.FunctionType):
            pending.append(item.__code__)
            for cell in item.__closure__ or ():  # a decorator holds the method there
                with contextlib.suppress(ValueError):
                    pending.append(cell.cell_contents)
        elif isinstance(item, types.MethodType | staticmethod | classmethod):
            pending.append(item.__func__)
        elif isinstance(item, property):
            pending.append(item.fget)
        elif isinstance(item, functools.partial | functools.partialmethod):
            pending.append(item.func)


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__[:-1] if not base.__module__.startswith(_FRAMEWORKS)]
