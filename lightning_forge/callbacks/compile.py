"""The `Compile` callback."""

import functools
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import lightning.pytorch as pl
import torch
from torch import nn
from typing_extensions import override

from lightning_forge.callbacks.base import ForgeCallback
from lightning_forge.common.compiled import CompiledWrapper, reinstall, strip_methods, uninstall, wrappers_of
from lightning_forge.common.console import warn
from lightning_forge.compiler import (
    CompileReport,
    CompileSession,
    CompileSettings,
    Coverage,
    StepTimer,
    check_toolchain,
    compile_settings,
    could_be_fused,
    install,
    is_disabled,
    refuse_or_warn,
    select_regions,
)
from lightning_forge.errors import CompileError, StrategyError
from lightning_forge.strategies import StrategyAdapter

_LARGE_SHARE = 0.1  # of a step, for an optimizer
_SMALL_SHARE = 0.5  # of a step's work, for the part that is compiled
_WATCHED_BATCHES = 2
_STEPS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_NOTHING = "Nothing was compiled, and the model runs eagerly."
F = TypeVar("F", bound=Callable[..., None])


def _noting_keywords(constructor: F) -> F:
    """Remember which arguments were passed, so that one that equals its default can override an earlier compilation."""

    @functools.wraps(constructor)
    def noting(self: "Compile", **arguments: Any) -> None:
        constructor(self, **arguments)
        self._explicit = tuple(arguments)

    return noting  # type: ignore[return-value]


