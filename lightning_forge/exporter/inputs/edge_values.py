"""Inputs at the edges of what a model may meet, where a wrong translation of an operator shows."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common._torch import tree_leaves
from lightning_forge.exporter import _torch, devices
from lightning_forge.exporter.inputs import synthetic
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.model.interface import Tensors

PADDED_ROW = "a fully padded row"
LARGE_INTEGERS = "large integers"

_LARGEST_EXACT_FLOAT = 1 << 24
_MAX_CANDIDATES = 4


@dataclasses.dataclass(frozen=True)
class EdgeValues:
    """One kind of edge value. The first of `candidates` that the model accepts is used."""

    label: str
    candidates: list[Tensors]


def edge_values(tensors: Tensors, axes: DynamicAxes, *, half_precision: bool) -> Iterator[EdgeValues]:
    """Yield each kind of edge value that these inputs can hold. Half precision has too little range for magnitudes."""
    rows = dict(axes.groups[axes.batch]) if axes.batch else {}
    masks = [name for name, tensor in tensors.items() if tensor.ndim > 1 and synthetic.is_mask(name, tensor)]
    data = {name: tensor for name, tensor in tensors.items() if tensor.numel() and not synthetic.is_mask(name, tensor)}
    floats = [name for name, tensor in data.items() if tensor.is_floating_point()]
    measured = [name for name in floats if synthetic.is_measured(name, tensors[name])]
    integers = [name for name, tensor in data.items() if synthetic.is_integer(tensor) and not synthetic.is_length(name)]

    def kind(label: str, change: Callable[[str], Tensor], *choices: list[str]) -> EdgeValues:
        distinct = list(dict.fromkeys(tuple(names) for names in choices if names))[:_MAX_CANDIDATES]
        return EdgeValues(label, [tensors | {name: change(name) for name in names} for names in distinct])

    def zero_row(name: str) -> Tensor:
        return _with_row(tensors[name], rows[name], -1, 0) if name in rows else torch.zeros_like(tensors[name])

    def padded_row(name: str) -> Tensor:
        # Which value hides a position is not known, so the first row gets one and the last row the other.
        mask, axis = tensors[name], rows.get(name, 0)
        other = mask.min().item() if mask.is_floating_point() and mask.min() < 0 else 1
        return _with_row(_with_row(mask, axis, 0, other), axis, -1, 0)

    alone = [[name] for name in integers]
    wide = [[name] for name in integers if tensors[name].dtype == torch.int64]
    yield kind("a row of zeros", zero_row, [*floats, *integers], floats)
    yield kind(PADDED_ROW, padded_row, [name for name in masks if name in rows and tensors[name].numel()])
    yield kind("duplicate indices", lambda name: tensors[name] // 2, integers, *alone)
    if not half_precision:
        yield kind("large values", lambda name: tensors[name] * 100, measured)
        yield kind("tiny values", lambda name: tensors[name] * 1e-6, measured)
        yield kind(LARGE_INTEGERS, lambda name: tensors[name] * 1000 + 1_700_000_000_999, *wide)


class IntegersStayIntegers(_torch.TorchDispatchMode):
    """Raises when a large integer becomes a float, which cannot hold it, or a Python number, which may size a loop."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        operands = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf.dtype == torch.int64]
        is_large = any(operand.numel() and operand.abs().max() > _LARGEST_EXACT_FLOAT for operand in operands)
        if is_large and (torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags):
            raise OverflowError(f"{func} would take a size or a number from a large integer")
        is_too_large = False
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not (is_too_large := is_large and devices.is_out_of_memory(error)):
                raise
        if is_too_large:  # raised here, so that it is not taken for a lack of memory
            raise OverflowError(f"{func} would take a size from a large integer")
        if is_large and any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(result)):
            raise OverflowError(f"{func} rounds a large integer to a float")
        return result


def _with_row(tensor: Tensor, axis: int, row: int, value: float) -> Tensor:
    changed = tensor.clone()
    changed.select(axis, row).fill_(value)
    return changed
