"""Sharing a result or an error between ranks, through the store of the default process group.

The store is reachable wherever the process group is, and waiting on it never trips NCCL's watchdog. Ranks wait by
polling it, so that their signal handlers still run.
"""

import atexit
import contextlib
import itertools
import logging
import pickle
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_forge.errors import ForgeError, StrategyError
from lightning_forge.strategies.ranks import signals

T = TypeVar("T")

_LOG = logging.getLogger(__name__)

_SECONDS_TO_REPORT_AN_ERROR = 60.0
_LONGEST_POLL_SECONDS = 0.2
_TIMEOUTS_FOR_A_BUSY_RANK = 24
_BUSY_CPU_SHARE = 0.05


class _Channel:
    """The keys of one process group, and a thread that tells the other ranks whether this one is computing."""

    def __init__(self, group: Any, prefix: str) -> None:
        self._group, self._prefix = weakref.ref(group), prefix  # a destroyed group must release its port
        self.timeout: float = group.get_group_store().timeout.total_seconds()
        self.rounds = itertools.count()
        self.is_waiting = False

    @property
    def store(self) -> Any:
        group: Any = self._group()
        return dist.PrefixStore(self._prefix, group.get_group_store())  # type: ignore[attr-defined]

    def start_heartbeat(self) -> None:
        stop = threading.Event()
        thread = threading.Thread(target=self._beat, args=(stop,), name="lightning-forge-heartbeat", daemon=True)
        thread.start()
        atexit.register(thread.join, 5)
        atexit.register(stop.set)

    def _beat(self, stop: threading.Event) -> None:
        interval, used = min(self.timeout / 10, 60), time.process_time()
        while not stop.wait(interval) and self._group() is not None:
            before, used = used, time.process_time()
            if not self.is_waiting and used - before > _BUSY_CPU_SHARE * interval:
                try:
                    self.store.add("progress", 1)
                except Exception:
                    _LOG.debug("The store is gone.", exc_info=True)
                    return

    def meet(self, name: str, *, wait: bool = True, seconds: float | None = None) -> None:
        """Arrive at `name`, and wait for the other ranks for as long as they make progress, or for `seconds`."""
        store, world_size = self.store, dist.get_world_size()
        store.set(f"{name}/{dist.get_rank()}", "")
        store.add(name, 1)
        now = time.monotonic()
        give_up = now + (self.timeout * _TIMEOUTS_FOR_A_BUSY_RANK if seconds is None else seconds)
        last_progress, progress, pause = now, None, 0.001
        self.is_waiting = True
        try:
            # With a signal postponed here, the others may be in its handler, waiting for this rank.
            while wait and store.add(name, 0) < world_size and not signals.any_postponed():
                now = time.monotonic()
                if (latest := store.add("progress", 0)) != progress:
                    last_progress, progress = now, latest
                if now > give_up or now > last_progress + self.timeout:
                    missing = [rank for rank in range(world_size) if not store.check([f"{name}/{rank}"])]
                    raise StrategyError(self._timeout_message(missing, is_idle=now <= give_up))
                time.sleep(pause := min(pause * 1.5, _LONGEST_POLL_SECONDS))
        finally:
            self.is_waiting = False

    def _timeout_message(self, missing: list[int], *, is_idle: bool) -> str:
        state = f"has been idle for {self.timeout:g} s"
        if not is_idle:
            state = f"is still busy after {self.timeout * _TIMEOUTS_FOR_A_BUSY_RANK:g} s"
        return (
            f"Rank {dist.get_rank()} stopped waiting for rank {', '.join(map(str, missing[:8]))}, which {state}. "
            "It may have died or be stuck; see its log. To wait longer, raise the strategy's `timeout`."
        )


_CHANNELS: weakref.WeakKeyDictionary[Any, _Channel] = weakref.WeakKeyDictionary()


def _channel() -> _Channel:
    """Return the channel of the default process group. Collective the first time."""
    group = dist.group.WORLD
    if group not in _CHANNELS:
        prefix = [f"lightning_forge/{uuid.uuid4().hex}"]  # torchrun's store outlives a restart of the ranks
        dist.broadcast_object_list(prefix, src=0)
        _CHANNELS[group] = _Channel(group, prefix[0])
        _CHANNELS[group].start_heartbeat()
    return _CHANNELS[group]


@contextlib.contextmanager
def _round() -> Iterator[list[Any]]:
    """Run the block on every rank. Afterwards all raise if one did, and the list holds what rank zero put in it."""
    channel = _channel()
    name, is_rank_zero = str(next(channel.rounds)), dist.get_rank() == 0
    shared: list[Any] = []
    try:
        yield shared
        if is_rank_zero:
            channel.store.set(f"{name}/shared", pickle.dumps(shared))
    except (Exception, signals.Preempted) as error:
        try:
            channel.store.compare_set(f"{name}/error", "", pickle.dumps(_for_other_ranks(error)))
            channel.meet(f"{name}/done", wait=False)
            # The others may be stuck in a collective that this rank never reached. Then only its exit frees them.
            channel.meet(f"{name}/read", seconds=_SECONDS_TO_REPORT_AN_ERROR)
        except RuntimeError:
            _LOG.debug("Not every rank has read the error.", exc_info=True)
        raise
    channel.meet(f"{name}/done")
    failure = pickle.loads(channel.store.get(f"{name}/error")) if channel.store.check([f"{name}/error"]) else None
    if failure is None and not is_rank_zero:
        shared[:] = pickle.loads(channel.store.get(f"{name}/shared"))
    channel.meet(f"{name}/read", wait=is_rank_zero)  # the store may end with rank zero's process
    if failure is not None:
        raise failure


def _for_other_ranks(error: BaseException) -> BaseException:
    if isinstance(error, signals.Preempted):
        return signals.Preempted()
    ours = (cls for cls in type(error).__mro__ if cls.__module__ == ForgeError.__module__)
    kind: type[BaseException] = next(ours, ForgeError)
    return kind(f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}")


@contextlib.contextmanager
def sync_errors() -> Iterator[None]:
    """If the block raises on any rank, raise on all of them, with the cause."""
    with signals.one_sigterm(), _round():
        yield


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank zero, and return its result or raise its error on every rank."""
    with signals.one_sigterm(), _round() as shared:
        if dist.get_rank() == 0:
            shared.append(work())
    result: T = shared[0]
    return result
