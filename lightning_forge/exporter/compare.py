"""How far a file's output is from the model's."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
TF32_TOLERANCE = TOLERANCES[torch.float16]  # both keep 10 bits of the mantissa

MASK_FILL = 1e4  # masks are filled with values at least this large
_CHUNK = 1 << 18
_SAMPLE = 1 << 16
# ONNX Runtime approximates the logistic function to within this, however small its value.
_LOGISTIC_ERROR = 2.4e-7


def is_inexact(tensor: Tensor) -> bool:
    """Whether `tensor` holds floats or complex numbers."""
    return tensor.is_floating_point() or tensor.is_complex()


def scale_of(expected: Tensor) -> float:
    """Return the magnitude that errors are measured against: the peak, unless a few huge values dwarf the rest."""
    flat = _real(expected).flatten()
    sample = flat if flat.numel() <= _SAMPLE else flat[torch.arange(_SAMPLE) * 2_654_435_761 % flat.numel()]
    magnitudes = torch.cat([sample, *(_extremes(part) for part in flat.split(_CHUNK))]).double().abs()
    magnitudes = magnitudes[magnitudes.isfinite() & (magnitudes > 0)]
    ordinary, huge = magnitudes[magnitudes < MASK_FILL], magnitudes[magnitudes >= MASK_FILL]
    if len(ordinary) and len(huge) and huge.min() > 10 * ordinary.max():
        magnitudes = ordinary
    if not len(magnitudes):
        return 0.0
    return min(magnitudes.max().item(), max(1.0, 30 * magnitudes.median().item()))


def error_of(expected: Tensor, actual: Tensor, scale: float | None = None) -> float:
    """Return the largest error relative to `scale`, or to the element where that is larger. NaN is infinitely wrong.

    For integers and booleans, return the share of elements that differ.
    """
    if not expected.numel():
        return 0.0
    if not is_inexact(expected):
        return float((expected != actual).sum()) / expected.numel()
    scale = (scale_of(expected) if scale is None else scale) or 1.0
    expected, actual = _real(expected).flatten(), _real(actual).flatten()
    floor = _LOGISTIC_ERROR if 1e-5 < scale < 1 and expected.min() >= 0 else 0.0
    lowest = torch.finfo(actual.dtype).min
    worst = 0.0
    for want, got in zip(expected.split(_CHUNK), actual.split(_CHUNK), strict=True):
        wide = torch.promote_types(torch.promote_types(want.dtype, got.dtype), torch.float32)
        want, got = want.to(wide), got.to(wide)
        errors = ((want - got).abs_() - floor).div_(want.abs().clamp_(min=scale))
        if not errors.max() <= 0.5:
            # A mask's fill value is equal when it is infinite in both, or as low as the file's dtype can go.
            errors[(want == got) | ((want <= -1e9) & (got <= lowest))] = 0
        worst = max(worst, errors.nan_to_num_(math.inf, math.inf).max().item())
    return worst


def agree(expected: Mapping[str, Tensor], actual: list[Tensor], tolerance: float) -> bool:
    """Whether two results have the same shapes, NaN in the same places, and other values within `tolerance`."""
    return len(expected) == len(actual) and all(
        want.shape == got.shape and error_of(*without_shared_nan(want, got.cpu())) <= tolerance
        for want, got in zip(expected.values(), actual, strict=True)
    )


def without_shared_nan(expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
    """Return both tensors with zero wherever both hold NaN."""
    if not has_nan({"": expected}):
        return expected, actual
    shared = expected.isnan() & actual.isnan()
    return expected.masked_fill(shared, 0), actual.masked_fill(shared, 0)


def has_nan(outputs: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the outputs that hold a NaN."""
    return [name for name, each in outputs.items() if each.numel() and is_inexact(each) and _real(each).max().isnan()]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _extremes(part: Tensor) -> Tensor:
    return torch.stack([*part.aminmax()]) if part.numel() else part
