"""Operators that the stock ONNX exporter or ONNX Runtime gets wrong or lacks, written in those that they get right."""

from lightning_forge.exporter.formats.onnx.operators import floats, indexing, integers, layers
from lightning_forge.exporter.formats.onnx.operators.registry import decomposition_table

__all__ = ["decomposition_table", "floats", "indexing", "integers", "layers"]
