"""The compiled code of a step, or of all the submodules that are alike, and how far it has had to fall back."""

import enum
import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs.backend import ActiveCall, GuardedBackend, Obstacle
from lightning_forge.compiler.report import CompileEvent
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.compiler.tracing.dynamo_events import ENTRY_PREFIX, EventRecorder, Site

_NUMBERS = itertools.count()


class Fallback(enum.Enum):
    """What is still compiled in a method that itself runs eagerly."""

    SUBMODULES = "runs eagerly, and its submodules are compiled"
    BLOCKS = "runs eagerly, and its repeated blocks are compiled"
    NOTHING = "runs eagerly"


def _entry(
    function: Callable[..., Any],
    module: nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    call: ActiveCall,
) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        call.has_effects = True
    return function(*args, **kwargs) if module is None else function(module, *args, **kwargs)


class CompiledCode:
    """Holds no module, so it can outlive a stage and serve the next.

    Attributes:
        shares_blocks: False once the repeated blocks have failed to be subgraphs.
        is_one_graph: False once the method has had a graph break.
        has_graphs: Whether any call has given a graph.
        is_at_limit: Whether that one graph has hit the recompile limit, so that new inputs run eagerly.
        fallback: Set once the method itself is no longer compiled.
    """

    def __init__(self, settings: CompileSettings, site: Site, recorder: EventRecorder) -> None:
        self.shares_blocks = self.is_one_graph = True
        self.has_graphs = self.is_at_limit = False
        self.fallback: Fallback | None = None
        self._settings, self._site, self._recorder = settings, site, recorder
        self._entries: dict[object, Callable[..., Any]] = {}
        self._copies: dict[object, types.FunctionType] = {}
        self._last_reasons: set[str] = set()

    def entry(self, variant: object, *, one_graph: bool) -> Callable[..., Any]:
        """Return the compiled function for one variant of the call, such as training or evaluation."""
        if (variant, one_graph) not in self._entries:
            # Dynamo keeps graphs and their limit by code object, and what is dynamic by its name. So each gets its own.
            name = f"{ENTRY_PREFIX}{next(_NUMBERS)}"
            function = types.FunctionType(_entry.__code__.replace(co_name=name, co_qualname=name), globals(), name)
            arguments = self._settings.torch_arguments()
            if not one_graph:
                arguments.pop("fullgraph", None)
            if self._settings.compiler is None:
                arguments |= _torch.ISOLATION
            with _torch.backends_wrapped(self._guard):
                self._entries[variant, one_graph] = (self._settings.compiler or torch.compile)(function, **arguments)
        return self._entries[variant, one_graph]

    def isolated(self, function: Any) -> Any:
        """Return `function` with a recompile limit of its own, which it needs once it has a graph break."""
        if _torch.ISOLATION or not isinstance(function, types.FunctionType):
            return function
        if function not in self._copies:
            parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
            self._copies[function] = copy = types.FunctionType(function.__code__.replace(), *parts)
            copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        return self._copies[function]

    def fall_back(self, obstacle: Obstacle, fallback: Fallback = Fallback.SUBMODULES) -> None:
        """Stop compiling the method itself from its next call, and tell the user."""
        if self.fallback is None:
            self.fallback = Fallback.NOTHING if obstacle.in_submodules else fallback
            event = self._site.event(f"{obstacle.reason}, so it {self.fallback.value}", obstacle.stack)
            self._recorder.note_fallback(event, obstacle.advice, cause=obstacle.reason)

    def repeated_recompile(self, recompiles: list[CompileEvent]) -> CompileEvent | None:
        """Return a recompile that will recur on every call: one for a Python value that also changed last time."""
        events = {_without_values(event.reason): event for event in recompiles}
        repeated = [event for reason, event in events.items() if reason in self._last_reasons]
        self._last_reasons = set(events)
        return next((event for event in repeated if not concerns_tensors(event)), None)

    def _guard(self, backend: Any) -> GuardedBackend:
        return GuardedBackend(backend, self.fall_back, copies_outputs=self._settings.uses_cuda_graphs)


def concerns_tensors(recompile: CompileEvent) -> bool:
    """Whether a recompile was for a tensor's shape or type, which the submodules would meet as well."""
    return recompile.reason.startswith("tensor ") or ".size()" in recompile.reason


def _without_values(reason: str) -> str:
    return re.sub(r"'[^']*'$|[-\d.e]*\d", "", re.sub(r"^not (.*)", r"len(\1) == 0", reason))
