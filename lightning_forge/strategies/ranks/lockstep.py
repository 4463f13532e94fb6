"""Keeping the ranks' collectives matched when the model takes another path on each.

A sharded model communicates from inside the user's code. If two ranks call different layers, their collectives pair up
all the same, and each gets the other's weights or gradients. So before each one, the ranks compare what they are about
to do. That travels in a process group of its own, and so waits neither for the weights nor for the GPU's queue.
"""

import contextlib
import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_forge.errors import StrategyError

_NUMBERS = 1 << 32
_GROUPS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class Kind(enum.IntEnum):
    """What a rank is about to do. Where ranks differ, the highest goes first."""

    JOINT = 0  # needs every rank at this very point
    OPTIONAL = 1  # can be left out, or be done another way, if the others are elsewhere
    SERVED = 2  # the others can take part from wherever they are


class Event(NamedTuple):
    """A collective. `what` says in words what this rank is doing."""

    kind: Kind
    number: int
    what: str


class Lockstep:
    """Where the ranks that share a model meet.

    Args:
        groups: The ranks of each such group. Making a `Lockstep` is collective over all of them.
        width: The most flags that an event has.
        serve: Called on every rank with the number of a `SERVED` event that only some want, and whether this one does.

    Attributes:
        group: The process group in which they meet, or None for a rank that is alone.
    """

    def __init__(
        self,
        groups: list[list[int]],
        device: torch.device,
        width: int = 0,
        serve: Callable[[int, bool], None] | None = None,
    ) -> None:
        self._device, self._width, self._serve = device, width, serve
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.group = None
        if len(groups[0]) > 1:
            known = _GROUPS.setdefault(dist.group.WORLD, {})
            if str(groups) not in known:
                timeout = dist.group.WORLD.get_group_store().timeout  # type: ignore[union-attr]
                known[str(groups)], _ = dist.new_subgroups_by_enumeration(groups, timeout=timeout)
            self.group = known[str(groups)]

    def meet(self, event: Event, flags: Sequence[int] = ()) -> list[int] | None:
        """Wait until this rank may go on, and serve the others meanwhile.

        Returns:
            If every rank is at `event`, the highest value of each flag. Otherwise None.

        Raises:
            StrategyError: If the ranks are at different `JOINT` events.
        """
        mine = event.kind * _NUMBERS + event.number % _NUMBERS
        while True:
            first, last, *merged = self.highest([mine, -mine, *flags, *[0] * (self._width - len(flags))])
            if first == -last:
                return merged[: len(flags)]
            kind, number = divmod(first, _NUMBERS)
            if kind == Kind.JOINT:
                raise StrategyError(
                    f"The ranks have parted ways: rank {dist.get_rank()} is {event.what}, and another is not. Under "
                    "this strategy every rank must do that. Move it out of any condition on the rank or the batch, "
                    'or use `strategy="ddp"`.'
                )
            if kind == Kind.SERVED and self._serve is not None:
                self._serve(number, first == mine)
            if first == mine:
                return None

    def agree(self, value: int) -> bool:
        """Return whether every rank has this value. Call it where they have just met."""
        high, low = self.highest([value, -value])
        return high == -low

    def highest(self, values: list[int]) -> list[int]:
        """Return the highest of each value over the ranks. Call it where they have just met."""
        if self.group is None:
            return values
        with contextlib.nullcontext() if self._stream is None else self._stream:
            tensor = torch.tensor(values, dtype=torch.int64, device=self._device)
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
            return tensor.tolist()
