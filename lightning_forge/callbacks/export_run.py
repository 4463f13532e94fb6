"""The work of the `Export` callback in one fit: the checks before training, and the export after it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_forge.callbacks.export_rescue import Rescue
from lightning_forge.callbacks.export_retry import captured_examples, retry_call
from lightning_forge.callbacks.export_sampler import Sampler
from lightning_forge.common.compiled import runs_compiled_code
from lightning_forge.common.files import resolve
from lightning_forge.errors import ExportError
from lightning_forge.exporter import ExportReport, ExportSettings, Preflight, check_destination, export_all, preflight
from lightning_forge.exporter.capture import Captured, StepError, has_example, needs_batches, observe
from lightning_forge.strategies import support_for


class ExportRun:
    """One callback's state during one fit. The constructor and the public methods are collective."""

    def __init__(
        self, trainer: pl.Trainer, paths: tuple[str, ...], settings: ExportSettings, inputs: Any, *, best: bool
    ) -> None:
        self.trainer, self.settings, self.inputs, self.best = trainer, settings, inputs, best
        self.module = trainer.lightning_module
        self.support = support_for(trainer.strategy)
        self.log_dir = str(trainer.log_dir or trainer.default_root_dir)
        self.paths = paths or (f"{self.log_dir.rstrip('/')}/model.onnx",)
        self.sampler = Sampler(trainer, settings)

    @property
    def records_real_steps(self) -> bool:
        """Whether steps can be watched as they run. Otherwise they are replayed, eagerly and on the plain model."""
        return not self.support.is_sharded and not runs_compiled_code(self.module)

    @property
    def preflight_follows_a_step(self) -> bool:
        """Whether the preflight waits for the first forward pass. Under manual optimization that is too late."""
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            return True
        return self.module.automatic_optimization and self.records_real_steps

    def check_best(self) -> None:
        """Raise unless the run will produce a best checkpoint, if one is to be exported."""
        if self.best and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._best_keeper()

    def check_files(self) -> None:
        """Raise if a package, a writable folder or the checkpoint to export is missing."""

        def check() -> None:
            with _as_export_error():
                check_destination(self.paths, self.settings)
                if self.settings.weights is not None and not self._exists_or_is_expected(self.settings.weights):
                    raise ExportError(
                        f"`weights={self.settings.weights!r}` does not exist, and no ModelCheckpoint writes to its "
                        'folder. Give "last", "best" or the path of a checkpoint.'
                    )

        self.support.on_rank_zero(check)

    def preflight(self) -> Preflight:
        """Try the export on the untrained model, and write nothing."""
        self.sampler.stop()

        @_as_export_error()
        def work(plain: Any) -> Preflight:
            try:
                captured = self._captured(plain, replay=False)
            except StepError as error:
                if not self.support.is_sharded:
                    raise
                return Preflight(
                    skipped=(f"The model was not traced, as its weights are sharded. {error}",), mismatches=()
                )
            return preflight(plain, self.paths, captured.settings, **self._arguments(captured))

        with _as_export_error(), self.support.unsharded(self.module, weights=False) as plain:
            return self.support.on_rank_zero(lambda: work(plain))

    def export(self) -> list[ExportReport]:
        """Write and verify the files. If that fails, the weights are on disk and the error says how to retry."""
        self.sampler.stop()
        with contextlib.ExitStack() as stack:
            try:
                plain = stack.enter_context(self.support.unsharded(self.module))
            except Exception as error:
                path = f"{self.log_dir.rstrip('/')}/before-export-step{self.trainer.global_step}.ckpt"
                self.trainer.save_checkpoint(path)
                raise ExportError(f"The weights could not be gathered: {error}\nThey are saved in {path}.") from error
            return self.support.on_rank_zero(lambda: self._export_or_rescue(plain))

    def _export_or_rescue(self, plain: Any) -> list[ExportReport]:
        rescue, captured = Rescue(self.trainer, self.log_dir), Captured(self.settings, {})
        rescue.save(plain)
        weights = self.settings.weights
        try:
            with _as_export_error():
                weights = self._best_path() if self.best else weights
                if (
                    not self.sampler.samples
                    and needs_batches(plain, self.settings, self.inputs)
                    and self.trainer.train_dataloader is not None
                ):
                    self.sampler.draw("training_step", self.trainer.train_dataloader)  # resumed with nothing left to do
                captured = self._captured(plain, replay=True)
                settings = dataclasses.replace(captured.settings, weights=weights)
                reports = export_all(plain, self.paths, settings, **self._arguments(captured))
        except ExportError as error:
            raise ExportError(f"{error}\n{self._way_back(plain, rescue, captured, weights)}") from error
        except KeyboardInterrupt:
            rank_zero_info(self._way_back(plain, rescue, captured, weights))
            raise
        rescue.discard()
        return reports

    def _way_back(self, plain: nn.Module, rescue: Rescue, captured: Captured, weights: str | None) -> str:
        settings, defaults = dataclasses.replace(captured.settings, weights=weights or rescue.path), ExportSettings()
        arguments = {name: value for name, value in vars(settings).items() if _differs(value, getattr(defaults, name))}
        examples = None
        if self.inputs is not None or not has_example(plain, None):
            arguments = {"inputs": ... if self.inputs is None else self.inputs} | arguments
            if found := captured_examples(captured) if self.inputs is None else [self.inputs]:
                examples = None if isinstance(self.inputs, str) else rescue.save_examples(found)
        if rescue.path is None:
            whereabouts = f"The trained weights could not be saved either, and are only in memory.{rescue.problem}"
        else:
            whereabouts = f"The trained weights are saved in {rescue.path}."
        return f"{whereabouts} To export without training again:\n    {retry_call(self.paths, arguments, examples)}"

    def _captured(self, plain: nn.Module, *, replay: bool) -> Captured:
        """Without `replay`, steps are replayed only if there is no other way, since that may disturb the run."""
        samples = self.sampler.samples
        if not replay and not needs_batches(plain, self.settings, self.inputs):
            samples = [sample for sample in samples if sample.calls]
        required = not has_example(plain, self.inputs)
        return observe(plain, self.settings, samples, required=required, run_device=self.support.device)

    def _arguments(self, captured: Captured) -> dict[str, Any]:
        return {"inputs": self.inputs, "observed": captured.observed, "run_device": self.support.device}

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


def _differs(value: object, default: object) -> bool:
    return type(value) is not type(default) or value != default


@contextlib.contextmanager
def _as_export_error() -> Iterator[None]:
    """Give every failure one type, on every rank, so that `on_failure` covers them all."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"{type(error).__name__}: {error}") from error
