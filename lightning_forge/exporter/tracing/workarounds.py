"""Letting a tracer follow ordinary code that it would otherwise refuse, or turn into a constant."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize
from torch.overrides import TorchFunctionMode

from lightning_forge.common import edits
from lightning_forge.exporter import _torch, diagnostics


def model_namespaces(module: nn.Module) -> list[dict[str, Any]]:
    """Return the globals of the user's own source files, and of the libraries that the model's classes come from."""
    classes = {cls for layer in module.modules() for cls in type(layer).__mro__}
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    methods = (method for cls in classes for method in vars(cls).values() if inspect.isfunction(method))
    found = [(method.__code__.co_filename, method.__globals__) for method in methods]
    for name, source in list(sys.modules.items()):
        file = vars(source).get("__file__") if inspect.ismodule(source) else None
        if isinstance(file, str) and (name.partition(".")[0] in packages or "-packages" not in file):
            found.append((file, vars(source)))
    return list({id(namespace): namespace for file, namespace in found if diagnostics.is_model_code(file)}.values())


def symbolic_builtins(module: nn.Module, *names: str) -> contextlib.AbstractContextManager[None]:
    """Shadow "len" or "int" in the model's source files. Python's own can return nothing but a plain number."""
    replacements: Mapping[str, Any] = {"len": _len, "int": _Int}
    namespaces = model_namespaces(module)
    return edits.applied(
        [(space, name, replacements[name]) for space in namespaces for name in names if name not in space]
    )


def _len(value: Any, /) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


class _LikeInt(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)

    def __call__(cls, value: Any = 0, *args: Any, **kwargs: Any) -> Any:
        # In a TorchScript trace, a size is a tensor.
        if isinstance(value, Tensor) and torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return value.long().reshape(())
        number = value.long().item() if isinstance(value, Tensor) else value
        return (
            torch.sym_int(number) if isinstance(number, torch.SymInt | torch.SymFloat) else int(number, *args, **kwargs)
        )


class _Int(int, metaclass=_LikeInt):
    """`int`, except that a traced number stays traced."""


class SymbolicOperators(TorchFunctionMode):
    """Replaces two functions that need a size as a plain number with equivalents that do not."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.istft:  # for its `length`
            return _torch.decomposed_istft(*args, **kwargs)
        if func is nn.functional.batch_norm and not kwargs["training"]:  # to test whether the input is empty
            x, mean, variance = args
            options = (kwargs["weight"], kwargs["bias"], mean, variance, kwargs["momentum"], kwargs["eps"])
            return torch.ops.aten._native_batch_norm_legit_no_training(x, *options)[0]
        return func(*args, **kwargs)


def frozen_fake_quantizers(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Make each fake quantizer whose observer is off a plain quantization, where it would branch on its buffers."""
    stock = (FakeQuantize.forward, FusedMovingAvgObsFakeQuantize.forward)
    layers: list[Any] = [layer for layer in module.modules() if type(layer).forward in stock]
    frozen = [layer for layer in layers if not layer.observer_enabled[0]]
    return edits.applied(
        (vars(layer), "forward", functools.partial(_fake_quantize, layer, bool(layer.fake_quant_enabled[0])))
        for layer in frozen
    )


def _fake_quantize(layer: Any, is_enabled: bool, x: Tensor) -> Tensor:
    """As torch's kernels compute it. They cannot be traced for dynamic sizes, and `QuantizeLinear` rounds otherwise."""
    if not is_enabled:
        return x
    observer, shape = (
        layer.activation_post_process,
        [-1, *[1] * (x.ndim - 1 - layer.ch_axis)] if layer.is_per_channel else [],
    )
    scale, zero_point = layer.scale.reshape(shape), layer.zero_point.reshape(shape).to(x.dtype)
    levels = ((x * scale.reciprocal()).round() + zero_point).clamp(observer.quant_min, observer.quant_max)
    quantized: Tensor = (levels - zero_point) * scale
    return quantized
