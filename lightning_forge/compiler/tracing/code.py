"""Running a method as one graph, or finding out that it cannot be one.

Dynamo traces without running anything, and applies a method's Python effects only after its graph. So until a whole
graph has run, the call can still be made as plain Python, and nothing happens twice.
"""

import collections
import dataclasses
import functools
import itertools
import re
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from lightning_forge.common._torch import TRAINER_METRICS
from lightning_forge.common.methods import MethodWrapper
from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs.backend import CompiledGraph
from lightning_forge.compiler.obstacle import NotCompiledError, Obstacle, failure
from lightning_forge.compiler.regions import STEPS
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.compiler.tracing import hf_cache
from lightning_forge.compiler.tracing.events import EventRecorder, Site, is_bookkeeping, is_library, summary

_NUMBERS = itertools.count()
# Integers that are sure to change are symbolic from the start, which spares the recompile that would find out.
_CHANGING_INTEGERS = (r".*trainer.*\.(completed|processed)$", hf_cache.DYNAMIC_SOURCE)
_FULLGRAPH_ADVICE = "Move that out of the method, `exclude` its layer, or compile without `fullgraph=True`."
_CHANGE_ADVICE = "To compile it whole, keep that value in a tensor, or move its use out of the method."
NO_GRAPH = Obstacle("was not traced, because Dynamo is switched off", in_submodules=True)
_NO_OPERATIONS = Obstacle("has no tensor operations", in_submodules=True)
_AT_LIMIT = Obstacle(
    "hit the recompile limit with new inputs", "Use `dynamic=True`, or pad batches to a few sizes.", in_submodules=True
)


def _entry(method: MethodWrapper, args: tuple[Any, ...], kwargs: dict[str, Any], needs_dynamo: bool) -> Any:
    if not torch.compiler.is_dynamo_compiling() and needs_dynamo:
        return NO_GRAPH
    return method.call_original(*args, **kwargs)


