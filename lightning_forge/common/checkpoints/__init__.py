"""Reading a checkpoint one tensor, or one slice of a tensor, at a time, and loading it into a module."""

from lightning_forge.common.checkpoints.loading import LoadResult, load_weights
from lightning_forge.common.checkpoints.opening import open_weights
from lightning_forge.common.checkpoints.refused import holds_refused
from lightning_forge.common.checkpoints.source import WeightsError, WeightSource

__all__ = ["LoadResult", "WeightSource", "WeightsError", "holds_refused", "load_weights", "open_weights"]
