"""Every private API of torch and Lightning that the exporter uses, each with its reason.

tests/exporter/test_torch.py fails when one of them changes.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_forge.common import edits
from lightning_forge.common._torch import IS_SCRIPTING, TreeSpec
from lightning_forge.exporter import diagnostics

__all__ = ["TorchDispatchMode"]

_RECURRENT_OPS = (torch.ops.aten.lstm.input, torch.ops.aten.gru.input)
# The files between a Python `if` on a traced size and the guard that it adds.
_SYMBOLIC = tuple(
    os.path.join(os.path.dirname(torch.__file__), *name.split("/"))
    for name in ("__init__.py", "fx/experimental/sym", "fx/experimental/recording.py")
)


def detach_from_trainer(module: nn.Module) -> None:
    """Make `self.log` do nothing and `self.trainer` not raise, and drop the hooks that TorchScript refuses."""
    if hasattr(type(module), IS_SCRIPTING):  # a LightningModule
        vars(module).update({IS_SCRIPTING: True}, log=_ignore, log_dict=_ignore)
    module._backward_hooks.clear()
    module._backward_pre_hooks.clear()


def moves_itself(module: nn.Module) -> bool:
    """Whether a module takes part in `Module.to`, as a torchmetrics `Metric` does to move its states."""
    return type(module)._apply is not nn.Module._apply


def backend_flags_unfrozen() -> Any:
    """Allow assignments to `torch.backends`, which importing torch's test utilities forbids for the whole process."""
    return torch.backends.__allow_nonbracketed_mutation()


def zeros_if_fake(tensor: Tensor) -> Tensor:
    """Return `tensor`, or real zeros like it if it has no data."""
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if is_fake(tensor) else tensor


def is_fake(tensor: Tensor) -> bool:
    """Whether `tensor` was made in a `fake_mode`."""
    return isinstance(tensor, FakeTensor)


