"""The Export callback. Saved configs may name it as `lightning_forge.callbacks.export.Export`."""

from lightning_forge.callbacks.export.callback import Export

__all__ = ["Export"]
