"""What the two modes need to know about torch's ops and functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import tensors_in

aten = torch.ops.aten

# In-place ops that set every element of their first argument without reading it.
OVERWRITES = frozenset(
    {
        aten.uniform_.default,
        aten.normal_.default,
        aten.fill_.Scalar,
        aten.fill_.Tensor,
        aten.zero_.default,
        aten.copy_.default,
    }
)

_Fill = Callable[[tuple[Any, ...]], tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Factory:
    """An op that equals an allocation followed by an in-place op.

    Attributes:
        empty: The op that allocates.
        sizes: Which of the factory's positional arguments that op takes.
        fill: Given the factory's positional arguments, the in-place op and its arguments, if any.
    """

    empty: _torch.OpOverload
    sizes: slice
    fill: _Fill = lambda args: ()

    def allocate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Allocate what the factory would return."""
        options = {name: value for name, value in kwargs.items() if name != "generator"}
        if self.empty is aten.empty.memory_format and options.get("dtype") is None and len(args) == 2:
            options["dtype"] = torch.full((), args[1], device="cpu").dtype  # `torch.full` goes by the value
        tensor: Tensor = self.empty(*args[self.sizes], **options)
        return tensor


def _factories() -> dict[_torch.OpOverload, Factory]:
    plain = functools.partial(Factory, aten.empty.memory_format, slice(1))
    like = functools.partial(Factory, aten.empty_like.default, slice(1))
    new = functools.partial(Factory, aten.new_empty.default, slice(2))
    fills: dict[str, _Fill] = {
        "empty": lambda args: (),
        "zeros": lambda args: (aten.zero_.default,),
        "ones": lambda args: (aten.fill_.Scalar, 1),
        "full": lambda args: (aten.fill_.Scalar, args[-1]),
        "rand": lambda args: (aten.uniform_.default,),
        "randn": lambda args: (aten.normal_.default,),
    }
    table = {
        aten.empty_strided.default: Factory(aten.empty_strided.default, slice(2)),
        aten.new_empty_strided.default: Factory(aten.new_empty_strided.default, slice(3)),
        aten.normal.float_float: Factory(
            aten.empty.memory_format, slice(2, 3), lambda args: (aten.normal_.default, *args[:2])
        ),
    }
    for name, fill in fills.items():
        for packet, make in ((name, plain), (f"{name}_like", like), (f"new_{name}", new)):
            for overload in ("default", "generator", "memory_format"):
                if hasattr(aten, packet) and overload in getattr(aten, packet).overloads():
                    table[getattr(getattr(aten, packet), overload)] = make(fill)
    return table


FACTORIES = _factories()


@functools.lru_cache(maxsize=256, typed=True)
def check_fill(op: _torch.OpOverload, dtype: torch.dtype, *values: Any) -> None:
    """Raise now what eager would, for instance for a negative standard deviation."""
    options = {"generator": torch.Generator()} if is_random(op) else {}
    op(torch.empty(1, dtype=dtype, device="cpu"), *values, **options)


@functools.cache
def is_random(op: _torch.OpOverload) -> bool:
    """Whether an op may draw from a generator."""
    return torch.Tag.nondeterministic_seeded in op.tags or "generator" in _torch.argument_names(op)


def is_quantized_dtype(value: object) -> bool:
    """Whether an argument asks for a quantized result, which a meta kernel gives as a plain tensor."""
    return isinstance(value, torch.dtype) and str(value).startswith("torch.q")


def generator_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    """The generator that a call names."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def written_tensors(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call may write."""
    if op.namespace == "c10d":  # these write without saying so
        return tensors_in(args)
    if not (names := _torch.written_arguments(op)):
        return []
    given = dict(zip(_torch.argument_names(op), args, strict=False)) | kwargs
    return tensors_in([value for name, value in given.items() if name in names])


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
# These also reach the memory of the tensors that they make.
BYPASS_THE_DISPATCHER = frozenset(f"_sobol_engine_{name}" for name in ("initialize_state_", "scramble_", "ff_", "draw"))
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
    return calls_others or _torch.is_autocast(name.removeprefix("__").removesuffix("__"), device_type)
