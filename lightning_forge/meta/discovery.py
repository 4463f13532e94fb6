"""Finding the tensors that a module holds. Call these functions with `__torch_function__` turned off."""

import collections
import dataclasses
import gc
import logging
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lightning_forge.common.names import child_name
from lightning_forge.meta import internals

_MAX_DEPTH = 12
_BOOKKEEPING = ("_parameters", "_buffers", "_modules", "_trainer", "_fabric")  # a runner leads to the data sets
_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, logging.Logger)


@dataclasses.dataclass
class Held:
    """A tensor of a model.

    Attributes:
        name: Its first name. For one inside a container or a closure, that of the attribute that leads to it.
        places: Each dict and key under which a module has it.
        is_state: Whether it is a parameter or a buffer.
    """

    tensor: Tensor
    name: str
    is_state: bool
    places: list[tuple[dict[str, Any], str]] = dataclasses.field(default_factory=list)
    modules: list[nn.Module] = dataclasses.field(default_factory=list)


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    """A module's parameters, buffers and tensor attributes, without those of its children."""
    attributes = vars(module)
    for place in (attributes, attributes.get("_parameters", {}), attributes.get("_buffers", {})):
        yield from (value for value in list(place.values()) if issubclass(type(value), Tensor))


def held_tensors(root: nn.Module, *, deep: bool = True) -> dict[int, Held]:
    """The tensors of `root` and its submodules by id. `deep` includes those in containers, objects and closures."""
    found: dict[int, Held] = {}
    modules = list(root.named_modules())
    for is_state in (True, False):
        for prefix, module in modules:
            for place in internals.own_slots(module) if is_state else (vars(module),):
                for key, value in place.items():
                    if issubclass(type(value), Tensor):
                        held = found.setdefault(id(value), Held(value, child_name(prefix, key), is_state))
                        held.places.append((place, key))
                        held.modules.append(module)
    if not deep:
        return found
    starts = [(child_name(prefix, key), value) for prefix, module in modules for key, value in _attributes(module)]
    starts += [(held.name, vars(held.tensor)) for held in found.values()]
    for name, tensor in _reachable(root, starts, {id(module) for _, module in modules} | set(found)):
        found[id(tensor)] = Held(tensor, name, is_state=False)
    return found


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for key, value in vars(module).items():
        is_blank = type(value) in (collections.OrderedDict, set) and not value  # most of a module's hook tables
        if not is_blank and key not in _BOOKKEEPING:
            yield key, value


def _reachable(root: nn.Module, starts: list[tuple[str, Any]], seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    level = starts
    for _ in range(_MAX_DEPTH):
        following = []
        for name, value in level:
            if not gc.is_tracked(value) or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), Tensor):
                yield name, value
            following += [(name, inner) for inner in _inside(value, root) if gc.is_tracked(inner)]
        level = following


def _inside(value: Any, root: nn.Module) -> list[Any]:
    cls = type(value)
    if issubclass(cls, _OPAQUE):
        return []
    if issubclass(cls, Tensor):
        return [vars(value)]
    if cls is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if issubclass(cls, nn.Module):
        # An unregistered helper belongs to the model, but the parent of a submodule does not.
        modules = list(value.modules())
        if any(module is root for module in modules):
            return []
        return [part for m in modules for part in (*own_tensors(m), *(inner for _, inner in _attributes(m)))]
    return gc.get_referents(value)
