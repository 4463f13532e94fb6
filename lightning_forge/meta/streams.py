"""Following random generators through a recording in which nothing is drawn.

After each recorded draw the generator is parked: it gets a stand-in state, derived from its position, that is as
good a source of random numbers as any. Finding a stand-in in the generator later, also after `fork_rng` or in
another `meta_init()` block, tells where it stands. Any other state was set by the user, and starts a new stream.
"""

import collections
import dataclasses
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_forge.meta import internals, mersenne
from lightning_forge.meta.graph import Call, Written

BLOCK = 16  # `normal_` on the CPU turns this many uniform numbers into normal ones at a time
_COUNTABLE = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


class Origin:
    """A generator state that the user set, from which a stream starts."""

    def __init__(self, state: Tensor) -> None:
        self.state = state
        self.digest = _digest(state.numpy().tobytes())
        self.anchors: weakref.WeakSet[Anchor] = weakref.WeakSet()

    def restart(self, state: Tensor) -> None:
        """Start from another state, and forget what was worked out from the old one."""
        if not torch.equal(state, self.state):
            self.state, self.digest = state, _digest(state.numpy().tobytes())
            for anchor in self.anchors:
                anchor.forget()


class Anchor:
    """The start of a run of draws of known length: an origin, or the end of `call`, a draw of unknown length."""

    def __init__(self, origin: Origin, call: Call | None = None) -> None:
        self.origin, self.call = origin, call
        self._noted: collections.deque[tuple[int, Tensor]] = collections.deque(maxlen=8)
        origin.anchors.add(self)

    @property
    def state(self) -> Tensor | None:
        """The generator's state here, or None until `call` has been replayed."""
        return self.call.end_state if self.call else self.origin.state

    def state_at(self, offset: int) -> Tensor:
        """The state `offset` words further on. Asking in rising order is quickest."""
        earlier = (noted for noted in list(self._noted) if noted[0] <= offset)
        start, state = max(earlier, key=lambda noted: noted[0], default=(0, self.state))
        assert state is not None
        return self.note(offset, mersenne.advanced(state, offset - start)) if offset > start else state

    def note(self, offset: int, state: Tensor) -> Tensor:
        """Remember the state at `offset`, and return it."""
        self._noted.append((offset, state))
        return state

    def forget(self) -> None:
        """Drop every state that was worked out."""
        self._noted.clear()
        if self.call:
            self.call.end_state = None


@dataclasses.dataclass(frozen=True, eq=False)
class Position:
    """Where a generator stands: `offset` 32-bit words after `anchor`. `history` is a hash of the draws so far."""

    device: torch.device
    anchor: Anchor
    offset: int = 0
    history: bytes = b""

    @property
    def origin(self) -> Origin:
        return self.anchor.origin

    @property
    def key(self) -> bytes:
        """A name for this position that is the same in every run with the same seed."""
        return _digest(self.origin.digest + self.history)

    def unknown_draws(self) -> Iterator[Call]:
        """The draws that must be replayed to learn the state here, latest first."""
        anchor = self.anchor
        while anchor.state is None and anchor.call and anchor.call.start:
            yield anchor.call
            anchor = anchor.call.start.anchor


class Recording(Protocol):
    """What has parked a generator."""

    paused: bool


_stand_ins: weakref.WeakValueDictionary[bytes, Position] = weakref.WeakValueDictionary()
_parked: dict[int, tuple[torch.Generator, weakref.ref[Recording]]] = {}
_resting: collections.deque[Position] = collections.deque(maxlen=16)
_lock = threading.RLock()


def default_generator(device: torch.device) -> torch.Generator | None:
    """The generator that random ops on `device` use, if it can be followed."""
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator if device.type == "cpu" else None


def position_of(generator: torch.Generator) -> Position:
    """Where `generator` stands."""
    state = generator.get_state()
    return _stand_ins.get(_digest(state.numpy().tobytes())) or Position(generator.device, Anchor(Origin(state)))


