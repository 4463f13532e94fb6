"""Making the backward pass of a compiled graph behave as eager's does.

AOTAutograd turns a graph into one autograd node. That node gives zeros where eager gives no gradient, cannot be
differentiated twice, and hides the tensors inside it. A hook on the node corrects these.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs.analysis import GraphFacts
from lightning_forge.errors import CompileError

Gradients = tuple[Tensor | None, ...]


class _SaveInputs(torch.autograd.Function):
    """Holds tensors as autograd does: checkpointing can free them, and a later write to them is noticed."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)


class BackwardHook:
    """Corrects the gradients of one call of a compiled graph. Make it before the call, and `attach` it afterwards.

    Args:
        run_eagerly: Called with a reason when later calls should not be compiled.
    """

    def __init__(
        self, graph: fx.GraphModule, facts: GraphFacts, args: Sequence[Any], run_eagerly: Callable[[str], None]
    ) -> None:
        self._graph, self._facts, self._run_eagerly = graph, facts, run_eagerly
        self._args = list(args)
        self._can_recompute = not any(args[index].requires_grad for index in facts.mutated)
        for index in facts.mutated if self._can_recompute else ():
            self._args[index] = args[index].clone()
        self._tensors = [index for index, value in enumerate(args) if isinstance(value, Tensor)]
        self._ambient = _AmbientState({args[index].device for index in self._tensors})
        self._saved: Tensor | None = None

    def attach(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Hook the autograd node behind `outputs`, if the backend made one."""
        of_inputs = {id(_torch.base_of(args[index])) for index in self._tensors}
        # Each output of the node, by its number: the graph's outputs that are that tensor, or views of it.
        self._outputs: dict[int, list[tuple[int, bool]]] = {}
        node = None
        for index in self._facts.sources:
            output = outputs[index]
            owner = output if _torch.is_compiled_node(output.grad_fn) else _torch.base_of(output)
            if _torch.is_compiled_node(owner.grad_fn) and id(_torch.base_of(output)) not in of_inputs:
                node = owner.grad_fn
                self._outputs.setdefault(owner.output_nr, []).append((index, owner is not output))
        if node is None:
            return
        if self._can_recompute:
            self._saved = _SaveInputs.apply(*(self._args[index] for index in self._tensors))  # type: ignore[no-untyped-call]
        self._args = [None if isinstance(value, Tensor) else value for value in self._args]
        self._interior = {index: weakref.ref(outputs[index]) for index in self._facts.interior}
        self._edges = node.next_functions
        _torch.allow_retain_graph(node)
        node.register_hook(self._correct)

    def _correct(self, gradients: Gradients, tangents: Gradients) -> Gradients:
        try:
            retained = {index: ref() for index, ref in self._interior.items() if getattr(ref(), "retains_grad", False)}
            if torch.is_grad_enabled() or retained:
                gradients = self._recompute(tangents, retained)
            elif any(tangent is None for tangent in tangents):
                gradients = self._without_unused(gradients, tangents)
            else:
                return gradients
            pairs = zip(self._edges, gradients, strict=True)
            _skip_hooks_without_gradient(node for (node, _), gradient in pairs if gradient is None)
            return gradients
        finally:
            if not _torch.backward_keeps_graph():
                self._saved, self._edges = None, ()

    def _input_of_each_edge(self) -> list[int | None]:
        """Return, for each gradient of the node, the position of the graph's input that it belongs to."""
        saved_edges = () if self._saved is None else self._saved.grad_fn.next_functions  # type: ignore[union-attr]
        positions = dict(zip(saved_edges, self._tensors, strict=False))
        return [None if edge[0] is None else positions.get(edge) for edge in self._edges]

    def _without_unused(self, gradients: Gradients, tangents: Gradients) -> Gradients:
        """Drop the zeros of inputs that only outputs without a gradient depend on."""
        used = [number for number, tangent in enumerate(tangents) if tangent is not None]
        if not used:
            return (None,) * len(gradients)
        if not self._outputs.keys() >= set(used):
            return gradients
        sources = self._facts.sources
        reached = (sources[index] for number in used for index, _ in self._outputs[number])
        unused = frozenset().union(*sources.values()).difference(*reached)
        pairs = zip(self._input_of_each_edge(), gradients, strict=True)
        return tuple(None if position in unused else gradient for position, gradient in pairs)

    def _recompute(self, tangents: Gradients, retained: dict[int, Any]) -> Gradients:
        """Run the graph again eagerly, for gradients that can be differentiated, and for those of its own tensors."""
        create_graph = torch.is_grad_enabled()
        need = "a double backward (`create_graph=True`)" if create_graph else "`retain_grad()` on one of its tensors"
        try:
            args, outputs = self._replay()
            roots = {}
            for number, tangent in enumerate(tangents):
                if tangent is not None:
                    index, is_view = self._outputs[number][0]
                    roots[_torch.base_of(outputs[index]) if is_view else outputs[index]] = tangent
            wanted = {index: args[index] for index in self._tensors if args[index].requires_grad}
            targets = [*wanted.values(), *(outputs[index] for index in retained)]
            found = torch.autograd.grad(
                list(roots), targets, list(roots.values()), create_graph=create_graph, allow_unused=True
            )
        except (RuntimeError, KeyError) as error:
            raise CompileError(
                f"A compiled graph needs {need}, and could not be run again eagerly for it: {error}\n"
                "Keep its layers eager with `exclude`, or set `enabled=False`."
            ) from error
        for (index, tensor), gradient in zip(retained.items(), found[len(wanted) :], strict=True):
            if gradient is not None:  # autograd has already added what came from outside the graph
                tensor.grad = gradient - roots.get(outputs[index], 0) + (0 if tensor.grad is None else tensor.grad)
        self._run_eagerly(f"needs {need}, which compiled graphs do not support")
        by_position: dict[int | None, Tensor | None] = dict(zip(wanted, found, strict=False))
        return tuple(map(by_position.get, self._input_of_each_edge()))

    def _replay(self) -> tuple[list[Any], Sequence[Any]]:
        if self._saved is None:
            raise RuntimeError("it changes its input in place.")
        args = list(self._args)
        with torch.enable_grad(), self._ambient.restored():
            for index, tensor in zip(self._tensors, self._saved.grad_fn.saved_tensors, strict=True):  # type: ignore[union-attr]
                # A view stops `autograd.grad` at this input. A copy keeps buffers from being updated twice.
                args[index] = tensor.view_as(tensor) if tensor.requires_grad else tensor.clone()
            return args, _torch.EagerInterpreter(self._graph).run(*args)


class _AmbientState:
    """The random generators and autocast settings under which a graph ran."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]
        self._generators = self._read_generators()
        kinds = filter(torch.amp.is_autocast_available, {device.type for device in devices})
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._write_generators, self._read_generators())
            self._write_generators(self._generators)
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def _read_generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(one).get_rng_state(one) for one in self._devices)]

    def _write_generators(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


def _skip_hooks_without_gradient(nodes: Iterable[Any]) -> None:
    """Until this backward pass ends, keep None from the hooks of parameters behind `nodes`. Eager never calls them."""
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or _torch.is_compiled_node(node):
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        hooks = _torch.gradient_hooks(node)
        for key, hook in list(hooks.items()):
            if getattr(hook, "func", None) is not _call_if_defined:
                hooks[key] = functools.partial(_call_if_defined, hook)
                _torch.after_backward(functools.partial(_restore_hook, hooks, key, hook))


def _call_if_defined(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def _restore_hook(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook
