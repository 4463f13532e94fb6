"""Copying tensors out of a local or remote file by their byte offsets.

The file is not memory-mapped. A mapping counts towards the process's memory, does not work for remote files, and
kills the process when the file is truncated.
"""

import ctypes
import io
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import torch
from torch import Tensor

from lightning_forge.common.checkpoints.source import Index, StoredTensor
from lightning_forge.common.files import is_local, resolve

_BLOCK_BYTES = 4 << 20
_REMOTE_BLOCKS = 16  # blocks in one request
_REMOTE_WASTE = 1.1  # a request may fetch this much more than it is for


class _Scratch(threading.local):
    """One block for each thread. A new one for each read fragments the heap, by a third of a bfloat16 model's size."""

    _block: bytearray | None = None

    def take(self, nbytes: int) -> Tensor:
        if nbytes > _BLOCK_BYTES:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self._block = self._block or bytearray(_BLOCK_BYTES)
        return torch.frombuffer(self._block, dtype=torch.uint8, count=nbytes)


_scratch = _Scratch()


def open_without_read_ahead(path: str) -> IO[bytes]:
    """Open a file for reading. A remote one fetches only what is read, where s3fs would fetch 50 MiB each time."""
    filesystem, inner = resolve(path)
    return open(inner, "rb") if is_local(path) else filesystem.open(inner, "rb", cache_type="none")


class RawFile:
    """An open file that can be read at any offset."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self.file = file
        self.size = file.seek(0, os.SEEK_END)
        self._filesystem, self._inner = resolve(path)
        self._is_local = is_local(path)
        self._lock = threading.Lock()

    def rewound(self) -> IO[bytes]:
        """The file, for a reader that goes through all of it."""
        self.file.seek(0)
        return self.file if self._is_local else io.BytesIO(self.file.read())

    def read_bytes(self, offset: int, count: int) -> bytes:
        return self.read_ranges([(offset, count)])[0]

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Read several `(offset, count)` ranges. A store such as S3 is asked for them side by side."""
        if not self._filesystem.async_impl or len(ranges) < 2:
            with self._lock:
                parts = []
                for offset, count in ranges:
                    self.file.seek(offset)
                    parts.append(self.file.read(count))
        else:
            starts, ends = zip(*((offset, offset + count) for offset, count in ranges), strict=True)
            parts = self._filesystem.cat_ranges([self._inner] * len(ranges), list(starts), list(ends))
        for part, (_, count) in zip(parts, ranges, strict=True):
            if isinstance(part, Exception):
                raise part
            if len(part) != count:
                raise EOFError("the file is truncated")
        return parts

    def tensor(self, layout: Tensor, offset: int) -> StoredTensor:
        """The tensor shaped like the meta tensor `layout`, whose storage starts `offset` bytes into the file."""

        def read(index: Index, out: Tensor | None) -> Tensor:
            view = layout[index] if index else layout
            result = torch.empty(view.shape, dtype=view.dtype, device="cpu") if out is None else out
            if view.numel():
                self._copy(result, view, offset)
            return result

        return StoredTensor(layout.shape, layout.dtype, read)

    def _copy(self, target: Tensor, view: Tensor, offset: int) -> None:
        start, span = offset + int(view.storage_offset()) * view.itemsize, _span(view.shape, view.stride())
        if view.is_contiguous() and target.is_contiguous() and target.is_cpu and target.dtype == view.dtype:
            self._read_into(_memory_of(target), start)
        elif span * view.itemsize > _BLOCK_BYTES * (1 if self._is_local else _REMOTE_BLOCKS) and view.numel() > 1:
            outer = max((axis for axis in range(view.ndim) if view.shape[axis] > 1), key=view.stride)
            for target_half, view_half in zip(target.chunk(2, outer), view.chunk(2, outer), strict=True):
                self._copy(target_half, view_half, offset)
        else:
            block = _scratch.take(span * view.itemsize).view(view.dtype)
            memory = _memory_of(block)
            if self._is_local:
                self._read_into(memory, start)
            else:
                runs = [(at * view.itemsize, count * view.itemsize) for at, count in _runs(view.shape, view.stride())]
                parts = self.read_ranges([(start + at, count) for at, count in runs])
                for (at, count), part in zip(runs, parts, strict=True):
                    memory[at : at + count] = part
            target.copy_(block.as_strided(view.shape, view.stride()))

    def _read_into(self, memory: memoryview, offset: int) -> None:
        positional = self._is_local and hasattr(os, "preadv")
        step = _BLOCK_BYTES * (1 if positional else _REMOTE_BLOCKS)

        def read_block(at: int) -> None:
            block = memory[at : at + step]
            if not positional:
                block[:] = self.read_bytes(offset + at, len(block))
                return
            while block:
                if not (count := os.preadv(self.file.fileno(), [block], offset + at)):
                    raise EOFError("the file is truncated")
                block, at = block[count:], at + count

        starts = range(0, len(memory), step)
        threads = min(8, torch.get_num_threads(), len(starts)) if positional else 1
        if threads == 1:
            list(map(read_block, starts))
            return
        with ThreadPoolExecutor(threads) as pool:  # most of the time goes to page faults, and those run in parallel
            list(pool.map(read_block, starts))


def _memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor. `numpy()` would make its storage one that can never be resized."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _runs(shape: Sequence[int], stride: Sequence[int], start: int = 0) -> Iterator[tuple[int, int]]:
    """The start and length of stretches of storage that hold a view's elements, and few others."""
    span = _span(shape, stride)
    if span <= _REMOTE_WASTE * torch.Size(shape).numel():
        yield start, span
        return
    outer = max((axis for axis, size in enumerate(shape) if size > 1), key=stride.__getitem__)
    inner = [1 if axis == outer else size for axis, size in enumerate(shape)]
    for row in range(shape[outer]):
        yield from _runs(inner, stride, start + row * stride[outer])
