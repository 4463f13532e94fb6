"""Running or changing a module inside a block, and leaving no trace of it afterwards.

The module is changed in place rather than copied: layers may hold process groups, which cannot be copied, and closures
that would go on using the original. A module's state is its parameters, buffers, children, hooks and attributes, down
to the containers and plain objects that those hold.
"""

import collections
import contextlib
import copy
import enum
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common.names import child_name
from lightning_forge.common.randomness import GENERATORS, generator_state, rewound

_SMALL = 1 << 14  # elements of a tensor or an array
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
def sandbox(module: nn.Module) -> Iterator[None]:
    """Give `module` copies of all its tensors inside the block, then restore its state and every random generator.

    The copies start without gradients and hooks, so a backward pass reaches neither the real `.grad` nor DDP's reducer.
    """
    with preserved(module), generators_rewound(module):
        replace_tensors(module, lambda tensor, _: copy_tensor(tensor))
        yield


@contextlib.contextmanager
def scratch(module: nn.Module) -> Iterator[None]:
    """A cheaper `sandbox` for inference: large weights share their memory, and the random generators run on."""

    def disposable(tensor: Tensor, owner: nn.Module) -> Tensor:
        # In eval mode, only an embedding with `max_norm` is known to write to a large weight.
        if tensor.numel() <= _SMALL or getattr(owner, "max_norm", None) is not None or is_buffer(tensor, owner):
            return tensor.detach().clone()
        # A new view, because assigning `.data` re-points a tensor in place, and so does cuDNN when it flattens an RNN.
        if type(tensor) in (Tensor, nn.Parameter):
            return tensor.detach()
        if issubclass(type(tensor), nn.Parameter):  # a view would lose the subclass
            undo.callback(setattr, tensor, "data", tensor.data)
        return tensor

    with preserved(module), contextlib.ExitStack() as undo:
        replace_tensors(module, disposable)
        yield


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """On exit, make each attribute and container hold the objects that it held. Tensors' values are not restored."""
    values = [value for _, _, value in _walk(module)]
    saved = [(holder, _content(holder)) for holder in map(_holder, values) if holder is not None]
    arrays = [(value, value.copy()) for value in values if _is_small_array(value) and value.flags.writeable]
    try:
        yield
    finally:
        for holder, content in saved:
            if len(now := _content(holder)) != len(content) or not all(map(operator.is_, now, content)):
                _refill(holder, content)
        for array, content in arrays:
            if array.shape == content.shape and array.tobytes() != content.tobytes():
                np.copyto(array, content)


