"""The Export callback. Saved configs may name it as `lightning_forge.callbacks.export.Export`."""

from lightning_forge.callbacks.export.callback import Export
from lightning_forge.callbacks.export.sampling import Sampler

__all__ = ["Export", "Sampler"]
