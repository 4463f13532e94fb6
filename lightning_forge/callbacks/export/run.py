"""The work of the `Export` callback in one fit: the checks before training, and the export after it."""

import contextlib
import dataclasses
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
from torch import Tensor, nn

from lightning_forge.callbacks._lightning import (
    data_holders,
    folder_of_run,
    handling_signals,
    overrides,
    sigterm_exception,
    whole_validation_loaders,
)
from lightning_forge.callbacks.export.initial_state import InitialState
from lightning_forge.callbacks.export.preparation import Preparation
from lightning_forge.callbacks.export.recovery import PREFIX, RecoveryCheckpoint
from lightning_forge.callbacks.export.sampling import Sampler
from lightning_forge.callbacks.export.task import ExportTask, progress_in
from lightning_forge.callbacks.export.validation import require_validation
from lightning_forge.common.console import print_line
from lightning_forge.common.files import absolute, resolve
from lightning_forge.common.names import child_name, listing
from lightning_forge.errors import ExportError, safe_cause
from lightning_forge.exporter import (
    DEFAULT_FILE,
    ExportReport,
    ExportRequest,
    Preflight,
    Run,
    check_destination,
    check_folders,
    check_nothing_is_lost,
    check_packages,
    diagnostics,
    format_of,
    has_example,
    needs_batches,
    output_paths,
    run_export,
    run_preflight,
)
from lightning_forge.exporter.inputs.capture import StepError
from lightning_forge.exporter.inputs.capture.samples import TRAINING, VALIDATION
from lightning_forge.exporter.model.checkpoint import provenance
from lightning_forge.exporter.model.guard import Guard
from lightning_forge.exporter.model.reference import ExampleError
from lightning_forge.exporter.model.targets import resolve_targets
from lightning_forge.exporter.notes import Notes
from lightning_forge.exporter.pipeline.publishing import FileInTheWayError
from lightning_forge.exporter.verification.determinism import StateError
from lightning_forge.strategies import StrategyAdapter, head_counts
from lightning_forge.strategies.ranks.signals import Preempted

logger = logging.getLogger(__name__)

# Where a module computes the statistics, memory bank or threshold that its `forward` needs.
_FITTING_HOOKS = (
    *("on_train_epoch_end", "on_train_end", "on_validation_start", "on_validation_epoch_start"),
    *("on_validation_epoch_end", "on_validation_end", "on_fit_end"),
)
_MODEL_CHECKPOINTS = (pl.callbacks.ModelCheckpoint, pytorch_lightning.callbacks.ModelCheckpoint)
_ON_NOTHING = re.compile(r"numel\(\) == 0|non-?zero size|non-empty|of 0 elements|with size 0|an empty")


@dataclasses.dataclass(frozen=True)
class NotFitted:
    """The preflight has to wait. It `is_certain` if the model shows that a statistic is still to be computed."""

    reason: str
    is_certain: bool


