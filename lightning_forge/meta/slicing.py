"""Computing a part of a tensor without the rest, straight into its final dtype and device.

Most weights are a draw, a fill or a checkpoint's tensor, followed by copies and elementwise ops. A box of such a
tensor depends only on the same box of each step. That is what lets a rank make just its shard, and what keeps a
float32 copy of a bfloat16 weight from ever existing.
"""

import dataclasses
import math
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage

from lightning_forge.common.memory import allocate
from lightning_forge.meta import internals
from lightning_forge.meta.draws import Draws
from lightning_forge.meta.graph import (
    Call,
    Constant,
    Empty,
    Geometry,
    Index,
    Read,
    Stored,
    Version,
    Written,
    everything,
    map_arguments,
)

_aten = torch.ops.aten
_COPIES = {_aten.copy_.default: 1, _aten.clone.default: 0, _aten._to_copy.default: 0}  # where the source is
_FILLS = (_aten.fill_.Scalar, _aten.zero_.default)
# Ops that give an element the same bits wherever it lies. Others may round differently in a vector's tail.
_ELEMENTWISE = {"mul", "div", "add", "sub", "neg", "abs", "sqrt", "clamp", "clamp_min", "clamp_max", "erfinv"}
_MAX_COST = 48
_SMALL = 1 << 12
_SLAB = 1 << 20  # elements of temporary values at a time


@dataclasses.dataclass(frozen=True)
class _Box:
    """A view as a box in its storage's frame. `dims` has, for each dimension of the view, that of the frame."""

    bounds: Index
    dims: tuple[int | None, ...]

    @classmethod
    def of(cls, view: Geometry, frame: Geometry) -> Self | None:
        if view.dtype != frame.dtype or not view.numel:
            return None
        by_stride = {frame.stride[dim]: dim for dim, size in enumerate(frame.shape) if size > 1}
        starts, sizes, rest = [0] * len(frame.shape), [1] * len(frame.shape), view.offset
        for step in sorted(by_stride, reverse=True):
            starts[by_stride[step]], rest = divmod(rest, step)
        dims: list[int | None] = []
        for size, step in zip(view.shape, view.stride, strict=True):
            dim = by_stride.pop(step, None) if size > 1 else None
            if dim is not None and starts[dim] + size <= frame.shape[dim]:
                sizes[dim] = size
            elif size > 1:
                return None
            dims.append(dim)
        return cls(tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True)), tuple(dims))

    def index_of(self, bounds: Index) -> Index:
        """The index into the view that selects `bounds`, which lie inside the box."""
        relative = [slice(b.start - a.start, b.stop - a.start) for a, b in zip(self.bounds, bounds, strict=True)]
        return tuple(slice(0, 1) if dim is None else relative[dim] for dim in self.dims)


def is_exact_in_parallel(call: Call) -> bool:
    """Whether the result of `call` has the same bits however the work is divided."""
    op = call.function
    if op in _COPIES or op in _FILLS:
        return True
    if not isinstance(op, internals.OpOverload) or call.kwargs or len(call.outputs) > 1:
        return False
    # With a scalar, half-precision kernels round differently in the tail.
    wide = call.outputs[0].geometry.dtype in (torch.float32, torch.float64)
    return wide and op.overloadpacket.__name__.removesuffix("_") in _ELEMENTWISE


def is_worthwhile(version: Version, draws: Draws) -> bool:
    """Whether `version` can be computed here, and replaying its ops one by one would not be as good."""
    node = version.node
    if not isinstance(node, Call) or not node.needs or version.output.frame.numel == 0:
        return False
    # A small tensor matters only as the shard of a large one.
    return node.cost <= _MAX_COST and _can_slice(version, draws) and _largest(version) > _SMALL


def _largest(version: Version) -> int:
    return max([version.output.frame.numel, *map(_largest, version.node.needs)])


