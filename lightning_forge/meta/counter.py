"""Fast mode's random numbers: element `i` of a tensor is a function of a key and of `i` alone.

So any part can be drawn without the rest, by any number of threads or ranks. The numbers come from PCG64, which can
start anywhere in its sequence. A matrix is numbered strip by strip, each a band of columns, so that a shard of
columns is as cheap as a shard of rows.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_forge.meta.graph import Call, Index

Floats = npt.NDArray[np.floating[Any]]
Task = Callable[[], None]

_STRIP = 1024
_TILE = 1 << 16  # elements drawn at a time: few enough to stay in the cache
_aten = torch.ops.aten


def _uniform(unit: Floats, low: float = 0.0, high: float = 1.0) -> Floats:
    unit *= high - low
    unit += low
    return unit


def _normal(unit: Floats, mean: float = 0.0, std: float = 1.0) -> Floats:
    """The Box-Muller transform of each pair."""
    radius, angle = np.log(unit[0::2].copy()), unit[1::2] * (2 * math.pi)
    radius *= -2.0
    np.sqrt(radius, out=radius)
    radius *= std
    np.multiply(np.cos(angle), radius, out=unit[0::2])
    np.multiply(np.sin(angle, out=angle), radius, out=unit[1::2])
    if mean:
        unit += mean
    return unit


def _truncated_normal(unit: Floats, mean: float, std: float, low: float, high: float) -> Floats:
    """The inverse of the distribution function, taken in the lower tail, where it keeps its precision."""
    sign = -1.0 if low + high > 2 * mean else 1.0
    first, last = sorted(0.5 * math.erfc(-sign * (bound - mean) / std / math.sqrt(2)) for bound in (low, high))
    levels = torch.from_numpy(_uniform(unit.astype(np.float64), first, last).clip(1e-300, 1 - 1e-16))
    for part in levels.split(_TILE // 4):  # small enough that torch starts no threads of its own
        torch.special.ndtri(part, out=part)
    unit[:] = (levels.numpy() * (sign * std) + mean).clip(low, high)
    return unit


def truncated_normal_(tensor: Tensor, *parameters: float, generator: torch.Generator | None = None) -> Tensor:
    """`nn.init.trunc_normal_`, recorded as one step."""
    mean, std, low, high = parameters
    return torch.nn.init.trunc_normal_(tensor, mean, std, low, high, generator=generator)


_TRANSFORMS: dict[Callable[..., Any], Callable[..., Floats]] = {
    _aten.uniform_.default: _uniform,
    _aten.normal_.default: _normal,
    truncated_normal_: _truncated_normal,
}


def can_draw(call: Call) -> bool:
    """Whether fast mode draws `call` with this module."""
    return call.function in _TRANSFORMS and not call.observed and call.outputs[0].geometry.dtype.is_floating_point


def tasks(call: Call, index: Index, out: Tensor) -> Iterator[Task]:
    """Yield independent tasks that write the part `index` of what `call` draws into the contiguous `out`."""
    shape = call.outputs[0].geometry.shape
    if len(shape) < 2:
        shape, index = (*shape, 1, 1)[:2], (*index, slice(0, 1), slice(0, 1))[:2]
    rows, columns, wanted = math.prod(shape[:-1]), shape[-1], index[-1]
    matrix, done = out.view(-1, wanted.stop - wanted.start), 0
    step = _TILE // min(columns, _STRIP)
    for first, count in _runs(shape[:-1], index[:-1]):
        for row in range(0, count, step):
            target = matrix[done + row : done + min(row + step, count)]
            yield functools.partial(_Band(call, rows, columns, first + row).write, target, wanted)
        done += count


def _runs(shape: tuple[int, ...], index: Index) -> Iterator[tuple[int, int]]:
    """The start and length of each stretch of consecutive elements that `index` selects."""
    cut = max((dim for dim, part in enumerate(index) if part.stop - part.start < shape[dim]), default=0)
    strides = [math.prod(shape[dim + 1 :]) for dim in range(cut + 1)]
    for outer in itertools.product(*(range(part.start, part.stop) for part in index[:cut])):
        start = sum(place * stride for place, stride in zip((*outer, index[cut].start), strides, strict=True))
        yield start, (index[cut].stop - index[cut].start) * strides[cut]


@dataclasses.dataclass(frozen=True)
class _Band:
    """Consecutive rows, from `first` on, of the matrix that `call` draws."""

    call: Call
    rows: int
    columns: int
    first: int

    def write(self, target: Tensor, wanted: slice) -> None:
        assert self.call.start is not None
        dtype, height = self.call.outputs[0].geometry.dtype, len(target)
        bits = np.random.PCG64(int.from_bytes(self.call.start.key, "little"))
        origin = bits.state
        for left in range(wanted.start // _STRIP * _STRIP, wanted.stop, _STRIP):
            width = min(_STRIP, self.columns - left)
            bits.state = origin
            values = self._draw(bits, left * self.rows + self.first * width, height * width).reshape(height, width)
            start, stop = max(left, wanted.start), min(left + width, wanted.stop)
            part, source = target[:, start - wanted.start : stop - wanted.start], values[:, start - left : stop - left]
            _store(part, source, dtype)

    def _draw(self, bits: np.random.PCG64, start: int, count: int) -> Floats:
        """Elements `start` to `start + count` of the sequence, which is drawn in pairs."""
        pair, pairs = start // 2, (start % 2 + count + 1) // 2
        unit: Floats
        if self.call.outputs[0].geometry.dtype == torch.float64:
            unit = (bits.advance(2 * pair).random_raw(2 * pairs) >> np.uint64(12)).astype(np.float64)
            scale = 2.0**-52
        else:
            words = bits.advance(pair).random_raw(pairs).view(np.uint32)
            words >>= 9
            unit, scale = words.view(np.int32).astype(np.float32), 2.0**-23
        unit += 0.5  # strictly between 0 and 1
        unit *= scale
        return _TRANSFORMS[self.call.function](unit, *self.call.args[1:])[start % 2 :][:count]


def _store(target: Tensor, values: Floats, dtype: torch.dtype) -> None:
    """Write `values`, rounded to `dtype`, without starting torch's own threads."""
    if target.device.type == "cpu" and target.dtype == dtype and dtype in (torch.float32, torch.float64):
        target.numpy()[...] = values
        return
    step = max(1, _TILE // 2 // values.shape[1]) if target.device.type == "cpu" else len(values)
    for part, source in zip(target.split(step), torch.from_numpy(values).split(step), strict=True):
        part.copy_(source.to(dtype))
