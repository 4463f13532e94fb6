"""Noticing that another thread has written to a deferred tensor. Modes belong to one thread, so that write is lost.

A thread that starts during the recording is watched from inside. Of an older one, only what torch counts on the tensor
can be seen, which leaves out a write through `.data`.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_forge.common._torch import write_count
from lightning_forge.common.names import function_name
from lightning_forge.meta import _torch
from lightning_forge.meta.recording.deferred_tensor import is_guarded
from lightning_forge.meta.recording.storage import DeferredStorage, deferred_storage, deferred_storages

_lock = threading.Lock()
_recorders: list[int] = []


def note_writes(deferred: DeferredStorage) -> None:
    """Remember how often the tensors of a storage have been written, all of it recorded."""
    if deferred.writes is not None:
        deferred.writes = deferred.version, {id(tensor): write_count(tensor) for tensor in deferred.tensors()}
        deferred.most_writes, deferred.left_at = max([deferred.most_writes, *deferred.writes[1].values()]), None


def stop_counting(deferred: DeferredStorage) -> None:
    """A tensor that moves to another storage goes on sharing its count with those that stay."""
    deferred.writes = None


def check_writes(deferred: DeferredStorage) -> None:
    """Mark a storage whose tensors have been written since, with nothing recorded."""
    version, counts = deferred.writes or (None, {})
    if version is deferred.version:
        for tensor in deferred.tensors():
            deferred.has_lost_write |= write_count(tensor) > counts.get(id(tensor), sys.maxsize)


def end_counting(deferred: DeferredStorage) -> None:
    """From here on, a guard sees each write, on the tensors that have one."""
    check_writes(deferred)
    if deferred.writes is not None:
        is_counted = deferred.writes[0] is deferred.version
        note_writes(deferred)
        deferred.writes, deferred.left_at = (None, {}), deferred.version if is_counted else None


def has_lost_write(tensor: Tensor) -> bool:
    """Whether another thread has written to a deferred tensor, or anything has while it had no guard."""
    count = 0 if is_guarded(tensor) else write_count(tensor)
    return any(
        each.has_lost_write or (each.left_at is each.version and count > each.most_writes)
        for each in deferred_storages(tensor)
    )


@contextlib.contextmanager
def watching_new_threads() -> Iterator[None]:
    """Have threads that start inside the block mark the deferred tensors that they write to."""
    with _lock:
        _recorders.append(threading.get_ident())
        if threading.getprofile() is None:
            threading.setprofile(_start_watching)
    try:
        yield
    finally:
        with _lock:
            _recorders.remove(threading.get_ident())
            if not _recorders and threading.getprofile() is _start_watching:
                threading.setprofile(None)


def _start_watching(*_: object) -> None:
    mode = _WriteWatch().__enter__()  # type: ignore[no-untyped-call]

    def stop_when_done(*_: object) -> None:
        if not _recorders and id(_torch.innermost_function_mode()) == id(mode):
            sys.setprofile(None)
            mode.__exit__(None, None, None)

    sys.setprofile(stop_when_done)


class _WriteWatch(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(function)
        writes = name in ("data.get", "__setitem__") or (name.endswith("_") and not name.endswith(("__", "grad_")))
        if writes and args and isinstance(args[0], Tensor) and threading.get_ident() not in _recorders:
            with _torch.no_torch_function():
                if (deferred := deferred_storage(args[0])) and not is_guarded(args[0]):
                    deferred.has_lost_write = True
        return function(*args, **(kwargs or {}))
