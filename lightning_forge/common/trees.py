"""Finding and replacing the tensors in any argument or result: containers, dataclasses and other objects.

torch's pytrees know only registered classes, and a user's batch or output class is rarely one.
"""

import copy
import dataclasses
import enum
import itertools
import types
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Size, Tensor, nn

Path = tuple[Any, ...]

_MAPPINGS = (dict, UserDict, types.MappingProxyType)
_OPAQUE = (Tensor, Size, nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_SCALARS = (Tensor, str, int, float, type(None))
_MAX_DEPTH = 8
_ITEMS_SEEN = 32


def is_container(node: object) -> bool:
    """Whether all that `node` holds is data, which cannot be said of an object's attributes."""
    known = isinstance(node, (*_MAPPINGS, list, tuple)) or dataclasses.is_dataclass(node)
    return known and not isinstance(node, _OPAQUE)


def is_cache(node: object) -> bool:
    """Whether `node` is a Hugging Face key-value cache, which a call fills in place."""
    return any(cls.__name__ == "Cache" and cls.__module__.startswith("transformers.") for cls in type(node).__mro__)


def children(node: Any) -> dict[Any, Any]:
    """Return what `node` holds, by key, index or field name."""
    if isinstance(node, _OPAQUE):
        return {}
    if isinstance(node, _MAPPINGS):
        return dict(node.items())
    if isinstance(node, list | tuple):
        fields = getattr(type(node), "__match_args__", ())  # named tuples, and what `torch.max` returns
        return dict(zip(fields, node, strict=True)) if len(fields) == len(node) else dict(enumerate(node))
    if dataclasses.is_dataclass(node):
        return {field.name: _field(node, field.name) for field in dataclasses.fields(node)}
    return dict(vars(node)) if hasattr(type(node), "__weakref__") and hasattr(node, "__dict__") else {}


def tensors(tree: Any, path: Path = (), parents: tuple[int, ...] = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yield each tensor in `tree` with the keys that lead to it."""
    if isinstance(tree, Tensor):
        yield path, tree
    elif _may_enter(tree, parents):
        for key, child in children(tree).items():
            yield from tensors(child, (*path, key), (*parents, id(tree)))


def leaves(tree: Any, path: Path = (), opaque: tuple[type, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each tensor and each other value in `tree` with its keys. Of a long container, the first items do."""
    is_leaf = isinstance(tree, (*_SCALARS, *opaque)) or len(path) > _MAX_DEPTH // 2
    if not is_leaf and (inside := children(tree)):
        for key, child in itertools.islice(inside.items(), _ITEMS_SEEN):
            yield from leaves(child, (*path, key), opaque)
    else:
        yield path, tree


def has_tensors(tree: Any, parents: tuple[int, ...] = ()) -> bool:
    """Whether there is a tensor in `tree`."""
    return next(tensors(tree, (), parents), None) is not None


def map_tensors(function: Callable[[Tensor], Any], tree: Any, parents: tuple[int, ...] = ()) -> Any:
    """Return a copy of `tree` in which `function` has replaced each tensor, in the order of `tensors`."""
    if isinstance(tree, Tensor):
        return function(tree)
    if not _may_enter(tree, parents):
        return tree
    if not is_container(tree) and not has_tensors(tree, parents):
        return copy.deepcopy(tree) if is_cache(tree) else tree
    values = {key: map_tensors(function, child, (*parents, id(tree))) for key, child in children(tree).items()}
    return _rebuild(tree, values)


def plain(tree: Any, parents: tuple[int, ...] = ()) -> Any:
    """Return the tensors of `tree` alone, nested in built-in tuples, lists and dicts."""
    if isinstance(tree, Tensor):
        return tree
    inside = (*parents, id(tree))
    kept = {key: plain(child, inside) for key, child in children(tree).items() if has_tensors(child, inside)}
    if isinstance(tree, list):
        return list(kept.values())
    if isinstance(tree, tuple):
        return tuple(kept.values())
    return {key if type(key) in (str, int) else str(key): value for key, value in kept.items()}


def _may_enter(node: object, parents: tuple[int, ...]) -> bool:
    return id(node) not in parents and len(parents) < _MAX_DEPTH


def _rebuild(node: Any, values: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))(list(values.values()))
    if isinstance(node, types.MappingProxyType):
        return types.MappingProxyType(values)
    new = copy.copy(node)
    for key, value in values.items():
        if isinstance(node, dict | UserDict | list):
            new[key] = value
        # A dict may mirror its items as attributes.
        if not isinstance(node, dict | UserDict | list) or (
            isinstance(node, dict) and key in getattr(new, "__dict__", ())
        ):
            object.__setattr__(new, key, value)
    return new


def _field(node: object, name: str) -> Any:
    """Read what a dataclass holds, past a `__getattribute__` of its own, which may raise."""
    try:
        return object.__getattribute__(node, name)
    except AttributeError:
        return None