def _can_slice(version: Version, draws: Draws) -> bool:
    node, output = version.node, version.output
    if not output.frame.covers(output.nbytes) or _Box.of(output.geometry, output.frame) is None:
        return False
    if not isinstance(node, Call):
        return isinstance(node, Empty | Constant | Stored)
    if not (draws.can_draw_part(node) if node.start else is_exact_in_parallel(node)):
        return False
    for read in node.args:
        if isinstance(read, Read):
            same_shape = read.geometry.shape in (output.geometry.shape, ())
            if not same_shape or _Box.of(read.geometry, read.version.output.frame) is None:
                return False
    return all(_can_slice(need, draws) for need in node.needs)


def compute(version: Version, draws: Draws) -> UntypedStorage:
    """Return the contents of a version for which `is_worthwhile` holds."""
    output = version.output
    storage = allocate(output.nbytes, output.device)
    _write(output.frame.over(storage), Read(version, output.frame), draws)
    return storage


def _write(out: Tensor, wanted: Read, draws: Draws) -> None:
    """Write the values of `wanted` into `out`, which has its shape, and any dtype and device."""
    node, output = wanted.version.node, wanted.version.output
    asked, written = _Box.of(wanted.geometry, output.frame), _Box.of(output.geometry, output.frame)
    assert asked is not None
    assert written is not None
    common = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(asked.bounds, written.bounds, strict=True)
    )
    if common != asked.bounds and output.previous:
        _write(out, Read(output.previous, wanted.geometry), draws)
    if any(part.start >= part.stop for part in common):
        return
    # The common part of `out`, with its dimensions arranged as in the tensor that the node writes.
    part, index = out[asked.index_of(common)], written.index_of(common)
    strides = dict(zip(asked.dims, part.stride(), strict=True))
    part = part.as_strided([s.stop - s.start for s in index], [strides.get(dim, 1) for dim in written.dims])
    if isinstance(node, Constant):
        part.copy_(output.geometry.sliced(index).over(node.storage))
    elif isinstance(node, Stored):
        for piece, inner in _slabs(part, index, 8 * _SLAB):
            piece.copy_(node.read(inner))
    elif isinstance(node, Call):
        _write_call(part, node, index, draws)


def _write_call(out: Tensor, call: Call, index: Index, draws: Draws) -> None:
    dtype = call.outputs[0].geometry.dtype
    if call.start:
        draws.draw_part(call, index, out)
    elif call.function in _FILLS:
        out.copy_(call.function(torch.empty((), dtype=dtype), *call.args[1:]))
    elif (source := _copied(call)) and dtype in (out.dtype, source.geometry.dtype):
        _write(out, Read(source.version, source.geometry.sliced(index)), draws)
    else:
        for piece, inner in _slabs(out, index, _SLAB):
            piece.copy_(_elementwise(call, inner, draws))


def _copied(call: Call) -> Read | None:
    source = call.args[_COPIES[call.function]] if call.function in _COPIES else None
    return source if isinstance(source, Read) and source.geometry.shape == call.outputs[0].geometry.shape else None


def _elementwise(call: Call, index: Index, draws: Draws) -> Tensor:
    output = call.outputs[0]

    def operand(value: Any) -> Any:
        if not isinstance(value, Read | Written):
            return value
        geometry = value.geometry.sliced(index) if value.geometry.shape else value.geometry
        version = value.version if isinstance(value, Read) else output.previous
        values = torch.empty(geometry.shape, dtype=geometry.dtype, device=(version or Version(call)).output.device)
        if version and not (isinstance(value, Written) and call.function in _COPIES):
            _write(values, Read(version, geometry), draws)
        return values

    result: Tensor = call.function(*map_arguments(operand, call.args), **call.kwargs)
    return result


def _slabs(out: Tensor, index: Index, size: int) -> list[tuple[Tensor, Index]]:
    """Split `out`, and the index that it stands for, along the first dimension."""
    if not out.dim():
        return [(out, everything(()))]
    step, first = max(1, size // math.prod(out.shape[1:])), index[0].start
    return [
        (out[done : done + step], (slice(first + done, first + min(done + step, len(out))), *index[1:]))
        for done in range(0, len(out), step)
    ]
