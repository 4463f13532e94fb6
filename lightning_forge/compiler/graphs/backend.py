"""The layer between Dynamo and the user's backend, which compiles only the graphs that will match eager."""

import contextlib
import contextvars
import dataclasses
import logging
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from lightning_forge.common.names import child_name
from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs.analysis import GraphFacts, is_pure, why_not_shared
from lightning_forge.compiler.graphs.backward import BackwardHook
from lightning_forge.compiler.graphs.joint_pass import correct_joint_graph
from lightning_forge.compiler.graphs.outputs import separate_outputs

_log = logging.getLogger(__name__)
# Graph breaks at calls that need autograd's record of the tensors computed before them.
_AUTOGRAD_CALLS = re.compile(r"retain_grad|autograd\.(grad|backward)|Tensor\.backward|intermediate hooks")


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """A reason to stop compiling a method as a whole.

    Attributes:
        reason: Completes a sentence that begins with the method's name.
        advice: What the user can do about it. None if nothing is wrong, and so there is no warning.
        in_submodules: Whether the method's submodules would meet it too.
    """

    reason: str
    advice: str | None = ""
    stack: Sequence[traceback.FrameSummary] = ()
    in_submodules: bool = False


@dataclasses.dataclass
class ActiveCall:
    """The call of a compiled method for which Dynamo is tracing or running graphs.

    Attributes:
        one_graph: Whether a graph break raises.
        has_effects: Whether any part of the method has run.
        shared: The blocks that were traced as subgraphs.
        lists: The module's lists whose length a new graph assumes, by name and with that length.
    """

    module: nn.Module
    one_graph: bool
    has_effects: bool = False
    shared: list[str] = dataclasses.field(default_factory=list)
    lists: list[tuple[str, list[Any], int]] = dataclasses.field(default_factory=list)

    def grown_list(self) -> Obstacle | None:
        """After the call: whether the method has appended to such a list outside the graph."""
        return next((_appends_to(name) for name, items, length in self.lists if len(items) > length), None)


ACTIVE_CALL: contextvars.ContextVar[ActiveCall] = contextvars.ContextVar("active_call")


class GuardedBackend:
    """Passes graphs to `backend`, and tells `on_obstacle` of those that have to run eagerly."""

    def __init__(self, backend: Any, on_obstacle: Callable[[Obstacle], None], *, copies_outputs: bool) -> None:
        self._backend, self._on_obstacle, self._copies_outputs = backend, on_obstacle, copies_outputs
        for name in _torch.BACKEND_ATTRIBUTES:
            if hasattr(backend, name):
                setattr(self, name, getattr(backend, name))

    def __call__(self, graph: fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        call = ACTIVE_CALL.get()
        obstacle = _autograd_call() or _growing_list(call, inputs)
        if call.shared and (reason := obstacle.reason if obstacle else why_not_shared(graph)):
            raise NotImplementedError(reason)
        facts, compiled = GraphFacts.of(graph), None
        if obstacle is None:
            if getattr(self._backend, "compiler_name", None) == "inductor":
                separate_outputs(graph)
            memory = _torch.without_buffer_reuse() if call.shared else contextlib.nullcontext()
            with _torch.aot_settings(correct_joint_graph), memory:
                compiled = self._backend(graph, inputs, **options)
        else:
            self._on_obstacle(obstacle)
        runner = _CompiledGraph(graph, facts, compiled, self._on_obstacle, self._copies_outputs)
        return lambda *args: runner.run(args)


@dataclasses.dataclass
class _CompiledGraph:
    graph: fx.GraphModule
    facts: GraphFacts
    compiled: Callable[..., Any] | None
    on_obstacle: Callable[[Obstacle], None]
    copies_outputs: bool

    def run(self, args: tuple[Any, ...]) -> Any:
        if torch.compiler.is_compiling() and self.compiled is not None:  # DDP's splitter runs it on fake tensors
            return self.compiled(*args)
        ACTIVE_CALL.get().has_effects = True
        if self.compiled is None:
            return _torch.EagerInterpreter(self.graph).run(*args)
        hook = BackwardHook(self.graph, self.facts, args, self._run_eagerly) if self.facts.sources else None
        try:
            outputs = self.compiled(*args)
        except Exception as error:
            return self._recover(error, args)
        if hook is not None:
            hook.attach(args, outputs)
        return _copy_outputs(outputs, args) if self.copies_outputs else outputs

    def _run_eagerly(self, reason: str) -> None:
        self.on_obstacle(Obstacle(reason, in_submodules=True))

    def _recover(self, error: Exception, args: tuple[Any, ...]) -> Any:
        """Run the graph eagerly after its compiled code has raised, if that repeats no write and no collective."""
        # Checkpointing ends a recomputation by raising, and Lightning's batch size finder waits for a lack of memory.
        if _torch.is_in_backward() or isinstance(error, torch.OutOfMemoryError):
            raise error
        if not is_pure(self.graph) or any(hasattr(value, "device_mesh") for value in args):
            error.add_note("This came from compiled code. If the model runs eagerly, set `exclude` or `enabled=False`.")
            raise error
        _log.debug("A compiled graph raised.", exc_info=error)
        outputs = _torch.EagerInterpreter(self.graph).run(*args)  # a fault of the model's raises here, as in eager
        self.compiled = None
        self.on_obstacle(failure(f"{type(error).__name__}: {error}"))
        return outputs


def failure(message: str, stack: Sequence[traceback.FrameSummary] = ()) -> Obstacle:
    """Describe an error in Dynamo, AOTAutograd or the backend."""
    advice = "`fullgraph=True` raises the whole error."
    return Obstacle(f"could not be compiled ({first_lines(message)})", advice, stack)


def first_lines(message: str) -> str:
    """Cut an error message down to one short line."""
    return " ".join(message.strip().splitlines()[:2]).strip()[:200]


def _autograd_call() -> Obstacle | None:
    reason, stack = _torch.graph_end()
    if not _AUTOGRAD_CALLS.search(reason.partition("Hint:")[0]):
        return None
    return Obstacle("asks autograd for the gradient of an intermediate tensor, which a graph would hide", "", stack)


def _growing_list(call: ActiveCall, inputs: list[Any]) -> Obstacle | None:
    """Dynamo assumes the length of a list, so code that appends to one would be compiled again on every call."""
    seen = [(name, items) for name, items in _lists(call.module) if _torch.traced_length(items) is not None]
    name = next((name for name, items in seen if (_torch.traced_length(items) or 0) > len(items)), None)
    if name is None:
        call.lists += [(name, items, len(items)) for name, items in seen]
        return None
    if not call.one_graph and not any(isinstance(value, nn.Parameter) for value in inputs):
        raise _torch.SkipFrame(f"It appends to `self.{name}`.")  # only the bookkeeping after a graph break
    return _appends_to(name)


def _appends_to(name: str) -> Obstacle:
    return Obstacle(f"appends to `self.{name}`, and Dynamo would recompile it for each length", advice=None)


def _lists(module: nn.Module) -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists that submodules hold, directly or in a container."""
    for path, submodule in module.named_modules():
        for name, value in vars(submodule).items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            yield from ((child_name(path, name), item) for item in (value, *items) if isinstance(item, list))


def _copy_outputs(outputs: Sequence[Any], args: tuple[Any, ...]) -> list[Any]:
    """Move the outputs out of a CUDA graph's memory, which its next replay overwrites."""
    of_inputs = {id(_torch.base_of(value)) for value in args if isinstance(value, Tensor)}
    return [
        value.clone() if isinstance(value, Tensor) and id(_torch.base_of(value)) not in of_inputs else value
        for value in outputs
    ]
