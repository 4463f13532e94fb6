"""Running a module as if it had not been run."""

import collections
import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common.randomness import rewound

_CONTAINERS = (list, dict, set, collections.deque)


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` copy tensors that are part of an autograd graph."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return _copy_tensor(args[0])
        return func(*args, **(kwargs or {}))


def copy_arguments(arguments: Any, module: nn.Module) -> Any:
    """Return a deep copy whose tensors are leaves of a new autograd graph."""
    with _DetachedCopies():
        return copy.deepcopy(arguments, {id(inner): inner for inner in module.modules()})


@contextlib.contextmanager
def sandbox(module: nn.Module) -> Iterator[None]:
    """Give `module` copies of its parameters, buffers and other state for the block, and rewind the generators.

    Gradients go to the copies, so the hooks on the real parameters, a DDP reducer's among them, do not fire.
    """
    originals = [(vars(inner), dict(vars(inner))) for inner in module.modules()]
    copies: dict[int, Any] = {}
    try:
        for attributes, original in originals:
            attributes.update({name: _copy_state(value, copies) for name, value in original.items()})
        with rewound(devices_of(module)):
            yield
    finally:
        for attributes, original in originals:
            attributes.clear()
            attributes.update(original)


def devices_of(module: nn.Module) -> list[torch.device]:
    """Return the devices that hold the parameters of `module`."""
    return list(dict.fromkeys(tensor.device for tensor in module.parameters()))


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        return tensor
    copied = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copied, tensor.requires_grad)
    return copied.requires_grad_(tensor.requires_grad)


def _copy_state(value: Any, copies: dict[int, Any]) -> Any:
    """Copy tensors and the containers around them. Other objects, such as the Trainer, are shared."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, torch.Tensor):
        copies[id(value)] = _copy_tensor(value)
    elif isinstance(value, torch.Generator):
        copies[id(value)] = value.clone_state()
    elif type(value) is tuple:
        copies[id(value)] = tuple(_copy_state(item, copies) for item in value)
    elif isinstance(value, types.SimpleNamespace):
        copies[id(value)] = copied = copy.copy(value)
        vars(copied).update({name: _copy_state(item, copies) for name, item in vars(value).items()})
    elif isinstance(value, _CONTAINERS):
        copies[id(value)] = container = copy.copy(value)
        if not isinstance(container, set):
            for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if (inner := _copy_state(item, copies)) is not item:
                    container[key] = inner
    return copies.get(id(value), value)
