"""The compiled code of a step, or of all the submodules that are alike, and when to give up on it."""

import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_forge.compiler import internals
from lightning_forge.compiler.deferral import Queue
from lightning_forge.compiler.pending import Pending
from lightning_forge.compiler.recorder import ENTRY_PREFIX, Call
from lightning_forge.compiler.report import CompileEvent
from lightning_forge.compiler.settings import CompileSettings

_NUMBERS = itertools.count()


def _entry(
    function: Callable[..., Any], module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any], queue: Queue
) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        queue.flush()
    output = function(*args, **kwargs) if module is None else function(module, *args, **kwargs)
    if isinstance(output.get("loss") if type(output) is dict else output, Pending):
        internals.graph_break()  # a metric that serves as the loss needs its gradient
    return output


class Graphs:
    """Holds no module, so it can outlive a stage and serve the next.

    Attributes:
        defers_metrics: Whether metrics can still be put off, which needs the method to be one graph.
        nests_blocks: Whether repeated blocks can still be shared subgraphs, which needs that too.
        given_up: Why the method now runs eagerly around its networks, if it does.
    """

    def __init__(self, settings: CompileSettings) -> None:
        self.defers_metrics = self.nests_blocks = True
        self.given_up: CompileEvent | None = None
        self._settings = settings
        self._entries: dict[object, Callable[..., Any]] = {}
        self._copies: dict[object, types.FunctionType] = {}
        self._last_reasons: set[str] = set()

    def entry(self, variant: object) -> Callable[..., Any]:
        """Return the compiled function for one variant of the call, such as training or evaluation."""
        if variant not in self._entries:
            # Dynamo keeps graphs and their limit by code object, and what is dynamic by its name. So each gets its own.
            name = f"{ENTRY_PREFIX}{next(_NUMBERS)}"
            function = types.FunctionType(_entry.__code__.replace(co_name=name, co_qualname=name), globals(), name)
            arguments = self._settings.torch_arguments()
            if self._settings.compiler is None:
                self._entries[variant] = torch.compile(function, **arguments, **internals.ISOLATION)
            else:
                self._entries[variant] = self._settings.compiler(function, **arguments)
        return self._entries[variant]

    def isolated(self, function: Any) -> Any:
        """Return `function` with a recompile limit of its own, which it needs once it has a graph break."""
        if internals.ISOLATION or not isinstance(function, types.FunctionType):
            return function
        if function not in self._copies:
            parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
            self._copies[function] = copy = types.FunctionType(function.__code__.replace(), *parts)
            copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        return self._copies[function]

    def storm(self, call: Call) -> CompileEvent | None:
        """Return a recompile that will recur on every call: one for a Python value that also changed last time."""
        events = {_without_values(each.reason): each for each in call.recompiles}
        repeated = [event for reason, event in events.items() if reason in self._last_reasons]
        self._last_reasons = set(events)
        return next((event for event in repeated if not concerns_tensors(event)), None)


def _without_values(reason: str) -> str:
    return re.sub(r"'[^']*'$|[-\d.e]*\d", "", re.sub(r"^not (.*)", r"len(\1) == 0", reason))


def concerns_tensors(recompile: CompileEvent) -> bool:
    """Whether a recompile was for a tensor's shape or type, which the networks inside would meet as well."""
    return recompile.reason.startswith("tensor ") or ".size()" in recompile.reason
