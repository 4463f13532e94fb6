"""The `Compile` callback."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import lightning.pytorch as pl
from torch import nn
from typing_extensions import override

from lightning_forge.callbacks.base import ForgeCallback
from lightning_forge.common.compiled import CompiledWrapper, reinstall, strip_methods, uninstall, wrappers_of
from lightning_forge.common.console import above_progress_bar
from lightning_forge.compiler import (
    CompileReport,
    CompileSession,
    CompileSettings,
    StepTimer,
    check_toolchain,
    compile_settings,
    could_be_fused,
    install,
    refuse_or_warn,
    require_regions,
    select_regions,
)
from lightning_forge.errors import CompileError, ForgeWarning, StrategyError
from lightning_forge.strategies import StrategyAdapter

_LARGE_SHARE = 0.1  # of a step, for an optimizer
F = TypeVar("F", bound=Callable[..., None])


def _noting_keywords(constructor: F) -> F:
    """Remember which arguments were passed, so that one that equals its default can override an earlier compilation."""

    @functools.wraps(constructor)
    def noting(self: "Compile", **arguments: Any) -> None:
        constructor(self, **arguments)
        self._explicit = tuple(arguments)

    return noting  # type: ignore[return-value]


class Compile(ForgeCallback):
    """Run the LightningModule through `torch.compile` during each stage, and leave it as it was afterwards.

    Args:
        enabled: When false, the callback does nothing.
        backend: A registered name such as `inductor` or `aot_eager`, an import path, or a function.
        mode: An Inductor mode, such as `reduce-overhead` or `max-autotune`.
        fullgraph: Raise on a graph break.
        dynamic: True makes sizes symbolic from the start, false never, and None once they have changed.
        options: The backend's options. Under Inductor they are applied on top of `mode`.
        regions: What to compile: `steps`, `blocks` (each repeated block, sharing graphs), or a list of submodule
            names, globs and classes. `auto` is `steps` with each repeated block compiled once inside the step's graph,
            and `blocks` under a sharded strategy.
        exclude: Submodules to keep eager, as names, globs or classes.
        compiler: A function to call in place of `torch.compile`, or its import path.
        cache_dir: A folder or fsspec URL that keeps compiled code for later runs. It holds code: trust it.
        check: On the first batch, raise if the loss, gradients, state or logged values differ from eager.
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
        check: bool = False,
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
            self._session, self._announced = CompileSession(settings), frozenset()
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
        targets = (require_regions if chosen_by_user else select_regions)(pl_module, settings)
        self._session.closed, self._session.sync_errors = False, strategy.sync_errors
        install(targets, self._session)
        self._batches, self._has_begun = 0, False

    def _stop(self, pl_module: pl.LightningModule) -> CompileReport | None:
        """Put the model back as it was, and return the report if it had been compiled."""
        if self._session is None or self._earlier_wrappers is None:
            return None
        self._session.closed, self._session.sync_errors = True, contextlib.nullcontext
        uninstall(wrappers_of(pl_module))
        reinstall(self._earlier_wrappers)
        self._earlier_wrappers = None
        self.report = self._session.report()
        return self.report

    def _before_batch(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        """Say when compiling begins, since the progress bar stands still meanwhile."""
        if self._session is None or self._earlier_wrappers is None:
            return
        if not self._has_begun:
            self._has_begun = True
            StrategyAdapter(trainer.strategy).keep_signal_handlers_untraced()
        timer = self._timer if trainer.training else None
        self._session.closed = timer is not None and timer.wants_eager
        stage = "validate" if trainer.sanity_checking else getattr(trainer.state.stage, "value", "")
        if not self._session.closed and stage not in self._announced:
            self._announced |= {stage}
            self._print(trainer, f"Compile: compiling for the first {stage} batch, which can take minutes.")
        if timer is not None:
            timer.start_step()

    @override
    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if self._timer is not None:
            self._timer.start_optimizer()

    def _time_step(self, trainer: pl.Trainer, session: CompileSession, timer: StepTimer) -> None:
        seconds = session.report().compile_seconds
        timer.end_step(has_compiled=self.report is None or seconds != self.report.compile_seconds)
        if not timer.is_done:
            return
        self._timer, figures = None, timer.figures(seconds)
        session.recorder.update(**figures)
        if figures["optimizer_share"] > _LARGE_SHARE and any(map(could_be_fused, trainer.optimizers)):
            share = f"{figures['optimizer_share']:.0%}"
            self._print(trainer, f"Compile: the optimizer takes {share} of a step. Try its `fused=True` option.")
        if figures["speedup"] < 1 and trainer.is_global_zero:
            _warn(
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
        if (report := self._session.report()) is not self.report or not self._batches:
            self.report = report
            for logger in trainer.loggers:
                logger.log_metrics(report.scalars(), step=trainer.global_step)
        self._batches += not self._session.closed
        if (
            self._batches == 2 and not self._session.closed
        ):  # a step that cannot be traced has its submodules compiled in the second batch
            _warn_if_nothing(trainer, self._session)

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _start
    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_batch
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _after_batch

    @override
    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Any) -> None:
        if self._session and self._session.settings.uses_cuda_graphs and _may_keep_gradients(trainer, pl_module):
            self._without_gradient = tuple(weight for weight in pl_module.parameters() if weight.grad is None)

    @override
    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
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
            if self._batches == 1:
                _warn_if_nothing(trainer, self._session)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._stop(pl_module)


def _may_keep_gradients(trainer: pl.Trainer, module: pl.LightningModule) -> bool:
    """Whether a gradient may outlive the next forward pass, through accumulation or `zero_grad(set_to_none=False)`."""
    zeroes_itself = module.optimizer_zero_grad.__qualname__ != "LightningModule.optimizer_zero_grad"
    return trainer.accumulate_grad_batches > 1 or not module.automatic_optimization or zeroes_itself


def _warn_if_nothing(trainer: pl.Trainer, session: CompileSession) -> None:
    report, settings = session.report(), session.settings
    if report.graphs or session.recorder.warned or not trainer.is_global_zero:
        return
    if report.compiled:
        cause = (
            f"Dynamo found no tensor operations that it could trace in {', '.join(report.compiled[:3])}. Look for "
            "`torch.compiler.disable`, `torch.compiler.set_stance` and the TORCH_COMPILE_DISABLE variable."
        )
    elif settings.regions == "blocks":
        cause = "No repeated blocks were found, or none was called. Name the submodules to compile in `regions`."
    else:
        cause = f"Nothing that `regions={settings.regions!r}` selects was called, or all of it is excluded or disabled."
    _warn(f"Nothing was compiled, and the model runs eagerly. {cause}")


def _warn(message: str) -> None:
    with above_progress_bar():
        warnings.warn(message, ForgeWarning, stacklevel=2)
