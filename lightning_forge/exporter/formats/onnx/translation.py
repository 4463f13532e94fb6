"""Translating a `torch.export` program into an ONNX model."""

import operator
import traceback

import torch
from onnxscript import ir
from torch import fx
from torch.export import ExportedProgram

from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch, diagnostics
from lightning_forge.exporter.formats.onnx import decoding, operators, optimizer, sizes
from lightning_forge.exporter.tracing import torch_export
from lightning_forge.exporter.tracing.base import TraceRequest


def translate(program: ExportedProgram, request: TraceRequest) -> ir.Model:
    """Return the optimized model, or raise `ExportError` with the model's line. This modifies `program`."""
    target, opset = request.interface.target, request.settings.opset
    is_tuned = request.settings.generate or request.settings.optimize
    try:
        model = to_onnx(program, opset, own_attention=is_tuned).model
        if not request.fake:
            optimizer.optimize(model)
        if is_tuned:
            decoding.expose_norms(model)
    except Exception as error:
        advice = "Replace that layer with `swaps=`, or export to .pt2" + (", or leave `opset` out" if opset else "")
        raise ExportError(
            f"{target} cannot be translated to ONNX{diagnostics.at(_origin(error))}: "
            f"{diagnostics.summary(error)}. {advice}."
        ) from error
    if opset is not None and (written := model.opset_imports[""]) != opset:
        raise ExportError(
            f"`opset={opset}` cannot be honoured: {target} has operators that onnxscript cannot convert to it. "
            f"Use `opset={written}`, or leave it out."
        )
    return model


def to_onnx(
    program: ExportedProgram, opset: int | None = None, *, own_attention: bool = False
) -> torch.onnx.ONNXProgram:
    """Run torch's ONNX exporter with our decompositions, and without its optimizer. This modifies `program`."""
    for module in torch_export.graphs_of(program):
        for node in module.graph.find_nodes(op="call_function", target=torch.sym_sqrt):  # which has no translation
            node.target, node.args = operator.pow, (node.args[0], 0.5)
        module.recompile()
    if own_attention:
        decoding.share_heads(program.graph_module)
    table = decoding.decomposition_table if own_attention else operators.decomposition_table
    with _torch.one_onnx_registry(), _torch.onnx_decompositions(table):
        translated = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
    assert translated is not None
    _restore_doubles(translated.model.graph)
    sizes.compute_in_float64(translated.model.graph)
    return translated


def _restore_doubles(graph: ir.Graph) -> None:
    """The exporter rounds a Python float to float32, even if it casts it to float64 next. Put the number back.

    Workaround for torch>=2.11 (double_constant)
    """
    for cast in [node for node in graph.all_nodes() if node.op_type in ("Cast", "CastLike")]:
        source, operand = cast.meta.get("node"), cast.inputs[0]
        if source is None or getattr(source.meta.get("val"), "dtype", None) != torch.float64 or operand is None:
            continue
        constant = ir.convenience.get_const_tensor(operand)
        if constant is not None and constant.dtype == ir.DataType.FLOAT and constant.shape.rank() == 0:
            floats = (value for value in (*source.args, *source.kwargs.values()) if isinstance(value, float))
            rounded = {torch.tensor(value, dtype=torch.float32).item(): value for value in floats}
            if (value := rounded.get(constant.numpy().item())) is not None:
                cast.prepend(exact := ir.node("Constant", [], {"value": ir.tensor(value, ir.DataType.DOUBLE)}))
                cast.replace_input_with(0, exact.outputs[0])


def _origin(error: BaseException) -> tuple[diagnostics.SourceLocation, ...]:
    """The model's lines behind the node that the translator had in hand."""
    for cause in diagnostics.causes(error)[::-1]:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            for node in (value for value in frame.f_locals.values() if isinstance(value, fx.Node)):
                if locations := diagnostics.in_trace(node.stack_trace or ""):
                    return locations
    return ()
