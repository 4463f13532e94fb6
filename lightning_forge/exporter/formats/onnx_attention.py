"""Rewriting a program's attention where ONNX would compute something else than PyTorch."""

from typing import Any

import torch
from torch import fx


def adapt_attention(module: fx.GraphModule) -> None:
    """Change the graph of `module` in place."""
    graph, aten = module.graph, torch.ops.aten
    attentions = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    for node in attentions:
        _zero_hidden_rows(node)
    # A trace drops a `contiguous` that does nothing, but attention may have other strides once it is decomposed.
    for view in graph.find_nodes(op="call_function", target=aten.view.default) if attentions else ():
        if _follows_attention(view.args[0]):
            view.target = aten.reshape.default
    module.recompile()


def _follows_attention(node: Any) -> bool:
    aten = torch.ops.aten
    while node.target in (aten.permute.default, aten.transpose.int, aten.masked_fill.Scalar):
        node = node.args[0]
    return node.target is aten.scaled_dot_product_attention.default


def _zero_hidden_rows(attention: fx.Node) -> None:
    """Attention that may look at nothing gives zeros in PyTorch, but NaN or the mean of the values in ONNX."""
    graph, aten, users = attention.graph, torch.ops.aten, list(attention.users)
    mask: Any = attention.args[3] if len(attention.args) > 3 else attention.kwargs.get("attn_mask")
    if mask is None:
        return
    with graph.inserting_before(attention.next):
        if mask.meta["val"].dtype != torch.bool:
            mask = graph.call_function(aten.ne.Scalar, (mask, -torch.inf))
        sees = graph.call_function(aten.any.dim, (mask, -1, True))
        blind = graph.call_function(aten.logical_not.default, (sees,))
        zeroed = graph.call_function(aten.masked_fill.Scalar, (attention, blind, 0.0))
    for user in users:
        user.replace_input_with(attention, zeroed)
