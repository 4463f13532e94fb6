"""Scatters, selections, sorts and cumulative operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_forge.exporter.formats.onnx.operators.registry import DECOMPOSE, decomposes

aten = torch.ops.aten


def along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """Return `vector` shaped to broadcast along axis `dim` of a tensor of rank `ndim`."""
    return vector.reshape(-1, *[1] * (ndim - 1 - dim % ndim))


@decomposes(aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(condition: Tensor, a: Any, b: Any) -> Any:
    """The exporter of torch 2.11 cannot promote integers beside a Python float."""
    if not any(type(x) is float for x in (a, b)) or any(isinstance(x, torch.SymInt | torch.SymFloat) for x in (a, b)):
        return NotImplemented
    dtype = torch.result_type(a, b)
    a, b = (x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype) for x in (a, b))
    return torch.where(condition, a, b)


def scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Return the running result of an associative function, in one step for each bit of the axis's size."""
    if not x.ndim:
        return x.clone()
    size = x.shape[dim]
    positions = torch.arange(size)
    for bit in range(max(size - 1, 1).bit_length() if isinstance(size, int) else 31):
        has_earlier = positions >= 2**bit
        earlier = x.index_select(dim, (positions - 2**bit) * has_earlier)
        x = torch.where(along(has_earlier, dim, x.ndim), combine(earlier, x), x)
    return x


@decomposes(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """The stock translation subtracts the whole axis's maximum, so earlier, smaller entries underflow."""
    return scan(torch.logaddexp, x, dim)


@decomposes(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Has no translation."""
    return scan(torch.mul, x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim)


def _running_extreme(pick: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Any:
    """`cummax` and `cummin` have no translation. Of equal values, the index is the last one's."""
    if not x.ndim:
        return NotImplemented
    values = scan(pick, x, dim)
    return values, scan(torch.maximum, along(torch.arange(x.shape[dim]), dim, x.ndim) * (x == values), dim)


decomposes(aten.cummax.default)(functools.partial(_running_extreme, torch.maximum))
decomposes(aten.cummin.default)(functools.partial(_running_extreme, torch.minimum))


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    """The stock translation of "mean" keeps the last value that is scattered to a place."""
    if reduce != "mean":
        return NotImplemented
    src = src[tuple(slice(size) for size in index.shape)]
    sums = x.scatter_reduce(dim, index, src, "sum", include_self=include_self)
    counts = torch.ones_like(x).scatter_reduce(dim, index, torch.ones_like(src), "sum", include_self=include_self)
    return sums / counts if x.is_floating_point() else sums // counts


@decomposes(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    """Has no translation."""
    if not x.ndim:
        return NotImplemented
    index = along(index.long(), dim, x.ndim).expand(source.shape)
    return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)


@decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The stock translation multiplies by a mask and sums, so one infinity off the diagonal gives NaN."""
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = torch.arange(torch.sym_min(x.shape[-2], x.shape[-1]))
    return x.flatten(-2).index_select(-1, positions * (x.shape[-1] + 1))


@decomposes(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Has no translation. `TopK`, which the other overload becomes, is stable."""
    return aten.sort.default(x, dim, descending)


@decomposes(aten.aminmax.default)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    """Fails to translate without `dim`."""
    dims = list(range(x.ndim)) if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@decomposes(aten.searchsorted.Tensor)
def searchsorted(
    bounds: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Has no translation. Counting needs no `sorter`."""
    bounds = bounds if bounds.ndim == 1 else bounds.unsqueeze(-2)
    below = bounds <= x.unsqueeze(-1) if right or side == "right" else bounds < x.unsqueeze(-1)
    return below.sum(-1).to(torch.int32 if out_int32 else torch.int64)


@decomposes(aten.atleast_1d.Sequence, aten.atleast_2d.Sequence, aten.atleast_3d.Sequence)
def at_least(tensors: list[Tensor]) -> Any:
    """The stock translation, which `hstack` and `vstack` use too, is not a valid graph."""
    return DECOMPOSE


@decomposes(aten.copy.default)
def copy(x: Tensor, src: Any, non_blocking: bool = False) -> Any:
    """The stock translation of `x[...] = src` does not broadcast."""
    return src.to(x.dtype).expand(x.shape).clone() if isinstance(src, Tensor) else NotImplemented


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    """The stock translation takes no `output_size`."""
    if output_size is None:
        return NotImplemented
    return (repeats.cumsum(0) <= torch.arange(output_size).unsqueeze(1)).sum(1).to(repeats.dtype)


@decomposes(aten.unfold_backward.default)
def overlap_add(frames: Tensor, input_sizes: list[int], dim: int, size: int, step: int) -> Tensor:
    """`istft` joins its frames with this. The stock decomposition has int32 indices, which `ScatterND` refuses."""
    dim %= len(input_sizes)
    positions = (torch.arange(frames.shape[dim]).unsqueeze(1) * step + torch.arange(size)).flatten()
    values = frames.movedim(-1, dim + 1).flatten(dim, dim + 1).expand(*input_sizes[:dim], -1, *input_sizes[dim + 1 :])
    return frames.new_zeros(input_sizes).scatter_add(
        dim, along(positions, dim, values.ndim).expand(values.shape), values
    )


@decomposes(aten.squeeze.dim)
def squeeze(x: Tensor, dim: int) -> Any:
    """PyTorch leaves an axis that is not of size 1, where `Squeeze` raises."""
    return aten.alias.default(x) if x.ndim and isinstance(x.shape[dim], int) and x.shape[dim] != 1 else NotImplemented


@decomposes(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """Has no translation."""
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero().squeeze(1))


@decomposes(aten.unsqueeze.default)
def unsqueeze(x: Tensor, dim: int) -> Any:
    """The exporter has none for complex numbers."""
    if not x.is_complex():
        return NotImplemented
    return torch.view_as_complex(torch.view_as_real(x).unsqueeze(dim % (x.ndim + 1)))
