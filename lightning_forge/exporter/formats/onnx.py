"""ONNX: translating a traced program."""

import traceback

import onnxscript
import torch
from onnxscript import ir
from torch import fx

from lightning_forge.errors import ExportError
from lightning_forge.exporter import conditions, diagnosis, internals
from lightning_forge.exporter.formats import Choose, Job, Written, onnx_file, onnx_graph
from lightning_forge.exporter.formats.onnx_attention import adapt_attention
from lightning_forge.exporter.formats.onnx_file import inspect
from lightning_forge.exporter.formats.onnx_runtime import device_problem, load
from lightning_forge.exporter.formats.program import Trace, traced

__all__ = ["TIED_TO_DEVICE", "device_problem", "inspect", "load", "rehearse", "write"]

TIED_TO_DEVICE = False


def write(job: Job, file: str, choose: Choose) -> Written:
    """Trace and translate the model, and save it with named inputs, outputs and axes."""
    with traced(job, flat=True) as trace:
        model = _translate(trace, optimize=True)
        found = trace.limits()
    limits = conditions.essential(choose(found))
    onnx_graph.prepare(model, job, limits, trace.outputs)
    sha256, data = onnx_file.save(model, file)
    return Written(tuple(limit.text for limit in limits), model.opset_imports[""], sha256, data)


def rehearse(job: Job) -> list[str]:
    """Trace and translate the model."""
    with traced(job, flat=True) as trace:
        _translate(trace, optimize=False)
        trace.limits()
    return []


def _translate(trace: Trace, *, optimize: bool) -> ir.Model:
    target, opset = trace.job.interface.target, trace.job.settings.opset
    if trace.pinned() is not None:
        trace.limits()
    for module in trace.program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            adapt_attention(module)
    try:
        with internals.one_onnx_registry():
            translated = torch.onnx.export(trace.program, opset_version=opset, optimize=optimize, verbose=False)
    except Exception as error:
        advice = "Replace that layer with `swaps=`, or export to .pt2" + (", or leave `opset` out" if opset else "")
        raise ExportError(
            f"{target} cannot be translated to ONNX{diagnosis.at(_origin(error))}: "
            f"{diagnosis.summary(error)}. {advice}."
        ) from error
    assert translated is not None
    model: ir.Model = translated.model
    if opset is not None and (written := model.opset_imports[""]) != opset:
        raise ExportError(
            f"`opset={opset}` cannot be honoured: {target} has operators that onnxscript {onnxscript.__version__} "
            f"cannot convert to it. Use `opset={written}`, or leave it out."
        )
    return model


def _origin(error: BaseException) -> tuple[diagnosis.Place, ...]:
    """The model's lines behind the node that the translator had in hand."""
    for cause in diagnosis.causes(error)[::-1]:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            for node in (each for each in frame.f_locals.values() if isinstance(each, fx.Node)):
                if places := diagnosis.in_trace(node.stack_trace or ""):
                    return places
    return ()
