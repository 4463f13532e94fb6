"""Putting a model on a device and in a dtype, with its norms left in float32 where the dtype is narrower."""

import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.exporter import state, trees

HALF = (torch.float16, torch.bfloat16)

_NORM_NAME = re.compile(r"Norm(?!al)|Normalization")


def main_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype that most of the model's weights have."""
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for tensor in list(module.parameters()) or module.buffers():
        if tensor.is_floating_point():
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


@contextlib.contextmanager
def placed(module: nn.Module, device: torch.device, dtype: torch.dtype, *, wide_norms: bool = True) -> Iterator[None]:
    """Have `module` on `device` and in `dtype` inside the block. Only tensors that must change are copied."""
    current = main_dtype(module)
    norms = _norms(module) if wide_norms and dtype in HALF else []
    wide = {id(part) for norm in norms for part in norm.modules()}

    def convert(tensor: Tensor, owner: nn.Module) -> Tensor:
        registered = isinstance(tensor, nn.Parameter) or state.is_buffer(tensor, owner)
        deliberate = tensor.dtype != current and (tensor.dtype == torch.float64 or not registered)
        wanted = torch.float32 if id(owner) in wide else dtype
        return tensor.to(
            device if registered or tensor.device.type != "cpu" else tensor.device,
            wanted if tensor.is_floating_point() and not deliberate else tensor.dtype,
        )

    with state.preserved(module):
        state.replace_tensors(module, convert)
        for child in module.modules():
            _update_notes(child, device, current, torch.float32 if id(child) in wide else dtype)
        for norm in norms:
            _compute_in_float32(norm)
        yield


def _update_notes(module: nn.Module, device: torch.device, old: torch.dtype, new: torch.dtype) -> None:
    """Update attributes that remember the dtype or device, as those behind a LightningModule's properties do."""
    for name, value in list(vars(module).items()):
        if value is old or (name == "_dtype" and isinstance(value, torch.dtype)):
            vars(module)[name] = new
        elif isinstance(value, torch.device):
            vars(module)[name] = device


def _norms(module: nn.Module) -> list[nn.Module]:
    """The outermost normalization layers, torch's or not. A block that is only named after one has other weights."""
    named = any(_NORM_NAME.search(cls.__name__) for cls in type(module).__mro__)
    vectors = all(max(each.shape, default=1) == each.numel() for each in module.parameters())
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) or (named and vectors):
        return [module]
    return list(dict.fromkeys(norm for child in module.children() for norm in _norms(child)))


def _compute_in_float32(norm: nn.Module) -> None:
    forward = norm.forward

    def cast(tree: Any, dtype: torch.dtype) -> Any:
        return trees.map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)

    def wide_forward(*args: Any, **kwargs: Any) -> Any:
        floats = (tensor.dtype for _, tensor in trees.tensors((args, kwargs)) if tensor.is_floating_point())
        return cast(forward(*cast(args, torch.float32), **cast(kwargs, torch.float32)), next(floats, torch.float32))

    vars(norm)["forward"] = wide_forward
