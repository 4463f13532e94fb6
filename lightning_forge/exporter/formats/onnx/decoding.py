"""Making a graph with a key-value cache fast to decode with, in standard ONNX operators.

For one new token, attention should do no more than read the cache twice. The stock translation first copies it up to
four times: to repeat the heads that queries share, to transpose the keys, and to scale them.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from onnxscript import ir, rewriter
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightning_forge.exporter.formats.onnx import operators

aten = torch.ops.aten

_ATTENTION, _EINSUM = aten.scaled_dot_product_attention.default, aten.einsum.default


def share_heads(module: fx.GraphModule) -> None:
    """Give attention its keys and values as they were before their heads were repeated, in place."""
    for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
        query, key, value, *rest = node.args
        key, value = _before_repeat(key), _before_repeat(value)
        if key is not None and value is not None and key.meta["val"].shape[1] == value.meta["val"].shape[1]:
            node.args, node.kwargs = (query, key, value, *rest), {**node.kwargs, "enable_gqa": True}
    module.recompile()


def decomposition_table(torchs: Mapping[Any, Any], translated: Collection[Any]) -> dict[Any, Callable[..., Any]]:
    """Return the usual table with our attention, which leaves the calls that it does not cover to the usual one."""
    table = operators.decomposition_table(torchs, translated)
    einsum = {_EINSUM: functools.partial(_einsum, table[_EINSUM])}
    return {**table, _ATTENTION: functools.partial(_attention, table[_ATTENTION]), **einsum}


def expose_norms(model: ir.Model) -> None:
    """Spell RMS normalization with a division, the form that ONNX Runtime fuses when it loads a file."""

    def with_reciprocal(op: Any, x: ir.Value, square: ir.Value) -> Any:
        return op.Mul(x, op.Reciprocal(op.Sqrt(square)))

    def with_division(op: Any, x: ir.Value, square: ir.Value) -> Any:
        return op.Div(x, op.Sqrt(square))

    rewriter.rewrite(model, [rewriter.RewriteRule(with_reciprocal, with_division)])


def _before_repeat(node: Any) -> fx.Node | None:
    """The `x` of `x[:, :, None].expand(batch, heads, repeats, length, size).reshape(batch, -1, length, size)`."""
    shape = node.meta["val"].shape
    for targets in ((aten.reshape.default, aten.view.default), (aten.expand.default,)):
        if node.target not in targets:
            return None
        expanded, node = node.meta["val"].shape, node.args[0]
    while node.target is aten.slice.Tensor and _same(node.meta["val"].shape, node.args[0].meta["val"].shape):
        node = node.args[0]
    if node.target is not aten.unsqueeze.default or node.args[1] != 2 or len(expanded) != 5:
        return None
    source: fx.Node = node.args[0]
    batch, heads, repeats, *rest = expanded
    fits = _same(source.meta["val"].shape, (batch, heads, *rest)) and _same(shape, (batch, heads * repeats, *rest))
    return source if fits else None


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def _einsum(stock: Callable[..., Any], equation: str, tensors: Sequence[Tensor], **options: Any) -> Any:
    """Spell a batch of matrix products as one, which is how attention is recognized."""
    *inputs, output = re.split(",|->", equation.replace(" ", ""))
    is_simple = "->" in equation and all(part.isalpha() and len(set(part)) == len(part) for part in (*inputs, output))
    if is_simple and len(inputs) == 2 and tensors[0].is_floating_point():
        first, second = inputs
        batch = [axis for axis in output if axis in first and axis in second]
        rows, columns, inner = (list({*a} - {*b}) for a, b in ((first, second), (second, first), (first, output)))
        if len(rows) == len(columns) == len(inner) == 1 and {*output} == {*batch, *rows, *columns}:
            left = tensors[0].permute([first.index(axis) for axis in batch + rows + inner])
            right = tensors[1].permute([second.index(axis) for axis in batch + inner + columns])
            return (left @ right).permute([(batch + rows + columns).index(axis) for axis in output])
    return stock(equation, tensors, **options)


def _attention(
    stock: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """The query heads that share a key become further rows of one product. All layers share the work on the mask."""
    is_plain = query.ndim == key.ndim == value.ndim == 4 and not dropout_p
    if not is_plain or key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        return stock(query, key, value, attn_mask, dropout_p, is_causal, **options)
    batch, heads, length, size = query.shape
    if is_causal:
        attn_mask = torch.arange(length, device=key.device)[:, None] >= torch.arange(key.shape[2], device=key.device)
    groups = heads // key.shape[1]
    scale = size**-0.5 if options.get("scale") is None else options["scale"]
    grouped = query.reshape(batch, key.shape[1], groups * length, size) if groups > 1 else query
    scores = (grouped * scale) @ key.transpose(2, 3)
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
        bias = attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0, -math.inf).to(query.dtype)
        sees = (attn_mask != -math.inf if attn_mask.is_floating_point() else attn_mask).any(-1, keepdim=True)
        bias = torch.where(sees, bias, 0)  # a query whose keys are all masked gives zeros, not NaN
        if groups > 1:
            bias = bias.expand(-1, -1, length, -1)
            is_per_head = bias.shape[1] > 1
            bias = bias.unflatten(1, (-1, groups)).flatten(2, 3) if is_per_head else torch.cat([bias] * groups, 2)
        scores = scores + bias
    result = scores.softmax(-1) @ value
    result = result.reshape(batch, heads, length, value.shape[3]) if groups > 1 else result
    return result if attn_mask is None else result * sees.to(result.dtype)
