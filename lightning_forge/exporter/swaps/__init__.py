"""Replacing fused layers, for the length of an export, by plain PyTorch that shares their weights."""

from lightning_forge.exporter.swaps.apply import Swap, inexact_paths, portable_layers, swapped
from lightning_forge.exporter.swaps.bisect import find_wrong_swaps
from lightning_forge.exporter.swaps.peft import merged_adapters
from lightning_forge.exporter.swaps.registry import Swaps, check_swaps, register_swap, tf32_layers

__all__ = [
    "Swap",
    "Swaps",
    "check_swaps",
    "find_wrong_swaps",
    "inexact_paths",
    "merged_adapters",
    "portable_layers",
    "register_swap",
    "swapped",
    "tf32_layers",
]