class _Backend:
    """Hands Dynamo's graphs to `compile_graph`, together with the user's backend, which it passes for."""

    def __init__(self, compile_graph: Callable[..., Any], backend: Any) -> None:
        self._compile_graph, self._backend = compile_graph, backend
        for name in filter(functools.partial(hasattr, backend), _torch.BACKEND_ATTRIBUTES):
            setattr(self, name, getattr(backend, name))

    def __call__(self, graph: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        is_inductor = getattr(self._backend, "compiler_name", None) == "inductor"
        return self._compile_graph(graph, inputs, functools.partial(self._backend, **options), is_inductor)


class CompiledCode:
    """The graphs of a method in one mode, such as training. Submodules that are alike share it. It holds no module.

    Attributes:
        obstacle: The method's state. While it is None, a call that fits no graph is traced. Afterwards such a call
            runs eagerly, and the graphs made so far stay in use. Only `fall_back` sets it.
        latest: The graph that ran last.
    """

    def __init__(self, settings: CompileSettings, recorder: EventRecorder) -> None:
        self.obstacle: Obstacle | None = None
        self.latest: CompiledGraph | None = None
        self._settings, self._recorder = settings, recorder
        self._compiled: Callable[..., Any] | None = None
        self._look_up: Callable[..., Any] | None = None
        self._graphs = 0
        self._changes: dict[str, set[str]] = collections.defaultdict(set)

    def fall_back(self, obstacle: Obstacle) -> None:
        """Trace no more calls."""
        self.obstacle = self.obstacle or obstacle

    def run(self, method: MethodWrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a graph that fits the call. Otherwise nothing runs, and the result is an `Obstacle`."""
        try:
            output = self._look_up(method, args, kwargs, True) if self._look_up and self._graphs else NO_GRAPH
        except NotCompiledError as error:
            return error.obstacle
        return self.obstacle if output is NO_GRAPH and self.obstacle else output

    def trace(self, method: MethodWrapper, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Like `run`, with a new graph."""
        if self._graphs >= _torch.recompile_limit():
            self._recorder.update(recompile_limit_hit=True)
            return _AT_LIMIT
        start, (traces, hits, misses) = time.perf_counter(), _torch.counts()
        index = [rf"L\['args'\]\[{place}\]$" for place, name in enumerate(site.parameters) if name == "batch_idx"]
        try:
            with _torch.tracing([*_CHANGING_INTEGERS, *index]):
                _torch.never_trace_alone(type(method).__call__)
                self._site, self._compiled = site, self._compiled or self._compile()
                output = self._compiled(method, args, kwargs, self._settings.compiler is None)
        except Exception as error:
            return self._obstacle_behind(error, method, site)
        finally:
            if (now := _torch.counts())[0] > traces:
                seconds = time.perf_counter() - start
                self._recorder.add(compile_seconds=seconds, cache_hits=now[1] - hits, cache_misses=now[2] - misses)
        if now[0] > traces and not self._graphs:
            self.fall_back(_NO_OPERATIONS)
        return output

    def _compile(self) -> Callable[..., Any]:
        # Dynamo keeps graphs and their limit by code object, and what is dynamic by its name. So each gets its own.
        name = f"{_torch.ENTRY_PREFIX}{next(_NUMBERS)}"
        function = types.FunctionType(_entry.__code__.replace(co_name=name, co_qualname=name), globals(), name)
        compiled, self._look_up = _torch.compile_with(
            self._settings.compiler or torch.compile,
            function,
            functools.partial(_Backend, self._compile_graph),
            **self._settings.torch_arguments(),
        )
        return compiled

    def _compile_graph(self, graph: fx.GraphModule, inputs: list[Any], backend: Any, is_inductor: bool) -> Any:
        facts = _torch.TraceFacts(graph)
        if reason := _why_misread(facts):
            raise NotCompiledError(Obstacle(reason))
        if facts.failed_guard:
            self._note_recompile(self._site.readable(facts.failed_guard))
        names = list(map(self._site.readable, facts.input_sources))
        compiled = CompiledGraph(graph, inputs, names, backend, self._settings, is_inductor=is_inductor)
        self._graphs += 1
        self._recorder.add(graphs=1)

        def run(*args: Any) -> Any:
            outputs, self.latest = compiled.run(list(args)), compiled
            return outputs

        return run

    def _note_recompile(self, guard: str) -> None:
        """Refuse the recompile if it is for the third value of one Python number, string or length."""
        seen = self._changes[f"{self._site.name}: {_without_values(guard)}"]
        if not guard.startswith("tensor ") and ".size()" not in guard:
            seen.add(guard)
        if len(seen) > 1:
            raise NotCompiledError(Obstacle(f"reads a Python value that keeps changing ({guard})", _CHANGE_ADVICE))
        self._recorder.add(recompiles=(self._site.event(guard),))

    def _obstacle_behind(self, error: Exception, method: MethodWrapper, site: Site) -> Obstacle:
        """Describe why a trace gave no result, or raise `error` if it has to reach the caller."""
        cause = getattr(error, "inner_exception", error)  # the backend's own
        if isinstance(cause, NotCompiledError):
            return cause.obstacle
        if not _torch.is_from_tracing(error):
            raise error
        stack = _torch.user_stack(error)
        is_expected = method.name in ("forward", *STEPS)  # another method may never have been meant for a graph
        is_strict = self._settings.fullgraph and is_expected
        if not _torch.is_graph_break(error) and (is_expected or cause is not error):
            return dataclasses.replace(failure("could not be compiled", cause), stack=stack, is_error=is_strict)
        self._recorder.note_break(site.event(reason := summary(str(error)), stack))
        if is_strict and not is_bookkeeping(stack):
            return Obstacle(f"cannot be one graph ({reason})", _FULLGRAPH_ADVICE, stack, is_error=True)
        return Obstacle("has a graph break", None, stack)


def _why_misread(facts: _torch.TraceFacts) -> str | None:
    """Return why the trace may not do what the Python code does, or None.

    Workaround for torch<2.16 (bounded_history)
    Workaround for torch>=2.14 (python_shuffle): https://github.com/pytorch/pytorch/issues/197085
    """
    if changed := facts.changed - {list, dict, collections.OrderedDict}:  # setting an attribute is allowed too
        return f"changes a {changed.pop().__name__}"
    if facts.draws_in_python:
        return "draws from Python's `random`"
    looking = [code for code in facts.functions if {"__dict__", "vars"} & set(code.co_names)]
    if any("init__" not in code.co_qualname and not is_library(code.co_filename) for code in looking):
        return "looks into a `__dict__`, where Dynamo does not notice new entries"
    read = " ".join(facts.values_read)
    if f".{TRAINER_METRICS}" in read:
        return "reads the Trainer's metrics, which would lack what it has logged"
    if ".use_nested_tensor" in read and ".is_compiling" in read:  # it asks only where that path could be taken
        return "would miss the fast path of `nn.TransformerEncoder`, which gives zeros at padded positions"
    return None


def _without_values(guard: str) -> str:
    return re.sub(r"'[^']*'$|[-\d.e]*\d", "", re.sub(r"^not (.*)", r"len(\1) == 0", guard))
