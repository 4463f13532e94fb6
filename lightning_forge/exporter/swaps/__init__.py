"""Replacing fused layers, for the length of an export, by plain PyTorch that shares their weights."""

from lightning_forge.exporter.swaps.blame import find_wrong_swaps
from lightning_forge.exporter.swaps.engine import Swap, portable_layers
from lightning_forge.exporter.swaps.rules import Swaps, check_swaps, register_swap

__all__ = ["Swap", "Swaps", "check_swaps", "find_wrong_swaps", "portable_layers", "register_swap"]
