"""Replaying random ops: as eager draws them, or in fast mode each from a key of its own."""

import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import Index, OpNode, everything
from lightning_forge.meta.rng import tiles, tracking
from lightning_forge.meta.rng.tracking import GeneratorPosition, RandomNode

_CHUNK = 1 << 18


class RandomSampler:
    """The source of random numbers for a replay. `state_at` finds eager's generator state at a position.

    Attributes:
        gpu: The GPU that the model is going to, if any. Fast mode draws there what eager would draw on the CPU.
    """

    def __init__(self, state_at: Callable[[GeneratorPosition], Tensor], *, fast: bool) -> None:
        self.fast = fast
        self.gpu: torch.device | None = None
        self._state_at = state_at

    def device_for(self, node: OpNode, recorded: torch.device) -> torch.device:
        """Where to compute the values of `node` that eager would compute on `recorded`."""
        is_movable = self._is_keyed(node) and node.last_draw >= 0 and recorded.type == "cpu"
        return self.gpu if self.gpu and is_movable else recorded

    def can_draw_part(self, node: RandomNode) -> bool:
        """Whether `draw_part` works for `node`."""
        return tiles.can_draw(node) if self._is_keyed(node) else tracking.words_drawn(node) is not None

    def draw_part(self, node: RandomNode, index: Index, out: Tensor) -> None:
        """Write the part `index` of what `node` draws into `out`, which may have any dtype and device."""
        target = out if out.is_contiguous() else torch.empty_like(out, memory_format=torch.contiguous_format)
        if self._is_keyed(node):
            _draw_tiles(tiles.tiles_of(node, index, target, self.device_for(node, node.outputs[0].device)))
        else:
            self._draw_rows(node, index, target)
        if target is not out:
            out.copy_(target)

    def run(self, node: RandomNode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a random op on real arguments."""
        if self.can_draw_part(node):
            return self.draw_part(node, everything(args[0].shape), args[0])
        if self._is_keyed(node):
            return _run_with(tracking.keyed_generator(node.start.device, node.start.key), node, args, kwargs)
        generator = torch.Generator(node.start.device).set_state(self._state_at(node.start))
        result = _run_with(generator, node, args, kwargs)
        node.end_state = generator.get_state()
        return result

    def _is_keyed(self, node: OpNode) -> bool:
        return self.fast and not node.observed

    def _draw_rows(self, node: RandomNode, index: Index, out: Tensor) -> None:
        """Draw the rows that `index` touches as eager does, and skip the others."""
        shape = node.outputs[0].layout.shape
        width = math.prod(shape[1:])
        if out.shape[1:] == shape[1:]:
            self._draw_range(node, index[0].start * width, out.view(-1))
            return
        step = max(1, _CHUNK // width)
        for done in range(0, len(out), step):
            part = out[done : done + step]
            rows = torch.empty((len(part), *shape[1:]), dtype=node.outputs[0].layout.dtype)
            self._draw_range(node, (index[0].start + done) * width, rows.view(-1))
            part.copy_(rows[(slice(None), *index[1:])])

    def _draw_range(self, node: RandomNode, first: int, out: Tensor) -> None:
        start, layout = node.start, node.outputs[0].layout
        rates = tracking.block_rates(node.function, layout.dtype, layout.numel % tracking.BLOCK)
        assert rates is not None
        generator = torch.Generator()

        def offset(element: int) -> int:
            return start.offset + rates[0] * (element // tracking.BLOCK) + (rates[1] if element % tracking.BLOCK else 0)

        for low, high in _chunks(first, first + len(out), layout.numel):
            position = GeneratorPosition(start.device, start.anchor, offset(low))
            generator.set_state(self._state_at(position))
            part = out[max(low - first, 0) : high - first]
            direct = len(part) == high - low and (part.dtype, part.device.type) == (layout.dtype, "cpu")
            values = part if direct else torch.empty(high - low, dtype=layout.dtype)
            node.function(values, *node.args[1:], generator=generator)
            start.anchor.note(offset(high), generator.get_state())
            if not direct:
                part.copy_(values[max(first - low, 0) :][: len(part)])


def _chunks(first: int, stop: int, total: int) -> Iterator[tuple[int, int]]:
    """Cover a range with whole blocks. The last full block of a tensor and the rest after it are drawn together."""
    last_block = total // tracking.BLOCK * tracking.BLOCK - tracking.BLOCK
    low = min(first // tracking.BLOCK * tracking.BLOCK, last_block)
    while low < stop:
        high = min(low + _CHUNK, -(-stop // tracking.BLOCK) * tracking.BLOCK)
        high = total if high > last_block else high
        yield low, high
        low = high


def _run_with(generator: torch.Generator, node: RandomNode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = node.function
    if not isinstance(op, _torch.OpOverload):
        return op(*args, **kwargs, generator=generator)
    if "generator" in (names := _torch.argument_names(op)):
        place = names.index("generator")
        if place < len(args):
            return op(*args[:place], generator, *args[place + 1 :], **kwargs)
        return op(*args, **(kwargs | {"generator": generator}))
    default = tracking.default_generator(generator.device)
    assert default is not None
    before = default.get_state()
    default.set_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(default.get_state())
        default.set_state(before)


def _draw_tiles(wanted: list[tiles.Tile]) -> None:
    """Draw on as many threads as torch is set to use. A GPU needs only one to keep it busy."""
    threads = torch.get_num_threads()
    if threads == 1 or len(wanted) < 2 or wanted[0].device.type != "cpu":
        for tile in wanted:
            tile.draw()
        return
    is_inference = torch.is_inference_mode_enabled()

    def draw(share: list[tiles.Tile]) -> None:
        with torch.inference_mode() if is_inference else torch.no_grad():
            for tile in share:
                tile.draw()

    # Neighbouring tiles share a thread, so that two threads seldom wait for one page of memory.
    shares = [wanted[len(wanted) * n // threads : len(wanted) * (n + 1) // threads] for n in range(threads)]
    with single_threaded(), concurrent.futures.ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(draw, filter(None, shares[1:]))
        draw(shares[0])
        list(others)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Keep torch's kernels from starting threads of their own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
