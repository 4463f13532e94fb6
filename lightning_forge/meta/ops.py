"""What the recorder needs to know about ops."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import internals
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

    empty: internals.OpOverload
    sizes: slice
    fill: _Fill = lambda args: ()

    def allocate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Allocate what the factory would return."""
        options = {name: value for name, value in kwargs.items() if name != "generator"}
        if self.empty is aten.empty.memory_format and options.get("dtype") is None and len(args) == 2:
            options["dtype"] = torch.full((), args[1], device="cpu").dtype  # `torch.full` goes by the value
        tensor: Tensor = self.empty(*args[self.sizes], **options)
        return tensor


def _factories() -> dict[internals.OpOverload, Factory]:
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
def check_fill(op: internals.OpOverload, dtype: torch.dtype, *values: Any) -> None:
    """Raise now what eager would, for instance for a negative standard deviation."""
    options = {"generator": torch.Generator()} if is_random(op) else {}
    op(torch.empty(1, dtype=dtype, device="cpu"), *values, **options)


@functools.cache
def is_random(op: internals.OpOverload) -> bool:
    """Whether an op may draw from a generator."""
    return torch.Tag.nondeterministic_seeded in op.tags or "generator" in internals.argument_names(op)


def generator_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    """The generator that a call names."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def written_tensors(op: internals.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call may write."""
    if op.namespace == "c10d":  # these write without saying so
        return tensors_in(args)
    if not (names := internals.written_arguments(op)):
        return []
    given = dict(zip(internals.argument_names(op), args, strict=False)) | kwargs
    return tensors_in([value for name, value in given.items() if name in names])
