"""One call of a method through Dynamo."""

import contextlib
import dataclasses
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.common.compiled import CompiledWrapper, reinstall, uninstall
from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs.backend import ACTIVE_CALL, ActiveCall, Obstacle, failure, first_lines
from lightning_forge.compiler.report import CompileEvent
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.compiler.tracing import hf_cache
from lightning_forge.compiler.tracing.code import CompiledCode, Fallback, concerns_tensors
from lightning_forge.compiler.tracing.dynamo_events import CallEvents, EventRecorder, Site, summary
from lightning_forge.compiler.tracing.shared_blocks import SharedBlocks, frequent_blocks
from lightning_forge.compiler.tracing.side_effects import EAGER_CALL, SideEffects
from lightning_forge.errors import CompileError

_log = logging.getLogger(__name__)
_TRAINER_COUNTERS = r".*trainer.*\.(completed|processed)$"
_FULLGRAPH_ADVICE = "Move that out of the method, `exclude` its layer, or compile without `fullgraph=True`."


class NotTracedError(Exception):
    """Compiling failed before any part of the method had run, so the call can still be made in another way."""


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The arguments of a call. Under `check=True`, `log` takes the place of logging, and `variant` picks the code."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    log: Callable[..., None] | None = None
    variant: str = ""


class Runner:
    """Tries one graph with shared blocks, then one flat graph, then graphs with breaks between them."""

    def __init__(
        self,
        method: CompiledWrapper,
        site: Site,
        code: CompiledCode,
        settings: CompileSettings,
        recorder: EventRecorder,
    ) -> None:
        self._method, self._site, self._code, self._settings, self._recorder = method, site, code, settings, recorder
        self._module: nn.Module = method.owner
        self._submodules = list(self._module.modules())
        self.side_effects = SideEffects(self._module)
        self._blocks = SharedBlocks(self._module) if settings.nests_blocks and not site.is_submodule else None
        self._layer_index = hf_cache.layer_index(self._module) if site.is_submodule else None
        # Integers that are sure to change are symbolic from the start, which spares the recompile that would find out.
        self._dynamic = [_TRAINER_COUNTERS, *([] if self._layer_index is None else [hf_cache.DYNAMIC_SOURCE])]
        if "batch_idx" in site.parameters:
            self._dynamic.append(re.escape(f"L['args'][{site.parameters.index('batch_idx')}]") + "$")

    def run(self, arguments: Arguments) -> Any:
        """Make the call. Raises `NotTracedError` if it has to be made eagerly."""
        code, blocks = self._code, self._blocks
        if blocks and blocks.names and code.shares_blocks and code.is_one_graph and not _torch.is_in_ddp():
            try:
                return self._call(arguments, one_graph=True, shared=blocks)
            except NotTracedError as error:
                _log.debug("The blocks of `%s` are compiled flat.", self._site.name, exc_info=True)
                code.shares_blocks = False
                if not isinstance(error.__cause__, _torch.GraphBreak):  # that is reported as a graph break
                    cause = first_lines(str(getattr(error.__cause__, "inner_exception", error.__cause__)))
                    self._recorder.note("fallbacks", self._site.event(f"is compiled flat, without sharing ({cause})"))
        if code.is_one_graph and not code.is_at_limit:
            try:
                return self._call(arguments, one_graph=True)
            except NotTracedError as error:
                self._after_one_graph_failed(error)
        if code.is_at_limit:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._call(arguments, one_graph=True)
        return self._call(arguments, one_graph=False)

    def review(self, events: CallEvents) -> None:
        """After a call, fall back if the graphs will not settle, or if Dynamo has left most of the method eager."""
        if self._settings.fullgraph and (event := events.failure or events.own_break):
            raise CompileError(f"Cannot compile one graph. {event}\n{_FULLGRAPH_ADVICE}")
        repeated = self._code.repeated_recompile(events.recompiles)
        self._code.has_graphs |= events.graphs > 0
        # A graph break inside activation checkpointing, for example, leaves all of its layers eager.
        skipped = events.skipped or (None if self._code.has_graphs else events.own_break)
        if events.failure is not None:
            self._code.fall_back(failure(events.failure.reason, _stack(events.failure)))
        elif events.limit is not None and concerns_tensors(events.limit):
            reason = f"hit the recompile limit (failed guard: {events.limit.reason}), so it runs eagerly for new inputs"
            advice = "Use `dynamic=True`, or pad batches to a few sizes."
            self._recorder.note_fallback(dataclasses.replace(events.limit, reason=reason), advice, cause=reason)
        elif event := events.limit or repeated:
            state = "hit the recompile limit" if events.limit else "recompiles on every step"
            advice = "To compile it whole, keep that value in a tensor, or move its use into a hook."
            self._code.fall_back(Obstacle(f"{state} (failed guard: {event.reason})", advice, _stack(event)))
        elif skipped is not None and any(map(_has_parameters, self._module.children())):
            reason = "has a graph break after which Dynamo cannot resume"
            self._code.fall_back(Obstacle(reason, None, _stack(skipped)))

    def _after_one_graph_failed(self, error: NotTracedError) -> None:
        """Decide what follows a failure to make one graph. Raises if the method has to run eagerly."""
        cause = error.__cause__
        assert cause is not None
        is_break, stack = isinstance(cause, _torch.GraphBreak), _torch.user_stack(cause)
        if self._settings.fullgraph and EAGER_CALL not in str(cause):
            if is_break:
                event = self._site.event(summary(str(cause)), stack)
                raise CompileError(f"Cannot compile one graph. {event}\n{_FULLGRAPH_ADVICE}") from cause
            advice = "Keep the layer at fault eager with `exclude`, or try another `backend`."
            raise CompileError(f"Compiling `{self._site.name}` failed: {str(cause).strip()}\n{advice}") from cause
        if not is_break:
            raise error
        if _torch.is_recompile_limit(cause):
            self._code.is_at_limit = True
            return
        self._code.is_one_graph = False
        # Dynamo would split every function on the way down to such a break, and compile each part.
        may_choose = self._settings.regions == "auto" and not self._settings.fullgraph
        if may_choose and self._is_inside_submodule(stack) and frequent_blocks(self._module):
            self._recorder.note("graph_breaks", self._site.event(summary(str(cause)), stack))
            self._code.fall_back(Obstacle("has a graph break inside a submodule", None, stack), Fallback.BLOCKS)
            raise error

    def _is_inside_submodule(self, stack: list[traceback.FrameSummary]) -> bool:
        files = {Site.of("", submodule.forward).file for submodule in self._submodules[1:]}
        inner = stack[2:]  # the first frame is the entry function's, and the second the method's
        return any(frame.name == "forward" and frame.filename in files for frame in inner)

    def _call(self, arguments: Arguments, *, one_graph: bool, shared: SharedBlocks | None = None) -> Any:
        variant = (arguments.variant, bool(shared), self._module.training, torch.is_grad_enabled())
        entry = self._code.entry(variant, one_graph=one_graph)
        function: Any = self._method.original()
        owner = self._module if getattr(function, "__self__", None) is self._module else None
        if owner is not None:
            function = self._code.isolated(function.__func__)
        token = ACTIVE_CALL.set(call := ActiveCall(self._module, one_graph))
        try:
            with (
                self._inner_wrappers_removed(one_graph and not self._code.is_at_limit),
                shared.marked() if shared else contextlib.nullcontext(),
                self.side_effects.stubbed(arguments.log),
                hf_cache.own_layer_first((*arguments.args, *arguments.kwargs.values()), self._layer_index),
                _torch.dynamo_settings(self._dynamic, one_graph=one_graph),
            ):
                output = entry(function, owner, arguments.args, arguments.kwargs, call)
        except Exception as error:
            if one_graph and not call.has_effects:
                raise NotTracedError from error
            if isinstance(error, _torch.CompilerFailure):
                raise CompileError(
                    f"Compiling `{self._site.name}` failed after a part of it had run, so it cannot be repeated "
                    f'eagerly: {summary(str(error))}\nUse `regions="blocks"`, `exclude` or `enabled=False`.'
                ) from error
            raise
        finally:
            ACTIVE_CALL.reset(token)
        self._recorder.note("shared", *call.shared)
        if obstacle := call.grown_list():
            self._code.fall_back(obstacle)
        return output

    @contextlib.contextmanager
    def _inner_wrappers_removed(self, one_graph: bool) -> Iterator[None]:
        """Show Dynamo the plain methods. It would recompile for the new wrappers of each stage."""
        # Checkpointing outside a graph calls a submodule again in the backward pass, which must find it the same.
        modules = self._submodules if one_graph or not torch.is_grad_enabled() else [self._module]
        forwards = (vars(module).get("forward") for module in modules)
        removed = uninstall(forward for forward in forwards if forward is not self._method)
        try:
            yield
        finally:
            reinstall(removed)


def _stack(event: CompileEvent) -> list[traceback.FrameSummary]:
    return [traceback.FrameSummary(event.file, event.line, "", lookup_line=False)]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