def fake_mode() -> Any:
    """Return a mode in which tensors have a shape, a dtype and a device, but no data."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def masks_taken_as_given() -> contextlib.AbstractContextManager[None]:
    """Stop `nn.Transformer` from reading a mask's values to see whether it is causal. It then applies the mask.

    The public `is_causal=` would have to be passed by the model's own code.

    Workaround for torch>=2.11 (transformer_mask): https://github.com/pytorch/pytorch/issues/134616
    """

    def detect(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True

    return edits.assigned(torch.nn.modules.transformer, "_detect_is_causal_mask", detect)


@contextlib.contextmanager
def any_size() -> Iterator[None]:
    """Trace dynamic axes without ruling out size 1, and recurrent layers without unrolling them.

    torch's ONNX exporter sets the same flag, in torch/onnx/_internal/exporter/_core.py. `torch.export` has no setting
    for either.

    Workaround for torch>=2.11 (recurrent_length): https://github.com/pytorch/pytorch/issues/115092
    """
    from torch._decomp import decomposition_table
    from torch.fx.experimental import _config

    key = torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        stack.enter_context(edits.applied([(vars(torch.jit), "isinstance", isinstance)]))
        for op in _RECURRENT_OPS:
            # The op stays whole in the graph, so its kernel is asked only for shapes. The stock one loops over the
            # steps, which pins the length, and the dispatcher caches whichever kernel it saw first.
            stack.callback(op._dispatch_cache.clear)
            kernel = _shapes_only(op, op.py_kernels[key])
            tables: list[Any] = [(op.py_kernels, key, kernel), (decomposition_table, op, kernel)]
            stack.enter_context(edits.applied(tables))
            op._dispatch_cache.clear()
        yield


@dataclasses.dataclass(frozen=True)
class SizeGuard:
    """A condition on sizes that a trace assumed. It `is_branch` if the model's own Python code asked for it.

    It `is_implied` if it followed from what the trace had assumed before.
    """

    condition: Any
    locations: tuple[diagnostics.SourceLocation, ...]
    is_branch: bool
    is_implied: bool = False

    def fixes(self, symbol: Any) -> bool:
        """Whether the condition leaves its one symbol a single value."""
        sides = self.condition.args
        return bool(self.condition.is_Equality and (sides[0] - sides[1]).is_polynomial(symbol))


class Guards:
    """The conditions that a trace puts on sizes, which `ExportedProgram` holds only as ranges and as Python source.

    They are read from `ShapeEnv.guards` (torch/fx/experimental/symbolic_shapes.py). Its `append` is observed only to
    learn which line asked: a guard that was not seen there counts as the model's own branch, which is the safe side.
    A branch whose outcome follows from an earlier guard adds none, so `evaluate_sym_node` is observed for those.
    """

    def __init__(self) -> None:
        self._environment: Any = None
        self._seen: dict[Any, SizeGuard] = {}
        self._implied: list[SizeGuard] = []

    def follow(self, traced: Iterable[Tensor]) -> None:
        """Take the guards of the trace that these fake tensors belong to."""
        seen = self._seen

        def asked(condition: Any) -> SizeGuard:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
            asker = next(frame for frame in frames if not frame.f_code.co_filename.startswith((*_SYMBOLIC, __file__)))
            is_branch = diagnostics.is_model_code(asker.f_code.co_filename) and not diagnostics.is_generated(asker)
            # When a program is transformed, the node in hand remembers its line.
            remembered = fx_traceback.get_current_meta().get("stack_trace") or ""
            return SizeGuard(condition, diagnostics.here() or diagnostics.in_trace(remembered), is_branch)

        class WatchedGuards(list[Any]):
            def append(self, guard: Any) -> None:
                if (found := asked(guard.expr)).is_branch or guard.expr not in seen:
                    seen[guard.expr] = found
                super().append(guard)

        def evaluate(stock: Callable[..., Any], node: Any, *args: Any, **kwargs: Any) -> Any:
            expression, count = node.expr, len(self._environment.guards)
            result = stock(node, *args, **kwargs)
            is_implied = node.pytype is bool and expression.free_symbols and len(self._environment.guards) == count
            if is_implied and diagnostics.is_model_code(_caller_of_torch()):
                self._implied.append(dataclasses.replace(asked(expression if result else ~expression), is_implied=True))
            return result

        sizes: list[Any] = [size for tensor in traced for size in tensor.shape]
        if environments := [size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)]:
            environment = self._environment = environments[0]
            environment.guards = WatchedGuards(environment.guards)
            environment.evaluate_sym_node = functools.partial(evaluate, environment.evaluate_sym_node)

    def read(self) -> list[SizeGuard]:
        """Return every guard so far."""
        guards = [] if self._environment is None else self._environment.guards
        return [*(self._seen.get(guard.expr) or SizeGuard(guard.expr, (), True) for guard in guards), *self._implied]


def _caller_of_torch() -> str:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(file for file in files if not file.startswith((*_SYMBOLIC, __file__)))


def as_size(value: Tensor, most: int) -> Any:
    """Return the traced `value` as a size from 1 to `most`."""
    size = value.item()
    torch._check(size >= 1)
    torch._check(size <= most)
    return size


def decomposed_istft(*args: Any, **kwargs: Any) -> Any:
    """Return `torch.istft` as torch/_refs/__init__.py computes it, in operators that take traced sizes."""
    return torch._refs.istft(*args, **kwargs)


def symbol(size: Any) -> Any:
    """Return the symbol that a traced size began as."""
    return size.node._expr


def as_python(expression: Any) -> tuple[str, dict[str, Any]]:
    """Return a condition on sizes as Python source, with the functions that it uses."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression), dict(SYMPY_INTERP)


@contextlib.contextmanager
def onnx_decompositions(choose: Callable[[dict[Any, Any], set[Any]], dict[Any, Any]]) -> Iterator[None]:
    """Make `torch.onnx.export` decompose with `choose(all of torch's decompositions, the translated operators)`.

    Decomposing beforehand, which is public, would trace once more, and miss the operators that others decompose into.
    See `decompose_with_registry` in torch/onnx/_internal/exporter/_fx_passes.py.
    """
    from torch.onnx._internal.exporter import _decomp

    name = "create_onnx_friendly_decomposition_table"
    stock, tables = getattr(_decomp, name), []

    def table(translated: set[Any]) -> dict[Any, Any]:
        tables.append(choose(stock(set()), translated))
        return tables[-1]

    with edits.assigned(_decomp, name, table):
        yield
    if not tables:
        raise RuntimeError("this version of torch gives no way to correct its ONNX operators")


def one_onnx_registry() -> contextlib.AbstractContextManager[None]:
    """Reuse the table of ONNX translations. Building it takes 1.4 s, two thirds of a small export.

    See `export_compat` in torch/onnx/_internal/exporter/_compat.py, which builds one for each call.
    """
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    cached = functools.partial(_built_once, ONNXRegistry.from_torchlib, "torchvision" in sys.modules)
    return edits.assigned(ONNXRegistry, "from_torchlib", staticmethod(cached))


@functools.cache
def _built_once(build: Callable[..., Any], with_torchvision: bool, **options: Any) -> Any:
    return build(**options)


