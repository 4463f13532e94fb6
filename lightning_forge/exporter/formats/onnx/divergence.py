"""Finding the first operator at which ONNX Runtime departs from PyTorch."""

import contextlib
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, fx

from lightning_forge.exporter import compare, devices, diagnostics
from lightning_forge.exporter.formats.onnx import translation
from lightning_forge.exporter.model.interface import Tensors, copy_to
from lightning_forge.exporter.runtimes import onnx_runtime
from lightning_forge.exporter.tracing import torch_export
from lightning_forge.exporter.tracing.base import TraceRequest


def first_divergence(request: TraceRequest, tensors: Tensors, tolerance: float) -> str | None:
    """Return the first operator whose result is off by more than `tolerance`, with the model's line, or None.

    This traces again, and holds every intermediate result of one call. It raises whatever tracing or running raises.
    """
    with torch_export.NON_STRICT.trace(request).program.copied() as exported:
        translated = translation.to_onnx(exported, request.settings.opset)
    graph, program, dtype = translated.model.graph, translated.exported_program, request.settings.file_dtype
    assert program is not None
    # The exporter names each value after the node that it comes from.
    nodes = {node.name: node for node in program.graph.nodes if isinstance(node.meta.get("val"), Tensor)}
    graph.outputs[:] = [value for node in graph for value in node.outputs if value.name in nodes]
    inputs = dict(zip([node.name for node in torch_export.user_inputs(program)], tensors.values(), strict=True))
    with contextlib.closing(
        onnx_runtime.load(ir.to_proto(translated.model).SerializeToString(), devices.CPU)
    ) as session:
        actual = session.run(request.interface, inputs, dtype)

    state = {**program.state_dict, **program.constants}
    given = dict(zip(inputs, copy_to(inputs, devices.CPU, dtype), strict=True))
    arguments = [state.get(str(spec.target), given.get(spec.arg.name)) for spec in program.graph_signature.input_specs]
    interpreter = fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*arguments)
    for name, node in nodes.items():
        if name in actual and not _agree(interpreter.env[node], actual[name], tolerance):
            return f"`{node.target}`{diagnostics.at(diagnostics.in_trace(node.stack_trace or ''))}"
    return None


def _agree(expected: Any, actual: Tensor, tolerance: float) -> bool:
    expected = torch.view_as_real(expected.resolve_conj()) if expected.is_complex() else expected
    if expected.shape == actual.shape and expected.is_floating_point():
        expected, actual = compare.without_shared_nan(expected, actual)
    return compare.agree({"": expected}, [actual], tolerance)
