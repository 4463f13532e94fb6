"""How much memory a model takes, how much is left, and what running out of it looks like."""

import contextlib
import itertools
import re
from pathlib import Path

import psutil
import torch
from torch import nn

from lightning_forge.exporter import diagnostics

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OUT_OF_MEMORY = re.compile(r"out of memory|(can't|failed to) allocate memory|ALLOC_FAILED", re.IGNORECASE)


def weight_bytes(module: nn.Module, dtype: torch.dtype | None = None) -> int:
    """Return the size of the parameters and buffers, with floats in `dtype` if it is given."""
    return sum(
        tensor.numel() * (dtype if dtype and tensor.is_floating_point() else tensor.dtype).itemsize
        for tensor in itertools.chain(module.parameters(), module.buffers())
    )


def available_memory() -> int:
    """Return how much more host memory this process can take, within the limit of its container."""
    available = [psutil.virtual_memory().available]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            available.append(int(Path(file).read_text()) - psutil.Process().memory_info().rss)
    return int(min(available))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, says that the host or a GPU ran out of memory."""
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(cause))
        for cause in diagnostics.causes(error)
    )
