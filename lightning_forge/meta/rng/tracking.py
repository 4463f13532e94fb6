"""Following random generators through a recording in which nothing is drawn.

After each recorded draw the generator is parked: it gets a placeholder state, derived from its position, that is as
good a source of random numbers as any. Finding a placeholder in the generator later, also after `fork_rng` or in
another `meta_init()` block, tells where it stands. Any other state was set by the user, and starts a new stream.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import OpNode, Version, WrittenArgument, lineage
from lightning_forge.meta.rng import mt19937

BLOCK = 16  # `normal_` on the CPU turns this many uniform numbers into normal ones at a time
_COUNTABLE = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)
_CHEAP = 1 << 24  # elements


class RandomNode(OpNode):
    """An op that draws random numbers.

    Attributes:
        start: Where its generator stood. `record_draw` sets it.
        end_state: That generator's state afterwards, once the op has been replayed.
    """

    start: "GeneratorPosition"
    end_state: Tensor | None = None


class Origin:
    """A generator state that the user set, from which a stream starts.

    Attributes:
        tag: What the CPU placeholders of this stream carry, so that a draw from one of them can be noticed.
        is_disturbed: Whether code that was not recorded, as in another thread, has drawn from one.
    """

    def __init__(self, state: Tensor) -> None:
        self.state = state
        self.digest = _digest(state.numpy().tobytes())
        self.tag, self.is_disturbed = int.from_bytes(self.digest[:3], "little") / (1 << 24), False
        self.anchors: weakref.WeakSet[Anchor] = weakref.WeakSet()

    def restart(self, state: Tensor) -> None:
        """Start from another state, and forget what was worked out from the old one."""
        if not torch.equal(state, self.state):
            self.state, self.digest = state, _digest(state.numpy().tobytes())
            for anchor in self.anchors:
                anchor.forget()


class Anchor:
    """The start of a run of draws of known length: an origin, or the end of `node`, a draw of unknown length."""

    def __init__(self, origin: Origin, node: RandomNode | None = None) -> None:
        self.origin, self.node = origin, node
        self._noted: collections.deque[tuple[int, Tensor]] = collections.deque(maxlen=8)
        origin.anchors.add(self)

    @property
    def state(self) -> Tensor | None:
        """The generator's state here, or None until `node` has been replayed."""
        return self.node.end_state if self.node else self.origin.state

    def state_at(self, offset: int) -> Tensor:
        """The state `offset` words further on. Asking in rising order is quickest."""
        earlier = (noted for noted in list(self._noted) if noted[0] <= offset)
        start, state = max(earlier, key=lambda noted: noted[0], default=(0, self.state))
        assert state is not None
        return self.note(offset, mt19937.advanced(state, offset - start)) if offset > start else state

    def note(self, offset: int, state: Tensor) -> Tensor:
        """Remember the state at `offset`, and return it."""
        self._noted.append((offset, state))
        return state

    def forget(self) -> None:
        """Drop every state that was worked out."""
        self._noted.clear()
        if self.node:
            self.node.end_state = None


@dataclasses.dataclass(frozen=True, eq=False)
class GeneratorPosition:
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

    def unknown_draws(self) -> Iterator[RandomNode]:
        """The draws that must be replayed to learn the state here, latest first."""
        anchor = self.anchor
        while anchor.state is None and anchor.node:
            yield anchor.node
            anchor = anchor.node.start.anchor

    @property
    def is_cheap(self) -> bool:
        """Whether little time is needed to learn the state here. A GPU draws a whole model in a moment."""
        sizes = (output.layout.numel for node in self.unknown_draws() for output in node.outputs)
        return self.device.type == "cuda" or all(total <= _CHEAP for total in itertools.accumulate(sizes))


class ActiveRecording(Protocol):
    """What has parked a generator. It keeps the positions alive for as long as `fork_rng` may return to them."""

    paused: bool
    positions: list[GeneratorPosition]


_placeholders: weakref.WeakValueDictionary[bytes, GeneratorPosition] = weakref.WeakValueDictionary()
_parked: dict[int, tuple[torch.Generator, weakref.ref[ActiveRecording]]] = {}
_resting: collections.deque[GeneratorPosition] = collections.deque(maxlen=16)
_lock = threading.RLock()


def default_generator(device: torch.device) -> torch.Generator | None:
    """The generator that random ops on `device` use, if it can be followed."""
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator if device.type == "cpu" else None


def position_of(generator: torch.Generator) -> GeneratorPosition:
    """Where `generator` stands."""
    state = generator.get_state()
    return _placeholders.get(_placeholder_key(state)) or GeneratorPosition(generator.device, Anchor(Origin(state)))


def record_draw(node: RandomNode, generator: torch.Generator, recording: ActiveRecording) -> None:
    """Note that `node` draws from `generator`, and park it."""
    with _lock:
        start = node.start = position_of(generator)
        if not start.history:
            _notice_other_draws(generator, recording)
        node.last_draw = node.serial
        words = words_drawn(node)
        # The dtype is left out, so that fast mode gives one model in every precision.
        history = _digest(start.history + repr([output.layout.shape for output in node.outputs]).encode())
        anchor, offset = (Anchor(start.origin, node), 0) if words is None else (start.anchor, start.offset + words)
        end = GeneratorPosition(start.device, anchor, offset, history)
        state = _derived_state(generator.get_state(), start.device, end.key + b"parked")
        state = mt19937.tagged(state, start.origin.tag) if start.device.type == "cpu" else state
        generator.set_state(state)
        _placeholders[_placeholder_key(state)] = end
        _parked[_torch.generator_id(generator)] = generator, weakref.ref(recording)
        recording.positions.append(end)


