"""Which of torch's functions need more from a deferred tensor than its shape."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_forge.meta import internals

Function = Callable[..., Any]

# These hand out a tensor's memory, or reach it without going through the dispatcher.
NEED_MEMORY = frozenset(
    {
        *("numpy", "__array__", "__dlpack__", "__dlpack_device__", "__cuda_array_interface__.get", "data_ptr"),
        *("const_data_ptr", "untyped_storage", "storage", "_typed_storage", "__reduce_ex__", "share_memory_"),
        *("apply_", "map_", "map2_", "resize_", "resize_as_", "pin_memory", "is_set_to"),
        *(f"sparse_{layout}_tensor" for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed")),
    }
)
SHAPE_QUERIES = frozenset({"size", "dim", "numel", "stride", "shape.get", "ndim.get", "dtype.get", "requires_grad.get"})
NEED_VALUES = frozenset({"tolist", "__repr__", "__format__"})
# These go by a tensor's device and dtype alone.
NEED_DEVICE = frozenset({"device.get", "is_cpu.get", "is_cuda.get", "get_device", "new", "new_tensor", "is_pinned"})

_CHOOSE_A_KERNEL = frozenset(
    {
        *("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"),
        *("lstm_cell", "gru_cell", "interpolate", "svd", "svd_lowrank", "pca_lowrank", "nuclear_norm", "pinverse"),
    }
)
_HAVE_ONE_KERNEL = frozenset({"linalg_qr", "linalg_vector_norm"})


def name_of(function: Function) -> str:
    """A function's name. A property gives `name.get` or `name.set`."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        owner = function.__self__  # type: ignore[attr-defined]
        return f"{getattr(owner, '__name__', None) or owner.fget.__name__}.{name.strip('_')}"
    return name


def chooses_a_kernel(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a function would round, draw or lay out its result differently on the meta device, or under a mode."""
    if name.startswith(("linalg_", "fft_")):
        return name not in _HAVE_ONE_KERNEL
    return name in _CHOOSE_A_KERNEL or (name == "norm" and kwargs.get("p") == "nuc")


def is_autocast(name: str, function: Function, device_type: str) -> bool:
    """Whether autocast, which passes over meta tensors, may apply to a call in eager."""
    if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return False
    calls_others = getattr(function, "__module__", None) in ("torch.nn.functional", "torch.functional")
    return calls_others or internals.is_autocast(name.removeprefix("__").removesuffix("__"), device_type)
