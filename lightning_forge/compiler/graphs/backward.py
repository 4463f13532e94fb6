"""Making the one autograd node of a compiled graph behave as eager's nodes do.

The node cannot be differentiated twice, gives zeros where eager gives no gradient, and may read an input or an output
that eager does not, after the caller has overwritten it. And eager's batch normalization in eval mode reads its running
statistics again in the backward pass, by when a call in training mode may have moved them.

Workaround for torch>=2.11 (double_backward): https://github.com/pytorch/pytorch/issues/91469
Workaround for torch>=2.11 (overwritten_input)
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs import safety
from lightning_forge.compiler.graphs.eager import EagerGraph
from lightning_forge.errors import CompileError

Gradients = tuple[Tensor | None, ...]


def exact_copy(tensor: Tensor) -> Tensor:
    """Return a detached copy with the same strides, which compiled code relies on."""
    tensor = tensor.detach()
    copy = tensor.clone()
    if tensor.layout != torch.strided or copy.stride() == tensor.stride() or not tensor.numel():
        return copy
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class _SaveInputs(torch.autograd.Function):
    """Holds tensors as autograd does, so that activation checkpointing can free them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)


class BackwardPass:
    """Looks after the autograd nodes of one graph. Make it while the graph still has its fake tensors.

    Attributes:
        has_recomputed: Whether a call was run again for a double backward, so that later ones had better be eager.
    """

    def __init__(self, graph: fx.GraphModule, inputs: list[Any], eager: EagerGraph) -> None:
        self._eager, self.has_recomputed = eager, False
        self._kept_by_eager = safety.kept_by_eager(graph)
        self._outputs = safety.outputs_with_gradient(graph)
        self._statistics, self._is_checkpointed = safety.running_statistics(graph), _torch.has_saved_tensor_hooks()
        self._in_use = [] if self._is_checkpointed else safety.statistics_in_use(graph)
        # Weights outlive the call anyway, and running statistics do not enter the result.
        self._activations = [
            index
            for index, value in enumerate(inputs)
            if type(value) is Tensor and not value.is_inference() and index not in (*self._statistics, *self._in_use)
        ]
        # For each output of the node, by its number: the graph's output, and whether that is a view of it.
        self._roots: dict[int, tuple[int, bool]] | None = None
        self._exposed: list[int] = []

    def attach(self, args: Sequence[Any], outputs: Sequence[Any], random_states: list[Tensor]) -> None:
        """Hook the autograd node of one call, if the backend made one."""
        if self._roots is None:
            self._inspect(args, outputs)
        if not self._roots:
            return
        node = _root(outputs, *next(iter(self._roots.values()))).grad_fn
        if self._exposed:
            _torch.replace_saved(node, self._exposed, exact_copy)
        activations = [args[index] for index in self._activations]
        call = [args, _torch.versions(activations), random_states, self._values_in_use(args)]
        if self._is_checkpointed:
            held = [None if index in self._activations else value for index, value in enumerate(args)]
            anchor = torch.empty(0, device="cpu", requires_grad=True)  # without one, autograd would save nothing
            call[:2] = held, _SaveInputs.apply(anchor, *activations)  # type: ignore[no-untyped-call]
        node.register_prehook(functools.partial(self._intercept, call))

    def _values_in_use(self, args: Sequence[Any]) -> Tensor | None:
        statistics = [args[index] for index in self._in_use]
        return torch.cat([each.to(statistics[0].device) for each in statistics]) if statistics else None

    def _inspect(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Learn from the first call how the backend has built the node."""
        roots, node = {}, None
        given = {id(_torch.base_of(value)) for value in args if isinstance(value, Tensor)}
        for index in self._outputs:
            is_view = not _torch.is_compiled_node(outputs[index].grad_fn)
            root = _root(outputs, index, is_view)
            if _torch.is_compiled_node(root.grad_fn) and id(_torch.base_of(root)) not in given:
                roots[root.output_nr], node = (index, is_view), root.grad_fn
        if node is not None:
            _torch.allow_retain_graph(node)
        if node is not None and not self._is_checkpointed:  # then hooks decide what is kept, in eager too
            pairs = zip([*args, *outputs], self._kept_by_eager, strict=True)
            free = {safety.memory_of(value) for value, is_kept in pairs if not is_kept} - {None}
            self._exposed = [place for place, one in enumerate(node.saved_tensors) if safety.memory_of(one) in free]
        self._roots = roots

    def _intercept(self, call: list[Any], tangents: Gradients) -> Gradients | None:
        """Before the node runs: if its gradients would not be eager's, have them replaced."""
        saved = list(call)
        if not _torch.backward_keeps_graph():
            call.clear()
        is_used = any(tangent is not None for tangent in tangents)  # a custom Function can return None
        now = self._values_in_use(saved[0]) if saved else None
        is_stale = now is not None and not torch.equal(now, saved[3])
        if is_used and not torch.is_grad_enabled() and not is_stale:
            return None

        def replace(gradients: Gradients, _: Gradients) -> Gradients:
            handle.remove()
            return self._recompute(tangents, *saved) if is_used else (None,) * len(gradients)

        handle = _torch.running_node().register_hook(replace)
        return tuple(None if tangent is None else tangent.detach() for tangent in tangents)

    def _recompute(
        self, tangents: Gradients, held: list[Any], saved: Any, random_states: list[Tensor], in_use: Tensor | None
    ) -> Gradients:
        """Run the graph again eagerly, as it ran then, for eager's own gradients."""
        assert self._roots is not None
        args, edges = list(held), _torch.running_node().next_functions
        if self._is_checkpointed:
            for index, tensor in zip(self._activations, saved.grad_fn.saved_tensors, strict=True):
                args[index] = tensor
        elif saved != _torch.versions([args[index] for index in self._activations]):
            raise CompileError(
                "A double backward (`create_graph=True`), or one after the running statistics have moved, needs an "
                "input of a compiled method that has been changed in place since. Change a copy, or keep that method's "
                "layers eager with `exclude`."
            )
        inputs, is_double = {}, torch.is_grad_enabled()
        if in_use is not None:
            for index, earlier in zip(self._in_use, in_use.split([len(held[x]) for x in self._in_use]), strict=True):
                args[index] = earlier.to(held[index], copy=True)
        with torch.enable_grad():
            for index, value in enumerate(args):
                if index in self._statistics:
                    args[index] = value.clone()
                elif isinstance(value, Tensor) and value.requires_grad:
                    edge = torch.autograd.graph.get_gradient_edge(value)
                    args[index] = inputs[edge.node, edge.output_nr] = value.view_as(value)  # `grad` stops at the view
        outputs = self._eager.repeat(args, random_states)
        for index in self._in_use:
            args[index].data.copy_(held[index])
        used = {number: tangent for number, tangent in enumerate(tangents) if tangent is not None}
        roots = [_root(outputs, *self._roots[number]) for number in used]
        found = torch.autograd.grad(
            roots, [*inputs.values()], [*used.values()], create_graph=is_double, allow_unused=True
        )
        # Checkpointing must find later calls as it left them.
        self.has_recomputed = is_double and not self._is_checkpointed
        return tuple(map(dict(zip(inputs, found, strict=True)).get, edges))


def _root(outputs: Sequence[Any], index: int, is_view: bool) -> Any:
    return _torch.base_of(outputs[index]) if is_view else outputs[index]