def forget_conditions(program: ExportedProgram) -> None:
    """Make a `.pt2` program check nothing about its inputs but equal and fixed sizes.

    Its own checks include every choice that torch made between equivalent kernels. The caller has read them all
    through `Guards`, and puts back those that matter.
    """
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    edits.require(program, "_guards_code")
    program._guards_code = []
    for size in program.range_constraints:
        if all(str(symbol).startswith("s") for symbol in size.free_symbols):  # `u` is for sizes that depend on values
            program.range_constraints[size] = ValueRanges(0, int_oo)


def compile_package(program: ExportedProgram, file: str, checks: str) -> None:
    """Write an AOTInductor package. torch documents this function and the next, but in a private module.

    The C++ statements `checks` run first in each call. torch's own checks of the inputs need an environment variable,
    and leave out dynamic strides. See `generate_input_output_runtime_checks` in _inductor/codegen/cpp_wrapper_cpu.py.

    Workaround for torch>=2.11 (package_strides)
    """
    import torch._inductor
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    stock, inserted = CppWrapperCpu.generate_input_output_runtime_checks, []

    def generate(wrapper: Any) -> None:
        stock(wrapper)  # type: ignore[no-untyped-call]
        inserted.append("__check_inputs_outputs(" in inspect.getsource(sys.modules[CppWrapperCpu.__module__]))
        getattr(wrapper.prefix, "splice_aot", wrapper.prefix.splice)(
            f"static void check_inputs(AtenTensorHandle* inputs) {{\n{checks}\n}}\n"
            "#define __check_inputs_outputs(inputs, outputs) check_inputs(inputs)\n"
        )

    # A path would have to end in a lower-case ".pt2".
    with edits.assigned(CppWrapperCpu, "generate_input_output_runtime_checks", generate), open(file, "w+b") as writer:
        torch._inductor.aoti_compile_and_package(program, package_path=writer)
    if not any(inserted):
        raise RuntimeError("this version of torch gives a package no way to check its inputs")


def load_package(file: str, device: torch.device) -> tuple[Callable[..., Any], TreeSpec]:
    """Return an AOTInductor package, and the structure of its arguments."""
    import torch._inductor
    from torch.utils._pytree import treespec_loads

    with open(file, "rb") as reader:
        model = torch._inductor.aoti_load_package(reader, device_index=-1 if device.index is None else device.index)
    return model, treespec_loads(model.loader.get_call_spec()[0])


def is_data_dependent(error: BaseException) -> bool:
    """Whether tracing raised `error` because Python code asked for a tensor's value."""
    names = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")
    return type(error).__name__ in names or ".numpy() is not supported" in str(error)


def library_of(operator: Any) -> str:
    """Return the module that has defined a custom operator in Python, or else the operator's namespace."""
    definition = torch._library.custom_ops.OPDEFS.get(operator.name())
    return str(operator.namespace if definition is None else definition._init_fn.__module__)


def is_collective(func: Any) -> bool:
    """Whether an operator waits for other ranks."""
    return "c10d" in getattr(func, "namespace", "")


@functools.cache
def written_arguments(func: Any) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each argument that an operator may write to.

    The schemas of batch normalization do not say that it updates its running statistics.
    """
    arguments = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    return tuple(
        (index, argument.name)
        for index, argument in enumerate(arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (argument.name in ("running_mean", "running_var") and "no_training" not in func._schema.name)
    )


def storage_of(tensor: Tensor) -> int | None:
    """Return a key for the memory of a plain, dense tensor, and None for any other."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    return int(tensor.untyped_storage()._cdata)


def forward_hooks(module: nn.Module) -> dict[str, dict[int, Any]]:
    """Return a module's own tables of forward pre-hooks and of forward hooks."""
    return {name: vars(module).get(name, {}) for name in ("_forward_pre_hooks", "_forward_hooks")}


def no_global_hooks() -> contextlib.AbstractContextManager[None]:
    """Take off the forward hooks that are registered for all modules, which profilers and monitors use."""
    tables: list[Any] = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    return edits.applied([(table, key, edits.ABSENT) for table in tables for key in table][::-1])


def _shapes_only(op: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(sequence: Tensor, state: Any, weights: Any, *options: Any) -> Any:
        states = state if op is torch.ops.aten.lstm.input else [state]
        if type(sequence) is Tensor:  # real data, in another thread
            return stock(sequence, state, weights, *options)
        directions = 2 if options[4] else 1
        steps = sequence.new_empty(*sequence.shape[:2], directions * states[0].shape[2])
        if options[5]:  # `batch_first` gives a transposed view
            steps = steps.transpose(0, 1).contiguous().transpose(0, 1)
        return steps, *(part.new_empty(part.shape) for part in states)

    return kernel


def _ignore(*args: object, **kwargs: object) -> None:
    pass
