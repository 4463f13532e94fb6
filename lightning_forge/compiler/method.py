"""The wrapper that takes the place of a compiled method."""

import contextlib
import functools
import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lightning_forge.common.compiled import CompiledWrapper, uncompiled, wrappers_of
from lightning_forge.compiler import _torch
from lightning_forge.compiler.check import EagerComparison
from lightning_forge.compiler.graphs.backend import Obstacle, failure
from lightning_forge.compiler.regions import Region, block_regions, sharing_key, submodule_regions, used_names
from lightning_forge.compiler.session import CompileSession
from lightning_forge.compiler.tracing.code import CompiledCode, Fallback
from lightning_forge.compiler.tracing.dynamo_events import Site
from lightning_forge.compiler.tracing.runner import Arguments, NotTracedError, Runner

_log = logging.getLogger(__name__)


class CompiledMethod(CompiledWrapper):
    """A method that runs compiled or, once that has failed, eagerly around its compiled submodules."""

    __module__ = "lightning_forge.compiler"  # the path that pickles hold
    _is_eager = False
    _checked_in: frozenset[bool] = frozenset()

    def __init__(self, region: Region, session: CompileSession) -> None:
        super().__init__(region.module, region.method)
        self.path, self.session = region.path, session

    @_torch.inline_only
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            return self.call_original(*args, **kwargs)
        return self._call(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"module": "owner", "covered": "shadowed"}  # as version 0.1.0 called them
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    @functools.cached_property
    def _site(self) -> Site:
        return Site.of(self.path or self.name, self.original(), is_submodule=bool(self.path))

    @functools.cached_property
    def _code(self) -> CompiledCode:
        code = self.session.code_for((self.name, sharing_key(self.owner) if self.path else None), self._site)
        if self.name == "training_step" and not self.owner.automatic_optimization:
            code.fall_back(Obstacle("uses manual optimization", advice=None))
        elif "dataloader_iter" in self._site.parameters:
            code.fall_back(Obstacle("fetches from `dataloader_iter`", advice=None))
        return code

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self, self._site, self._code, self.session.settings, self.session.recorder)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.session.closed or _torch.is_observed() or self._meets_global_hooks() or self._has_fallen_back():
            return self.original()(*args, **kwargs)
        try:
            return self._call_compiled(args, kwargs)
        except NotTracedError as error:
            _log.debug("`%s` was not compiled.", self._site.name, exc_info=True)
            cause = error.__cause__ or error
            obstacle = failure(str(cause) or repr(cause), _torch.user_stack(cause))
        self._has_fallen_back()
        output = self.original()(*args, **kwargs)
        self._code.fall_back(obstacle)  # only now, since the fault may have been the model's or the batch's
        return output

    def _call_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self.session
        session.before_call()
        if session.settings.uses_cuda_graphs and self.name != "forward":
            torch.compiler.cudagraph_mark_step_begin()
        with session.recorder.watch(self._site) as events:
            if session.settings.check and session.check_log is None and torch.is_grad_enabled() not in self._checked_in:
                self._check(args, kwargs)
            output = self._runner.run(Arguments(args, kwargs, session.check_log))
        self._runner.review(events)
        session.recorder.note("compiled", self._site.name)
        return output

    def _meets_global_hooks(self) -> bool:
        """Dynamo does not notice when a hook for all modules is added or removed."""
        if found := _torch.has_global_module_hooks():
            reason = "runs eagerly while a hook for all modules is registered"
            advice = "Register the hook on the modules that need it."
            self.session.recorder.note_fallback(self._site.event(reason), advice, cause=reason)
        return found

    def _has_fallen_back(self) -> bool:
        """Whether the method itself runs eagerly. The first time that it does, compile its submodules."""
        fallback = self._code.fallback
        # Activation checkpointing must recompute in the way that it computed, and a check undoes what is installed.
        if fallback and not self._is_eager and not _torch.is_in_backward() and self.session.check_log is None:
            self._is_eager = True
            if fallback is Fallback.SUBMODULES:
                install(submodule_regions(self.owner, self.path, used_names(self.original(), self.owner)), self.session)
            elif fallback is Fallback.BLOCKS:
                install(block_regions(self.owner, self.path), self.session)
        return self._is_eager

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def eager(arguments: Arguments) -> Any:
            with uncompiled(self.owner), self._runner.side_effects.stubbed(arguments.log):
                return self.original()(*arguments.args, **arguments.kwargs)

        comparison = EagerComparison(self.owner, self.path, self._site.name, args, kwargs)
        has_own_randomness = self.session.settings.backend not in ("eager", "aot_eager")
        with (
            self.session.sync_first_check() if self.name == "training_step" else contextlib.nullcontext(),
            self.session.checking(comparison.log),
            contextlib.suppress(NotTracedError),  # the real call meets it again
        ):
            if comparison.compare(eager, self._runner.run, has_own_randomness=has_own_randomness):
                self.session.recorder.note("checked", self._site.name)
        self._checked_in |= {torch.is_grad_enabled()}


def install(regions: Iterable[Region], session: CompileSession) -> None:
    """Make each region run compiled from its next call."""
    for region in regions:
        current = vars(region.module).get(region.method)
        if not (isinstance(current, CompiledMethod) and current.session is session):
            CompiledMethod(region, session).install()


def session_of(module: nn.Module) -> CompileSession | None:
    """Return the session that `module`, or the first of its submodules that is compiled, belongs to."""
    return next((wrapper.session for wrapper in wrappers_of(module) if isinstance(wrapper, CompiledMethod)), None)
