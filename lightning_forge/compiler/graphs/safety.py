"""Deciding whether a graph that Dynamo has captured will behave as eager does once it is compiled.

AOTAutograd turns a graph into one autograd node, and moves its writes to the end. Nobody can tell if a single tensor
that it computes has a gradient, and if it writes to nothing that it reads. Each node holds a fake tensor that has been
through autograd, so its `grad_fn` and its version counter show what eager PyTorch would record and overwrite.

Workaround for torch>=2.11 (unused_output): https://github.com/pytorch/pytorch/issues/131794
Workaround for torch>=2.11 (overwritten_buffer)
"""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from lightning_forge.compiler import _torch

# The normalizations that update running statistics, each with the argument that makes it do so.
_NORMALIZATIONS: dict[Any, str] = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}
# Operations that write to a tensor without raising its version counter.
_UNVERSIONED_WRITES = re.compile(r"batch_norm|instance_norm|\bset_\b|\bresize_")
_TRANSFORMS = re.compile(r"functorch|forward_ad|_dual\b")
_HIGHER_ORDER = ("tag_activation_checkpoint", "flex_attention", "triton_kernel_wrapper_mutation", "cond")
_PYTORCH = ("torch", "aten", "prims", "builtins", "math", "operator", "_operator")


def why_unsafe(graph: fx.GraphModule, inputs: list[Any]) -> str | None:
    """Return why the backend may not have `graph`, or None. The reason follows the method's name."""
    for value in inputs:
        if isinstance(value, Tensor) and not is_plain(value) and not _torch.is_wrapper_subclass(value):
            return f"gets a tensor of the class {type(value).__name__}, whose operations are Python code"
    for node in _calls(graph):
        # Of a hook or a custom Function, Dynamo fixes the Python values, and keeps no second derivative.
        if _torch.is_higher_order(node.target) and _name(node) not in _HIGHER_ORDER:
            return f"has a custom `torch.autograd.Function`, a gradient hook or control flow (`{_name(node)}`)"
        if _TRANSFORMS.search(f"{getattr(node.target, '__module__', '')}.{_name(node)}"):
            return "applies a `torch.func` transform"
    if _writes_to_inputs(graph, inputs):
        return "writes to an input, a weight or a buffer"
    results = [output_values(graph)[index] for index in outputs_with_gradient(graph)]
    if len({(id(_torch.base_of(result)), result.grad_fn) for result in results}) > 1:  # the parts of a `chunk` are one
        return "returns or keeps several tensors with gradients, which a compiled graph would tie together"
    return None


def why_not_repeatable(graph: fx.GraphModule, inputs: list[Any]) -> str | None:
    """Return why `graph` cannot be run an extra time without anyone noticing, or None if it can."""
    if has_collectives(graph):
        return "has collectives"
    if subclass := next((type(value) for value in inputs if isinstance(value, Tensor) and not is_plain(value)), None):
        return f"computes on tensors of the class {subclass.__name__}"
    for node in _calls(graph):
        if node.op == "call_function" and _torch.operator_library(node.target) not in _PYTORCH:
            return f"calls `{_name(node)}`, which is not PyTorch's"
    return None


def has_collectives(graph: fx.GraphModule) -> bool:
    """Whether `graph` may talk to other ranks, by itself or through a DTensor."""
    is_distributed = any(hasattr(value, "device_mesh") for value in tensor_values(graph))
    return is_distributed or any("c10d" in str(node.target) for node in _calls(graph))


def running_statistics(graph: fx.GraphModule) -> list[int]:
    """Return the positions of the inputs that normalization layers update, and that nothing else reads."""
    placeholders = enumerate(graph.graph.find_nodes(op="placeholder"))
    return [index for index, node in placeholders if node.users and all(_updates(user, node) for user in node.users)]


