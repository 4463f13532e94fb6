"""Reading a checkpoint's weights one tensor, or one slice of a tensor, at a time."""

from lightning_forge.common.weights.keys import match_keys
from lightning_forge.common.weights.opening import open_weights
from lightning_forge.common.weights.source import WeightsError, WeightSource

__all__ = ["WeightSource", "WeightsError", "match_keys", "open_weights"]
