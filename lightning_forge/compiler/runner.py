"""One call of a compiled method, from the checks before it to the verdict after it."""

import contextlib
import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from lightning_forge.common.compiled import lift, put_back, uncompiled
from lightning_forge.common.pytree import tree_map_only
from lightning_forge.compiler import internals, layer_cache
from lightning_forge.compiler.check import Check
from lightning_forge.compiler.deferral import Deferral, Queue
from lightning_forge.compiler.graphs import concerns_tensors
from lightning_forge.compiler.nesting import Nesting
from lightning_forge.compiler.recorder import Call, Site, summary
from lightning_forge.compiler.regions import Target, likeness, networks
from lightning_forge.compiler.report import CompileEvent
from lightning_forge.compiler.usage import usage_of
from lightning_forge.errors import CompileError, ForgeWarning

if TYPE_CHECKING:
    from lightning_forge.compiler.method import CompiledMethod

_TRAINER_COUNTERS = r".*trainer.*\.(completed|processed)$"


class Runner:
    """Runs one method compiled or, once that has proved hopeless, eagerly around its compiled networks."""

    def __init__(self, method: "CompiledMethod") -> None:
        self._method, self._module, self._session = method, method.module, method.session
        self._settings = self._session.settings
        self._submodules = list(self._module.modules())
        self._site = _site(method)
        self._usage = usage_of(method.plain(), self._module)
        self._deferral = Deferral(self._module, self._usage.appended, self._outliving)
        self._graphs = self._session.graphs_for((method.name, likeness(self._module) if method.path else None))
        self._layer_index = layer_cache.layer_index(self._module) if method.path else None
        self._copies_outputs = self._settings.uses_cuda_graphs
        self._dynamic = self._changing_integers()
        self._nesting = Nesting(self._module) if self._settings.nests_blocks and not method.path else None
        self._is_split = False
        self._checked_in: set[bool] = set()
        if reason := self._never_one_graph():
            self._graphs.given_up = self._site.event(reason)

    def choose(self) -> Callable[..., Any]:
        """Return the function to call this time."""
        if self._graphs.given_up is not None:
            self._session.recorder.note("fallbacks", self._graphs.given_up)
            # Activation checkpointing must recompute in the way that it computed.
            if not self._is_split and not internals.is_in_backward() and not self._session.checking:
                self._session.install(self._networks())
                self._is_split = True
        return self._method.plain() if self._is_split else self._call

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        self._session.before_call()
        if self._copies_outputs and self._method.name != "forward":
            torch.compiler.cudagraph_mark_step_begin()
        with self._session.recorder.watch(self._site) as call:
            if self._settings.check and not self._session.checking and torch.is_grad_enabled() not in self._checked_in:
                self._check(args, kwargs)
            output = self._run(args, kwargs)
        self._session.recorder.note("compiled", self._site.name)
        self._review(call)
        return output

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, variant: str = "") -> Any:
        try:
            output, queue = self._run_best(args, kwargs, variant)
        except internals.Untraceable as error:
            event = self._site.event(summary(str(error)), internals.user_stack(error))
            fix = "Move that out of the method, `exclude` its layer, or compile without `fullgraph=True`."
            raise CompileError(f"Cannot compile one graph. {event}\n{fix}") from error
        except internals.CompilerFailed as error:
            fix = "Keep the layer at fault eager with `exclude`, or try another `backend`."
            raise CompileError(f"Compiling `{self._site.name}` failed: {str(error).strip()}\n{fix}") from error
        queue.flush()
        output = queue.settle(output)
        if queue.settle_strays():
            self._graphs.defers_metrics = False  # the search for them is too slow for every step
        return output

    def _run_best(self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: str) -> tuple[Any, Queue]:
        """Take the most ambitious way that works. Those that need one graph raise before they have run anything."""
        graphs, nesting = self._graphs, self._nesting
        if nesting and nesting.names and graphs.nests_blocks and graphs.defers_metrics and not internals.is_in_ddp():
            with contextlib.suppress(*internals.AnyCompileFailure), nesting.active() as shared:
                result = self._run_with("later", args, kwargs, f"nested {variant}")
                self._session.recorder.note("shared", *shared)
                return result
            graphs.nests_blocks = False
        if self._deferral.metrics and graphs.defers_metrics:
            with contextlib.suppress(*internals.Untraceable):
                return self._run_with("later", args, kwargs, variant)
            graphs.defers_metrics = False
        return self._run_with("traced" if self._settings.fullgraph else "outside", args, kwargs, variant)

    def _run_with(self, metrics: str, args: tuple[Any, ...], kwargs: dict[str, Any], variant: str) -> tuple[Any, Queue]:
        entry = self._graphs.entry((variant, self._module.training, torch.is_grad_enabled()))
        function: Any = self._method.plain()
        owner = self._module if getattr(function, "__self__", None) is self._module else None
        if owner is not None:
            function = self._graphs.isolated(function.__func__)
        with (
            self._inner_forwards_lifted(),
            self._deferral.active(metrics=metrics, mute=self._session.checking) as queue,
            layer_cache.own_layer_first((*args, *kwargs.values()), self._layer_index),
            internals.dynamo_settings(self._dynamic),
            internals.error_on_graph_break(True) if metrics == "later" else contextlib.nullcontext(),
        ):
            return entry(function, owner, args, kwargs, queue), queue

    @contextlib.contextmanager
    def _inner_forwards_lifted(self) -> Iterator[None]:
        """Show Dynamo the plain methods. It would recompile for the new stand-ins of each stage."""
        # Activation checkpointing may call a network again in the backward pass, which must find it the same.
        modules = [self._module] if torch.is_grad_enabled() else self._submodules
        lifted = lift(each for module in modules if (each := vars(module).get("forward")) is not self._method)
        try:
            yield
        finally:
            put_back(lifted)

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def eager(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with uncompiled(self._module), self._deferral.active(metrics="traced", mute=True):
                return self._method.plain()(*args, **kwargs)

        def with_eager_randomness(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self._settings.backend in ("eager", "aot_eager"):
                return self._run(args, kwargs)
            with internals.eager_randomness():
                return self._run(args, kwargs, variant="check")

        check = Check(self._module, self._method.path, self._site.name, args, kwargs)
        on_every_rank = self._method.name == "training_step"
        with (
            self._session.once_together() if on_every_rank else contextlib.nullcontext(),
            self._session.check_in_progress(),
        ):
            if check.compare(eager, self._run, with_eager_randomness):
                self._session.recorder.note("checked", self._site.name)
        self._checked_in.add(torch.is_grad_enabled())

    def _review(self, call: Call) -> None:
        """Give up on the method as a whole if its graphs will not settle, or leave most of it eager."""
        storm = self._graphs.storm(call)
        if call.limit is not None and concerns_tensors(call.limit):
            fix = "Use `dynamic=True`, or pad batches to a few sizes."
            self._fall_back(call.limit, "hit the recompile limit, and runs eagerly for new inputs", fix)
        elif event := call.limit or storm:
            state = "hit" if call.limit else "was heading for"
            fix = "To compile it whole, keep that value in a tensor, or move its use into a hook."
            outcome = f"{state} the recompile limit, and now runs eagerly around its compiled networks"
            self._graphs.given_up = self._fall_back(event, outcome, fix)
        elif call.skipped is not None and self._networks():
            reason = "Dynamo cannot resume after this graph break; the networks around it are compiled one by one"
            self._graphs.given_up = dataclasses.replace(call.skipped, reason=reason)

    def _fall_back(self, cause: CompileEvent, outcome: str, fix: str) -> CompileEvent:
        event = dataclasses.replace(cause, reason=f"{outcome}. It assumed: {cause.reason}")
        self._session.recorder.note("fallbacks", event)
        warnings.warn(f"`{event.region}` {event.reason} ({event.file}:{event.line}). {fix}", ForgeWarning, stacklevel=2)
        return event

    def _networks(self) -> list[Target]:
        return networks(self._module, self._method.path, self._usage.read)

    def _never_one_graph(self) -> str | None:
        if self._method.name == "training_step" and not self._module.automatic_optimization:
            return "manual optimization; the networks that it calls are compiled"
        if "dataloader_iter" in self._site.parameters:
            return "it fetches from `dataloader_iter`; the networks that it calls are compiled"
        return None

    def _changing_integers(self) -> list[str]:
        """Return patterns for the integers that are sure to change, to spare the recompile that would find out."""
        patterns = [_TRAINER_COUNTERS]
        if "batch_idx" in self._site.parameters:
            patterns.append(re.escape(f"L['args'][{self._site.parameters.index('batch_idx')}]") + "$")
        counters = (name for name in self._usage.assigned if type(vars(self._module).get(name)) is int)
        patterns += [rf"L\['module'\]\.{name}$" for name in sorted(counters)]
        return patterns if self._layer_index is None else [*patterns, layer_cache.DYNAMIC_SOURCE]

    def _outliving(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.Tensor.clone, tree) if self._copies_outputs else tree


def _site(method: "CompiledMethod") -> Site:
    code = getattr(inspect.unwrap(method.plain()), "__code__", None)
    try:
        parameters = tuple(inspect.signature(method.plain()).parameters)
    except ValueError:
        parameters = ()
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    return Site(method.path or method.name, file, line, parameters)
