"""The base class and the arithmetic of the built-in replacements."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_forge.errors import ExportError

_SHARED = (
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class Patch(NamedTuple):
    """A kernel, or its name, at `namespace[name]` of the submodule or function `path`, and what can stand in for it."""

    path: str
    namespace: dict[str, Any]
    name: str
    portable: Any


class PortableLayer(nn.Module):
    """A layer with the weights, children, forward hooks and attributes of a fused one, and a plain `forward`.

    Parents read their children's attributes, and pruning sets a weight from a hook, so all of these must carry over.
    """

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name, value in vars(original).items():
            if name in _SHARED:
                vars(self)[name] = copy.copy(value)
            elif not name.startswith("_") and isinstance(value, int | float | str | None):
                vars(self)[name] = value  # TorchScript sees only the instance's own attributes
        # A closure keeps the original, and any process group that it holds, out of the module tree and of deep copies.
        vars(self)["_read_original"] = lambda name: getattr(original, name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return self._read_original(name)


def recast(layer: nn.Module, cls: type[nn.Module] | None = None, **weights: nn.Parameter) -> nn.Module:
    """Return a shallow copy of `layer`, as an instance of `cls` and with other `weights`."""
    twin = object.__new__(cls or type(layer))
    vars(twin).update({name: copy.copy(v) if isinstance(v, dict | list) else v for name, v in vars(layer).items()})
    twin._parameters.update(weights)
    return twin


def refuse_slices(ranks: int) -> None:
    """Raise if a layer's weight is split over several ranks."""
    if ranks > 1:
        raise ExportError(
            f"its tensor-parallel size is {ranks}, so this process holds only a slice of its weight. "
            "Load the checkpoint into a model with a tensor-parallel size of 1, and export that."
        )


def upcast(x: Tensor) -> Tensor:
    """Return `x` in at least float32, which is what the kernels compute in."""
    return x if x.dtype == torch.float64 else x.float()


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """Normalize over the axes of `weight`, or the last one, and scale by `offset + weight`. The result is upcast."""
    x = upcast(x)
    shape = [x.shape[-1]]
    if weight is not None:
        shape = list(weight.shape)
        weight = weight.to(x.dtype) + offset if offset != 0.0 else weight.to(x.dtype)
    if bias is not None:
        bias = bias.to(x.dtype)
    return functional.layer_norm(x, shape, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, axes: int = 1) -> Tensor:
    """Normalize over the last `axes` in basic ops, and scale by `offset + weight`. The result is upcast."""
    x = upcast(x)
    x = x * torch.rsqrt((x * x).mean(list(range(-axes, 0)), keepdim=True) + eps)
    if weight is None:
        return x
    return x * (weight.to(x.dtype) + offset) if offset != 0.0 else x * weight.to(x.dtype)


def linear_pair(x: Tensor, weight: Tensor, bias: Tensor | None, skip_bias_add: bool) -> tuple[Tensor, Tensor | None]:
    """A Megatron-style linear layer, which returns its bias beside the output unless it has added it."""
    if skip_bias_add:
        return functional.linear(x, weight), bias
    return functional.linear(x, weight, bias), None


def gelu_tanh(x: Tensor) -> Tensor:
    """The approximation of GELU that the kernels use."""
    return functional.gelu(x, approximate="tanh")
