"""The layer between Dynamo and the user's backend: a graph is compiled if it is safe, and runs once it is checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs import safety
from lightning_forge.compiler.graphs.backward import BackwardPass
from lightning_forge.compiler.graphs.check import NO_ROOM, GraphCheck
from lightning_forge.compiler.graphs.eager import EagerGraph
from lightning_forge.compiler.graphs.edits import copy_outputs, fix_layout_of_draws, separate_outputs
from lightning_forge.compiler.obstacle import NotCompiledError, Obstacle, failure
from lightning_forge.compiler.settings import CompileSettings

_DOUBLE_BACKWARD = Obstacle(
    "needs a double backward (`create_graph=True`), which compiled graphs do not support", "", in_submodules=True
)
_MISMATCH_ADVICE = "This is a fault in torch or the backend: another version of either may compile it."


class CompiledGraph:
    """One graph of a method. Making it, and running it, raise `NotCompiledError` if the method has to run eagerly.

    Attributes:
        unchecked: Why the graph is not compared with eager. None if it is.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: list[Any],
        input_names: list[str],
        backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
        settings: CompileSettings,
        *,
        is_inductor: bool,
    ) -> None:
        if reason := safety.why_unsafe(graph, inputs):
            raise NotCompiledError(Obstacle(reason))
        self._settings, self._copies_outputs = settings, settings.uses_cuda_graphs
        self._statistics = safety.running_statistics(graph)
        self._eager = EagerGraph(graph, inputs)
        self._backward = BackwardPass(graph, inputs, self._eager)
        self._has_collectives = safety.has_collectives(graph)
        self.unchecked = safety.why_not_repeatable(graph, inputs) or _why_not_compared(settings)
        if self.unchecked and _torch.has_memory_budget():
            reason = "cannot be checked for random numbers that `activation_memory_budget` would draw twice"
            raise NotCompiledError(Obstacle(reason))
        self._check = None if self.unchecked else GraphCheck(graph, input_names)
        self._obstacle: Obstacle | None = None
        if is_inductor:
            separate_outputs(graph)
            fix_layout_of_draws(graph)
        with _torch.backend_settings():
            self._compiled = backend(graph, inputs)

    def run(self, args: list[Any]) -> Any:
        """Run the compiled code. If that raises, undo what it did, so that the model's own code can meet the fault."""
        if self._check is not None:
            self._compare(self._check, args)
        if self._obstacle or self._backward.has_recomputed:
            raise NotCompiledError(self._obstacle or _DOUBLE_BACKWARD)
        for index in self._statistics:
            args[index] = args[index].data  # as in eager, the update must not count as a write for autograd
        statistics = [args[index] for index in self._statistics]
        random_states, before = self._eager.random_states(), _torch.copies_of(statistics) if statistics else ()
        try:
            outputs = self._compiled(*args)
        except Exception as error:
            # Lightning's batch size finder waits for a lack of memory, and other ranks do not repeat a collective.
            if isinstance(error, torch.OutOfMemoryError) or _torch.ends_recomputation(error) or self._has_collectives:
                raise
            for statistic, value in zip(statistics, before, strict=True):
                statistic.copy_(value)
            self._eager.restore(random_states)
            raise NotCompiledError(failure("raised as a graph", error)) from error
        self._backward.attach(args, outputs, random_states)
        return copy_outputs(outputs, args) if self._copies_outputs else outputs

    def _compare(self, check: GraphCheck, args: Sequence[Any]) -> None:
        mismatch = None
        try:
            mismatch = check.mismatch(self._eager, self._compiled, args)
        except NO_ROOM:
            self.unchecked = "leaves no room for a second run"
        except Exception as error:
            self._obstacle = failure("raised as a graph", error)
        finally:
            self._eager.restore()
        if self._eager.may_draw and (self._settings.options or {}).get("fallback_random") is False:
            self.unchecked = "draws other random numbers than eager"
        elif mismatch:
            reason = f"differs from eager when it is compiled ({mismatch})"
            self._obstacle = Obstacle(reason, _MISMATCH_ADVICE, is_error=bool(self._settings.check))
        self._check = None


def _why_not_compared(settings: CompileSettings) -> str | None:
    if settings.uses_cuda_graphs:
        return "runs as a CUDA graph, where an extra run could free the memory of other calls"
    return "is compiled with `check=False`" if settings.check is False else None