class ExportRun:
    """One callback's state during one fit. The constructor and most public methods are collective."""

    def __init__(self, trainer: pl.Trainer, task: ExportTask, record: Callable[[dict[str, Any]], None]) -> None:
        self.trainer, self.task, self.settings = trainer, task, (settings := task.settings)
        self.module = trainer.lightning_module
        self.strategy = StrategyAdapter(trainer.strategy)
        self.folder = folder_of_run(trainer)
        self.paths = task.paths or (posixpath.join(self.folder, DEFAULT_FILE),)
        self._is_dry_run = bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
        self._recovery = RecoveryCheckpoint(trainer, self.folder, record)
        self.undo = contextlib.ExitStack()  # for what the callback puts on the module
        self.preparation = Preparation(trainer, self.undo, is_sharded=self.strategy.is_sharded)
        self.sampler = Sampler(trainer, settings, self.preparation.step)
        self._warned: list[str] = []
        self.has_missed_a_metric = False  # one with a limit, in a validation of the run
        self.preflight_waits = 0  # how often in a row the model could not run yet
        self._initial = InitialState(trainer, self.module) if task.best or settings.weights is not None else None

    def has_calls_for_preflight(self) -> bool:
        """Whether a step that is about to optimize has shown enough. Under manual optimization it is not over yet."""
        if self.module.automatic_optimization:
            return True
        return not self.strategy.is_sharded and self.strategy.on_rank_zero(lambda: self.sampler.has_seen_target)

    def check_trainer(self) -> None:
        """Raise unless the run has the best checkpoint, the validation loop and the torch that the export needs."""
        check_packages([path for path in self.paths if format_of(path) == "torchscript"], self.settings)
        if self.task.limits is not None:
            require_validation(self.trainer)
        if self.task.best and not self._is_dry_run:
            self._best_keeper()

    def check_nothing_is_lost(self) -> None:
        """Raise if the export would replace a checkpoint, or any other file but an earlier export."""

        def check() -> None:
            self._check_checkpoints_are_spared()
            try:
                check_nothing_is_lost(self.paths, self.settings)
            except FileInTheWayError:
                raise
            except Exception:  # which `check_files` reports, unless the preflight is off
                logger.debug("The folder of the export cannot be read yet.", exc_info=True)

        if not self._is_dry_run:
            self.strategy.on_rank_zero(check)

    def check_folders(self) -> list[str]:
        """Raise if the side files of a model folder cannot be written. Returns what the folder will lack."""

        @_as_export_error()
        def check() -> list[str]:
            run = Run(data=data_holders(self.trainer))
            return check_folders(ExportRequest(self.module, self.paths, self.settings, run=run)).warnings

        self._warned = [] if self._is_dry_run else self.strategy.on_rank_zero(check)
        return self._warned

    def check_files(self) -> None:
        """Raise if a package, a writable folder or the checkpoint to export is missing."""

        def check() -> None:
            with _as_export_error():
                if self.trainer.ckpt_path is None:  # importing them would delay each restart by seconds
                    check_packages(self.paths, self.settings)
                check_destination(self.paths, self.settings, self.strategy.device)
                if self.settings.weights is not None and not self._exists_or_is_expected(self.settings.weights):
                    raise ExportError(
                        f"`weights={self.settings.weights!r}` does not exist, and no ModelCheckpoint writes to its "
                        'folder. Give "last", "best" or the path of a checkpoint.'
                    )

        self.strategy.on_rank_zero(check)

    def preflight(self) -> Preflight | NotFitted:
        """Try the export on the model as it is now, and write nothing. No step, hook or data loader runs for it."""
        self.sampler.end()

        @_as_export_error()
        def work(plain: Any) -> Preflight | NotFitted:
            run = self.sampler.run(self.strategy.device, has_ended=False)
            run = dataclasses.replace(run, needs_validation_calls=self.task.limits is not None)
            run = self.preparation.added_to(run, is_last=True)
            settings = dataclasses.replace(self.settings, weights=None)
            try:
                request = ExportRequest.build(plain, self.paths, settings, self.task.inputs, run)
                return run_preflight(request, self._recovery.folders)
            except ExportError as error:
                logger.debug("The preflight raised.", exc_info=True)
                if (outcome := self._excuse(plain, run, error)) is None:
                    raise
                return outcome

        with _as_export_error(), self.strategy.unsharded(self.module, weights=False) as plain:
            return self.strategy.on_rank_zero(lambda: work(plain))

    def _excuse(self, plain: nn.Module, run: Run, error: ExportError) -> Preflight | NotFitted | None:
        """Return why the export after training may succeed where the preflight has not, or None."""
        recorded = {sample.step for sample in run.samples if sample.counts}
        is_partial = not recorded or (VALIDATION not in recorded and len(run.steps) > 1)
        if isinstance(error, FileInTheWayError):
            return Preflight((str(error),), ()) if self._is_dry_run else None
        if isinstance(error, ExampleError) and (unfitted := _not_fitted(plain, error)) is not None:
            return unfitted
        if isinstance(error, StepError) and (is_partial or self.strategy.is_sharded):
            return Preflight(untraced=Notes({f"No step has shown the model's calls yet. {error}": False}))
        has_options = any(len(call.arguments) > 1 for sample in run.samples for _, call in sample.calls)
        has_options |= any(len(target.signature().parameters) > 1 for target in resolve_targets(plain, self.settings))
        if is_partial and (has_options or isinstance(error, StateError)):
            return Preflight((), (f"{error}\nThat was for a call in training, and evaluation may make another.",))
        hooks = [hook for hook in ("on_train_end", "on_fit_end") if overrides(plain, hook)]
        if hooks and isinstance(error, StateError):
            return Preflight((), (f"{error}\nThe module's `{hooks[0]}` may still change that.",))
        return None

    def export(self) -> list[ExportReport]:
        """Write and verify the files. If that fails, the weights are on disk and the error says how to retry.

        As in training, the work goes on after SLURM's requeue signal has been handled, and SIGTERM ends the run.
        """
        self.sampler.end()
        reports = None
        with handling_signals(self.trainer):
            while reports is None:
                with self.strategy.preemptible():
                    reports = self._gather_and_export()
                if self.strategy.on_rank_zero(lambda: self.trainer.received_sigterm):
                    raise sigterm_exception(self.trainer)
        return reports

    def _gather_and_export(self) -> list[ExportReport]:
        said = Notes()
        if divided := head_counts.divided_attributes(self.module):
            said.texts[f"Attributes divided for tensor parallelism were put back: {listing(divided, 4)}."] = False
        with contextlib.ExitStack() as stack:
            try:
                plain = stack.enter_context(self.strategy.unsharded(self.module))
            except Exception as error:
                path = posixpath.join(self.folder, f"{PREFIX}{self.trainer.global_step}.ckpt")
                self.trainer.save_checkpoint(path)
                raise ExportError(f"The weights could not be gathered: {error}\nThey are saved in {path}.") from error
            return self.strategy.on_rank_zero(lambda: self._export_or_recover(plain, said))

    def _export_or_recover(self, plain: Any, said: Notes) -> list[ExportReport]:
        self._recovery.save(plain)
        try:
            with _as_export_error():
                self._check_checkpoints_are_spared()
                reports = run_export(self._request(plain, said))
        except ExportError as error:
            advice = self._recovery.advice(plain)
            raise ExportError(f"{error}\nNothing was written to {listing(self.paths)}. {advice}") from error
        except (KeyboardInterrupt, Preempted):
            print_line(self._recovery.advice(plain))
            raise
        self._recovery.discard()
        return reports

    def _request(self, plain: nn.Module, said: Notes) -> ExportRequest:
        trainer, sampler, task = self.trainer, self.sampler, self.task
        if task.best:
            task = dataclasses.replace(task, settings=dataclasses.replace(task.settings, weights=self._best_path()))
        settings = task.settings
        has_not_trained = not sampler.samples and trainer.train_dataloader is not None  # it resumed at its end
        if has_not_trained and (settings.generate or needs_batches(plain, settings, task.inputs)):
            sampler.draw(TRAINING, trainer.train_dataloader)
        if trainer.enable_validation and not any(sample.step == VALIDATION for sample in sampler.samples):
            try:
                with Guard():
                    sampler.draw(VALIDATION, whole_validation_loaders(trainer))
            except Exception as error:
                logger.debug("No validation batch could be drawn.", exc_info=True)
                said.texts[f"No validation has run, and drawing a batch for one raised {type(error).__name__}."] = False
        source = {"global_step": str(trainer.global_step), "epoch": str(trainer.current_epoch)}
        progress = {} if settings.weights is None else progress_in(provenance(settings.weights))
        run = sampler.run(self.strategy.device, has_ended=True, **progress)
        run = dataclasses.replace(
            run,
            provenance=source,
            warned=self._warned,
            notes=said if has_example(plain, task.inputs) else said | run.notes,
        )
        run = self.preparation.added_to(run, is_last=settings.weights is None)
        if self._initial is not None:
            run = dataclasses.replace(run, attributes=self._initial.attributes)
        return task.request(plain, self.paths, run, trainer, progress)

    def _check_checkpoints_are_spared(self) -> None:
        """A checkpoint that exists has no report, and is safe. These may be written later in the run."""
        expected = [self.settings.weights] if self.settings.weights else []
        for keeper in self.trainer.checkpoint_callbacks:
            if isinstance(keeper, _MODEL_CHECKPOINTS) and (folder := keeper.dirpath):
                names = [keeper.filename, keeper.save_last and keeper.CHECKPOINT_NAME_LAST]
                expected += [os.path.join(folder, name + keeper.FILE_EXTENSION) for name in names if name]
        if shared := {*map(absolute, expected)} & {*map(absolute, output_paths(self.paths, self.settings))}:
            raise ExportError(f"The export would replace the checkpoint {min(shared)}. Choose another `path`.")

    def _best_keeper(self) -> Any:
        for callback in self.trainer.checkpoint_callbacks:
            if getattr(callback, "monitor", None) is not None and getattr(callback, "save_top_k", 1) != 0:
                return callback
        raise ExportError(
            '`weights="best"` needs a checkpoint callback that ranks its checkpoints by a metric. '
            'Add one, such as `ModelCheckpoint(monitor="val_loss")`, or use `weights="last"`.'
        )

    def _best_path(self) -> str:
        keeper = self._best_keeper()
        if not keeper.best_model_path:
            raise ExportError(
                f'`weights="best"` was asked for, but no checkpoint was saved for {keeper.monitor!r}. '
                "The run may have ended before that metric was first logged."
            )
        return str(keeper.best_model_path)

    def _exists_or_is_expected(self, weights: str) -> bool:
        filesystem, path = resolve(weights)
        folders = [getattr(callback, "dirpath", None) for callback in self.trainer.checkpoint_callbacks]
        expected = any(path.startswith(f"{resolve(os.fspath(folder))[1]}/") for folder in folders if folder)
        return expected or bool(filesystem.exists(path))


def _not_fitted(module: nn.Module, error: ExportError) -> NotFitted | None:
    """Return why a model that raised may run later: it has statistics still to be set, or a hook that may set some."""
    cause = f"The model does not run in eval mode yet ({diagnostics.summary(error)})"
    for path, layer in module.named_modules():
        for name, value in (vars(layer) | layer._buffers).items():
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.numel():
                return NotFitted(f"{cause}, and `{child_name(path, name)}` is still empty.", is_certain=True)
    if _ON_NOTHING.search(str(error)):
        return NotFitted(f"{cause}. Perhaps it has to learn to find something first.", is_certain=False)
    if hooks := [hook for hook in _FITTING_HOOKS if overrides(module, hook)]:
        return NotFitted(f"{cause}. Perhaps `{hooks[0]}` has to fit it first.", is_certain=False)
    return None


@contextlib.contextmanager
def _as_export_error() -> Iterator[None]:
    """Give every failure one type, on every rank, so that `on_failure` covers them all."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"{type(error).__name__}: {error}") from safe_cause(error)
