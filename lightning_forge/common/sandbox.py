"""A module's Python state: putting it back after a block, and naming what has changed in it.

The state is its parameters, buffers, children, hooks and attributes, down to the containers and plain objects that
those hold.
"""

import collections
import contextlib
import enum
import operator
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_forge.common._torch import RUNNERS
from lightning_forge.common.names import child_name
from lightning_forge.common.randomness import GENERATORS, generator_state

_MAX_DEPTH = 5
_MAX_ITEMS = 1024  # a longer container is data, such as a vocabulary: it is restored, but its items are not searched
_SCALARS = (str, bytes, int, float, complex, type(None), enum.Enum, np.generic, torch.dtype, torch.device)
_SEQUENCES = (list, collections.deque)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
# Objects from these packages are not a model's state: the Trainer, optimizers, data sets, and what other threads use.
_SERVICES = {
    *("torch", "lightning", "pytorch_lightning", "lightning_forge", "wandb", "tqdm"),
    *("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "weakref"),
}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"}


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """On exit, make each attribute and container hold the objects that it held. Tensors' values are not restored."""
    values = [value for _, value in _walk(module)]
    saved = [(holder, _content(holder)) for holder in map(_holder, values) if holder is not None]
    arrays = [(value, value.copy()) for value in values if type(value) is np.ndarray and value.flags.writeable]
    try:
        yield
    finally:
        for holder, content in saved:
            if len(now := _content(holder)) != len(content) or not all(map(operator.is_, now, content)):
                _refill(holder, content)
        for array, elements in arrays:
            if array.shape == elements.shape:
                np.copyto(array, elements)


def watch(module: nn.Module, version: Callable[[Tensor], object]) -> Callable[[], list[str]]:
    """Return a function that names the state that has changed since now, such as `net.weight` or `history[0]`."""
    alive: list[Any] = []  # so that no `id` is used again

    def snapshot() -> dict[str, object]:
        named = {name: value for name, value in _walk(module) if name is not None and not callable(value)}
        alive.extend(named.values())
        return {name: version(x) if isinstance(x, Tensor) else _comparable(x) for name, x in named.items()}

    def changed() -> list[str]:
        after = snapshot()
        return [name for name in before | after if before.get(name, before) != after.get(name, after)]

    before = snapshot()
    return changed


def _walk(module: nn.Module) -> Iterator[tuple[str | None, Any]]:
    """Yield each value in the state of `module` with its name. torch's own records have no name."""
    seen: set[int] = set()

    def visit(name: str | None, value: Any, depth: int) -> Iterator[Any]:
        yield name, value
        if not depth or isinstance(value, (Tensor, *_SCALARS)) or id(value) in seen:
            return
        holder = value if isinstance(value, tuple) else _holder(value)
        if holder and len(holder) <= _MAX_ITEMS and not isinstance(holder, set):
            seen.add(id(value))
            for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                inner = name and (f"{name}[{key!r}]" if holder is value else f"{name}.{key}")
                yield from visit(inner, item, depth - 1)

    for prefix, child in module.named_modules():
        yield None, vars(child)
        for key, value in list(vars(child).items()):
            if key in _REGISTRIES and isinstance(value, dict):
                yield None, value
                tensors = {} if key == "_modules" else value
                yield from ((child_name(prefix, name), tensor) for name, tensor in list(tensors.items()))
            elif key not in RUNNERS:
                yield from visit(None if key in _BOOKKEEPING else child_name(prefix, key), value, _MAX_DEPTH)


def _holder(value: Any) -> Any:
    """Return the mutable container in which `value` keeps its content, or None if it has none that is state."""
    if isinstance(value, (dict, set, *_SEQUENCES)):
        return value
    if isinstance(value, (Tensor, *_SCALARS, *_CODE, *GENERATORS)) or not type(value).__dictoffset__:
        return None
    is_service = any(str(cls.__module__).partition(".")[0] in _SERVICES for cls in type(value).__mro__)
    return None if is_service else vars(value)


def _content(holder: Any) -> list[Any]:
    """Return a container's items as one flat list, in which a dict's keys come before its values."""
    return [*holder.keys(), *holder.values()] if isinstance(holder, dict) else list(holder)


def _refill(holder: Any, content: list[Any]) -> None:
    holder.clear()
    if isinstance(holder, dict):
        middle = len(content) // 2
        for key, value in zip(content[:middle], content[middle:], strict=True):
            holder[key] = value
    elif isinstance(holder, set):
        holder.update(content)
    else:
        holder.extend(content)


def _comparable(value: Any) -> object:
    if isinstance(value, _SCALARS):
        return repr(value)  # in which NaN equals NaN
    if isinstance(value, GENERATORS):
        return generator_state(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    is_container = isinstance(value, (dict, set, tuple, *_SEQUENCES))
    return type(value), hash(tuple(map(id, _content(value)))) if is_container else None
