"""Keeping generated inputs away from GPU kernels that would assert on them.

A device-side assert ends the process's use of the GPU, and with it the training run. On the CPU, the same input
raises an ordinary exception.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common.pytree import tree_map_only
from lightning_forge.exporter import _torch

# Kernels that accept any values, and that would be slow to repeat on the CPU.
_ACCEPT_ANY_VALUES = re.compile(
    r"(add|baddb|b)?mm|matmul|linear|convolution|(native_|cudnn_|fused_)?(batch|layer|group|rms)_norm.*|"
    r"(log_|safe_)?softmax|scaled_dot_product.*|(flash|efficient)_attention.*|transformer_encoder.*|native_multi_head.*|"
    r"cudnn_rnn.*|lstm|gru|.*_pool\dd(_with_indices)?|upsample.*|(to_)?copy|to|clone|cat|stack|unsafe_view|.*_like|"
    r"new_.*|constant_pad_nd|local_scalar_dense"
)


class NoDeviceAsserts(_torch.TorchDispatchMode):
    """Checks each operator's arguments on the host first, unless the operator is known to accept any values."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__.strip("_"), kwargs or {}
        if indices := list(_indices(name, args)):  # cheaper than copying a whole table to the host
            for index, low, size in indices:
                if index.numel() and not low <= int(index.min()) <= int(index.max()) < size:
                    raise IndexError(f"{func} was given an index outside an axis of size {size}")
        elif not _accepts_any_values(func, name):
            host_args, host_kwargs = tree_map_only((Tensor, torch.device), _on_host, (args, kwargs))
            with contextlib.suppress(NotImplementedError):  # no CPU kernel, so there is nothing to learn
                func(*host_args, **host_kwargs)
        return func(*args, **kwargs)


def no_device_asserts(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Raise on a wrong value before it reaches a GPU. The CPU raises by itself."""
    return contextlib.nullcontext() if device.type == "cpu" else NoDeviceAsserts()  # type: ignore[no-untyped-call]


def _accepts_any_values(func: Any, name: str) -> bool:
    if func.namespace not in ("aten", "torchvision"):  # an extension's operator may launch its kernel on any tensor
        return True
    return func.is_view or torch.Tag.pointwise in func.tags or bool(_ACCEPT_ANY_VALUES.fullmatch(name))


def _on_host(value: Tensor | torch.device) -> Tensor | torch.device:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else torch.device("cpu")


def _indices(op: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each index argument of an op, with the lowest value that it may have and the size that it indexes."""
    if op == "embedding":
        yield args[1], 0, args[0].shape[0]
    elif op in ("gather", "index_select"):
        yield args[2], 0, args[0].shape[args[1]] if args[0].ndim else 1
    elif op.startswith("nll_loss") and op.endswith("forward"):
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(1, args[0].ndim - 1)]
    elif op == "index":
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype == torch.bool
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1