def statistics_in_use(graph: fx.GraphModule) -> list[int]:
    """Return the positions of the running statistics that a batch normalization with a gradient only reads."""
    layers = [node for node in _calls(graph) if node.target is functional.batch_norm and not _statistics_of(node)]
    read = {value for node in layers if _torch.example_value(node).requires_grad for value in node.args[1:3]}
    return [index for index, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node in read]


def outputs_with_gradient(graph: fx.GraphModule) -> list[int]:
    """Return the positions of the outputs that the graph computes, and that have a gradient."""
    given, outputs = set(map(id, input_values(graph))), enumerate(output_values(graph))
    return [index for index, value in outputs if getattr(value, "requires_grad", False) and id(value) not in given]


def kept_by_eager(graph: fx.GraphModule) -> list[bool]:
    """Return, for each input and then each output, whether eager's backward pass reads it too."""
    values = [*input_values(graph), *output_values(graph)]
    if any(isinstance(part, fx.GraphModule) for part in graph.children()):  # checkpointing hides what it saves
        return [getattr(value, "requires_grad", False) or isinstance(value, nn.Parameter) for value in values]
    pending, seen, saved = [getattr(value, "grad_fn", None) for value in output_values(graph)], set(), set[object]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            saved.update(map(memory_of, _torch.saved_by(node)))
            pending += [following for following, _ in node.next_functions]
    return [memory_of(value) in saved for value in values]


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is of no subclass."""
    return type(tensor) in (Tensor, nn.Parameter)


def memory_of(value: object) -> object:
    """Return an object that is the same for tensors that share their memory, and None for what has none."""
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else None


def input_values(graph: fx.GraphModule) -> list[Any]:
    """Return the fake inputs."""
    return [_torch.example_value(node) for node in graph.graph.find_nodes(op="placeholder")]


def output_values(graph: fx.GraphModule) -> list[Any]:
    """Return the fake outputs."""
    return [_torch.example_value(node) for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]


def tensor_values(graph: fx.GraphModule) -> list[Tensor]:
    """Return the fake tensors that the operations of `graph` and of its subgraphs compute."""
    return [value for value in map(_torch.example_value, _calls(graph)) if isinstance(value, Tensor)]


def _calls(graph: fx.GraphModule) -> Iterator[fx.Node]:
    for part in graph.modules():
        if isinstance(part, fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call_"))


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _statistics_of(node: fx.Node) -> list[Any]:
    """Return the running statistics that one of `_NORMALIZATIONS` updates."""
    arguments = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    arguments.apply_defaults()
    statistics = [arguments.arguments[name] for name in ("running_mean", "running_var")]
    return [value for value in statistics if value is not None and arguments.arguments[_NORMALIZATIONS[node.target]]]


def _updates(user: fx.Node, buffer: fx.Node) -> bool:
    """Whether all that `user` does with `buffer` is to update it as a running statistic or a count of batches."""
    if user.target in _NORMALIZATIONS:
        return buffer in _statistics_of(user)
    is_count = user.target == "add_" and user.args == (buffer, 1) and not user.users
    return is_count and _torch.example_value(buffer).dtype == torch.long


def _writes_to_inputs(graph: fx.GraphModule, inputs: list[Any]) -> bool:
    """Whether the graph changes any input other than its `running_statistics`."""
    placeholders, allowed = graph.graph.find_nodes(op="placeholder"), running_statistics(graph)
    statistics = {placeholders[index] for index in allowed}
    for node in _calls(graph):
        if node.target in _NORMALIZATIONS:
            if not statistics.issuperset(_statistics_of(node)):
                return True
        elif _UNVERSIONED_WRITES.search(_name(node)):
            return True
        elif _name(node) == _torch.DATA_ATTRIBUTE and _torch.was_written(_torch.example_value(node)):
            return True  # `tensor.data` has a version counter of its own
    pairs = (pair for index, pair in enumerate(zip(input_values(graph), inputs, strict=True)) if index not in allowed)
    return any(isinstance(fake, Tensor) and _torch.was_written(fake, real) for fake, real in pairs)
