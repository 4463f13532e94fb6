"""Putting a model on a device and in a dtype, with some layers left in float32 where the dtype is narrower."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.common._torch import DTYPE
from lightning_forge.exporter import _torch
from lightning_forge.exporter.model.replica import Replica

HALF = (torch.float16, torch.bfloat16)

_NORM_NAME = re.compile(r"Norm(?!al)|Normalization")


def main_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype that most of the model's weights have."""
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in list(module.parameters()) or module.buffers():
        if tensor.is_floating_point():
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def placed(
    module: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None = None,
    *,
    wide_norms: bool = True,
    wide: Collection[str] = (),
    entry: tuple[str, str] = ("", "forward"),
) -> Replica:
    """Return a replica on `device`, and in `dtype` if one is given. Only the tensors that change take memory.

    A tensor attribute on the CPU stays there, as under `module.to(device)`, and one on an accelerator moves. The
    modules at the paths `wide` compute in float32, and their children in `dtype`. `entry` is the path and the
    method through which the model is called.
    """
    current = main_dtype(module)
    norms = _norms(module) if wide_norms and dtype in HALF else []
    in_float32 = {id(part) for norm in norms for part in norm.modules()}
    mixed = [part for path, part in module.named_modules() if path in wide and id(part) not in in_float32]
    in_norms, in_float32 = in_float32, in_float32 | set(map(id, mixed))

    def dtype_of(owner: nn.Module) -> torch.dtype | None:
        return torch.float32 if id(owner) in in_float32 else dtype

    def convert(tensor: Tensor, owner: nn.Module) -> Tensor:
        registered = is_registered(tensor, owner)
        deliberate = tensor.dtype != current and (tensor.dtype == torch.float64 or not registered)
        moves_itself = _torch.moves_itself(owner)
        return tensor.to(
            device=device if registered or moves_itself or tensor.device.type != "cpu" else tensor.device,
            dtype=dtype_of(owner) if tensor.is_floating_point() and not deliberate else None,
        )

    replica = Replica(module, convert)
    for child in module.modules():
        _update_attributes(replica.copy(child), device, current, dtype_of(child))
    for norm in norms:
        _compute_in(replica.copy(norm), torch.float32)
    parents = {id(child): parent for parent in module.modules() for child in parent.children()}
    for part in module.modules() if dtype and mixed else ():
        own, outer = dtype_of(part), dtype_of(parents[id(part)]) if id(part) in parents else dtype
        if own and outer and own != outer and id(part) not in in_norms:
            method = entry[1] if part is module.get_submodule(entry[0]) else "forward"
            _compute_in(replica.copy(part), own, outer, method)
    return replica


def is_registered(tensor: Tensor, owner: nn.Module) -> bool:
    """Whether `tensor` is a parameter, or a buffer of `owner`."""
    return isinstance(tensor, nn.Parameter) or any(tensor is buffer for buffer in owner._buffers.values())


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default dtype inside the block."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def _update_attributes(module: nn.Module, device: torch.device, old: torch.dtype, new: torch.dtype | None) -> None:
    """Update the attributes that remember the device or dtype, such as those behind a LightningModule's properties.

    Another dtype attribute follows only an upcast to float32 or wider. As under `module.half()`, it is never narrowed:
    it may be the dtype in which the layer accumulates.
    """
    is_upcast = new is not None and new.itemsize > old.itemsize
    for name, value in list(vars(module).items()):
        if isinstance(value, torch.device):
            vars(module)[name] = device
        elif new and isinstance(value, torch.dtype) and (name == DTYPE or (value is old and is_upcast)):
            vars(module)[name] = new


def _norms(module: nn.Module) -> list[nn.Module]:
    """The outermost normalization layers, torch's or not. A block that is only named after one has other weights."""
    named = any(_NORM_NAME.search(cls.__name__) for cls in type(module).__mro__)
    vectors = all(max(weight.shape, default=1) == weight.numel() for weight in module.parameters())
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) or (named and vectors):
        return [module]
    return list(dict.fromkeys(norm for child in module.children() for norm in _norms(child)))


def _compute_in(
    layer: nn.Module, dtype: torch.dtype, outer: torch.dtype | None = None, method: str = "forward"
) -> None:
    """Cast the inputs to `dtype`, and the outputs to `outer`, which by default is the dtype of the first input."""
    forward = getattr(layer, method)

    def cast(value: Any, to: torch.dtype) -> Any:
        """Other objects, such as a cache, stay as they are."""
        if type(value) in (tuple, list):
            return type(value)(cast(item, to) for item in value)
        if isinstance(value, dict):
            items = {key: cast(item, to) for key, item in value.items()}
            return type(value)(**items) if dataclasses.is_dataclass(value) else items
        return value.to(to) if isinstance(value, Tensor) and value.is_floating_point() else value

    @functools.wraps(forward)
    def in_dtype(*args: Any, **kwargs: Any) -> Any:
        floats = (tensor.dtype for _, tensor in trees.tensors((args, kwargs)) if tensor.is_floating_point())
        with default_dtype(dtype) if outer else contextlib.nullcontext():
            return cast(forward(*cast(args, dtype), **cast(kwargs, dtype)), outer or next(floats, dtype))

    vars(layer)[method] = in_dtype
