"""Operators that the stock ONNX exporter or ONNX Runtime gets wrong or lacks, written in those that they get right.

Workaround for onnxscript>=0.7.2 (stock_operators)
"""

from lightning_forge.exporter.formats.onnx.operators import floats, indexing, integers, layers
from lightning_forge.exporter.formats.onnx.operators.registry import Decomposition, decomposition_table

__all__ = ["decomposition_table", "floats", "indexing", "integers", "layers"]

# Those that the TorchScript-based exporter needs too, by the name of torch's function.
FOR_TORCHSCRIPT: dict[str, Decomposition] = {
    "arctan2": floats.atan2,
    "atan2": floats.atan2,
    "div": lambda a, b, rounding_mode=None: integers.divide(a, b, rounding_mode=rounding_mode),
    "expm1": floats.expm1,
    "log1p": floats.log1p,
    "log_sigmoid": floats.log_sigmoid,
    "logaddexp": floats.logaddexp,
}
