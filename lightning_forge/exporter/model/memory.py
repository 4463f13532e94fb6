"""How much memory a model takes, and how much is left."""

import contextlib
import itertools
from pathlib import Path

import psutil
import torch
from torch import nn

from lightning_forge.exporter.swaps.layers.bitsandbytes import weight_count

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def weight_bytes(module: nn.Module, dtype: torch.dtype | None = None) -> int:
    """Return the size of the parameters and buffers, with floats and quantized weights in `dtype` if it is given."""

    def size_of(tensor: torch.Tensor) -> int:
        floats = weight_count(tensor) or tensor.is_floating_point() * tensor.numel()
        return floats * dtype.itemsize if dtype and floats else tensor.numel() * tensor.itemsize

    return sum(map(size_of, itertools.chain(module.parameters(), module.buffers())))


def available_memory() -> int:
    """Return how much more host memory this process can take, within the limit of its container."""
    available = [psutil.virtual_memory().available]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            available.append(int(Path(file).read_text()) - psutil.Process().memory_info().rss)
    return int(min(available))
