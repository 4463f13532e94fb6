"""Corrections to the joint forward-and-backward graph, before AOTAutograd splits it in two.

Decompositions have been applied by then, so only operators that Inductor lowers itself may be added.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from lightning_forge.compiler import _torch

aten = torch.ops.aten


def correct_joint_graph(joint: fx.GraphModule, _inputs: object) -> fx.GraphModule:
    """Apply each correction in place."""
    for write in joint.graph.find_nodes(op="call_function", target=aten.copy_.default):
        _read_from_a_copy(write.all_input_nodes[0])
    for part in joint.modules():  # the backward pass of a shared block is a graph of its own
        if isinstance(part, fx.GraphModule):
            _mask_unused_gradients(part)
    return joint


def _read_from_a_copy(buffer: fx.Node) -> None:
    """Keep the backward pass from reading an input that the graph overwrites.

    The partitioner would save the input itself, and recompute from its new value. Inductor removes a `clone` as a
    no-op, so the copy is made by negating twice.
    """
    readers = [user for user in buffer.users if user.target is not aten.copy_.default]
    if buffer.op != "placeholder" or not readers:
        return
    negate = aten.logical_not.default if buffer.meta["val"].dtype == torch.bool else aten.neg.default
    with buffer.graph.inserting_before(min(readers)):
        negated = _torch.insert_node(buffer.graph, negate, (buffer,), {}, backward=False)
        copy = _torch.insert_node(buffer.graph, negate, (negated,), {}, backward=False)
    copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for reader in readers:
        reader.replace_input_with(buffer, copy)


def _mask_unused_gradients(joint: fx.GraphModule) -> None:
    """Zero each partial gradient whose outputs all got zeros, before it is summed with others.

    Eager PyTorch never runs the backward pass of an output that is left out of the loss. A compiled graph runs it on
    zeros, and zero times an infinite derivative, such as that of `sqrt` or `log` at 0, is NaN.
    """
    graph = joint.graph
    tangents = [node for node in _torch.tangents(joint) if _is_gradient(node)]
    # With collectives, one rank's zeros say nothing about the other ranks' gradients.
    if len(tangents) < 2 or any("c10d" in str(node.target) for node in graph.nodes):
        return

    def insert(operator: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return _torch.insert_node(graph, operator, args, kwargs, backward=True)

    @functools.cache
    def any_nonzero(group: tuple[fx.Node, ...]) -> fx.Node:
        if len(group) == 1:
            return insert(aten.any.default, insert(aten.ne.Scalar, group[0], 0))
        return insert(aten.logical_or.default, any_nonzero(group[:1]), any_nonzero(group[1:]))

    depends_on = {node: {node} for node in tangents}
    for node in list(graph.nodes):
        parts = [part for part in node.all_input_nodes if part in depends_on]
        if not parts or node.op != "call_function" or not isinstance(node.meta.get("val"), Tensor | tuple | list):
            continue
        depends_on[node] = set().union(*(depends_on[part] for part in parts))
        for part in parts:
            if depends_on[part] != depends_on[node] and part not in tangents and _is_gradient(part):
                group = tuple(tangent for tangent in tangents if tangent in depends_on[part])
                value = part.meta["val"]
                if all(tangent.meta["val"].device == value.device for tangent in group):
                    with graph.inserting_before(node):
                        zero = insert(aten.full.default, [], 0, dtype=value.dtype, device=value.device)
                        node.replace_input_with(part, insert(aten.where.self, any_nonzero(group), part, zero))
    joint.recompile()


def _is_gradient(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided
