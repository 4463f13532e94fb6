"""Letting a tracer follow ordinary code that it would otherwise refuse, or turn into a constant."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize
from torch.overrides import TorchFunctionMode

from lightning_forge.common import edits
from lightning_forge.common._torch import tree_leaves, tree_map_only, without_modes
from lightning_forge.exporter import _torch, diagnostics
from lightning_forge.exporter.tracing.errors import NeedsWeightsError

aten = torch.ops.aten

_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_READS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero", "equal", "allclose")
_WRITES = ("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def model_namespaces(module: nn.Module) -> list[dict[str, Any]]:
    """Return the globals of the user's own source files, and of the libraries that the model's classes come from."""
    classes = {cls for layer in module.modules() for cls in type(layer).__mro__}
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    hooks = [table for layer in module.modules() for table in _torch.forward_hooks(layer).values()]
    tables: list[Any] = [*map(vars, (*classes, *module.modules())), *hooks]
    methods = (method for table in tables for method in table.values() if type(method) is types.FunctionType)
    found = [(method.__code__.co_filename, method.__globals__) for method in methods]
    for name, source in list(sys.modules.items()):
        file = vars(source).get("__file__") if inspect.ismodule(source) else None
        if isinstance(file, str) and (name.partition(".")[0] in packages or "-packages" not in file):
            found.append((file, vars(source)))
    return list({id(namespace): namespace for file, namespace in found if diagnostics.is_model_code(file)}.values())


def symbolic_builtins(module: nn.Module, *names: str) -> contextlib.AbstractContextManager[None]:
    """Shadow "len" or "int" in the model's source files. Python's own can return nothing but a plain number.

    Workaround for torch>=2.11 (builtin_len)
    """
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
    """Replaces two functions that need a size as a plain number with equivalents that do not.

    Workaround for torch>=2.11 (istft_length)
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.istft:  # for its `length`
            return _torch.decomposed_istft(*args, **kwargs)
        if func is nn.functional.batch_norm and not kwargs["training"]:  # to test whether the input is empty
            x, mean, variance = args
            options = (kwargs["weight"], kwargs["bias"], mean, variance, kwargs["momentum"], kwargs["eps"])
            return aten._native_batch_norm_legit_no_training(x, *options)[0]
        return func(*args, **kwargs)


class KnownValues(TorchFunctionMode):
    """Lets Python read what follows from the model's own tensors alone, which is the same for all inputs.

    A trace has fake tensors in their place. Each is followed with a function that would compute its real value.

    Workaround for torch>=2.11 (branch_on_buffer)
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module, self._real = module, self._state(module)
        self._undo = contextlib.ExitStack()
        self._known: dict[int, tuple[Tensor, Callable[[], Any]]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Be in force, for the tensors that the trace has put into the model."""
        for name, tensor in self._state(self._module).items():
            self._follow(tensor, functools.partial(self._real.get, name, tensor))
        with self._undo, self:
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        traced = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _TRACED)]
        known = {id(leaf): self._known[id(leaf)][1] for leaf in traced if id(leaf) in self._known}
        is_write = name.endswith("_") != name.endswith("__") or name in _WRITES
        if (is_write and args and id(args[0]) in known) or id(kwargs.get("out")) in known:
            self._known.clear()  # since its views would have to follow
            return func(*args, **kwargs)
        if not known or not all(id(leaf) in known for leaf in traced) or "rand" in name:
            return func(*args, **kwargs)

        @functools.cache
        def compute() -> Any:
            real_args, real_kwargs = tree_map_only(Tensor, lambda tensor: known[id(tensor)](), (args, kwargs))
            if any(_torch.is_fake(leaf) for leaf in tree_leaves((real_args, real_kwargs))):
                raise NeedsWeightsError("The model branches on a weight, so it was traced no further.")
            return func(*real_args, **real_kwargs)

        if name in _READS:
            with without_modes():
                return compute()
        if isinstance(result := func(*args, **kwargs), Tensor) and id(result) not in known:
            self._follow(result, compute)
        return result

    def _follow(self, tensor: Tensor, compute: Callable[[], Any]) -> None:
        self._known[id(tensor)] = (tensor, compute)
        if _torch.is_fake(tensor):  # whose own `tolist` reads one element at a time, and passes no mode
            vars(tensor)["tolist"] = functools.partial(self.__torch_function__, Tensor.tolist, (), (tensor,))
            self._undo.callback(vars(tensor).pop, "tolist", None)

    @staticmethod
    def _state(module: nn.Module) -> dict[str, Tensor]:
        return {
            f"{path}.{name}": value
            for path, layer in module.named_modules()
            for name, value in (vars(layer) | layer._parameters | layer._buffers).items()
            if isinstance(value, Tensor)
        }


def frozen_fake_quantizers(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Make each fake quantizer whose observer is off a plain quantization, where it would branch on its buffers.

    Workaround for torch>=2.11 (fake_quantizer)
    """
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
