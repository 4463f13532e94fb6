"""Finding a model's example inputs in the batches that it trains on."""

from lightning_forge.exporter.capture.batches import BatchFilter, Sample
from lightning_forge.exporter.capture.observing import Captured, StepError, has_example, needs_batches, observe
from lightning_forge.exporter.capture.recording import Recording

__all__ = ["BatchFilter", "Captured", "Recording", "Sample", "StepError", "has_example", "needs_batches", "observe"]
