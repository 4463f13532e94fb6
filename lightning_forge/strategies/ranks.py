"""Keeping ranks in step: sharing a result, a failure or a random state.

All of it runs over a gloo group of its own with a long timeout, so that waiting never trips NCCL's watchdog.
"""

import contextlib
import datetime
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_forge.common.randomness import RandomState
from lightning_forge.errors import ForgeError

T = TypeVar("T")

_PATIENCE = datetime.timedelta(days=7)
_SECONDS_TO_REPORT = 60.0
_GROUPS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def side_group() -> Any:
    """Return the gloo group of all ranks. Collective the first time."""
    if dist.group.WORLD not in _GROUPS:
        _GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return _GROUPS[dist.group.WORLD]


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank zero, and return its result or raise its error on every rank."""
    box: list[Any] = [None]
    with together():
        if dist.get_rank() == 0:
            box[0] = work()
    dist.broadcast_object_list(box, src=0, group=side_group())
    result: T = box[0]
    return result


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block raises on any rank, raise on all of them, with the cause."""
    group = side_group()
    try:
        yield
    except Exception as error:
        # The others may be stuck in a collective that this rank never reached. Then only its exit frees them.
        telling = threading.Thread(target=_tell, args=(group, error), daemon=True)
        telling.start()
        telling.join(_SECONDS_TO_REPORT)
        raise
    for rank, failure in enumerate(_exchange(group, None)):
        if failure is not None:
            kind, message = failure
            raise kind(f"Rank {rank} failed with {message}")


def _tell(group: Any, error: Exception) -> None:
    kind = next((cls for cls in type(error).__mro__ if cls.__module__ == ForgeError.__module__), ForgeError)
    with contextlib.suppress(RuntimeError):  # the others have gone already
        _exchange(group, (kind, f"{type(error).__name__}: {error}"))


def _exchange(group: Any, value: object) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=group)
    return values


@contextlib.contextmanager
def one_random_state(device: torch.device) -> Iterator[None]:
    """Draw rank zero's random numbers on every rank. A rank that had another state gets it back afterwards."""
    own = RandomState.now([device])
    shared = on_rank_zero(lambda: own)
    if shared == own:
        yield
        return
    shared.restore([device])
    try:
        yield
    finally:
        own.restore([device])


def copy_from_rank_zero(module: nn.Module, device: torch.device) -> None:
    """Give every rank rank zero's values of the tensors that have data and are not sharded yet, as DDP does."""
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            if not isinstance(tensor, DTensor) and not tensor.is_meta:
                value = tensor.detach().to(device).contiguous()
                dist.broadcast(value.view(-1).view(torch.uint8), src=0)
                tensor.copy_(value)