def generators_rewound(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """On exit, rewind the default random generators, those of the module's devices, and those that it holds."""
    return rewound(devices_of(module), [value for _, _, value in _walk(module) if isinstance(value, GENERATORS)])


def replace_tensors(module: nn.Module, convert: Callable[[Tensor, nn.Module], Tensor]) -> None:
    """Put `convert(tensor, its module)` in the place of each parameter, buffer and other tensor. Ties are kept.

    The tensors themselves are not touched, so optimizers and gradient hooks stay valid. Use it inside `preserved`.
    """
    done: dict[int, tuple[Tensor, Tensor]] = {}  # the original is kept alive, so that its `id` is not reused

    def replaced(value: Any, owner: nn.Module) -> Any:
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [replaced(item, owner) for item in value]
            return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return value
        if id(value) not in done:
            new = convert(value, owner)
            if new is not value and isinstance(value, nn.Parameter):
                new = nn.Parameter(new.detach(), requires_grad=new.requires_grad)
                vars(new).update({key: item for key, item in vars(value).items() if not key.startswith("_")})
            done[id(value)] = (value, new)
            done.setdefault(id(new), (new, new))
        return done[id(value)][1]

    for _, owner, value in list(_walk(module)):
        if (holder := _holder(value)) is not None:
            for key, item in _items(holder):
                if isinstance(item, Tensor | tuple) and (new := replaced(item, owner)) is not item:
                    holder[key] = new


def snapshot(module: nn.Module, read: Callable[[Tensor], Any] | None = None) -> dict[str, Any]:
    """Return the module's state by name, such as `net.weight`, `net.weight.grad`, `history[0]` and `generator`.

    A tensor is given as `read(tensor)`, by default a copy on the CPU, and a missing gradient as None. All other values
    can be compared with `==`: a container is given as its type and length, and a generator as its state.
    """
    read = read or (lambda tensor: tensor.detach().to("cpu", copy=True))
    state: dict[str, Any] = {}
    for name, _, value in _walk(module):
        if name is None:
            continue
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            state[name] = _comparable(value)
            continue
        state[name] = read(value)
        if value.is_leaf and value.requires_grad:
            state[f"{name}.grad"] = None if value.grad is None else read(value.grad)
    return state


def differences(
    before: Mapping[str, Any], after: Mapping[str, Any], same: Callable[[Any, Any], bool] | None = None
) -> list[str]:
    """Name the entries in which two snapshots differ. `same` compares two tensors or two floats, by default exactly."""

    def agree(first: Any, second: Any) -> bool:
        if any(isinstance(first, kind) and isinstance(second, kind) for kind in (Tensor, float)):
            return (same or _identical)(first, second)
        return type(first) is type(second) and bool(first == second)

    names = dict.fromkeys([*before, *after])
    return [name for name in names if not (name in before and name in after and agree(before[name], after[name]))]


def copy_arguments(arguments: Any, module: nn.Module) -> Any:
    """Return a deep copy whose tensors are leaves of a new autograd graph. Parts of `module` are not copied."""
    with _DetachedCopies():
        return copy.deepcopy(arguments, {id(child): child for child in module.modules()})


def copy_tensor(tensor: Tensor) -> Tensor:
    """Return a copy that is a leaf, and requires a gradient if `tensor` does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def devices_of(module: nn.Module) -> list[torch.device]:
    """Return the devices that hold the parameters and buffers of `module`."""
    return list(dict.fromkeys(tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())))


def is_buffer(tensor: Tensor, owner: nn.Module) -> bool:
    """Whether `tensor` is registered as a buffer of `owner`."""
    return any(tensor is buffer for buffer in owner._buffers.values())


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` copy tensors that are part of an autograd graph."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return copy_tensor(args[0])
        return func(*args, **(kwargs or {}))


def _walk(module: nn.Module) -> Iterator[tuple[str | None, nn.Module, Any]]:
    """Yield each value in the state of `module` with its name and its submodule. torch's own records have no name."""
    seen: set[int] = set()

    def visit(name: str | None, owner: nn.Module, value: Any, depth: int) -> Iterator[Any]:
        yield name, owner, value
        if not depth or isinstance(value, (Tensor, *_SCALARS)) or id(value) in seen:
            return
        holder = value if isinstance(value, tuple) else _holder(value)
        if holder and len(holder) <= _MAX_ITEMS:
            seen.add(id(value))
            for key, item in _items(holder):
                inner = name and (f"{name}[{key!r}]" if holder is value else f"{name}.{key}")
                yield from visit(inner, owner, item, depth - 1)

    for prefix, child in module.named_modules():
        yield None, child, vars(child)
        for key, value in list(vars(child).items()):
            if key in _REGISTRIES and isinstance(value, dict):
                yield None, child, value
                tensors = {} if key == "_modules" else value
                yield from ((child_name(prefix, name), child, tensor) for name, tensor in list(tensors.items()))
            elif key not in ("_trainer", "_fabric"):
                yield from visit(None if key in _BOOKKEEPING else child_name(prefix, key), child, value, _MAX_DEPTH)


def _holder(value: Any) -> Any:
    """Return the mutable container in which `value` keeps its content, or None if it has none that is state."""
    if isinstance(value, (dict, set, *_SEQUENCES)):
        return value
    if isinstance(value, (Tensor, *_SCALARS, *_CODE, *GENERATORS)) or not type(value).__dictoffset__:
        return None
    is_service = any(str(cls.__module__).partition(".")[0] in _SERVICES for cls in type(value).__mro__)
    return None if is_service else vars(value)


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return [] if isinstance(holder, set) else list(holder.items() if isinstance(holder, dict) else enumerate(holder))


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


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.size <= _SMALL


def _comparable(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, GENERATORS):
        return generator_state(value)
    if _is_small_array(value):
        numeric = value.dtype.kind in "if" and value.dtype.isnative and value.itemsize <= 8
        return torch.from_numpy(value.copy()) if numeric else value.tobytes()
    if isinstance(value, set):
        return len(value), frozenset(item for item in value if isinstance(item, _SCALARS))
    return type(value).__name__, len(value) if isinstance(value, (dict, tuple, *_SEQUENCES)) else None


def _identical(first: Any, second: Any) -> bool:
    """Whether two tensors or two floats are equal, where NaN equals NaN."""
    if not isinstance(first, Tensor):
        return bool(first == second or (first != first and second != second))
    first, second = first.to_dense(), second.to_dense()
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
