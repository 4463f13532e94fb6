"""Reading a graph that Dynamo has captured.

Each node holds a fake tensor that has been through autograd, so its `grad_fn` and its version counter show what eager
PyTorch would record and overwrite.
"""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor, fx

from lightning_forge.compiler import _torch

# Operations that write to a tensor without raising its version counter.
_UNVERSIONED_WRITES = re.compile(r"batch_norm|instance_norm|_get_data_attr|\bset_|\bresize_|triton_kernel")


@dataclasses.dataclass(frozen=True)
class GraphFacts:
    """How the inputs and outputs of a graph are related. Both are given by position.

    Attributes:
        sources: For each output that requires a gradient, the inputs that its backward pass reaches.
        interior: The outputs from which another output is computed.
        mutated: The inputs that the graph writes to.
    """

    sources: dict[int, frozenset[int]]
    interior: frozenset[int]
    mutated: frozenset[int]

    @classmethod
    def of(cls, graph: fx.GraphModule) -> Self:
        inputs, outputs = _differentiable(_inputs(graph)), _differentiable(_outputs(graph))
        histories = {index: _history([tensor]) for index, tensor in outputs.items()}
        known = _history(inputs.values())

        def sources(history: set[Any]) -> frozenset[int]:
            is_complete = all(getattr(node, "next_functions", ()) for node in history - known)
            return frozenset(index for index, tensor in inputs.items() if not is_complete or _origin(tensor) in history)

        def is_interior(tensor: Tensor) -> bool:
            others = (histories[index] for index, other in outputs.items() if _origin(other) != _origin(tensor))
            return any(_origin(tensor) in history for history in others)

        return cls(
            {index: sources(history) for index, history in histories.items()},
            frozenset(index for index, tensor in outputs.items() if is_interior(tensor)),
            frozenset(index for index, value in enumerate(_inputs(graph)) if _torch.was_written(value)),
        )


def is_pure(graph: fx.GraphModule) -> bool:
    """Whether the graph leaves its inputs unchanged."""
    parts = (part for part in graph.modules() if isinstance(part, fx.GraphModule))
    calls = (node for part in parts for node in part.graph.nodes if node.op.startswith("call_"))
    if any("out" in node.kwargs or _UNVERSIONED_WRITES.search(str(node.target)) for node in calls):
        return False
    return not any(map(_torch.was_written, _inputs(graph)))


def why_not_shared(graph: fx.GraphModule) -> str | None:
    """Return why the subgraphs of `graph` may not compute what eager does, or None if they are known to.

    torch drops some writes to a subgraph's inputs. It also makes the subgraph a single autograd node, which fills in
    zeros for an input that gets no gradient. So one output that is used must give a gradient to all of them.
    """
    calls = _torch.subgraph_calls(graph)
    used = _history(_differentiable(_outputs(graph)).values()) if calls else set()
    for subgraph, operands, results in calls:
        if not is_pure(subgraph):
            return "a block writes to its buffers or inputs"
        origins = set(map(_origin, _differentiable(operands).values()))
        outputs = _differentiable(results).values()
        if outputs and not any(_origin(tensor) in used and origins <= _history([tensor]) for tensor in outputs):
            return "a weight or an input of a block may get no gradient"
    return None


def _inputs(graph: fx.GraphModule) -> list[Any]:
    return [_torch.example_value(node) for node in graph.graph.find_nodes(op="placeholder")]


def _outputs(graph: fx.GraphModule) -> list[Any]:
    return [_torch.example_value(node) for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]


def _differentiable(values: Iterable[Any]) -> dict[int, Tensor]:
    return {index: value for index, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad}


def _origin(tensor: Tensor) -> Any:
    """Return what stands for `tensor` in a history: its autograd node, or for a leaf its `id`."""
    return id(tensor) if tensor.grad_fn is None else tensor.grad_fn


def _history(tensors: Iterable[Tensor]) -> set[Any]:
    """Return the autograd nodes and the leaves that a backward pass from `tensors` reaches."""
    pending, seen = [_origin(tensor) for tensor in tensors], set()
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            node = id(node.variable)
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in getattr(node, "next_functions", ())]
    return seen
