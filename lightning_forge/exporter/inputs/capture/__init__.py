"""Finding what to export, and with which inputs, in the calls that a run's steps make."""

from lightning_forge.exporter.inputs.capture.infer import StepError, has_example, needs_batches, observe
from lightning_forge.exporter.inputs.capture.samples import Run, Sample, Source

__all__ = ["Run", "Sample", "Source", "StepError", "has_example", "needs_batches", "observe"]