class Compile(ForgeCallback):
    """Run the LightningModule's networks through `torch.compile` during each stage, and leave it as it was afterwards.

    Args:
        enabled: When false, the callback does nothing.
        backend: A registered name such as `inductor` or `aot_eager`, an import path, or a function.
        mode: An Inductor mode, such as `reduce-overhead` or `max-autotune`.
        fullgraph: Raise on a graph break, instead of running that method eagerly around its compiled submodules.
        dynamic: True makes sizes symbolic from the start, false never, and None once they have changed.
        options: The backend's options. Under Inductor they are applied on top of `mode`.
        regions: What to compile. `auto` leaves the steps as plain Python and compiles the networks that they call:
            block by block where large repeated blocks hold most of the work, and under a sharded strategy. The others
            are `steps`, `blocks` (each repeated block), and a list of submodule names, globs and classes.
        exclude: Submodules to keep eager, as names, globs or classes.
        compiler: A function to call in place of `torch.compile`, or its import path.
        cache_dir: A folder or fsspec URL that keeps compiled code for later runs. It holds code: trust it.
        check: Each new graph is compared with eager on its first call, and one that differs runs eagerly, with a
            warning. True raises instead, and false compares nothing.
        on_unsupported: `error`, or `warn` to run eagerly where the platform or the strategy cannot compile.
        measure: Run this many training steps eagerly first, and report the speed-up and when compiling pays off.

    Attributes:
        settings: The arguments, checked and frozen.
        report: What has been compiled for the current model, as of the last batch. None before that.
    """

    _explicit: tuple[str, ...] = ()
    _earlier_wrappers: list[CompiledWrapper] | None = None  # during a stage: those of `compile_model`
    _timer: StepTimer | None = None
    _announced: frozenset[str] = frozenset()
    _has_begun = False  # the stage's first batch
    _coverage: Coverage | None = None  # during the stage's first batches
    _logged: dict[str, float] | None = None
    _without_gradient: tuple[nn.Parameter, ...] = ()

    @_noting_keywords
    def __init__(
        self,
        *,
        enabled: bool = True,
        backend: str | Callable[..., Any] = "inductor",
        mode: str | None = None,
        fullgraph: bool = False,
        dynamic: bool | None = None,
        options: dict[str, Any] | None = None,
        regions: str | list[str | type[nn.Module]] | type[nn.Module] = "auto",
        exclude: str | list[str | type[nn.Module]] | type[nn.Module] | tuple[()] = (),
        compiler: str | Callable[..., Any] | None = None,
        cache_dir: str | Path | None = None,
        check: bool | None = None,
        on_unsupported: str = "error",
        measure: int = 0,
    ) -> None:
        self.settings = CompileSettings.from_arguments(
            {
                "enabled": enabled,
                "backend": backend,
                "mode": mode,
                "fullgraph": fullgraph,
                "dynamic": dynamic,
                "options": options,
                "regions": regions,
                "exclude": exclude,
                "compiler": compiler,
                "cache_dir": cache_dir,
                "check": check,
                "on_unsupported": on_unsupported,
                "measure": measure,
            }
        )
        self._forget_model()

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | str | Path) -> Self:
        """Make the callback from a DeepSpeed-style dict or JSON file: `{"compile": {"enabled", "backend", "kwargs"}}`.

        `enabled` is false unless given. `kwargs` takes the other arguments of `Compile`.
        """
        return cls(**CompileSettings.from_config(config).changed())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_model": None,
            "_session": None,
            "_adopted": None,
            "_coverage": None,
            "_earlier_wrappers": None,
            "_ready": False,
        }

    def _forget_model(self) -> None:
        self.report: CompileReport | None = None
        self._model: weakref.ref[nn.Module] | None = None
        self._session: CompileSession | None = None
        self._adopted: CompileSettings | None = None
        self._earlier_wrappers = None
        self._ready = False
        self._batches = 0

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._ready = False
        if not self.settings.enabled:
            return
        if sum(isinstance(other, Compile) and other.settings.enabled for other in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise CompileError("The Trainer has more than one `Compile` callback. Keep one: `regions` takes a list.")
        self._send_to_parent(trainer, "report")
        strategy = StrategyAdapter(trainer.strategy)
        if self._model is None or self._model() is not pl_module:
            self._forget_model()
            self._model = weakref.ref(pl_module)
        # `trainer.test()` after `trainer.fit(torch.compile(module))` gets the plain module.
        found = compile_settings(pl_module) or self._adopted
        strip_methods(pl_module)
        self._adopted = None if compile_settings(pl_module) else found
        settings = self.settings.over(found, self._explicit)
        try:
            settings = strategy.compile_settings(settings)
            with strategy.sync_errors():
                check_toolchain(settings, strategy.device)
        except (CompileError, StrategyError) as error:
            refuse_or_warn(settings, error)
            return
        if not settings.enabled:
            return
        if self._session is None or self._session.settings != settings:
            self._session, self._announced = CompileSession(settings, is_of_a_stage=True), frozenset()
            self._timer = StepTimer(settings.measure, strategy.device) if settings.measure else None
        with strategy.sync_errors():
            self._session.open_cache(trainer.local_rank)
        self._ready = True

    def _start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Compile the model, which the strategy has wrapped by now."""
        if not self._ready or self._session is None or self._earlier_wrappers is not None:
            return
        self._earlier_wrappers = uninstall(wrappers_of(pl_module))
        settings, strategy = self._session.settings, StrategyAdapter(trainer.strategy)
        # Blocks that a strategy asks for may be missing. That ends in a warning, not in an error.
        chosen_by_user = self.settings.regions == settings.regions and not strategy.is_sharded
        selection = select_regions(pl_module, settings, needs_blocks=chosen_by_user)
        self._session.closed = False
        self._session.recorder.update(choice=selection.reason)
        install(selection.regions, self._session)
        self._batches, self._has_begun, self._logged, self._coverage = 0, False, None, Coverage(pl_module)

    def _stop(self, pl_module: pl.LightningModule) -> CompileReport | None:
        """Put the model back as it was, and return the report if it had been compiled."""
        if self._session is None or self._earlier_wrappers is None:
            return None
        self._session.closed, self._coverage = True, None
        uninstall(wrappers_of(pl_module))
        reinstall(self._earlier_wrappers)
        self._earlier_wrappers = None
        self.report = self._session.recorder.report
        return self.report

    def _before_batch(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        """Say when compiling begins, since the progress bar stands still meanwhile."""
        if self._session is None or self._earlier_wrappers is None:
            return
        if not self._has_begun:
            self._has_begun = True
            StrategyAdapter(trainer.strategy).keep_signal_handlers_untraced()
        timer = self._timer if trainer.training else None
        stage = "validate" if trainer.sanity_checking else getattr(trainer.state.stage, "value", "")
        step = _STEPS.get(stage, "forward")
        is_eager = is_disabled(getattr(trainer.lightning_module, step))
        self._session.closed = is_eager or (timer is not None and timer.wants_eager)
        self._session.counts_calls = trainer.training or trainer.state.fn != "fit"
        if not self._session.closed and stage not in self._announced:
            self._announced |= {stage}
            self._print(trainer, f"Compile: compiling for the first `{step}`, which can take minutes.")
        if self._session.settings.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if timer is not None:
            timer.start_step()

    @override
    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if self._timer is not None:
            self._timer.start_optimizer()

    def _time_step(self, trainer: pl.Trainer, session: CompileSession, timer: StepTimer) -> None:
        seconds = session.recorder.report.compile_seconds
        timer.end_step(has_compiled=self.report is None or seconds != self.report.compile_seconds)
        if not timer.is_done:
            return
        self._timer, figures = None, timer.figures(seconds)
        session.recorder.update(**figures)
        if figures["optimizer_share"] > _LARGE_SHARE and any(map(could_be_fused, trainer.optimizers)):
            share = f"{figures['optimizer_share']:.0%}"
            self._print(trainer, f"Compile: the optimizer takes {share} of a step. Try its `fused=True` option.")
        if figures["speedup"] < 1 and trainer.is_global_zero:
            warn(
                f"Compiled steps run at {figures['speedup']:.2f}x eager's speed. Look for graph breaks in "
                "`Compile.report`, try other `regions`, or set `enabled=False`."
            )

    def _after_batch(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        """Save and report whatever is new, because a long job may never reach its end."""
        if self._session is None or self._earlier_wrappers is None or trainer.sanity_checking:
            return
        if self._timer is not None and trainer.training:
            self._time_step(trainer, self._session, self._timer)
        self._session.save_cache()
        if self._coverage is not None and not self._session.closed:
            self._watch(trainer, self._session, self._coverage)
        self.report = self._session.recorder.report
        if (scalars := self.report.scalars()) != self._logged:
            self._logged = scalars
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step=trainer.global_step)

    def _watch(self, trainer: pl.Trainer, session: CompileSession, coverage: Coverage) -> None:
        """After each of a stage's first batches, see how much of the step has run compiled."""
        self._batches += 1
        if session.settings.regions == "auto" and not session.settings.exclude and coverage.extend(session):
            self._batches = 1  # what that has found is compiled in the next batch
        if trainer.training:
            session.recorder.update(compiled_share=coverage.compiled_share())
        if self._batches == _WATCHED_BATCHES:
            self._coverage = None
            _warn_if_little(trainer, session)

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _start
    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_batch
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _after_batch

    @override
    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Any) -> None:
        if self._session and self._session.settings.uses_cuda_graphs:
            cleared = _cleared_in_each_step(trainer, pl_module)
            self._without_gradient = tuple(x for x in pl_module.parameters() if x.grad is None and id(x) not in cleared)

    @override
    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._coverage is not None:
            self._coverage.note_gradients()
        # A new gradient lies in the CUDA graph's memory, which the next replay overwrites. Later ones are added to it.
        parameters, self._without_gradient = self._without_gradient, ()
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if (report := self._stop(pl_module)) is not None and self._session is not None:
            self._session.save_cache()
            self._print(trainer, report)
            if 0 < self._batches < _WATCHED_BATCHES:
                _warn_if_little(trainer, self._session)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._stop(pl_module)


