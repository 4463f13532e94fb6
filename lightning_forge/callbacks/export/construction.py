"""What a model or data module shows of its constructor's arguments, which no checkpoint has unless it saves them."""

import dataclasses
import hashlib
import inspect
import os
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_forge.callbacks._lightning import HYPERPARAMETERS
from lightning_forge.common.compiled import is_wrapper
from lightning_forge.common.names import child_name

_LIGHTNINGS = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule()), *HYPERPARAMETERS}
_MOST_ITEMS = 16  # a longer list is data, and no setting
_SAMPLED = 1 << 16  # elements of a tensor
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.int64, torch.bool)


def numbers_in(instance: object) -> dict[str, float]:
    """Return the numbers and flags that are kept under an argument's name. Text is left out: it may be a secret."""
    attributes = {name.lstrip("_"): value for name, value in vars(instance).items()} | vars(instance)
    names = inspect.signature(type(instance).__init__).parameters
    return {name: attributes[name] for name in names if type(attributes.get(name)) in (bool, int, float)}


def fingerprint(instance: object) -> dict[str, str]:
    """Return a short hash for each attribute and child. No tensor counts, and none of the instance's code runs."""
    attributes = _attributes(instance) | (instance._modules if isinstance(instance, nn.Module) else {})
    return {name: hashlib.sha256(repr(_outline(x, 3)).encode()).hexdigest()[:6] for name, x in attributes.items()}


def unsaved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers and tensor attributes that no checkpoint holds, and that do not follow from a weight."""
    found = {}
    for path, layer in module.named_modules():
        attributes = {} if type(layer).__module__.startswith("torch.") else _attributes(layer)
        for name, value in (attributes | {x: layer._buffers.get(x) for x in layer._non_persistent_buffers_set}).items():
            is_plain = type(value) is Tensor and value.layout == torch.strided and value.dtype in _DTYPES
            if is_plain and not (value.requires_grad or value.is_meta or value.is_nested):
                found[child_name(path, name)] = value
    return {name: tensor for name, tensor in found.items() if tensor.untyped_storage().nbytes()}  # FSDP1 frees some


def magnitude(tensor: Tensor) -> float:
    """Return one number for a tensor, which a change of its dtype or device leaves about the same."""
    values = tensor[(slice(round(_SAMPLED ** (1 / max(tensor.ndim, 1)))),) * tensor.ndim]
    return float(values.cpu().to(torch.complex64).abs().nan_to_num(0, 0, 0).log1p().sum())


def _attributes(instance: object) -> dict[str, Any]:
    """Without the methods that callbacks have wrapped."""
    names = vars(instance).keys() - _LIGHTNINGS
    return {x: vars(instance)[x] for x in sorted(names) if not callable(inspect.getattr_static(type(instance), x, 0))}


def _outline(value: Any, depth: int) -> object:
    if isinstance(value, int | float | str | os.PathLike | None):
        return str(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__name__", None)
    if depth and isinstance(value, nn.Module):
        return [
            (type(layer).__name__, [_outline(x, 1) for name, x in _attributes(layer).items() if name[0] != "_"])
            for layer in value.modules()
            if not is_wrapper(layer) and depth > 1
        ]
    if dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", None)
    if depth and type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, Mapping) else value
        return [_outline(item, depth - 1) for item in items] if len(value) <= _MOST_ITEMS else len(value)
    return type(value).__name__
