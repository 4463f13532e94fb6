"""Finding the tensors that a module holds. Call `held_tensors` with `__torch_function__` turned off."""

import collections
import dataclasses
import functools
import logging
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.common._torch import RUNNERS
from lightning_forge.common.names import child_name
from lightning_forge.meta import _torch
from lightning_forge.meta.recording.storage import deferred_storages

_MAX_DEPTH = 12
_BOOKKEEPING = ("_parameters", "_buffers", "_modules", *RUNNERS)  # a runner leads to the data sets
_OPAQUE: tuple[Any, ...] = (logging.Logger, *weakref.ProxyTypes)
_COLLECTIONS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


@dataclasses.dataclass
class TensorRef:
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


def is_on_meta_device(module: nn.Module) -> bool:
    """Return whether any parameter, buffer or tensor attribute of `module` still has no data."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an nn.Module, not {type(module).__name__}.")
    with _torch.no_torch_function():
        return any(parameter.is_meta for parameter in module.parameters()) or any(
            deferred_storages(item.tensor) or (item.places and item.tensor.is_meta)
            for item in held_tensors(module).values()
        )


def _own_tensors(module: nn.Module) -> Iterator[Tensor]:
    """A module's parameters, buffers and tensor attributes, without those of its children."""
    for place in (vars(module), *_torch.own_slots(module)):
        yield from (value for value in list(place.values()) if issubclass(type(value), Tensor))


def held_tensors(root: nn.Module, *, deep: bool = True) -> dict[int, TensorRef]:
    """The tensors of `root` and its submodules by id. `deep` includes those in containers, objects and closures."""
    found: dict[int, TensorRef] = {}
    modules = list(root.named_modules())
    for is_state in (True, False):
        for prefix, module in modules:
            for place in _torch.own_slots(module) if is_state else (vars(module),):
                for key, value in place.items():
                    if issubclass(type(value), Tensor):
                        held = found.setdefault(id(value), TensorRef(value, child_name(prefix, key), is_state))
                        held.places.append((place, key))
                        held.modules.append(module)
    if not deep:
        return found
    starts = [(child_name(prefix, key), value) for prefix, module in modules for key, value in _attributes(module)]
    starts += [(held.name, vars(held.tensor)) for held in found.values() if vars(held.tensor)]
    for name, tensor in _reachable(root, starts, {id(module) for _, module in modules} | set(found)):
        found[id(tensor)] = TensorRef(tensor, name, is_state=False)
    return found


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for key, value in vars(module).items():
        is_empty = type(value) in (collections.OrderedDict, set) and not value  # most of a module's hook tables
        if not is_empty and type(value) not in _ATOMS and key not in _BOOKKEEPING:
            yield key, value


def _reachable(root: nn.Module, starts: list[tuple[str, Any]], known: set[int]) -> Iterator[tuple[str, Tensor]]:
    level, seen = starts, dict.fromkeys(known)
    for _ in range(_MAX_DEPTH):
        following = []
        for name, value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value  # kept alive, so that its id is not used again
            if issubclass(type(value), Tensor):
                yield name, value
            following += [(name, inner) for inner in _inside(value, root) if type(inner) not in _ATOMS]
        level = following


def _inside(value: Any, root: nn.Module) -> list[Any]:
    cls = type(value)
    if issubclass(cls, _OPAQUE):
        return []
    if issubclass(cls, Tensor):
        return [vars(value)]
    if cls is types.FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    if cls is types.CellType:
        return [] if value == types.CellType() else [value.cell_contents]
    if cls is types.MethodType:
        return [value.__self__, value.__func__]
    if issubclass(cls, functools.partial):
        return [value.func, value.args, value.keywords]
    if base := next((base for base in _COLLECTIONS if issubclass(cls, base)), None):
        # A subclass may compute its items, as lazy registries do, so only what it stores is looked at.
        return [*(dict.values(value) if base is dict else base.__iter__(value)), getattr(value, "__dict__", None)]
    if issubclass(cls, types.SimpleNamespace):
        return [vars(value)]
    if issubclass(cls, nn.Module):
        # An unregistered helper belongs to the model, but the parent of a submodule does not.
        modules = list(value.modules())
        if any(module is root for module in modules):
            return []
        return [part for m in modules for part in (*_own_tensors(m), *(inner for _, inner in _attributes(m)))]
    return list(trees.children(value).values())
