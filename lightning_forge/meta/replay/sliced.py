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

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import (
    CheckpointNode,
    ConstantNode,
    EmptyNode,
    Index,
    OpNode,
    ReadArgument,
    TensorLayout,
    Version,
    WrittenArgument,
    everything,
    map_arguments,
)
from lightning_forge.meta.rng.sampler import RandomSampler
from lightning_forge.meta.rng.tracking import RandomNode

_aten = torch.ops.aten
_COPIES = {_aten.copy_.default: 1, _aten.clone.default: 0, _aten._to_copy.default: 0}  # where the source is
_FILLS = (_aten.fill_.Scalar, _aten.zero_.default)
# Ops that give an element the same bits wherever it lies. Others may round differently in a vector's tail.
_ELEMENTWISE = {"mul", "div", "add", "sub", "neg", "abs", "sqrt", "clamp", "clamp_min", "clamp_max", "erfinv"}
_MAX_COST = 48
_SMALL = 1 << 12
_SLAB = 1 << 20  # elements of temporary values at a time
_GPU_SLAB = 1 << 24


@dataclasses.dataclass(frozen=True)
class _Box:
    """A view as a box in its storage's frame. `dims` has, for each dimension of the view, that of the frame."""

    bounds: Index
    dims: tuple[int | None, ...]

    @classmethod
    def of(cls, view: TensorLayout, frame: TensorLayout) -> Self | None:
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


def is_divisible(node: OpNode, sampler: RandomSampler) -> bool:
    """Whether the result of `node` has the same bits however the work is divided."""
    if isinstance(node, RandomNode):
        return sampler.can_draw_part(node)
    op = node.function
    if op in _COPIES or op in _FILLS:
        return True
    if not isinstance(op, _torch.OpOverload) or node.kwargs or len(node.outputs) > 1:
        return False
    # With a scalar, half-precision kernels round differently in the tail.
    wide = node.outputs[0].layout.dtype in (torch.float32, torch.float64)
    return wide and op.overloadpacket.__name__.removesuffix("_") in _ELEMENTWISE


def is_worthwhile(version: Version, sampler: RandomSampler) -> bool:
    """Whether `version` can be computed here, and replaying its ops one by one would not be as good."""
    node = version.node
    if not isinstance(node, OpNode) or not node.needs or version.output.frame.numel == 0:
        return False
    # A small tensor matters only as the shard of a large one.
    return node.cost <= _MAX_COST and _can_slice(version, sampler) and _largest(version) > _SMALL


def _largest(version: Version) -> int:
    return max([version.output.frame.numel, *map(_largest, version.node.needs)])


def _can_slice(version: Version, sampler: RandomSampler) -> bool:
    node, output = version.node, version.output
    if not output.frame.covers(output.nbytes) or _Box.of(output.layout, output.frame) is None:
        return False
    if not isinstance(node, OpNode):
        return isinstance(node, EmptyNode | ConstantNode | CheckpointNode)
    if not is_divisible(node, sampler):
        return False
    for read in node.args:
        if isinstance(read, ReadArgument):
            same_shape = read.layout.shape in (output.layout.shape, ())
            if not same_shape or _Box.of(read.layout, read.version.output.frame) is None:
                return False
    return all(_can_slice(need, sampler) for need in node.needs)


def compute(version: Version, sampler: RandomSampler) -> UntypedStorage:
    """Return the contents of a version for which `is_worthwhile` holds."""
    output = version.output
    storage = output.allocate()
    _write(output.frame.over(storage), ReadArgument(version, output.frame), sampler)
    return storage


def _write(out: Tensor, wanted: ReadArgument, sampler: RandomSampler) -> None:
    """Write the values of `wanted` into `out`, which has its shape, and any dtype and device."""
    node, output = wanted.version.node, wanted.version.output
    asked, written = _Box.of(wanted.layout, output.frame), _Box.of(output.layout, output.frame)
    assert asked is not None
    assert written is not None
    common = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(asked.bounds, written.bounds, strict=True)
    )
    if common != asked.bounds and output.previous:
        _write(out, ReadArgument(output.previous, wanted.layout), sampler)
    if any(part.start >= part.stop for part in common):
        return
    # The common part of `out`, with its dimensions arranged as in the tensor that the node writes.
    part, index = out[asked.index_of(common)], written.index_of(common)
    strides = dict(zip(asked.dims, part.stride(), strict=True))
    part = part.as_strided([s.stop - s.start for s in index], [strides.get(dim, 1) for dim in written.dims])
    if isinstance(node, ConstantNode):
        part.copy_(output.layout.sliced(index).over(node.storage))
    elif isinstance(node, CheckpointNode):
        node.source.read(node.key, index, part)
    elif isinstance(node, OpNode):
        _write_call(part, node, index, sampler)


def _write_call(out: Tensor, node: OpNode, index: Index, sampler: RandomSampler) -> None:
    dtype = node.outputs[0].layout.dtype
    if isinstance(node, RandomNode):
        sampler.draw_part(node, index, out)
    elif node.function in _FILLS:
        out.copy_(node.function(torch.empty((), dtype=dtype), *node.args[1:]))
    elif (source := _copied(node)) and dtype in (out.dtype, source.layout.dtype):
        _write(out, ReadArgument(source.version, source.layout.sliced(index)), sampler)
    else:
        on_cpu = sampler.device_for(node, node.outputs[0].device).type == "cpu"
        for piece, inner in _slabs(out, index, _SLAB if on_cpu else _GPU_SLAB):
            piece.copy_(_elementwise(node, inner, sampler))


def _copied(node: OpNode) -> ReadArgument | None:
    source = node.args[_COPIES[node.function]] if node.function in _COPIES else None
    return source if isinstance(source, ReadArgument) and source.layout.shape == node.outputs[0].layout.shape else None


def _elementwise(node: OpNode, index: Index, sampler: RandomSampler) -> Tensor:
    output = node.outputs[0]

    def operand(value: Any) -> Any:
        if not isinstance(value, ReadArgument | WrittenArgument):
            return value
        layout = value.layout.sliced(index) if value.layout.shape else value.layout
        version = value.version if isinstance(value, ReadArgument) else output.previous
        device = sampler.device_for(node, (version or Version(node)).output.device)
        values = torch.empty(layout.shape, dtype=layout.dtype, device=device)
        if version and not (isinstance(value, WrittenArgument) and node.function in _COPIES):
            _write(values, ReadArgument(version, layout), sampler)
        return values

    result: Tensor = node.function(*map_arguments(operand, node.args), **node.kwargs)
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
