"""Finding a model's example inputs in the batches that it trains on."""

from lightning_forge.exporter.inputs.capture.infer import Captured, StepError, has_example, needs_batches, observe
from lightning_forge.exporter.inputs.capture.recording import CallRecorder
from lightning_forge.exporter.inputs.capture.sampling import BatchFilter, Sample

__all__ = ["BatchFilter", "CallRecorder", "Captured", "Sample", "StepError", "has_example", "needs_batches", "observe"]