def record_draw(call: Call, generator: torch.Generator, recording: Recording) -> Position:
    """Note that `call` draws from `generator`, and park it. The stand-in is recognized while the result lives."""
    with _lock:
        start = call.start = position_of(generator)
        call.last_draw = call.serial
        words = words_drawn(call)
        # The dtype is left out, so that fast mode gives one model in every precision.
        history = _digest(start.history + repr([output.geometry.shape for output in call.outputs]).encode())
        anchor, offset = (Anchor(start.origin, call), 0) if words is None else (start.anchor, start.offset + words)
        end = Position(start.device, anchor, offset, history)
        state = derived_state(generator.get_state(), start.device, end.key + b"parked")
        generator.set_state(state)
        _stand_ins[_digest(state.numpy().tobytes())] = end
        _parked[internals.generator_id(generator)] = generator, weakref.ref(recording)
        return end


def keep_positions() -> None:
    """As a recording ends, keep recognizing the stand-ins that it leaves. `fork_rng` may have gone back to any."""
    with _lock:
        for generator, _ in _parked.values():
            position = _stand_ins.get(_digest(generator.get_state().numpy().tobytes()))
            if position is not None and position not in _resting:
                _resting.append(position)


def settle(generator: torch.Generator, state_at: Callable[[Position], Tensor]) -> None:
    """If `generator` is parked, give it the state that eager would have left."""
    with _lock:
        generator.set_state(state_at(position_of(generator)))


def release_generators(state_at: Callable[[Position], Tensor | None]) -> None:
    """Stop following the generators. Each gets its true state, or keeps its stand-in where `state_at` gives none."""
    with _lock:
        for key, (generator, parked_by) in list(_parked.items()):
            if (recording := parked_by()) and not recording.paused:
                continue  # another thread is still recording with it
            del _parked[key]
            position = _stand_ins.pop(_digest(generator.get_state().numpy().tobytes()), None)
            if position is not None and position in _resting:
                _resting.remove(position)
            if position is not None and (state := state_at(position)) is not None:
                generator.set_state(state)


def derived_state(state: Tensor, device: torch.device, key: bytes) -> Tensor:
    """A state like `state` whose numbers are determined by `key`, and independent of any other key's."""
    if device.type == "cpu":
        return mersenne.scrambled(state, key)
    generator = torch.Generator(device)
    generator.set_state(state)
    generator.set_offset(int.from_bytes(_digest(key)[:7], "little") * 4)  # Philox counts in fours
    return generator.get_state()


def words_drawn(call: Call) -> int | None:
    """How many 32-bit words `call` takes from the CPU generator, if that is known without running it."""
    if call.function not in _COUNTABLE or call.outputs[0].device.type != "cpu":
        return None
    target: Written = call.args[0]
    count = target.geometry.numel
    if count < BLOCK or not target.geometry.is_contiguous:
        return None
    rates = block_rates(call.function, target.geometry.dtype, count % BLOCK)
    return None if rates is None else rates[0] * (count // BLOCK) + rates[1]


@functools.cache
def block_rates(function: Callable[..., Any], dtype: torch.dtype, rest: int) -> tuple[int, int] | None:
    """The words that a draw takes per full block, and for the `rest` elements after the last one.

    They depend on the torch version and the processor, so they are measured. None means that drawing a tensor
    block by block does not give the same as drawing it at once.
    """
    generator = torch.Generator().manual_seed(0)
    start = generator.get_state()

    def draw(*counts: int) -> tuple[Tensor, Tensor]:
        generator.set_state(start)
        parts = [function(torch.empty(count, dtype=dtype, device="cpu"), generator=generator) for count in counts]
        return torch.cat(parts), generator.get_state()

    block, last = (mersenne.words_used(draw(count)[1]) for count in (BLOCK, BLOCK + rest))
    whole, end = draw(300 * BLOCK + rest)
    in_parts, _ = draw(BLOCK, 298 * BLOCK, BLOCK + rest)
    holds = torch.equal(whole, in_parts) and torch.equal(end, mersenne.advanced(start, 299 * block + last))
    return (block, last - block) if holds else None


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
