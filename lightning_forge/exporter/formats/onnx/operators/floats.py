"""Elementwise functions whose stock translations overflow, cancel, or ignore the sign of zero."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from lightning_forge.exporter.formats.onnx.operators.registry import decomposes

aten = torch.ops.aten


def _as_floats(*values: Any) -> list[Tensor]:
    """Return one or two tensors or numbers as tensors of the float dtype that an operator on them gives."""
    dtype = torch.result_type(values[0], values[-1])
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    return [x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype) for x in values]


@decomposes(aten.log1p.default)
def log1p(x: Tensor) -> Any:
    """`log(1 + x)` loses a small `x`. Scaling by the part of `x` that survived the addition restores it (Kahan)."""
    if x.is_complex():
        return NotImplemented
    (x,) = _as_floats(x)
    total = x + 1
    return torch.where(total == 1, x, total.log() * torch.where(x < 1, x / (total - 1), 1))


@decomposes(aten.expm1.default)
def expm1(x: Tensor) -> Any:
    """`exp(x) - 1` loses a small `x` in the same way."""
    if x.is_complex():
        return NotImplemented
    (x,) = _as_floats(x)
    power = x.exp()
    return torch.where(power == 1, x, (power - 1) * torch.where(x.abs() < 1, x / power.log(), 1))


@decomposes(aten.log_sigmoid.default)
def log_sigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x))` is -inf from about -18 down."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@decomposes(aten.logaddexp.default)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """`log(exp(a) + exp(b))` overflows."""
    return torch.maximum(a, b) + torch.where(a == b, 0, -(a - b).abs()).exp().log1p()


@decomposes(aten.logaddexp2.default)
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    """The same in base 2."""
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


@decomposes(aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    """Only its reciprocal shows that -0.0 is negative."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposes(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Tensor, sign: Any) -> Tensor:
    """Has no translation."""
    x, sign = _as_floats(x, sign)
    return x.abs() * (1 - 2 * signbit(sign).to(x.dtype))


@decomposes(aten.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The stock translation picks the wrong quadrant on the axes."""
    y, x = _as_floats(y, x)
    acute = torch.where(y == 0, 0, (y / x).abs()).atan()
    return copysign(torch.where(signbit(x), math.pi - acute, acute), y)


@decomposes(aten.angle.default)
def angle(z: Tensor) -> Tensor:
    """Inherits the fault of `atan2`."""
    if not z.is_complex():
        return (z < 0).to(_as_floats(z)[0].dtype) * math.pi
    parts = torch.view_as_real(z)
    return atan2(parts[..., 1], parts[..., 0])


@decomposes(aten.hypot.default)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Has no translation."""
    larger, smaller = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    return larger * (1 + torch.where(larger == smaller, 1, smaller / larger).square()).sqrt()


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar)
def remainder(a: Tensor, b: Any) -> Any:
    """`a - floor(a / b) * b` cancels for a large `a`, whereas `fmod` is exact."""
    if not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _as_floats(a, b)
    rest = torch.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@decomposes(aten.floor_divide.default, aten.floor_divide.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def floor_divide(a: Tensor, b: Any, *, rounding_mode: str | None = "floor") -> Any:
    """`floor(a / b)` is one too large where the quotient rounds up to a whole number, as in `1.0 // 0.1`."""
    if rounding_mode != "floor" or not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _as_floats(a, b)
    return torch.where(b == 0, a / b, ((a - remainder(a, b)) / b).round())


@decomposes(aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Any:
    """The stock decomposition is -inf from about -5 down."""
    raise NotImplementedError("`log_ndtr` needs the complementary error function, which ONNX lacks")


def _in_bfloat16(overload: Any, *operands: Any, **options: Any) -> Any:
    """ONNX Runtime's CPU provider has no arithmetic in bfloat16. torch, too, computes in float32 and then rounds."""
    if torch.result_type(*operands[:2]) != torch.bfloat16 or torch.get_default_dtype() == torch.bfloat16:
        return NotImplemented
    wide = [x.bfloat16().float() if isinstance(x, Tensor) and x.ndim else x for x in operands]
    wide = [x.float() if isinstance(x, Tensor) else x for x in wide]
    return overload(*wide, **options).bfloat16()


for _overload in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
    decomposes(_overload)(functools.partial(_in_bfloat16, _overload))
