"""Tracing with `torch.export`, on which the ONNX and `.pt2` formats both build."""

import contextlib
import copy
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind

from lightning_forge.common import trees
from lightning_forge.common._torch import tree_unflatten
from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch, devices, diagnostics
from lightning_forge.exporter.diagnostics import SourceLocation
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.interface import copy_to
from lightning_forge.exporter.swaps import Swap
from lightning_forge.exporter.tracing import assertions, conditions, packed_rnn, strict_wrapper, workarounds
from lightning_forge.exporter.tracing.base import (
    SIZE_ADVICE,
    Traced,
    Tracer,
    TraceRequest,
    check_skipped_assertions,
)
from lightning_forge.exporter.tracing.constraints import ShapeConstraint
from lightning_forge.exporter.tracing.errors import NeedsWeightsError, ValueBranchError

aten = torch.ops.aten

_FRAME = r'File "(.+?)", line (\d+)'
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Program:
    """What `torch.export` gave.

    Attributes:
        outputs: The names of the flattened outputs.
        guards: Its conditions on sizes, which grow when a copy of the program is transformed.
        skipped: The lines whose assertions on values it does not hold.
        swaps: The layers that were replaced.
    """

    request: TraceRequest
    exported: ExportedProgram
    outputs: list[str]
    guards: _torch.Guards
    skipped: set[str]
    swaps: tuple[Swap, ...]

    @property
    def symbols(self) -> dict[Any, str]:
        """The name of the dynamic axis that each symbol stands for."""
        inputs = dict(zip(self.request.interface.names, user_inputs(self.exported), strict=True))
        sizes = [
            (inputs[name].meta["val"].shape[axis], label) for (name, axis), label in self.request.axes.names.items()
        ]
        return {_torch.symbol(size): label for size, label in sizes if isinstance(size, torch.SymInt)}

    def output_paths(self) -> list[trees.Path]:
        """Return the keys that lead to each output in the result."""
        spec = self.exported.call_spec.out_spec
        return [path for path, _ in trees.tensors(tree_unflatten([torch.empty(0)] * spec.num_leaves, spec))]

    def specialized(self) -> tuple[str, _torch.SizeGuard] | None:
        """Return a dynamic axis that the trace has specialized, with the guard that did it."""
        labels = self.symbols
        for guard in self.guards.read():
            symbols = guard.condition.free_symbols
            if len(symbols) == 1 and symbols <= labels.keys() and guard.fixes(symbol := next(iter(symbols))):
                return labels[symbol], guard
        return None

    def constraints(self) -> list[ShapeConstraint]:
        """Return the conditions so far, or raise `ExportError` if one leaves a dynamic axis with a single size."""
        request = self.request
        sizes = request.axes.sizes(request.tensors)
        if (specialized := self.specialized()) is not None:
            axis, guard = specialized
            raise ExportError(
                f"Tracing fixes the axis `{axis}` of {request.interface.target} at {sizes[axis]}"
                f"{diagnostics.at(guard.locations)}, as a Python loop over it or a conversion to a Python number "
                f"does. {SIZE_ADVICE} Up to torch 2.14, TorchScript (.pt) can keep a loop, with `script=`."
            )
        return conditions.read_constraints(self.guards.read(), self.symbols, request.axes, sizes)

    @contextlib.contextmanager
    def copied(self) -> Iterator[ExportedProgram]:
        """Give a copy to transform, which shares the weights, and torch's settings as they were during the trace."""
        weights = [*self.exported.state_dict.values(), *self.exported.constants.values(), self.exported.example_inputs]
        dtype = self.request.settings.file_dtype
        with _torch.any_size(), precision.default_dtype(dtype), devices.full_precision(), diagnostics.quiet():
            program = copy.deepcopy(self.exported, {id(weight): weight for weight in weights})
            for original, node in zip(self.exported.graph.nodes, program.graph.nodes, strict=True):
                node.name = original.name  # copying renames a node that is named after a builtin, such as `input`
            program.graph_module.recompile()
            yield program


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """Return the nodes of the tensors that the program is called with."""
    placeholders = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in placeholders if spec.kind is InputKind.USER_INPUT]


def graphs_of(program: ExportedProgram) -> list[fx.GraphModule]:
    """Return the program's graph, and those nested in it, such as the branches of a `torch.cond`."""
    return [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]


def _trace(export: Callable[[TraceRequest], Program], request: TraceRequest) -> Traced:
    with _torch.any_size(), diagnostics.quiet():
        try:
            program = export(request)
        except (ExportError, NeedsWeightsError):
            raise
        except Exception as error:
            raise _untraceable(request, error) from error
        _make_portable(program.exported)
        check_skipped_assertions(request, program.skipped)
        return Traced(request, program, program.constraints(), program.swaps)


def _export_non_strict(request: TraceRequest) -> Program:
    """Trace as torch does. Only if that fails, or specializes an axis, trace again with more workarounds."""
    shadowed: tuple[str, ...] = ()
    while True:
        try:
            program = _export_with_workarounds(request, shadowed)
            if (specialized := program.specialized()) is None or not (
                more := _to_shadow(shadowed, specialized[1].locations)
            ):
                return program
        except Exception as error:
            may_help = any(map(_torch.is_data_dependent, diagnostics.causes(error))) or packed_rnn.is_involved(error)
            if not may_help or not (more := _to_shadow(shadowed, diagnostics.origin(error))):
                raise
            _log.debug("Tracing again, with workarounds.", exc_info=True)
        shadowed += more