def _cleared_in_each_step(trainer: pl.Trainer, module: pl.LightningModule) -> set[int]:
    """Return the ids of the weights whose gradient is sure to be dropped before the next one is added to it."""
    zeroes_itself = module.optimizer_zero_grad.__qualname__ != "LightningModule.optimizer_zero_grad"
    if trainer.accumulate_grad_batches > 1 or not module.automatic_optimization or zeroes_itself:
        return set()
    stock = [each for each in trainer.optimizers if type(each).zero_grad is torch.optim.Optimizer.zero_grad]
    return {id(weight) for optimizer in stock for group in optimizer.param_groups for weight in group["params"]}


def _warn_if_little(trainer: pl.Trainer, session: CompileSession) -> None:
    report, settings = session.recorder.report, session.settings
    if session.recorder.warned or not trainer.is_global_zero:
        return
    share = 1 if report.compiled_share is None or trainer.state.fn != "fit" else report.compiled_share
    is_users_choice = settings.exclude or not isinstance(settings.regions, str)
    if report.compiled and (share >= _SMALL_SHARE or is_users_choice):
        return
    if report.fallbacks:
        first = (*report.graph_breaks, *report.fallbacks)[0]
        cause = f"`Compile.report` lists the causes, of which the first is {first}"
    elif settings.regions == "blocks":
        cause = "The repeated blocks are few, or are not called. Name the submodules to compile in `regions`."
    else:
        cause = f"What `regions={settings.regions!r}` selects is not called, or is excluded or disabled."
    amount = f"Only {share:.0%} of the training step's work is compiled." if report.compiled else _NOTHING
    warn(f"{amount} {cause}")
