"""ONNX files."""

import dataclasses

from lightning_forge.common.names import listing
from lightning_forge.exporter import notes
from lightning_forge.exporter.formats.base import Artifact
from lightning_forge.exporter.formats.onnx import operators, program, storage, translation
from lightning_forge.exporter.formats.onnx.divergence import first_divergence
from lightning_forge.exporter.formats.onnx.inspection import inspect
from lightning_forge.exporter.runtimes.onnx_runtime import device_problem, installed_wheels, load
from lightning_forge.exporter.torchscript import to_onnx
from lightning_forge.exporter.tracing import torch_export
from lightning_forge.exporter.tracing.base import OnnxProgram, Traced
from lightning_forge.exporter.tracing.constraints import ShapeConstraint

__all__ = ["TRACERS", "convert", "device_problem", "first_divergence", "inspect", "installed_wheels", "load", "write"]

TRACERS = (torch_export.NON_STRICT, torch_export.STRICT, to_onnx.tracer(operators.FOR_TORCHSCRIPT))


def convert(traced: Traced) -> Traced:
    """Translate a `torch.export` program. The TorchScript-based exporter has done that itself."""
    if isinstance(source := traced.program, torch_export.Program):
        with source.copied() as exported:
            translated = OnnxProgram(translation.translate(exported, traced.request), source.outputs)
        traced = dataclasses.replace(
            traced, program=translated, constraints=source.constraints(), output_paths=source.output_paths()
        )
    if unread := program.unread_fields(traced):
        notes.note(f"These inputs are never read, and need not be fed: {listing(unread)}.")
    return traced


def write(converted: Traced, constraints: list[ShapeConstraint], file: str) -> Artifact:
    """Save the model with named inputs, outputs and axes."""
    enforced, model = program.prepare(converted, constraints), converted.program.model
    sha256, data = storage.save(model, file)
    return Artifact(tuple(enforced), model.opset_imports[""], sha256, data)
