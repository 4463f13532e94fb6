"""The `Compile` callback."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import lightning.pytorch as pl
from torch import nn
from typing_extensions import override

from lightning_forge.callbacks.base import ForgeCallback
from lightning_forge.common.compiled import StandIn, lift, put_back, stand_ins_of, strip_methods
from lightning_forge.compiler import CompileReport, CompileSettings
from lightning_forge.compiler.api import compile_settings, plan_or_refuse, refuse_or_warn
from lightning_forge.compiler.regions import plan
from lightning_forge.compiler.session import Session
from lightning_forge.compiler.toolchain import check_toolchain
from lightning_forge.errors import CompileError, ForgeWarning, StrategyError
from lightning_forge.strategies import support_for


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
        check: On the first batch, compare the loss and gradients with eager, and raise if they differ.
        on_unsupported: `error`, or `warn` to run eagerly where the platform or the strategy cannot compile.

    Attributes:
        settings: The arguments, checked and frozen.
        report: What has been compiled for the current model, as of the last batch. None before that.
    """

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
        return vars(self) | {"_model": None, "_session": None, "_adopted": None, "_lifted": None, "_ready": False}

    def _forget_model(self) -> None:
        self.report: CompileReport | None = None
        self._model: weakref.ref[nn.Module] | None = None
        self._session: Session | None = None
        self._adopted: CompileSettings | None = None
        # While a stage runs: what an earlier `compile_model` had set on the module.
        self._lifted: list[StandIn] | None = None
        self._ready = False
        self._batches = 0

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._ready = False
        if not self.settings.enabled:
            return
        if sum(isinstance(each, Compile) and each.settings.enabled for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise CompileError("The Trainer has more than one `Compile` callback. Keep one: `regions` takes a list.")
        self._send_to_parent(trainer, "report")
        support = support_for(trainer.strategy)
        if self._model is None or self._model() is not pl_module:
            self._forget_model()
            self._model = weakref.ref(pl_module)
        # `trainer.test()` after `trainer.fit(torch.compile(module))` gets the plain module.
        found = compile_settings(pl_module) or self._adopted
        strip_methods(pl_module)
        self._adopted = None if compile_settings(pl_module) else found
        settings = self.settings.over(found)
        try:
            settings = support.compile_settings(settings)
            with support.together():
                check_toolchain(settings, support.device)
        except (CompileError, StrategyError) as error:
            refuse_or_warn(settings, error)
            return
        if not settings.enabled:
            return
        if self._session is None or self._session.settings != settings:
            self._session = Session(settings)
        with support.together():
            self._session.open_cache(writer=trainer.local_rank == 0)
        self._ready = True

    def _start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Compile the model, which the strategy has wrapped by now."""
        if not self._ready or self._session is None or self._lifted is not None:
            return
        self._lifted = lift(stand_ins_of(pl_module))
        settings, support = self._session.settings, support_for(trainer.strategy)
        # Blocks that a strategy asks for may be missing. That ends in a warning, not in an error.
        chosen_by_user = self.settings.regions == settings.regions and not support.is_sharded
        targets = (plan_or_refuse if chosen_by_user else plan)(pl_module, settings)
        self._session.closed, self._session.together = False, support.together
        self._session.install(targets)
        self._batches = 0

    def _stop(self, pl_module: pl.LightningModule) -> CompileReport | None:
        """Put the model back as it was, and return the report if it had been compiled."""
        if self._session is None or self._lifted is None:
            return None
        self._session.closed, self._session.together = True, contextlib.nullcontext
        lift(stand_ins_of(pl_module))
        put_back(self._lifted)
        self._lifted = None
        self.report = self._session.report()
        return self.report

    def _after_batch(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        """Save and report whatever is new, because a long job may never reach its end."""
        if self._session is None or self._lifted is None or trainer.sanity_checking:
            return
        self._session.save_cache()
        if (report := self._session.report()) is not self.report or not self._batches:
            self.report = report
            for logger in trainer.loggers:
                logger.log_metrics(report.scalars(), step=trainer.global_step)
        self._batches += 1
        if self._batches == 2:  # a step that cannot be traced has its networks compiled in the second batch
            _warn_if_nothing(trainer, report, self._session.settings)

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _start
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _after_batch

    @override
    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.accumulate_grad_batches > 1 and self._session and self._session.settings.uses_cuda_graphs:
            # A new gradient lies in the CUDA graph's memory, which the next batch overwrites. DDP's are views.
            for parameter in pl_module.parameters():
                if parameter.grad is not None and parameter.grad._base is None:
                    parameter.grad = parameter.grad.clone()

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if (report := self._stop(pl_module)) is not None and self._session is not None:
            self._session.save_cache()
            self._print(trainer, report)
            if self._batches == 1:
                _warn_if_nothing(trainer, report, self._session.settings)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._stop(pl_module)


def _warn_if_nothing(trainer: pl.Trainer, report: CompileReport, settings: CompileSettings) -> None:
    if report.graphs or not trainer.is_global_zero:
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
    warnings.warn(f"Nothing was compiled, and the model runs eagerly. {cause}", ForgeWarning, stacklevel=1)