def _notice_other_draws(generator: torch.Generator, recording: ActiveRecording) -> None:
    """A state that is no placeholder, but has the tag of one, has come from it by draws that were not recorded."""
    if generator.device.type == "cpu" and (tag := mt19937.tag_of(generator.get_state())) is not None:
        for position in (*recording.positions, *_resting):
            position.origin.is_disturbed |= position.origin.tag == tag


def end_recording(recording: ActiveRecording) -> None:
    """Keep recognizing the placeholders that a recording leaves. `fork_rng` may have gone back to any."""
    with _lock:
        for generator, _ in _parked.values():
            position = _placeholders.get(_placeholder_key(generator.get_state()))
            if position is None:
                _notice_other_draws(generator, recording)
            elif position not in _resting:
                _resting.append(position)


def settle(generator: torch.Generator, state_at: Callable[[GeneratorPosition], Tensor]) -> None:
    """If `generator` is parked, give it the state that eager would have left."""
    with _lock:
        generator.set_state(state_at(position_of(generator)))


def release_generators(state_at: Callable[[GeneratorPosition], Tensor | None]) -> None:
    """Stop following the generators. Each gets its true state, or keeps its placeholder where `state_at` gives none."""
    with _lock:
        for key, (generator, parked_by) in list(_parked.items()):
            if _is_in_use(parked_by):
                continue
            del _parked[key]
            position = _placeholders.pop(_placeholder_key(generator.get_state()), None)
            if position is None:
                continue
            if position in _resting:
                _resting.remove(position)
            if (state := state_at(position)) is not None:
                generator.set_state(state)
            elif generator.device.type == "cpu":
                generator.set_state(mt19937.tagged(generator.get_state(), None))


def settle_cheap_generators(state_at: Callable[[GeneratorPosition], Tensor]) -> None:
    """Give each parked generator the state that eager would have left, if that takes little time."""
    with _lock:
        for generator, parked_by in _parked.values():
            position = _placeholders.get(_placeholder_key(generator.get_state()))
            if position is not None and position.is_cheap and not _is_in_use(parked_by):
                generator.set_state(state_at(position))


def _is_in_use(parked_by: weakref.ref[ActiveRecording]) -> bool:
    """Whether another thread is still recording with a generator."""
    return (recording := parked_by()) is not None and not recording.paused


def notice_draws(origins: Iterable[Origin]) -> None:
    """Mark the origin, if there is one, from whose placeholder the CPU generator has drawn."""
    with _lock:
        state = torch.default_generator.get_state()
        if _placeholder_key(state) not in _placeholders and (tag := mt19937.tag_of(state)) is not None:
            for origin in origins:
                origin.is_disturbed |= origin.tag == tag


def origins_of(versions: Iterable[Version]) -> list[Origin]:
    """The origins that the values of `versions` depend on, oldest first."""
    draws = [node for node in lineage(versions) if isinstance(node, RandomNode)]
    return list(dict.fromkeys(node.start.origin for node in sorted(draws, key=lambda node: node.serial)))


def keyed_generator(device: torch.device, key: bytes) -> torch.Generator:
    """A generator whose numbers are determined by `key`, and independent of any other key's."""
    generator = torch.Generator(device).manual_seed(int.from_bytes(_digest(key)[:7], "little"))
    return generator.set_state(_derived_state(generator.get_state(), device, key))


def _derived_state(state: Tensor, device: torch.device, key: bytes) -> Tensor:
    """A state like `state` whose numbers are determined by `key`, and independent of any other key's."""
    if device.type == "cpu":
        return mt19937.scrambled(state, key)
    generator = torch.Generator(device)
    generator.set_state(state)
    generator.set_offset(int.from_bytes(_digest(key)[:7], "little") * 4)  # Philox counts in fours
    return generator.get_state()


def words_drawn(node: RandomNode) -> int | None:
    """How many 32-bit words `node` takes from the CPU generator, if that is known without running it."""
    if node.function not in _COUNTABLE or node.outputs[0].device.type != "cpu":
        return None
    target: WrittenArgument = node.args[0]
    count = target.layout.numel
    if count < BLOCK or not target.layout.is_contiguous:
        return None
    rates = block_rates(node.function, target.layout.dtype, count % BLOCK)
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

    block, last = (mt19937.words_used(draw(count)[1]) for count in (BLOCK, BLOCK + rest))
    whole, end = draw(300 * BLOCK + rest)
    in_parts, _ = draw(BLOCK, 298 * BLOCK, BLOCK + rest)
    holds = torch.equal(whole, in_parts) and torch.equal(end, mt19937.advanced(start, 299 * block + last))
    return (block, last - block) if holds else None


def _placeholder_key(state: Tensor) -> bytes:
    """The start of a state. That of a placeholder is unique, and any draw changes it."""
    return state.numpy()[:64].tobytes()


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
