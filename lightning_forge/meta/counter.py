"""Fast mode's random numbers: element `i` of a tensor is a function of a key and of `i` alone.

So any part can be drawn without the rest, by any number of threads or ranks. The numbers come from PCG64, which can
start anywhere in its sequence. A matrix is numbered strip by strip, each a band of columns, so that a shard of
columns is as cheap as a shard of rows.
"""

import dataclasses
import functools
import itertools
import math
import queue
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_forge.meta.graph import Call, Index

Floats = npt.NDArray[np.floating[Any]]
Task = Callable[[], None]

_STRIP = 1024
_TILE = 1 << 18  # elements drawn at a time: few enough for the cache, enough that threads seldom wait for the GIL
_SERIAL = 1 << 15  # torch starts no threads of its own for this many elements
_ANGLES = 1 << 13
_SECOND_STREAM = 1 << 100
_aten = torch.ops.aten


class _Sequence:
    """Random numbers by their place in the sequence of one key. A result is valid until the next call.

    The buffers are kept because fresh memory costs as much as the numbers do.
    """

    idle: ClassVar[queue.SimpleQueue["_Sequence"]] = queue.SimpleQueue()

    def __init__(self) -> None:
        self._bits = np.random.PCG64(0)
        self._origin = self._bits.state
        self._is_double = False
        pairs = _TILE // 2 + 2
        self._radii, self._places = np.empty(pairs, np.float32), np.empty(pairs, np.intp)
        self._points = np.empty(pairs, np.complex64)

    def select(self, key: bytes, dtype: torch.dtype) -> None:
        """Turn to the sequence of `key`. Every dtype but float64 gets the same numbers."""
        state = {"state": int.from_bytes(key, "little"), "inc": self._origin["state"]["inc"]}
        self._origin, self._is_double = {**self._origin, "state": state}, dtype == torch.float64  # type: ignore[typeddict-item]

    def _words(self, start: int, count: int) -> npt.NDArray[np.uint64]:
        self._bits.state = self._origin
        return self._bits.advance(start).random_raw(count)

    def _half_words(self, start: int, count: int) -> npt.NDArray[np.uint32]:
        return self._words(start // 2, (start % 2 + count + 1) // 2).view(np.uint32)[start % 2 :][:count]

    def _doubles(self, start: int, count: int) -> Floats:
        return _between_0_and_1(self._words(start, count))

    def uniform(self, start: int, count: int, low: float = 0.0, high: float = 1.0) -> Floats:
        if self._is_double:
            return self._doubles(start, count) * (high - low) + low
        words, values = self._half_words(start, count), self._points.view(np.float32)[:count]
        words >>= 8
        values[:] = words.view(np.int32)
        values *= (high - low) * 2.0**-24
        values += low
        return values

    def normal(self, start: int, count: int, mean: float = 0.0, std: float = 1.0) -> Floats:
        """The Box-Muller transform, which makes two numbers from a radius and an angle."""
        first, pairs = start // 2, (start % 2 + count + 1) // 2
        values: Floats
        if self._is_double:
            unit = self._doubles(2 * first, 2 * pairs)
            values = (np.sqrt(-2 * np.log(unit[0::2].copy())) * _on_circle(unit[1::2]) * std).view(np.float64)
        else:  # one 32-bit word gives both: the angle is looked up by the bits that matter least to the radius
            words = self._half_words(first, pairs)
            radii, places, points = self._radii[:pairs], self._places[:pairs], self._points[:pairs]
            np.bitwise_and(words, _ANGLES - 1, out=places)
            _directions().take(places, out=points, mode="wrap")
            words >>= 1
            radii[:] = words.view(np.int32)
            radii += 0.5
            radii *= 2.0**-31
            np.log(radii, out=radii)
            radii *= -2.0
            np.sqrt(radii, out=radii)
            radii *= std
            points *= radii
            values = points.view(np.float32)
        if mean:
            values += mean
        return values[start % 2 :][:count]

    def truncated_normal(self, start: int, count: int, mean: float, std: float, low: float, high: float) -> Floats:
        """A normal number outside the bounds is replaced through the inverse of the distribution function."""
        values = self.normal(start, count, mean, std)
        outside = np.flatnonzero((values < low) | (values > high))
        if len(outside):
            sign = -1.0 if low + high > 2 * mean else 1.0  # the lower tail keeps its precision
            first, last = sorted(0.5 * math.erfc(-sign * (bound - mean) / std / math.sqrt(2)) for bound in (low, high))
            unit = _between_0_and_1(self._words(_SECOND_STREAM + start, count)[outside])
            levels = torch.from_numpy((first + unit * (last - first)).clip(1e-300, 1 - 1e-16))
            for part in levels.split(_SERIAL):
                torch.special.ndtri(part, out=part)
            values[outside] = (levels.numpy() * (sign * std) + mean).clip(low, high)
        return values


def _between_0_and_1(words: npt.NDArray[np.uint64]) -> Floats:
    return ((words >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _on_circle(turns: Floats) -> npt.NDArray[np.complex128]:
    return np.asarray(np.exp(2j * math.pi * turns), np.complex128)


@functools.cache
def _directions() -> npt.NDArray[np.complex64]:
    """Evenly spaced directions, ordered so that neighbours in the table are far apart on the circle."""
    step = int(_ANGLES * (math.sqrt(5) - 1) / 2) | 1
    return _on_circle((np.arange(_ANGLES) * step % _ANGLES + 0.5) / _ANGLES).astype(np.complex64)


def truncated_normal_(tensor: Tensor, *parameters: float, generator: torch.Generator | None = None) -> Tensor:
    """`nn.init.trunc_normal_`, recorded as one step."""
    mean, std, low, high = parameters
    return torch.nn.init.trunc_normal_(tensor, mean, std, low, high, generator=generator)


_TRANSFORMS: dict[Callable[..., Any], Callable[..., Floats]] = {
    _aten.uniform_.default: _Sequence.uniform,
    _aten.normal_.default: _Sequence.normal,
    truncated_normal_: _Sequence.truncated_normal,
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
        try:
            sequence = _Sequence.idle.get_nowait()
        except queue.Empty:
            sequence = _Sequence()
        sequence.select(self.call.start.key, dtype)
        draw, parameters = _TRANSFORMS[self.call.function], self.call.args[1:]
        for left in range(wanted.start // _STRIP * _STRIP, wanted.stop, _STRIP):
            width = min(_STRIP, self.columns - left)
            values = draw(sequence, left * self.rows + self.first * width, height * width, *parameters)
            start, stop = max(left, wanted.start), min(left + width, wanted.stop)
            source = torch.from_numpy(values.reshape(height, width)[:, start - left : stop - left])
            store(target[:, start - wanted.start : stop - wanted.start], source, dtype)
        _Sequence.idle.put(sequence)


def store(target: Tensor, values: Tensor, dtype: torch.dtype) -> None:
    """Write a few `values`, rounded to `dtype`. Waking torch's threads for that would cost more than it saves."""
    step = max(1, _SERIAL * len(values) // values.numel()) if target.is_cpu else len(values)
    for done in range(0, len(values), step):
        part = values[done : done + step]
        target[done : done + step].copy_(part if dtype == target.dtype else part.to(dtype))
