"""How well a quantized model agrees with the float one on real batches."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lightning_forge.exporter import compare
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.report import TensorSpec

# An error of this share of a quantity's spread is a correlation of about 0.99 with its float value.
ERROR_LIMIT = 0.15
DECISION_LIMIT = 0.02
# With fewer values, a quantity's spread is not known.
FEWEST_VALUES = 8

_MOST_PLAIN_CLASSES = 127  # a longer vector is taken for an embedding, unless one entry stands out
_TIE, _CLEAR_LEAD = 0.01, 0.5  # as shares of the spread


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Of one output.

    Attributes:
        error: The root mean square error of its worst quantity, divided by that quantity's standard deviation.
        changed: The share of the decisions that differ. Each integer is one.
    """

    error: float = 0.0
    changed: float = 0.0


def agreement(
    expected: Sequence[Tensors], actual: Sequence[Tensors], specs: Sequence[TensorSpec]
) -> dict[str, Agreement]:
    """Compare each output over all batches. A batch in which the shapes differ, as a detector's may, is all wrong."""
    found = {}
    for index, (name, spec) in enumerate(zip(expected[0], specs, strict=True)):
        pairs = [(want[name], [*got.values()][index]) for want, got in zip(expected, actual, strict=True)]
        if any(want.shape != got.shape for want, got in pairs):
            found[name] = Agreement(math.inf)
            continue
        free = [axis for axis, size in enumerate(spec.shape) if isinstance(size, str)]
        free += [axis for axis in range(len(spec.shape)) if len({want.shape[axis] for want, _ in pairs}) > 1]
        want, got = (torch.cat([as_rows(part, free or [0]) for part in side]) for side in zip(*pairs, strict=True))
        found[name] = _of_floats(want, got) if compare.is_inexact(want) else Agreement(0, compare.error_of(want, got))
    return found


def misses(found: dict[str, Agreement], tolerance: float | None = None, exempt: Collection[str] = ()) -> list[str]:
    """Describe each output that is beyond `tolerance`, or by default beyond the limits."""
    limits = (ERROR_LIMIT, DECISION_LIMIT) if tolerance is None else (tolerance, tolerance)
    return [
        f"On real batches, `{name}` {problem.format(value)}, and the limit is {limit:.1%}."
        for name, each in found.items()
        for problem, value, limit in (
            ("is off by {:.1%}", each.error, limits[0]),
            ("changes {:.1%} of its decisions", each.changed, limits[1]),
        )
        if name not in exempt and not value <= limit
    ]


def as_rows(tensor: Tensor, free: Collection[int]) -> Tensor:
    """Return `tensor` with the `free` axes joined into the first. Each place on the others is one quantity."""
    tensor, axes = torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor), sorted(set(free))
    return tensor.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)


def _of_floats(want: Tensor, got: Tensor) -> Agreement:
    if not want.numel():
        return Agreement()
    want, got = want.double()[..., None], got.double()[..., None]
    low = want <= -compare.MASK_FILL / 2  # a mask's, if the quantity's other values are far from it
    kept = want.isfinite() & ~(low & (~low).any(0) & (low | (want > -compare.MASK_FILL / 10)).all(0))
    if not got[kept].isfinite().all():
        return Agreement(math.inf)
    has_rows = len(want) >= FEWEST_VALUES

    def mean(values: Tensor, axes: list[int]) -> Tensor:
        return values.where(kept, 0).sum(axes, keepdim=True) / kept.sum(axes, keepdim=True).clamp(min=1)

    everything = list(range(want.ndim))
    errors, deviations = (want - got).square(), (want - mean(want, [0] if has_rows else everything)).square()
    worst = 0.0
    for axis in everything[1:] if has_rows else [want.ndim - 1]:
        others = [other for other in everything if other != axis]
        variance, square = mean(deviations, others), mean(want.square(), others)
        # A share that is nearly always 0 or 1, as that of a rare class is, has no scale of its own.
        distance = mean(torch.minimum(want, 1 - want), others)
        is_rare = (mean((want - 0.5).abs().gt(0.5).double(), others) == 0) & (distance.square() <= variance)
        if is_rare.any():
            floor = variance[is_rare].mean() / 4 or deviations[kept].mean()
            variance = variance.clamp(min=floor).where(is_rare, variance)
        variance = variance.where(variance > 1e-12 * square, square)  # of a constant
        worst = max(worst, (mean(errors, others) / variance.where(variance > 0, 1)).max().sqrt().item())
    lowest = want[kept].min() if kept.any() else 0.0
    return Agreement(worst, _changed(want.where(kept, lowest)[..., 0], got.where(kept, lowest)[..., 0]))


def _changed(want: Tensor, got: Tensor) -> float:
    """The largest share of changes among the ways in which the output may be read: by its peak, or by a threshold."""
    spread, shares = want.std(correction=0), [0.0]
    axes = [axis for axis in range(1, want.ndim) if want.shape[axis] > 1]
    for axis in axes:
        best, classes = want.topk(2, axis)
        leads = best.narrow(axis, 0, 1) - best.narrow(axis, 1, 1)
        if (len(axes) == 1 and want.shape[axis] <= _MOST_PLAIN_CLASSES) or leads.median() > _CLEAR_LEAD * spread:
            winner = classes.narrow(axis, 0, 1)
            new_leads = got.gather(axis, winner) - got.scatter(axis, winner, -math.inf).amax(axis, keepdim=True)
            shares.append(_share_lost(leads, new_leads, spread))
    is_share = want.min() >= 0 and want.max() <= 1
    if is_share or not axes:
        sides = (want - 0.5 * is_share).sign()
        shares.append(_share_lost((want - 0.5 * is_share) * sides, (got - 0.5 * is_share) * sides, spread))
    return max(shares)


def _share_lost(leads: Tensor, new_leads: Tensor, spread: Tensor) -> float:
    """A few rows may show no change by luck, so each lead is also paired with the errors of all the others."""
    leads, new_leads = leads.flatten(), new_leads.flatten()
    is_decided, losses = leads > _TIE * spread, (leads - new_leads).sort().values
    beaten = len(losses) - torch.searchsorted(losses, leads[is_decided])
    return max(float((is_decided & (new_leads <= 0)).sum()), float(beaten.sum()) / len(losses)) / len(leads)
