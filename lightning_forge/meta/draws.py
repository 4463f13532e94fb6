"""Replaying random ops: as eager draws them, or in fast mode each from a key of its own."""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import counter, internals, streams
from lightning_forge.meta.graph import Call, Index, everything

_CHUNK = 1 << 18


class Draws:
    """The source of random numbers for a replay. `state_at` finds eager's generator state at a position."""

    def __init__(self, state_at: Callable[[streams.Position], Tensor], *, fast: bool) -> None:
        self.fast = fast
        self._state_at = state_at

    def can_draw_part(self, call: Call) -> bool:
        """Whether `draw_part` works for `call`."""
        return counter.can_draw(call) if self._is_keyed(call) else streams.words_drawn(call) is not None

    def draw_part(self, call: Call, index: Index, out: Tensor) -> None:
        """Write the part `index` of what `call` draws into `out`, which may have any dtype and device."""
        target = out if out.is_contiguous() else torch.empty_like(out, memory_format=torch.contiguous_format)
        if self._is_keyed(call):
            _run_in_parallel(counter.tasks(call, index, target))
        else:
            self._draw_rows(call, index, target)
        if target is not out:
            out.copy_(target)

    def run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a random op on real arguments."""
        start = call.start
        assert start is not None
        if self.can_draw_part(call):
            return self.draw_part(call, everything(args[0].shape), args[0])
        generator = torch.Generator(start.device)
        if self._is_keyed(call):
            blank = generator.manual_seed(int.from_bytes(start.key[:7], "little")).get_state()
            generator.set_state(streams.derived_state(blank, start.device, start.key))
            return _run_with(generator, call, args, kwargs)
        generator.set_state(self._state_at(start))
        result = _run_with(generator, call, args, kwargs)
        call.end_state = generator.get_state()
        return result

    def _is_keyed(self, call: Call) -> bool:
        return self.fast and not call.observed

    def _draw_rows(self, call: Call, index: Index, out: Tensor) -> None:
        """Draw the rows that `index` touches as eager does, and skip the others."""
        shape = call.outputs[0].geometry.shape
        width = math.prod(shape[1:])
        if out.shape[1:] == shape[1:]:
            self._draw_range(call, index[0].start * width, out.view(-1))
            return
        step = max(1, _CHUNK // width)
        for done in range(0, len(out), step):
            part = out[done : done + step]
            rows = torch.empty((len(part), *shape[1:]), dtype=call.outputs[0].geometry.dtype)
            self._draw_range(call, (index[0].start + done) * width, rows.view(-1))
            part.copy_(rows[(slice(None), *index[1:])])

    def _draw_range(self, call: Call, first: int, out: Tensor) -> None:
        start, geometry = call.start, call.outputs[0].geometry
        rates = streams.block_rates(call.function, geometry.dtype, geometry.numel % streams.BLOCK)
        assert start is not None
        assert rates is not None
        generator = torch.Generator()

        def offset(element: int) -> int:
            return start.offset + rates[0] * (element // streams.BLOCK) + (rates[1] if element % streams.BLOCK else 0)

        for low, high in _chunks(first, first + len(out), geometry.numel):
            position = streams.Position(start.device, start.anchor, offset(low))
            generator.set_state(self._state_at(position))
            part = out[max(low - first, 0) : high - first]
            direct = len(part) == high - low and (part.dtype, part.device.type) == (geometry.dtype, "cpu")
            values = part if direct else torch.empty(high - low, dtype=geometry.dtype)
            call.function(values, *call.args[1:], generator=generator)
            start.anchor.note(offset(high), generator.get_state())
            if not direct:
                counter.store(part, values[max(first - low, 0) :][: len(part)], geometry.dtype)


def _chunks(first: int, stop: int, total: int) -> Iterator[tuple[int, int]]:
    """Cover a range with whole blocks. The last full block of a tensor and the rest after it are drawn together."""
    last_block = total // streams.BLOCK * streams.BLOCK - streams.BLOCK
    low = min(first // streams.BLOCK * streams.BLOCK, last_block)
    while low < stop:
        high = min(low + _CHUNK, -(-stop // streams.BLOCK) * streams.BLOCK)
        high = total if high > last_block else high
        yield low, high
        low = high


def _run_with(generator: torch.Generator, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = call.function
    if not isinstance(op, internals.OpOverload):
        return op(*args, **kwargs, generator=generator)
    if "generator" in (names := internals.argument_names(op)):
        place = names.index("generator")
        if place < len(args):
            return op(*args[:place], generator, *args[place + 1 :], **kwargs)
        return op(*args, **(kwargs | {"generator": generator}))
    default = streams.default_generator(generator.device)
    assert default is not None
    before = default.get_state()
    default.set_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(default.get_state())
        default.set_state(before)


def _run_in_parallel(tasks: Iterable[counter.Task]) -> None:
    """Run the tasks on as many threads as torch is set to use."""
    listed = list(tasks)
    threads = min(torch.get_num_threads(), len(listed))
    if threads <= 1:
        _run_all(listed)
        return
    # Neighbouring tasks share a thread, so that two threads seldom wait for one huge page.
    shares = [listed[len(listed) * n // threads : len(listed) * (n + 1) // threads] for n in range(threads)]
    run = functools.partial(_run_all, inference=torch.is_inference_mode_enabled())
    with concurrent.futures.ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run, shares[1:])
        run(shares[0])
        list(others)


def _run_all(tasks: list[counter.Task], inference: bool = False) -> None:
    with torch.inference_mode() if inference else torch.no_grad():
        for task in tasks:
            task()
