"""The wrapper that takes the place of a compiled method."""

import contextlib
import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lightning_forge.common.compiled import CompiledWrapper, StateFilter, wrappers_of
from lightning_forge.common.names import child_name
from lightning_forge.compiler import _torch
from lightning_forge.compiler.obstacle import Obstacle
from lightning_forge.compiler.regions import STEPS, Region, sharing_key, submodule_regions, used_names
from lightning_forge.compiler.session import CompileSession
from lightning_forge.compiler.tracing import hf_cache
from lightning_forge.compiler.tracing.code import NO_GRAPH, CompiledCode
from lightning_forge.compiler.tracing.deferred_logging import logging_deferred
from lightning_forge.compiler.tracing.events import Site
from lightning_forge.errors import CompileError

_GLOBAL_HOOKS = Obstacle(
    "is called while a hook for all modules is registered",
    "Register the hook on the modules that need it.",
    in_submodules=True,
)
_TRANSFORMED = Obstacle("is called under a `torch.func` transform", in_submodules=True)


class CompiledMethod(CompiledWrapper):
    """A method that runs as one compiled graph or, where it cannot, eagerly around its compiled submodules.

    Attributes:
        compiled_calls: How many calls have run as a graph.
        eager_calls: How many have had to run as plain Python.
    """

    __module__ = "lightning_forge.compiler"  # the path that pickles hold

    def __init__(self, region: Region, session: CompileSession) -> None:
        super().__init__(region.module, region.method)
        self.path, self.session = region.path, session
        self._start()

    def _start(self) -> None:
        self.compiled_calls = self.eager_calls = 0
        self._codes: dict[tuple[bool, bool, bool], CompiledCode] = {}
        self._reported: set[object] = set()
        if "__getstate__" not in vars(self.owner):
            StateFilter(self.owner, "__getstate__").install()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("owner", "name", "shadowed", "path", "session")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"module": "owner", "covered": "shadowed"}  # as version 0.1.0 called them
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})
        self._start()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a method only with `inspect.getfile`, through which TorchScript finds the source."""
        caller = sys._getframe(1).f_back
        return type(self.original()) if caller and caller.f_code.co_name == "getfile" else CompiledMethod

    @property
    def is_copied(self) -> bool:  # type: ignore[override]
        return not self.session.is_of_a_stage

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger graph
            return self.call_original(*args, **kwargs)
        twin = self.twin_behind(sys._getframe(1))
        if twin is not None or self.session.closed or _torch.is_observed():
            return self.original(twin)(*args, **kwargs)
        # Dynamo notices neither that a hook for all modules is added nor that it is removed.
        if _torch.has_global_module_hooks() or _torch.is_transformed():
            return self._call_eagerly(_TRANSFORMED if _torch.is_transformed() else _GLOBAL_HOOKS, args, kwargs)
        variant = self.owner.training, torch.is_grad_enabled(), _torch.has_saved_tensor_hooks()
        if (code := self._codes.get(variant)) is None:
            if any(map(nn.parameter.is_lazy, self.owner.parameters())):  # a trace would rewind their random draws
                return self.original()(*args, **kwargs)
            code = self._codes[variant] = self._find_code(variant)
        if variant[2] or self.name in STEPS or self._layer_index is not None:
            with self._prepared(args, kwargs, is_checkpointed=variant[2]):
                output = self._call_compiled(code, args, kwargs)
        else:
            output = self._call_compiled(code, args, kwargs)
        if type(output) is Obstacle:
            obstacle, output = output, self._call_eagerly(output, args, kwargs)
            if obstacle is not NO_GRAPH:
                code.fall_back(obstacle)  # only now, since the fault may have been the model's or the batch's
        elif code.latest is not None:
            self.compiled_calls += self.session.counts_calls
            if code.latest not in self._reported:
                self._reported.add(code.latest)
                self.session.note_graph(self._site, code.latest)
        return output

    @functools.cached_property
    def _site(self) -> Site:
        name = self.path if self.name == "forward" and self.path else child_name(self.path, self.name)
        return Site.of(name, self.original())

    @functools.cached_property
    def _layer_index(self) -> int | None:
        return hf_cache.layer_index(self.owner) if self.path else None

    def _find_code(self, variant: object) -> CompiledCode:
        code = self.session.code_for((self.name, sharing_key(self.owner) if self.path else None, variant))
        if self.name == "training_step" and not self.owner.automatic_optimization:
            code.fall_back(Obstacle("uses manual optimization"))
        elif "dataloader_iter" in self._site.parameters:
            code.fall_back(Obstacle("fetches from `dataloader_iter`"))
        elif self.session.settings.regions in ("auto", "steps") and _delays_reductions(self.owner):
            code.fall_back(Obstacle("holds so many of DDP's gradients that one graph would delay their reduction"))
        return code

    def _prepared(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_checkpointed: bool
    ) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if is_checkpointed:  # activation checkpointing must find the graph that it ran before
            stack.enter_context(_torch.oldest_graph_first())
        if self.name in STEPS and not self.path:
            stack.enter_context(logging_deferred(self.owner))
        if self._layer_index is not None:
            stack.enter_context(hf_cache.own_layer_first((*args, *kwargs.values()), self._layer_index))
        return stack

    def _call_compiled(self, code: CompiledCode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (output := code.run(self, args, kwargs)) is not NO_GRAPH:
            return output
        self.session.open_cache()  # that of a copy is not open yet
        output = code.trace(self, self._site, args, kwargs)
        if not self.session.is_of_a_stage:
            self.session.save_cache()
        return output

    def _call_eagerly(self, obstacle: Obstacle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.eager_calls += self.session.counts_calls
        if obstacle.kind in self._reported:
            return self.original()(*args, **kwargs)
        if obstacle.is_error:
            event = self._site.event(obstacle.reason, obstacle.stack)
            raise CompileError(f"`{event.region}` {event.reason}, at {event.file}:{event.line}. {obstacle.advice}")
        if not obstacle.in_submodules:
            self.compile_submodules()
        output = self.original()(*args, **kwargs)
        self._reported.add(obstacle.kind)
        self.session.recorder.note_fallback(self._site, obstacle)
        return output

    def compile_submodules(self) -> None:
        """Go one level down: compile the children, and those of their methods that this one mentions."""
        install(submodule_regions(self.owner, self.path, used_names(self.original(), self.owner)), self.session)


def _delays_reductions(module: nn.Module) -> bool:
    """Whether `module` has several of DDP's buckets and over a quarter of its gradients, which one node would hold."""
    if (ddp := _torch.active_ddp()) is None or ddp.process_group.size() == 1 or not torch.is_grad_enabled():
        return False

    def size(part: nn.Module) -> int:
        return sum(weight.numel() * weight.itemsize for weight in part.parameters() if weight.requires_grad)

    return size(module) > max(ddp.bucket_bytes_cap, size(ddp) / 4) and any(map(size, module.children()))


def install(regions: Iterable[Region], session: CompileSession) -> None:
    """Make each region run compiled from its next call."""
    for region in regions:
        current = vars(region.module).get(region.method)
        if not (isinstance(current, CompiledMethod) and current.session is session):
            CompiledMethod(region, session).install()


def methods_of(module: nn.Module) -> list[CompiledMethod]:
    """Return the compiled methods of `module` and of its submodules, the outer ones first."""
    return [wrapper for wrapper in wrappers_of(module) if isinstance(wrapper, CompiledMethod)]


def session_of(module: nn.Module) -> CompileSession | None:
    """Return the session that `module`, or the first of its submodules that is compiled, belongs to."""
    return next((method.session for method in methods_of(module)), None)