def _to_shadow(shadowed: tuple[str, ...], obstacle: tuple[SourceLocation, ...]) -> tuple[str, ...]:
    """The next builtin to shadow. `int` is also used as a type, so it is shadowed only when a call is in the way."""
    if not shadowed:
        return ("len",)
    return ("int",) if "int" not in shadowed and any(re.search(r"\bint\(", str(line)) for line in obstacle) else ()


def _export_with_workarounds(request: TraceRequest, shadowed: tuple[str, ...]) -> Program:
    """With any builtins in `shadowed`, the other workarounds are in force too."""
    guards, outputs, skipped = _torch.Guards(), list[str](), set[str]()

    @contextlib.contextmanager
    def watching(inputs: list[torch.Tensor]) -> Iterator[None]:
        guards.follow(inputs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.OnDevice(devices.CPU))
            if shadowed:
                stack.enter_context(workarounds.symbolic_builtins(model, *shadowed))
                stack.enter_context(workarounds.SymbolicOperators())
                stack.enter_context(assertions.PassingAssertions(skipped))
                stack.enter_context(packed_rnn.kept_padded(model))
                stack.enter_context(known.following())
            yield

    def arrange(result: Any) -> Any:
        outputs[:] = request.interface.outputs(result)
        return trees.plain(result)

    with request.portable(devices.CPU) as (model, swaps):
        known = workarounds.KnownValues(model)
        exported = _export(request, request.interface.wrap(model, watching, arrange), strict=False)
    return Program(request, exported, outputs, guards, skipped, swaps)


def _export_strict(request: TraceRequest) -> Program:
    """Trace with Dynamo, which reads the bytecode. An `assert` on values is left out, as in a non-strict trace."""
    with request.portable(devices.CPU) as (model, swaps):
        wrapper, outputs = strict_wrapper.wrap(request, model)
        exported, guards, skipped = _export(request, wrapper, strict=True), _torch.Guards(), set[str]()
    guards.follow(node.meta["val"] for node in user_inputs(exported))
    for module in graphs_of(exported):
        for node in module.graph.find_nodes(op="call_function", target=aten._assert_async.msg):
            stack = [SourceLocation(file, int(line)) for file, line in re.findall(_FRAME, node.stack_trace or "")]
            if assertions.may_be_caught(stack):
                raise ExportError(f"{request.interface.target} catches a failed assertion{diagnostics.at(stack[-1:])}.")
            skipped.update(location.short for location in stack[-1:])
            module.graph.erase_node(node)
        module.recompile()
    return Program(request, exported, outputs, guards, skipped, swaps)


NON_STRICT = Tracer("torch.export", functools.partial(_trace, _export_non_strict))
STRICT = Tracer("torch.export (strict)", functools.partial(_trace, _export_strict))


def _export(request: TraceRequest, wrapper: nn.Module, *, strict: bool) -> ExportedProgram:
    tensors, dynamic = copy_to(request.tensors, devices.CPU, request.settings.file_dtype), request.axes.names
    shapes: Any = ShapesCollection()
    for name, tensor in zip(request.interface.names, tensors, strict=True):
        shapes[tensor] = {axis: Dim.AUTO if (name, axis) in dynamic else Dim.STATIC for axis in range(tensor.ndim)}
    call = request.interface.file_call(tensors)
    return torch.export.export(wrapper, call.args, dict(call.kwargs), dynamic_shapes=shapes, strict=strict)


def _make_portable(program: ExportedProgram) -> None:
    """Make the program compute alike on every device and with every kernel.

    The regions of `torch.autocast("cuda")` are switched off. And a trace drops a `contiguous` that does nothing, but
    another kernel of attention has other strides, so a `view` after it becomes a `reshape`.

    Workaround for torch>=2.11 (view_after_attention)
    """
    for module in graphs_of(program):
        for node in module.graph.nodes:
            if str(node.target) == "wrap_with_autocast" and node.args[0] == "cuda":
                node.update_arg(2, False)
            elif node.target is aten.view.default and _follows_attention(node):
                node.target = aten.reshape.default
        module.recompile()


def _follows_attention(view: fx.Node) -> bool:
    """Whether `view` gets the strides of attention's result, through operators that keep them."""
    pending, seen = view.all_input_nodes[:1], set()
    while pending:
        if (node := pending.pop()).target is aten.scaled_dot_product_attention.default:
            return True
        is_product = node.target in (aten.linear.default, aten.matmul.default, aten.addmm.default)
        if node not in seen and not is_product:
            seen.add(node)
            pending += node.all_input_nodes
    return False


def _untraceable(request: TraceRequest, error: Exception) -> ExportError:
    where = f"{request.interface.target} cannot be traced{diagnostics.at(diagnostics.origin(error))}"
    if any(map(_torch.is_data_dependent, diagnostics.causes(error))):
        return ValueBranchError(
            f"{where}: Python code depends on a tensor's values there, and a trace would keep one outcome for all "
            "inputs. Use `torch.where` or `torch.cond`, leave the line out of a `forward_for_export`, or export "
            "TorchScript (.pt, up to torch 2.14) with `script=` naming that submodule."
        )
    return ExportError(
        f"{where}: {diagnostics.summary(error)}. Rewrite that line with PyTorch operations, replace its layer with "
        "`swaps=`, or leave it out of a `forward_for_export`."
    )
