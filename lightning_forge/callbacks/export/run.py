"""The work of the `Export` callback in one fit: the checks before training, and the export after it."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn

from lightning_forge.callbacks._lightning import overrides
from lightning_forge.callbacks.export.preflight_marker import PreflightMarker, fingerprint
from lightning_forge.callbacks.export.recovery import RecoveryCheckpoint
from lightning_forge.callbacks.export.retry_command import retry_instructions
from lightning_forge.callbacks.export.sampling import Sampler
from lightning_forge.callbacks.export.validation import Validation, require_validation
from lightning_forge.common.compiled import runs_compiled_code
from lightning_forge.common.console import print_line
from lightning_forge.common.files import resolve
from lightning_forge.common.names import child_name, listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import (
    ExportReport,
    ExportRequest,
    ExportSettings,
    Preflight,
    check_destination,
    check_packages,
    diagnostics,
    run_export,
    run_preflight,
)
from lightning_forge.exporter.calls import Observed
from lightning_forge.exporter.inputs.capture import Captured, StepError, has_example, needs_batches, observe
from lightning_forge.exporter.model.checkpoint import provenance
from lightning_forge.exporter.model.reference import ExampleError
from lightning_forge.strategies import StrategyAdapter, head_counts

logger = logging.getLogger(__name__)

# Where a module computes the statistics, memory bank or threshold that its `forward` needs.
_FITTING_HOOKS = (
    *("on_train_epoch_end", "on_train_end", "on_validation_start", "on_validation_epoch_start"),
    *("on_validation_epoch_end", "on_validation_end"),
)


@dataclasses.dataclass(frozen=True)
class NotFitted:
    """The preflight has to wait. It `is_certain` if the model shows that a statistic is still to be computed."""

    reason: str
    is_certain: bool


class ExportRun:
    """One callback's state during one fit. The constructor and most public methods are collective."""

    def __init__(
        self,
        trainer: pl.Trainer,
        paths: tuple[str, ...],
        settings: ExportSettings,
        inputs: Any,
        *,
        best: bool,
        limits: Mapping[str, float] | None,
    ) -> None:
        self.trainer, self.settings, self.inputs, self.best = trainer, settings, inputs, best
        self.limits = limits
        self.module = trainer.lightning_module
        self.strategy = StrategyAdapter(trainer.strategy)
        self.log_dir = str(trainer.log_dir or trainer.default_root_dir)
        self.paths = paths or (f"{self.log_dir.rstrip('/')}/model.onnx",)
        self.sampler = Sampler(trainer, settings)
        self.preflight_waits = 0  # how often in a row the model could not run yet
        self._marker: PreflightMarker | None = None  # on rank zero, until it is written

    @property
    def records_real_steps(self) -> bool:
        """Whether steps can be watched as they run. Otherwise they are replayed, eagerly and on the plain model."""
        return not self.strategy.is_sharded and not runs_compiled_code(self.module)

    @property
    def preflight_follows_a_step(self) -> bool:
        """Whether the preflight waits for the first forward pass. Under manual optimization that is too late."""
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            return True
        return self.module.automatic_optimization and self.records_real_steps

    def check_trainer(self) -> None:
        """Raise unless the run has the best checkpoint and the validation loop that the export needs."""
        if self.limits is not None:
            require_validation(self.trainer)
        if self.best and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._best_keeper()

    def check_files(self) -> None:
        """Raise if a package, a writable folder or the checkpoint to export is missing.

        A resumed run leaves the packages to `preflight`, which it may skip.
        """

        def check() -> None:
            with _as_export_error():
                if self.trainer.ckpt_path is None:
                    check_packages(self.paths, self.settings)
                check_destination(self.paths, self.settings)
                if self.settings.weights is not None and not self._exists_or_is_expected(self.settings.weights):
                    raise ExportError(
                        f"`weights={self.settings.weights!r}` does not exist, and no ModelCheckpoint writes to its "
                        'folder. Give "last", "best" or the path of a checkpoint.'
                    )

        self.strategy.on_rank_zero(check)

    def has_passed_before(self) -> bool:
        """Whether this run resumes one in which the same model passed the same preflight."""
        self.sampler.stop()

        def look_up() -> bool:
            batch = [sample.batch for sample in self.sampler.samples[-1:]]
            settings = self.settings, self.inputs, self.limits, self.strategy.device.type, self.trainer.precision
            formats = [os.path.splitext(path)[1] for path in self.paths]
            try:
                digest = fingerprint(self.module, batch, *settings, formats, type(self.trainer.strategy))
            except Exception:  # the module's attributes can be anything
                logger.debug("The model has no fingerprint, so its preflight is never skipped.", exc_info=True)
                return False
            self._marker = PreflightMarker(self.trainer.default_root_dir, digest)
            return self.trainer.ckpt_path is not None and self._marker.exists()

        return self.strategy.on_rank_zero(look_up)

    def mark_as_passed(self) -> None:
        """Let a run that resumes this one skip the preflight. This is not collective."""
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.write()

    def preflight(self) -> Preflight | NotFitted:
        """Try the export on the model as it is now, and write nothing."""
        self.sampler.stop()

        @_as_export_error()
        def work(plain: Any) -> Preflight | NotFitted:
            check_packages(self.paths, self.settings)
            try:
                return run_preflight(self._request(plain, is_training=True))
            except (StepError, ExampleError) as error:
                logger.debug("The model did not run in the preflight.", exc_info=True)
                if (unfitted := _not_fitted(plain, error)) is not None:
                    return unfitted
                if isinstance(error, ExampleError) or not self.strategy.is_sharded:
                    raise
                return Preflight((f"The model was not traced, as its weights are sharded. {error}",), ())

        with _as_export_error(), self.strategy.unsharded(self.module, weights=False) as plain:
            return self.strategy.on_rank_zero(lambda: work(plain))

    def export(self) -> list[ExportReport]:
        """Write and verify the files. If that fails, the weights are on disk and the error says how to retry."""
        self.sampler.stop()
        notes = []
        if divided := head_counts.divided_attributes(self.module):
            notes.append(f"Attributes divided for tensor parallelism were put back: {listing(divided, 4)}.")
        with contextlib.ExitStack() as stack:
            try:
                plain = stack.enter_context(self.strategy.unsharded(self.module))
            except Exception as error:
                path = f"{self.log_dir.rstrip('/')}/before-export-step{self.trainer.global_step}.ckpt"
                self.trainer.save_checkpoint(path)
                raise ExportError(f"The weights could not be gathered: {error}\nThey are saved in {path}.") from error
            return self.strategy.on_rank_zero(lambda: self._export_or_recover(plain, tuple(notes)))

    def _export_or_recover(self, plain: Any, notes: tuple[str, ...]) -> list[ExportReport]:
        checkpoint = RecoveryCheckpoint(self.trainer, plain, self.log_dir)
        checkpoint.save()
        request = ExportRequest(plain, self.paths, self.settings, self.inputs)
        try:
            with _as_export_error():
                if self.best:
                    self.settings = dataclasses.replace(self.settings, weights=self._best_path())
                    request = dataclasses.replace(request, settings=self.settings)
                self.settings = dataclasses.replace(self.settings, metadata=self._provenance() | self.settings.metadata)
                loaders = None if self.sampler.samples else self.trainer.train_dataloader
                uses_data = self.settings.quantize or self.settings.generate
                if loaders is not None and (uses_data or needs_batches(plain, self.settings, self.inputs)):
                    self.sampler.draw("training_step", loaders)  # the run was resumed with nothing left to do
                request = self._request(plain, is_training=False, notes=notes)
                reports = run_export(request)
        except ExportError as error:
            raise ExportError(f"{error}\n{self._recovery_advice(request, checkpoint)}") from error
        except KeyboardInterrupt:
            print_line(self._recovery_advice(request, checkpoint))
            raise
        checkpoint.discard()
        return reports

    def _recovery_advice(self, request: ExportRequest, checkpoint: RecoveryCheckpoint) -> str:
        if checkpoint.path is None:
            problems = " ".join(checkpoint.problems)
            advice = f"The trained weights could not be saved either, and are only in memory. {problems}"
        else:
            checkpoint.complete()
            advice = f"The trained weights are saved in {checkpoint.path}."
        try:
            return f"{advice} {retry_instructions(self.trainer, request, self.log_dir, checkpoint.path)}"
        except Exception:  # the export's own error matters more
            logger.debug("The command that retries could not be written.", exc_info=True)
            return advice

    def _request(self, plain: nn.Module, *, is_training: bool, notes: tuple[str, ...] = ()) -> ExportRequest:
        """Find the inputs. While the run trains, a step is replayed only if there is no other way."""
        samples = self.sampler.samples
        if is_training and not self.settings.generate:
            needed = needs_batches(plain, self.settings, self.inputs)
            samples = [dataclasses.replace(sample, predict=None) for sample in samples if needed or sample.calls]
        if self.settings.generate:  # which takes its prompts from the batches themselves
            captured = Captured(self.settings, {"": Observed([sample.batch for sample in self.sampler.samples])})
        else:
            required = not has_example(plain, self.inputs)
            captured = observe(plain, self.settings, samples, required=required, run_device=self.strategy.device)
        observed = dict(captured.observed)
        for key in (self.settings.submodules or [""]) if notes else ():
            found = observed.get(key, Observed(()))
            observed[key] = dataclasses.replace(found, notes=(*found.notes, *notes))
        checks = []
        if self.limits is not None:
            checks.append(Validation(self.trainer, self.limits, self.settings.swaps, is_preflight=is_training))
        return ExportRequest(
            plain, self.paths, captured.settings, self.inputs, observed, self.strategy.device, tuple(checks)
        )

    def _provenance(self) -> dict[str, str]:
        if self.settings.weights is not None:
            return provenance(self.settings.weights)
        return {"global_step": str(self.trainer.global_step), "epoch": str(self.trainer.current_epoch)}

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
        raise ExportError(f"{type(error).__name__}: {error}") from error
