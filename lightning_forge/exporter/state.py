"""Changing the live model for the length of a block, and leaving no trace of it.

The model is changed in place rather than copied: layers may hold process groups, which cannot be copied, and closures
that would go on using the original.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common.compiled import uncompiled
from lightning_forge.common.names import child_name
from lightning_forge.common.randomness import rewound
from lightning_forge.exporter import internals, trees

_SMALL = 1 << 14
_SERVICES = {"torch", "lightning", "pytorch_lightning", "lightning_forge", "logging", "threading", "queue", "wandb"}
_NOT_MODEL_STATE = ("_trainer", "_fabric", "_modules")


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """On exit, give each submodule the attributes, parameters, buffers, children and hooks that it had."""
    saved = [(holder, holder.copy()) for child in module.modules() for holder in _holders(child)]
    try:
        yield
    finally:
        for holder, content in saved:
            if not _holds(holder, content):
                holder.clear()
                holder.extend(content) if isinstance(holder, list) else holder.update(content)


def replace_tensors(module: nn.Module, convert: Callable[[Tensor, nn.Module], Tensor]) -> None:
    """Put `convert(tensor, its module)` in the place of each parameter, buffer and tensor attribute. Ties are kept.

    The tensors themselves are not touched, so optimizers and gradient hooks stay valid. Use inside `preserved`.
    """
    done: dict[int, tuple[Tensor, Tensor]] = {}

    def replaced(tensor: Tensor, owner: nn.Module) -> Tensor:
        if id(tensor) not in done:
            new = convert(tensor, owner)
            if new is not tensor and isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new.detach(), requires_grad=False)
                vars(new).update({key: value for key, value in vars(tensor).items() if not key.startswith("_")})
            done[id(tensor)] = (tensor, new)
            done.setdefault(id(new), (new, new))
        return done[id(tensor)][1]

    for child in module.modules():
        for holder in _holders(child):
            for key, value in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
                if isinstance(value, Tensor):
                    holder[key] = replaced(value, child)
                elif type(value) is tuple and any(isinstance(each, Tensor) for each in value):
                    holder[key] = tuple(replaced(each, child) if isinstance(each, Tensor) else each for each in value)


def is_buffer(tensor: Tensor, owner: nn.Module) -> bool:
    """Whether `tensor` is registered as a buffer of `owner`."""
    return any(tensor is buffer for buffer in owner._buffers.values())


@contextlib.contextmanager
def scratch(module: nn.Module) -> Iterator[None]:
    """Let calls inside the block write to the model's state, and forget what they wrote."""

    def disposable(tensor: Tensor, owner: nn.Module) -> Tensor:
        # Large weights are shared: in eval mode, only an embedding with `max_norm` is known to write to one.
        written = tensor.numel() <= _SMALL or getattr(owner, "max_norm", None) is not None or is_buffer(tensor, owner)
        return tensor.detach().clone() if written else tensor

    with preserved(module):
        replace_tensors(module, disposable)
        yield


def watch(module: nn.Module) -> Callable[[], list[str]]:
    """Return a function that names the buffers and attributes that have been set or written to since this call."""

    def marks() -> dict[str, tuple[Any, int]]:
        return {
            child_name(prefix, name): (value, internals.writes(value) if isinstance(value, Tensor) else 0)
            for prefix, child in module.named_modules()
            for holder in (vars(child), child._parameters, child._buffers)
            for name, value in holder.items()
            if isinstance(value, Tensor | int | float | tuple | None)
        }

    def changed() -> list[str]:
        now = marks()
        return [
            name
            for name, (value, writes) in now.items()
            if name not in before or before[name][0] is not value or before[name][1] != writes
        ]

    before = marks()
    return changed


@contextlib.contextmanager
def borrowed(module: nn.Module) -> Iterator[nn.Module]:
    """Give the plain, eager model in eval mode, outside autocast and autograd. Restores it and the random states."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(rewound([torch.device("cuda")] if torch.cuda.is_initialized() else []))
        stack.enter_context(_old_objects_frozen())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(default_dtype(torch.float32))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        # The fast path writes zeros at padded positions, which the model does not do when it trains.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        module = stack.enter_context(uncompiled(module))
        stack.enter_context(preserved(module))
        stack.enter_context(_evaluating(module))
        for child in module.modules():
            internals.detach_from_trainer(child)
        yield module


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default dtype inside the block."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Enter eval mode. A layer's own `train` may freeze weights, or merge an adapter into them."""
    modes = [(child, child.training) for child in module.modules()]
    trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    at_risk = {
        id(parameter)
        for child in module.modules()
        if type(child).train is not nn.Module.train
        for parameter in child.parameters(recurse=False)
    }
    replace_tensors(module, lambda tensor, _: tensor.clone() if id(tensor) in at_risk else tensor)
    try:
        module.eval()
        yield
    finally:
        for child, mode in modes:
            child.training = mode  # a TorchScript module keeps this where `preserved` cannot see it
        for parameter, flag in trainable:
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)


@contextlib.contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Tracing makes objects by the million, and the collector would go through all of the process's again and again."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


def _holders(module: nn.Module) -> Iterator[Any]:
    """The dicts and lists in which `module` keeps its state, down to those of plain objects that it owns."""
    yield vars(module)
    if isinstance(module._modules, dict):
        yield module._modules
    for name, value in list(vars(module).items()):
        if name not in _NOT_MODEL_STATE:
            yield from _nested(value, 3)


def _nested(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield value
        items = value.values() if isinstance(value, dict) else value
    elif isinstance(value, Tensor | int | float | str | None) or not (items := trees.children(value).values()):
        return
    elif hasattr(value, "__dict__") and _is_plain_state(value):
        yield vars(value)
    elif not isinstance(value, tuple):
        return
    if depth > 1 and len(items) <= 1024:
        for item in list(items):
            yield from _nested(item, depth - 1)


def _is_plain_state(value: object) -> bool:
    """Whether `value` may be a cache, rather than a service that other threads use, or the optimizer."""
    return type(value).__module__.partition(".")[0] not in _SERVICES


def _holds(holder: Any, content: Any) -> bool:
    if len(holder) != len(content):
        return False
    if isinstance(holder, list):
        return all(now is before for now, before in zip(holder, content, strict=True))
    return all(key in content and content[key] is value for key, value in holder.items())
