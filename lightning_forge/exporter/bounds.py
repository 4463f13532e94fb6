"""Checking indices on the CPU's side, before a GPU kernel gets them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_forge.exporter import internals


class BoundsCheck(internals.TorchDispatchMode):
    """Raises `IndexError` for an index out of range. A GPU would assert, and be lost to the training run."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        for index, low, size in _indices(func.overloadpacket.__name__.strip("_"), args):
            if index.numel() and not low <= int(index.min()) <= int(index.max()) < size:
                raise IndexError(f"{func} was given an index outside an axis of size {size}")
        return func(*args, **(kwargs or {}))


def _indices(op: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each index argument of an op, with the lowest value that it may have and the size that it indexes."""
    if op.startswith("embedding"):
        yield args[1], 0, args[0].shape[0]
    elif op.startswith(("gather", "scatter", "index_select", "index_add", "index_copy", "index_fill")):
        yield args[2], 0, args[0].shape[args[1]] if args[0].ndim else 1
    elif op.startswith("nll_loss") and op.endswith("forward"):
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(1, args[0].ndim - 1)]
    elif op in ("index", "index_put"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype == torch.bool
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1
