"""Every private API of torch and Lightning that the exporter uses, each with its reason."""

import contextlib
import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_forge.exporter import diagnosis

__all__ = ["TorchDispatchMode"]

_RECURRENT_OPS = (torch.ops.aten.lstm.input, torch.ops.aten.gru.input)
# The files between a Python `if` on a traced size and the guard that it adds.
_SYMBOLIC = tuple(
    os.path.join(os.path.dirname(torch.__file__), *name.split("/"))
    for name in ("__init__.py", "fx/experimental/sym", "fx/experimental/recording.py")
)


def writes(tensor: Tensor) -> int:
    """Return how often `tensor` has been written to in place."""
    return 0 if tensor.is_inference() else tensor._version


def detach_from_trainer(module: nn.Module) -> None:
    """Make `self.log` do nothing and `self.trainer` not raise, and drop the hooks that TorchScript refuses."""
    if hasattr(type(module), "_jit_is_scripting"):  # a LightningModule
        vars(module).update(_jit_is_scripting=True, log=_ignore, log_dict=_ignore)
    module._backward_hooks.clear()
    module._backward_pre_hooks.clear()


def is_fake(tensor: Tensor) -> bool:
    """Whether `tensor` was made in a `fake_mode`."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def fake_mode() -> Any:
    """Return a mode in which tensors have a shape, a dtype and a device, but no data."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


@contextlib.contextmanager
def masks_taken_as_given() -> Iterator[None]:
    """Stop `nn.Transformer` from reading a mask's values to see whether it is causal. It then applies the mask."""

    def detect(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True

    with mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", detect):
        yield


@contextlib.contextmanager
def any_size() -> Iterator[None]:
    """Trace free axes without ruling out size 1, and recurrent layers without unrolling them."""
    from torch._decomp import decomposition_table
    from torch.fx.experimental import _config

    key = torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        stack.enter_context(mock.patch.object(torch.jit, "isinstance", isinstance))
        for op in _RECURRENT_OPS:
            # The op stays whole in the graph, so its kernel is asked only for shapes. The stock one loops over the
            # steps, which pins the length, and the dispatcher caches whichever kernel it saw first.
            stack.callback(op._dispatch_cache.clear)
            kernel = _shapes_only(op, op.py_kernels[key])
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
            stack.callback(decomposition_table.__setitem__, op, decomposition_table[op])
            decomposition_table[op] = kernel
            op._dispatch_cache.clear()
        yield


@dataclasses.dataclass(frozen=True)
class Guard:
    """A condition on sizes that a trace assumed. It `is_branch` if the model's own Python code asked for it."""

    condition: Any
    places: tuple[diagnosis.Place, ...]
    is_branch: bool

    def fixes(self, symbol: Any) -> bool:
        """Whether the condition leaves its one symbol a single value."""
        sides = self.condition.args
        return bool(self.condition.is_Equality and (sides[0] - sides[1]).is_polynomial(symbol))


def record_guards(traced: Iterable[Tensor]) -> list[Guard]:
    """Return a list that grows by each condition that is put on the free axes of these tensors from now on."""
    guards: list[Guard] = []

    class Recording(list[Any]):
        def append(self, guard: Any) -> None:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            asker = next(frame for frame in frames if not frame.f_code.co_filename.startswith(_SYMBOLIC))
            is_branch = diagnosis.is_model_code(asker.f_code.co_filename) and not diagnosis.is_generated(asker)
            # When a program is transformed, the node in hand remembers its line.
            places = diagnosis.here() or diagnosis.in_trace(fx_traceback.get_current_meta().get("stack_trace") or "")
            guards.append(Guard(guard.expr, places, is_branch))
            super().append(guard)

    sizes: list[Any] = [size for tensor in traced for size in tensor.shape]
    for size in [size for size in sizes if isinstance(size, torch.SymInt)][:1]:
        size.node.shape_env.guards = Recording(size.node.shape_env.guards)
    return guards


def as_size(value: Tensor, most: int) -> Any:
    """Return the traced `value` as a size from 1 to `most`."""
    size = value.item()
    torch._check(size >= 1)
    torch._check(size <= most)
    return size


def symbol(size: Any) -> Any:
    """Return the symbol that a traced size began as."""
    return size.node._expr


def as_python(expression: Any) -> tuple[str, dict[str, Any]]:
    """Return a condition on sizes as Python source, with the functions that it uses."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression), dict(SYMPY_INTERP)


@contextlib.contextmanager
def one_onnx_registry() -> Iterator[None]:
    """Reuse the table of ONNX translations. Building it parses 500 functions, which is most of a small export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = ONNXRegistry.from_torchlib
    with mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(functools.partial(_built_once, build))):
        yield


@functools.cache
def _built_once(build: Callable[..., Any], **options: Any) -> Any:
    return build(**options)


def forget_conditions(program: ExportedProgram) -> None:
    """Make a `.pt2` program check nothing about its inputs but equal and fixed sizes."""
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    program._guards_code = []
    for each in program.range_constraints:
        if all(str(symbol).startswith("s") for symbol in each.free_symbols):  # `u` is for sizes that depend on values
            program.range_constraints[each] = ValueRanges(0, int_oo)


def reads_input_values(tensor: Tensor) -> tuple[bool, bool]:
    """While `torch.jit.trace` runs: whether `tensor` depends on an input's values, and whether on any size."""
    pending, seen, sized = [torch._C._get_value_trace(tensor)], set(), False  # type: ignore[attr-defined]
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        kind = value.node().kind()
        if kind == "prim::Param":
            return True, sized
        if kind in ("aten::size", "aten::numel"):
            sized = True
        elif kind not in ("prim::TracedAttr", "prim::GetAttr"):
            pending.extend(value.node().inputs())
    return False, sized


def is_data_dependent(error: BaseException) -> bool:
    """Whether tracing raised `error` because Python code asked for a tensor's value."""
    names = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")
    return type(error).__name__ in names or ".numpy() is not supported" in str(error)


def _shapes_only(op: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(sequence: Tensor, state: Any, weights: Any, *options: Any) -> Any:
        states = state if op is torch.ops.aten.lstm.input else [state]
        if type(sequence) is Tensor:  # real data, in another thread
            return stock(sequence, state, weights, *options)
        directions = 2 if options[4] else 1
        steps = sequence.new_empty(*sequence.shape[:2], directions * states[0].shape[2])
        if options[5]:  # `batch_first` gives a transposed view
            steps = steps.transpose(0, 1).contiguous().transpose(0, 1)
        return steps, *(each.new_empty(each.shape) for each in states)

    return kernel


def _ignore(*args: object, **kwargs: object) -> None:
    pass
