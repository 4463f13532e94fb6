"""Integer arithmetic, which the exporter or ONNX Runtime routes through floats, or lacks.

ONNX Runtime's CPU kernels for `Min`, `Max`, `Clip` and `Sign` also misorder int64 values that differ in bit 31, such as
2**31 and 5, or two timestamps. `Less` and `ArgMax` get them right.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_forge.exporter.formats.onnx.operators.indexing import scan
from lightning_forge.exporter.formats.onnx.operators.registry import DECOMPOSE, decomposes

aten = torch.ops.aten


def _is_integer(*values: Any) -> bool:
    """Whether an operator on these tensors and numbers computes in an integer dtype. None is skipped."""
    dtypes = [torch.result_type(values[0], value) for value in values if value is not None]
    return not any(dtype.is_floating_point or dtype.is_complex or dtype == torch.bool for dtype in dtypes)


def _is_int64(*values: Any) -> bool:
    return _is_integer(*values) and any(isinstance(x, Tensor) and x.dtype == torch.int64 for x in values)


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Tensor, b: Any, *, rounding_mode: str | None) -> Any:
    """The stock translation divides in float32."""
    if rounding_mode is None or not _is_integer(a, b):
        return NotImplemented
    floor = torch.floor_divide(a, b)
    return floor if rounding_mode == "floor" else floor + ((floor < 0) & (floor * b != a)).to(floor.dtype)


@decomposes(aten.mul.Tensor)
def times_size(a: Tensor, b: Any) -> Any:
    """Where the exporter promotes `a`, it picks an overload whose translation takes no dynamic size."""
    return a.long() * b if isinstance(b, torch.SymInt) and a.dtype == torch.bool else NotImplemented


@decomposes(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Any, exponent: Any) -> Any:
    """`Pow` computes in float64. Square and multiply, for six bits: more overflow any base but 0, 1 and -1."""
    if not _is_integer(base, exponent):
        return NotImplemented
    dtype = torch.result_type(base, exponent)
    base = base.to(dtype) if isinstance(base, Tensor) else torch.scalar_tensor(base, dtype=dtype)
    if isinstance(exponent, int) and exponent < 64:
        return functools.reduce(torch.mul, [base] * exponent, torch.ones_like(base))
    exponent = exponent if isinstance(exponent, Tensor) else torch.scalar_tensor(exponent, dtype=dtype)
    result, square = torch.ones_like(base), base
    for bit in range(6):
        result, square = torch.where(exponent // 2**bit % 2 == 1, result * square, result), square * square
    return torch.where(((exponent < 0) | (exponent > 63)) & (base.abs() != 1), 0, result)


@decomposes(aten.maximum.default, aten.max.other, aten.clamp_min.default, aten.clamp_min.Tensor)
def maximum(a: Tensor, b: Any) -> Any:
    """Avoids `Max`."""
    return torch.where(a < b, b, a) if _is_int64(a, b) else NotImplemented


@decomposes(aten.minimum.default, aten.min.other, aten.clamp_max.default, aten.clamp_max.Tensor)
def minimum(a: Tensor, b: Any) -> Any:
    """Avoids `Min`."""
    return torch.where(a > b, b, a) if _is_int64(a, b) else NotImplemented


@decomposes(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """Avoids `Clip`."""
    if not _is_int64(x, min, max):
        return NotImplemented
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


@decomposes(aten.hardtanh.default)
def hardtanh(x: Tensor, min_val: Any = -1, max_val: Any = 1) -> Any:
    """Avoids `Clip`."""
    return clamp(x, int(min_val), int(max_val)) if _is_int64(x) else NotImplemented


decomposes(aten.relu.default)(functools.partial(maximum, b=0))
decomposes(aten.relu6.default)(functools.partial(clamp, min=0, max=6))


@decomposes(aten.sign.default)
def sign(x: Tensor) -> Any:
    """Avoids `Sign`."""
    return (x > 0).long() - (x < 0).long() if _is_int64(x) else NotImplemented


def _extreme_and_index(find: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Avoids `ReduceMax` and `ReduceMin`."""
    if not (_is_int64(x) and x.ndim):
        return NotImplemented
    index = find(x, dim, keepdim=True)
    return tuple(part if keepdim else part.squeeze(dim) for part in (x.gather(dim, index), index))


def _extreme(find: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if not (_is_int64(x) and x.ndim):
        return NotImplemented
    for axis in sorted((axis % x.ndim for axis in dim or range(x.ndim)), reverse=True):
        x, _ = _extreme_and_index(find, x, axis, keepdim)
    return x


decomposes(aten.max.dim)(functools.partial(_extreme_and_index, torch.argmax))
decomposes(aten.min.dim)(functools.partial(_extreme_and_index, torch.argmin))
decomposes(aten.max.default, aten.amax.default)(functools.partial(_extreme, torch.argmax))
decomposes(aten.min.default, aten.amin.default)(functools.partial(_extreme, torch.argmin))


@decomposes(aten.sum.default, aten.sum.dim_IntList)
def total(x: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """`ReduceSum` adds in float64, which is exact for each half of an int64."""
    if not _is_int64(x) or dtype not in (None, torch.int64):
        return NotImplemented
    overload = aten.sum.dim_IntList if args or kwargs else aten.sum.default
    low = x % 2**26
    return overload((x - low) // 2**26, *args, **kwargs) * 2**26 + overload(low, *args, **kwargs)


@decomposes(aten.prod.default, aten.prod.dim_int)
def product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """`ReduceProd` multiplies in float64."""
    if not (_is_int64(x) and x.ndim) or dtype not in (None, torch.int64):
        return NotImplemented
    x = x.reshape(-1) if dim is None else x.movedim(dim, -1)
    result = scan(torch.mul, torch.cat([x.new_ones(*x.shape[:-1], 1), x], -1), -1)[..., -1]
    return result.unsqueeze(dim) if keepdim and dim is not None else result


@decomposes(aten.einsum.default)
def einsum(equation: str, tensors: Sequence[Tensor], **options: Any) -> Any:
    """`Einsum` sums as `ReduceSum` does."""
    return DECOMPOSE if _is_integer(*tensors) else NotImplemented


@decomposes(aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default)
def rounded(x: Tensor) -> Any:
    """ONNX rounds floats alone."""
    return x.clone() if _is_integer(x) else NotImplemented


@decomposes(aten.isnan.default, aten.isinf.default)
def is_special(x: Tensor) -> Any:
    """ONNX tests floats alone."""
    return torch.zeros_like(x, dtype=torch.bool) if _is_integer(x) else NotImplemented
