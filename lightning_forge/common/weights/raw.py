"""Copying tensors out of a file by their byte offsets.

The file is not memory-mapped. A mapping counts towards the process's memory, does not work for remote files, and
kills the process when the file is truncated.
"""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import torch

from lightning_forge.common.files import is_local, resolve
from lightning_forge.common.memory import allocate
from lightning_forge.common.weights.source import Entry, Index

_BLOCK_BYTES = 4 << 20


class RawFile:
    """A local or remote file that is open for reads at any offset."""

    def __init__(self, path: str) -> None:
        filesystem, inner = resolve(path)
        local = is_local(path)
        self.path = path
        self.file: IO[bytes] = open(inner, "rb") if local else filesystem.open(inner, "rb")  # noqa: SIM115
        self.size = self.file.seek(0, os.SEEK_END)
        self.file.seek(0)
        self._positional = local and hasattr(os, "preadv")
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(min(8, torch.get_num_threads()))

    def close(self) -> None:
        self._pool.shutdown()
        self.file.close()

    def read_bytes(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self._fill(memoryview(buffer), offset)
        return bytes(buffer)

    def entry(self, layout: torch.Tensor, offset: int) -> Entry:
        """The tensor shaped like the meta tensor `layout`, whose storage starts `offset` bytes into the file."""

        def read(index: Index) -> torch.Tensor:
            view = layout[index] if index else layout
            result = torch.empty(0, dtype=view.dtype, device="cpu")
            result.set_(allocate(view.nbytes, result.device), 0, view.shape)  # type: ignore[call-overload]
            if view.numel():
                self._copy(result, view, offset)
            return result

        return Entry(layout.shape, layout.dtype, read)

    def _copy(self, target: torch.Tensor, view: torch.Tensor, offset: int) -> None:
        start = offset + int(view.storage_offset()) * view.itemsize
        if view.is_contiguous() and target.is_contiguous():
            self._fill_tensor(target, start)
            return
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        if span * view.itemsize <= _BLOCK_BYTES:
            block = torch.empty(span, dtype=view.dtype, device="cpu")
            self._fill_tensor(block, start)
            target.copy_(block.as_strided(view.shape, view.stride()))
            return
        outer = max((axis for axis in range(view.ndim) if view.shape[axis] > 1), key=view.stride)
        for target_half, view_half in zip(target.chunk(2, outer), view.chunk(2, outer), strict=True):
            self._copy(target_half, view_half, offset)

    def _fill_tensor(self, tensor: torch.Tensor, offset: int) -> None:
        # `numpy()` would make the storage one that can never be resized.
        buffer = memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
        if not self._positional or len(buffer) <= _BLOCK_BYTES:
            self._fill(buffer, offset)
            return
        # Most of the time goes to page faults in the new memory, and those run in parallel.
        starts = range(0, len(buffer), _BLOCK_BYTES)
        list(self._pool.map(lambda at: self._fill(buffer[at : at + _BLOCK_BYTES], offset + at), starts))

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while len(buffer):
            if self._positional:
                count = os.preadv(self.file.fileno(), [buffer], offset)
            else:
                with self._lock:
                    self.file.seek(offset)
                    data = self.file.read(min(len(buffer), 16 * _BLOCK_BYTES))
                count = len(data)
                buffer[:count] = data
            if not count:
                raise EOFError("the file is truncated")
            buffer, offset = buffer[count:], offset + count
