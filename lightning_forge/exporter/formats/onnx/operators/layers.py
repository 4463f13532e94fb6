"""Attention, pooling, resizing, bags of embeddings, normalization and losses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_forge.exporter.formats.onnx.operators.indexing import along
from lightning_forge.exporter.formats.onnx.operators.registry import DECOMPOSE, decomposes

aten = torch.ops.aten


@decomposes(aten.scaled_dot_product_attention.default)
def attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
    """A query whose keys are all masked gives zeros in PyTorch, but NaN or the mean of the values in ONNX."""
    if (q.ndim, k.ndim, v.ndim) != (4, 4, 4):  # which the translation requires
        return DECOMPOSE
    if attn_mask is None:
        return NotImplemented
    result = aten.scaled_dot_product_attention.default(q, k, v, attn_mask, *args, **kwargs)
    visible = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
    return result.masked_fill(~visible.any(-1, keepdim=True), 0)


def _windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """Return where each window of an adaptive pooling starts and ends, as columns."""
    index = torch.arange(count).unsqueeze(1)
    return index * size // count, ((index + 1) * size + count - 1) // count


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Tensor, output_size: Sequence[int]) -> Any:
    """The stock decomposition holds for the traced size only. Each axis is a product with a matrix of windows."""
    if len(output_size) == 2 and all(isinstance(size, int) for size in (*x.shape[-2:], *output_size)):
        return NotImplemented
    for dim, count in enumerate(output_size, -len(output_size)):
        starts, ends = _windows(x.shape[dim], count)
        positions = torch.arange(x.shape[dim])
        weights = ((starts <= positions) & (positions < ends)).to(x.dtype) / (ends - starts).to(x.dtype)
        x = (x.movedim(dim, -1) @ weights.T).movedim(-1, dim)
    return x


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Has no translation. Going from the last axis to the first finds the first of equal values, as PyTorch does."""
    indices, stride = torch.zeros_like(x, dtype=torch.int64), 1
    for dim, count in reversed(list(enumerate(output_size, x.ndim - len(output_size)))):
        size = x.shape[dim]
        starts, ends = _windows(size, count)
        members = torch.minimum(starts + torch.arange(size // count + 2), ends - 1)  # short windows repeat their last
        x, offsets = x.index_select(dim, members.flatten()).unflatten(dim, members.shape).max(dim + 1)
        positions = along(starts, dim, x.ndim) + offsets
        indices, stride = indices.gather(dim, positions) + positions * stride, stride * size
    return x, indices


@decomposes(aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The stock translation ignores `divisor_override`."""
    if divisor_override is not None:
        raise NotImplementedError("ONNX's average pooling has no `divisor_override`; scale the mean instead")
    return NotImplemented


@decomposes(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def upsample_nearest(x: Tensor, output_size: Sequence[int] | None, scale_factors: Sequence[float] | None) -> Any:
    """`Resize` divides by the scale that PyTorch multiplies by the inverse of, and so picks other neighbours."""
    sizes = x.shape[2:]
    scales = scale_factors or [new / old for new, old in zip(output_size or (), sizes, strict=True)]
    if all(isinstance(scale, float) and math.log2(scale).is_integer() for scale in scales):
        return NotImplemented
    for dim, (size, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        count = output_size[dim - 2] if output_size else torch.sym_int(size * scale)
        step = 1 / scale if scale_factors else size / count
        x = x.index_select(dim, (torch.arange(count, dtype=torch.float32) * step).long().clamp(max=size - 1))
    return x


@decomposes(
    aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec, aten.upsample_bicubic2d.vec
)
def upsample_linear(x: Tensor, output_size: Any, align_corners: bool, scale_factors: Sequence[float] | None) -> Any:
    """`Resize` computes the new size in float32, from a factor that float32 may not hold."""
    is_exact = all(float(np.float32(scale)) == scale for scale in scale_factors or ())
    return NotImplemented if is_exact or all(isinstance(size, int) for size in x.shape[2:]) else DECOMPOSE


@decomposes(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The stock translation loops over the bags, and crashes ONNX Runtime on an empty one. Only the bags are right."""
    count, starts = offsets.shape[0], offsets.long()
    marks = starts.new_zeros(indices.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    bags = marks.cumsum(0)[:-1] - 1
    if padding_idx is not None:  # padding goes to one more bag, as does what follows a last offset
        bags = torch.where(indices == padding_idx % weight.shape[0], count, bags)
    rows = weight.index_select(0, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    sizes = rows.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags, dtype=rows.dtype))[:, None]
    empty, where = rows.new_zeros(count + 1, rows.shape[1]), bags[:, None].expand_as(rows)
    if mode == 2:
        result = (empty - math.inf).scatter_reduce(0, where, rows, "amax").masked_fill(sizes == 0, 0)
    else:
        result = empty.scatter_add(0, where, rows)
        result = result / sizes.clamp(min=1) if mode == 1 else result
    return result[: -1 - include_last_offset], bags, starts, starts


@decomposes(aten._native_batch_norm_legit_functional.default)
def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, training: bool, *options: Any) -> Any:
    """The stock translation uses the running statistics even when it is told to use the batch's."""
    return DECOMPOSE if training else NotImplemented


@decomposes(aten.cross_entropy_loss.default)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: Any = 0,
) -> Any:
    """The stock translation ignores `label_smoothing`, and takes no probabilities as the target."""
    return DECOMPOSE if label_smoothing or target.is_floating_point() else NotImplemented


@decomposes(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """Has no translation."""
    distances: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    return distances


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    """The stock translation ignores `keepdim` when there is no `dim`."""
    if dim or not keepdim or not x.ndim:
        return NotImplemented
    return torch.linalg.vector_norm(x, ord, list(range(x.ndim)), keepdim, **options)
