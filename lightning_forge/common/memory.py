"""Allocating the memory of large tensors that are about to be filled."""

import ctypes
import functools
import mmap
import sys
from typing import Any

import torch

_HUGE_PAGE = 2 << 20


def allocate(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """An ordinary storage. Linux is asked for huge pages, since page faults cost as much as filling them."""
    storage = torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    if sys.platform == "linux" and device.type == "cpu" and nbytes >= 2 * _HUGE_PAGE:
        start = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (storage.data_ptr() + nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return storage


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
