"""Rounding a matrix of weights, with a row for each output, to small integers and their scales."""

import numpy as np

from lightning_forge.exporter.onnx_graph import Array

BLOCK = 32
# With all 8 bits, x86 CPUs without VNNI saturate in a product of whole rows, so the result would depend on the server.
ROW_LEVELS = 64

_TINY = np.float32(1e-30)
_ROWS_AT_ONCE = 256  # which stay in the processor's cache


def by_axis(weight: Array, axes: int | tuple[int, ...], levels: int = 127) -> tuple[Array, Array]:
    """Return int8 values, and one scale for all that differ only on `axes`."""
    scales = np.maximum(np.abs(weight).max(axes, keepdims=True) / np.float32(levels), _TINY)
    return np.rint(weight / scales).astype(np.int8), scales


def in_8_bit_blocks(rows: Array) -> tuple[Array, Array]:
    """Return bytes around 128 of the shape [rows, blocks, BLOCK], and the scales of the blocks."""
    parts = [by_axis(_blocks(part), 2) for part in _parts(rows)]
    values, scales = map(np.concatenate, zip(*parts, strict=True))
    return values.view(np.uint8) ^ np.uint8(128), scales[..., 0]


def in_4_bit_blocks(rows: Array, powers: Array) -> tuple[Array, Array, Array]:
    """Return the packed values, the scales and the packed zero points.

    Of a few ranges, each block takes that with the least error. A weight counts by its input's `powers`.
    """
    importance = _blocks((powers / max(powers.mean(), 1e-30) + 0.01).astype(np.float32)[None])
    values, scales, zeros = map(
        np.concatenate, zip(*(_fitted(_blocks(x), importance) for x in _parts(rows)), strict=True)
    )
    return _packed(values), scales[..., 0], _packed(zeros[..., 0])


def _fitted(blocks: Array, importance: Array) -> tuple[Array, Array, Array]:
    low, high = np.minimum(blocks.min(2, keepdims=True), 0), np.maximum(blocks.max(2, keepdims=True), 0)
    tried = []
    for levels in (14, 14.5, 15, 15.5, 16, 16.5, 17):
        step = np.maximum((high - low) / np.float32(levels), _TINY)
        zeros = np.rint(7.5 - (high + low) / (2 * step)).clip(0, 15)
        values = np.rint(blocks / step).clip(-zeros, 15 - zeros)
        weighted = values * importance
        overlap, norm = (np.einsum("rbi,rbi->rb", weighted, each)[..., None] for each in (blocks, values))
        scales = overlap / np.maximum(norm, _TINY)  # by least squares, which takes `scales * overlap` off the error
        tried.append((scales * overlap, (values + zeros).astype(np.uint8), scales, zeros.astype(np.uint8)))
    gains, *results = map(np.stack, zip(*tried, strict=True))
    values, scales, zeros = (np.take_along_axis(each, gains.argmax(0)[None], 0)[0] for each in results)
    return values, scales, zeros


def _parts(rows: Array) -> list[Array]:
    return [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]


def _blocks(rows: Array) -> Array:
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)]).reshape(len(rows), -1, BLOCK)


def _packed(values: Array) -> Array:
    even = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return np.asarray(even[..., ::2] | even[..., 1::2] << 4)
