"""Fast mode's random numbers: a tensor is cut into tiles, and each tile is drawn by a torch generator of its own.

A generator's state depends only on the op's key and the tile's place, so any part of a tensor can be drawn without
the rest, by any number of threads or ranks. A tile that lies partly outside that part is drawn whole. The tensor is
seen as a matrix, and tiles are bounded in both directions, so that a shard of columns is as cheap as one of rows.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_forge.meta.graph import Index
from lightning_forge.meta.rng.tracking import RandomNode, keyed_generator

# The most columns and elements in a tile. On the CPU it fits the cache, and on a GPU it is worth a kernel launch.
_LIMITS = {"cpu": (1 << 10, 1 << 17), "cuda": (1 << 12, 1 << 24)}


def truncated_normal_(tensor: Tensor, *parameters: float, generator: torch.Generator | None = None) -> Tensor:
    """`nn.init.trunc_normal_`, recorded as one op."""
    mean, std, low, high = parameters
    return torch.nn.init.trunc_normal_(tensor, mean, std, low, high, generator=generator)


_DISTRIBUTIONS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default, truncated_normal_)


def can_draw(node: RandomNode) -> bool:
    """Whether `node` can be drawn tile by tile."""
    return node.function in _DISTRIBUTIONS and node.outputs[0].layout.dtype.is_floating_point


@dataclasses.dataclass(frozen=True)
class Tile:
    """One tile of what `node` draws, and the parts of it that are wanted.

    Attributes:
        corner: Its first row and column in the matrix.
        parts: For each wanted part, its index in the tile and the tensor that receives it.
    """

    node: RandomNode
    device: torch.device
    corner: tuple[int, int]
    shape: tuple[int, int]
    parts: list[tuple[Index, Tensor]] = dataclasses.field(default_factory=list)

    def draw(self) -> None:
        """Draw the tile, and write its parts. Every dtype but float64 gets the same numbers, rounded."""
        recorded, target = self.node.outputs[0].layout.dtype, self.parts[0][1]
        dtype = torch.promote_types(recorded, torch.float32)
        fits = (target.shape, target.dtype, target.device) == (self.shape, dtype, self.device)
        in_place = fits and recorded == dtype and target.is_contiguous()
        values = target if in_place else torch.empty(self.shape, dtype=dtype, device=self.device)
        generator = keyed_generator(self.device, self.node.start.key + repr(self.corner).encode())
        self.node.function(values, *self.node.args[1:], generator=generator)
        if not in_place:
            for index, target in self.parts:
                target.copy_(values[index] if target.dtype == recorded else values[index].to(recorded))


def tiles_of(node: RandomNode, index: Index, out: Tensor, device: torch.device) -> list[Tile]:
    """The tiles that, drawn on `device`, write the part `index` of what `node` draws into the contiguous `out`."""
    shape = node.outputs[0].layout.shape
    if len(shape) < 2:
        shape, index = (*shape, 1, 1)[:2], (*index, slice(0, 1), slice(0, 1))[:2]
    rows, columns, wanted = math.prod(shape[:-1]), shape[-1], index[-1]
    max_width, max_elements = _LIMITS[device.type]
    width = min(columns, max_width)
    height = max_elements // width
    matrix, done = out.view(-1, wanted.stop - wanted.start), 0
    tiles: dict[tuple[int, int], Tile] = {}
    for run in _runs(shape[:-1], index[:-1]):
        for top, tile_rows, run_rows in _overlaps(run, height):
            for left, tile_columns, out_columns in _overlaps(wanted, width):
                size = min(height, rows - top), min(width, columns - left)
                tile = tiles.setdefault((top, left), Tile(node, device, (top, left), size))
                out_rows = slice(done + run_rows.start, done + run_rows.stop)
                tile.parts.append(((tile_rows, tile_columns), matrix[out_rows, out_columns]))
        done += run.stop - run.start
    return list(tiles.values())


def _overlaps(wanted: slice, step: int) -> Iterator[tuple[int, slice, slice]]:
    """For each stretch of `step` that meets `wanted`: its start, and their overlap as seen from either one."""
    for first in range(wanted.start // step * step, wanted.stop, step):
        start, stop = max(first, wanted.start), min(first + step, wanted.stop)
        yield first, slice(start - first, stop - first), slice(start - wanted.start, stop - wanted.start)


def _runs(shape: tuple[int, ...], index: Index) -> Iterator[slice]:
    """The stretches of consecutive elements that `index` selects."""
    cut = max((dim for dim, part in enumerate(index) if part.stop - part.start < shape[dim]), default=0)
    strides = [math.prod(shape[dim + 1 :]) for dim in range(cut + 1)]
    for outer in itertools.product(*(range(part.start, part.stop) for part in index[:cut])):
        start = sum(place * stride for place, stride in zip((*outer, index[cut].start), strides, strict=True))
        yield slice(start, start + (index[cut].stop - index[cut].start) * strides[cut])
