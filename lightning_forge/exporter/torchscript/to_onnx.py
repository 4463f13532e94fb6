"""The TorchScript-based ONNX exporter, for models that `torch.export` cannot trace.

It runs the paths that libraries keep for `torch.jit.is_tracing()` and `torch.onnx.is_in_onnx_export()`, and it can
export quantized modules.
"""

import dataclasses
import functools
import io
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript import ir
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common import trees
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.model.interface import Tensors, copy_to
from lightning_forge.exporter.runtimes.onnx_runtime import OnnxSession, load
from lightning_forge.exporter.torchscript import _torch
from lightning_forge.exporter.torchscript.watcher import ON_VALUES, Watcher
from lightning_forge.exporter.tracing.base import OnnxProgram, Traced, Tracer, TraceRequest, check_skipped_assertions
from lightning_forge.exporter.tracing.constraints import ShapeConstraint
from lightning_forge.exporter.tracing.errors import NeedsWeightsError, ValueBranchError

# This exporter takes no decompositions, so these are called in the place of torch's functions of the same names.
Corrections = Mapping[str, Callable[..., Any]]

_log = logging.getLogger(__name__)


def tracer(corrections: Corrections) -> Tracer:
    """Return the tracer."""
    return Tracer("torch.onnx.export (TorchScript)", functools.partial(_export, corrections))


def _export(corrections: Corrections, request: TraceRequest, *, lenient: bool = False) -> Traced:
    if request.fake:
        raise NeedsWeightsError("The TorchScript-based ONNX exporter was not tried, which needs the weights.")
    names = [f"input.{name}" for name in request.interface.names]
    tensors = copy_to(request.tensors, devices.CPU, request.settings.file_dtype)
    dynamic_axes: dict[str, dict[int, str]] = {}
    for (name, axis), label in request.axes.names.items():
        dynamic_axes.setdefault(f"input.{name}", {})[axis] = label
    with request.portable(devices.CPU) as (module, swaps), _torch.no_onnx_log():
        flat, file = _Flat(request, module, corrections, lenient), io.BytesIO()
        options: dict[str, Any] = {
            "input_names": names,
            "dynamic_axes": dynamic_axes,
            "opset_version": request.settings.opset,
        }
        try:
            torch.onnx.export(flat, tuple(tensors), file, dynamo=False, **options)  # type: ignore[arg-type]
        except ExportError as error:
            if lenient or not isinstance(error, ValueBranchError) or not flat.watcher.reads_integers:
                raise
            _log.debug("Exporting again, with conditions on integer inputs.", exc_info=True)
            return _export(corrections, request, lenient=True)
        except Exception as error:
            where = diagnostics.at(diagnostics.origin(error))
            raise ExportError(
                f"{request.interface.target} cannot be exported{where}: {diagnostics.summary(error)}."
            ) from error
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    graph, count = model.graph, len(flat.outputs)
    conditions = dict(zip(flat.conditions, graph.outputs[count:], strict=True))
    broken = _Conditions(request, file.getvalue(), list(conditions)) if flat.watcher.branches else None
    del graph.outputs[count:]
    _declare_signature(graph, dict(zip(names, tensors, strict=True)))
    constraints = [
        ShapeConstraint(
            text,
            lines,
            functools.partial(broken.is_broken, text),
            is_branch=text not in flat.watcher.formatted,
            is_unbounded=text.startswith(ON_VALUES),
            condition=text,
        )
        for text, lines in flat.watcher.branches.items()
        if broken is not None
    ]
    check_skipped_assertions(request, flat.watcher.skipped)
    program = OnnxProgram(model, flat.outputs, conditions)
    return Traced(request, program, constraints, swaps, flat.watcher.frozen, output_paths=flat.paths)


class _Flat(nn.Module):
    """The model, from its input tensors to its output tensors, followed by one boolean for each condition on sizes."""

    def __init__(self, request: TraceRequest, module: nn.Module, corrections: Corrections, lenient: bool) -> None:
        super().__init__()
        self.interface, self.corrections, self.training = request.interface, corrections, False
        self.watcher = Watcher(request, self._collect, lenient=lenient)
        self.wrapper = request.interface.wrap(module, self.watcher.watching, lambda result: result)
        self.outputs: list[str] = []
        self.paths: list[trees.Path] = []
        self.conditions: dict[str, Tensor] = {}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _Correcting(self.corrections):
            result = self.wrapper(*self.interface.positional(list(tensors)))
        outputs = self.interface.outputs(result)
        self.outputs, self.paths = list(outputs), [path for path, _ in trees.tensors(trees.plain(result))]
        return (*outputs.values(), *self.conditions.values())

    def _collect(self, condition: Tensor, text: str) -> None:
        self.conditions[text] = self.conditions[text] & condition if text in self.conditions else condition


class _Correcting(TorchFunctionMode):
    def __init__(self, corrections: Corrections) -> None:
        super().__init__()
        self._table = corrections

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        correction = self._table.get(getattr(func, "__name__", "")) if kwargs.keys() <= {"rounding_mode"} else None
        result = NotImplemented if correction is None else correction(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result


def _declare_signature(graph: ir.Graph, inputs: Tensors) -> None:
    """This exporter drops the inputs that are not read, and may declare the example's sizes for an output."""
    kept = {value.name: value for value in graph.inputs}
    graph.inputs.clear()
    for name, tensor in inputs.items():
        example = ir.tensor(tensor)
        graph.inputs.append(kept.get(name) or ir.val(name, example.dtype, list(tensor.shape)))
    for value in graph.outputs:
        if value.shape is not None and not value.is_graph_input() and not value.is_initializer():
            value.shape = ir.Shape([None] * value.shape.rank())


@dataclasses.dataclass
class _Conditions:
    """Finds out which conditions a call breaks, by running the part of the exported graph that computes them."""

    request: TraceRequest
    serialized: bytes
    texts: list[str]
    _results: dict[int, tuple[Tensors, set[str]]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _session(self) -> OnnxSession:
        model = ir.from_proto(onnx.load_from_string(self.serialized))
        del model.graph.outputs[: -len(self.texts)]
        RemoveUnusedNodesPass()(model)
        for value in model.graph.inputs:
            value.name = str(value.name).removeprefix("input.")
        return load(ir.to_proto(model).SerializeToString(), devices.CPU)

    def is_broken(self, text: str, tensors: Tensors) -> bool:
        """Whether a call breaks a condition. One that cannot be computed stays enforced."""
        if id(tensors) not in self._results:
            try:
                holds = self._session.run(self.request.interface, tensors, self.request.settings.file_dtype).values()
                broken = {text for text, value in zip(self.texts, holds, strict=True) if not value}
            except Exception:
                _log.debug("The conditions on sizes could not be computed.", exc_info=True)
                broken = set()
            self._results[id(tensors)] = (tensors, broken)  # which keeps the id from being used again
        return text in self._results[id(tensors)][1]
