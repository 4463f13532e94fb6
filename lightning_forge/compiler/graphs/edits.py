"""Keeping what Inductor does with memory from showing in a graph's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lightning_forge.compiler import _torch


def separate_outputs(graph: fx.GraphModule) -> None:
    """Make each output that needs no gradient a copy that cannot be optimized away, in place.

    Inductor removes `0 + x`, `x * 1` and `clone` as no-ops. In torch 2.14, a loss and its detached copy can then become
    one tensor, which loses its gradient. Negating twice is kept, and costs nothing once it is fused.

    Workaround for torch>=2.14 (merged_outputs)
    """
    end = graph.graph.output_node()
    nodes = [*graph.graph.find_nodes(op="placeholder"), *end.all_input_nodes]
    values = {node: value for node in nodes if _is_dense(value := _torch.example_value(node))}
    outputs = {node: values[node] for node in end.all_input_nodes if node in values}
    if not any(value.requires_grad for value in outputs.values()):
        return
    memories = [value.untyped_storage() for value in values.values()]
    for node, value in outputs.items():
        is_alias = _torch.base_of(value) is not value or sum(own is value.untyped_storage() for own in memories) > 1
        if value.is_floating_point() and value.itemsize > 1 and not (value.requires_grad or is_alias):
            with graph.graph.inserting_before(end):
                negated = graph.graph.call_function(torch.neg, (node,))
                copy = graph.graph.call_function(torch.neg, (negated,))
            negated.meta, copy.meta = dict(node.meta), dict(node.meta)
            end.replace_input_with(node, copy)
    graph.recompile()


def fix_layout_of_draws(graph: fx.GraphModule) -> None:
    """Have `randn_like` and its like fill their result in eager's order, whatever layout Inductor gives their input.

    Workaround for torch>=2.13 (layout_of_draws)
    """
    for node in graph.graph.nodes:
        if node.target in (torch.rand_like, torch.randn_like, torch.randint_like):
            is_contiguous = _torch.example_value(node).is_contiguous()
            node.kwargs = {"memory_format": torch.contiguous_format} | node.kwargs if is_contiguous else node.kwargs
    graph.recompile()


def copy_outputs(outputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Move the outputs out of a CUDA graph's memory, which its next replay overwrites."""
    of_inputs = {id(_torch.base_of(value)) for value in args if isinstance(value, Tensor)}
    return [
        value.clone() if isinstance(value, Tensor) and id(_torch.base_of(value)) not in of_inputs else value
        for value in outputs
    ]


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided
