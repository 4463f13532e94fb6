"""The `Export` callback: when a fit's model is sampled, tried and exported."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_forge.callbacks._lightning import raise_after_teardown
from lightning_forge.callbacks.base import ForgeCallback
from lightning_forge.callbacks.export.loggers import log_reports
from lightning_forge.callbacks.export.record import KEY, RunRecord, as_built, as_started
from lightning_forge.callbacks.export.run import ExportRun, NotFitted
from lightning_forge.callbacks.export.task import ExportTask
from lightning_forge.callbacks.export.validation import is_misspelt, unlogged_metrics
from lightning_forge.common.arguments import choice, flag
from lightning_forge.common.console import warn
from lightning_forge.common.files import absolute
from lightning_forge.common.methods import Interceptor
from lightning_forge.errors import ExportError
from lightning_forge.exporter import ExportReport, ExportSettings, output_paths
from lightning_forge.exporter.inputs.capture.samples import TRAINING, VALIDATION
from lightning_forge.strategies import StrategyAdapter

_BEFORE_TRAINING = "This was found before the first optimizer step. To train without this check, set `preflight=False`."


class Export(ForgeCallback):
    """Export the model when `fit` ends. A file appears only after it has been reloaded and has matched the model.

    Args:
        path: The file to write, or a list of them. The extension picks the format: `.onnx`, `.pt2` (torch.export),
            `.pt` or `.ts` (TorchScript). A path that ends in `/` is a model folder, with the configurations and the
            tokenizer. The default is `model.onnx` in the run's own folder.
        inputs: One example call: a tensor, a tuple of positional arguments, a dict of keyword arguments, a function
            that returns one (in YAML, its import path), or a `.pt` file that holds one. The default is the module's
            `example_input_array`, or else the calls that the run's own evaluation makes.
        method: The method or child to export, or a function of the module and the inputs (in YAML, its import path).
            The default is `forward_for_export`, else `forward`, else the one child that the steps call.
        outputs: The outputs to keep: a list of their names, or a dict that also renames them. The default is all.
        submodules: Submodules to export to one file each, as `encoder-model.onnx`, instead of the whole model.
        weights: "last" for the weights that the run ends with, "best" for those of the best checkpoint, or the path
            of a checkpoint.
        dynamic: "auto" makes the batch axis, sequence lengths and axes that varied between batches dynamic. False
            fixes all axes. A dict gives each input's dynamic axes, as `{"input_ids": {0: "batch", 1: "tokens"}}`.
        dtype: The dtype of the file's weights and float inputs. The default is float32, however the model trained.
        opset: The ONNX opset to write. The default is the exporter's.
        swaps: Replacements for layers that cannot be exported. A class, a class's name or a submodule's path maps to a
            class or a function of the layer (in YAML, its import path); a path may also map to a module.
        tolerance: The largest error that passes, as a fraction of an output's scale. The default follows the dtype.
        device: Where to verify the file: "auto" (the run's GPU if it has one), "cpu", "cuda" or "cuda:1".
        preflight: Whether to try the export before the first optimizer step.
        on_failure: "error" to raise `ExportError`, or "warn" to issue a warning and carry on.
        script: For TorchScript, submodules to script instead of trace.
        check_inputs: More example calls to verify on: a list, or a function that returns one.
        metadata: Strings to store in the report and in an ONNX file, beside the checkpoint, step and epoch.
        format: "aoti" makes a `.pt2` path an AOTInductor package. The default is the extension's format.
        quantize: "int8", "int4", or "auto" for the fastest ONNX file that holds the limits on the run's batches.
        optimize: Use ONNX Runtime's fused operators in an ONNX file.
        assets: More for a model folder: paths of files, or objects with `save_pretrained`.
        generate: Export the Hugging Face model inside the module for decoding, with a key-value cache.
        validate: True to run the module's validation with the model and with the file, and report each metric for
            both. A dict such as `{"val_acc": 0.01}` also gives the largest change with which the file is published.

    Attributes:
        reports: One report for each file that the last fit wrote.
    """

    def __init__(
        self,
        path: str | Path | list[str | Path] | None = None,
        *,
        inputs: Any = None,
        method: str | Callable[..., Any] | None = None,
        outputs: str | list[str] | dict[str, str] | None = None,
        submodules: str | list[str] | None = None,
        weights: str | Path = "last",
        dynamic: bool | str | dict[str, Any] | None = "auto",
        dtype: str | torch.dtype | None = None,
        opset: int | None = None,
        swaps: dict[Any, Any] | None = None,
        tolerance: float | None = None,
        device: str = "auto",
        preflight: bool = True,
        on_failure: str = "error",
        script: str | list[str] | None = None,
        check_inputs: Any = None,
        metadata: dict[str, Any] | None = None,
        format: str | None = None,
        quantize: str | None = None,
        optimize: bool = False,
        assets: tuple[Any, ...] | list[Any] | str | None = (),
        generate: bool = False,
        validate: bool | dict[str, float] = False,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name in ExportSettings.__dataclass_fields__}
        self._task = ExportTask.from_arguments(path, inputs, validate=validate, **settings)
        self._preflight = flag("preflight", preflight)
        self._on_failure = choice("on_failure", on_failure, ["error", "warn"])
        self.reports: list[ExportReport] = []
        self._run: ExportRun | None = None
        self._preflight_due = False
        self._error: ExportError | None = None
        self._raising: Interceptor | None = None
        self._run_id = ""
        self._built: dict[str, Any] = {}
        self._record: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None, "_preflight_due": False, "_error": None, "_raising": None}

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            StrategyAdapter(trainer.strategy).prepare_export()
            if not trainer.global_step or not self._run_id:
                self._run_id, self._built = uuid.uuid4().hex, as_built(trainer)

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.reports = []
        self._send_to_parent(trainer, "reports")
        first = next(each for each in trainer.callbacks if isinstance(each, Export))  # type: ignore[attr-defined]
        self._record = None
        run = self._run = ExportRun(trainer, self._task, first._add_record)
        self._refuse_shared_files(run)
        if self is first:
            self._start_recording(trainer, run)
        with self._reporting(trainer):
            run.check_trainer()
            run.check_nothing_is_lost()
            for lack in run.check_folders():
                _warn(trainer, lack)
        if self._preflight:
            with self._reporting(trainer, _BEFORE_TRAINING):
                run.check_files()
                self._preflight_due = True

    @override
    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None and self._run.preflight_waits:
            self._preflight_due = True
        if run := self._watched(trainer):
            run.sampler.start_loop(TRAINING)

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if run := self._watched(trainer):
            run.sampler.begin(TRAINING, batch, (batch_idx, 0))

    @override
    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if self._preflight_due and self._run is not None and self._run.has_calls_for_preflight():
            self._run_preflight(trainer)

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if run := self._watched(trainer):
            run.sampler.end()
        if self._preflight_due:  # gradients are being accumulated, or the step optimizes by itself
            self._run_preflight(trainer)

    @override
    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if run := self._watched(trainer):
            run.sampler.start_loop(VALIDATION)
            run.preparation.start()

    @override
    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if run := self._watched(trainer):
            run.sampler.begin(VALIDATION, batch, (batch_idx, dataloader_idx))

    @override
    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if run := self._watched(trainer):
            run.sampler.end()

    @override
    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The run's own validation shows which metrics there are. One that it lacks may still be logged later."""
        if run := self._watched(trainer):
            run.preparation.end()
        if self._run is None or not self._task.limits:
            return
        logged = list(trainer.callback_metrics)
        problem = unlogged_metrics(self._task.limits, logged) if logged else None
        if problem and not trainer.sanity_checking and not self._run.has_missed_a_metric:
            self._run.has_missed_a_metric = True
            _warn(trainer, f"{problem} The export will fail unless a later validation logs it.")
        if trainer.sanity_checking and self._preflight:
            slip = problem if is_misspelt(self._task.limits, logged) else None
            with self._reporting(trainer, _BEFORE_TRAINING):
                if of_rank_zero := self._run.strategy.on_rank_zero(lambda: slip):
                    raise ExportError(of_rank_zero)

    @override
    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Later callbacks and the module's own hook may still change the model, so the export follows that hook."""
        if self._run is None:
            return
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._print(trainer, "Export: nothing is written in a `fast_dev_run`.")
            return

        def and_export(hook: Callable[[], None]) -> None:
            wrapper.uninstall()
            hook()
            self._export(trainer)

        wrapper = Interceptor(pl_module, "on_fit_end", and_export).install()
        self._run.undo.callback(wrapper.uninstall)

    @override
    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        self._add_record(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        if trainer.state.fn == "fit":
            self._run_id = RunRecord.parse(checkpoint.get(KEY)).run or self._run_id

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._finish()
        if (error := self._error) is not None:

            def take_error() -> ExportError:
                self._error = None
                return error

            self._raising = raise_after_teardown(trainer, take_error)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._finish()
        if self._error is not None:
            exception.add_note(f"An export failed as well: {self._error}")
        self._error = None

    def _start_recording(self, trainer: Any, run: ExportRun) -> None:
        """The strategy is asked too, because no callback sees a checkpoint of the weights alone."""
        tasks = [other._task for other in trainer.callbacks if isinstance(other, Export)]
        if "tensors" not in self._built and not trainer.global_step:
            self._built |= as_started(trainer.lightning_module)
        self._record = str(RunRecord.of(trainer, self._run_id, run.folder, tasks, self._built))

        def save(stock: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            self._add_record(checkpoint)
            stock(checkpoint, *args, **kwargs)

        run.undo.callback(Interceptor(trainer.strategy, "save_checkpoint", save).install().uninstall)

    def _add_record(self, checkpoint: dict[str, Any]) -> None:
        if self._record is not None:
            checkpoint[KEY] = self._record

    def _watched(self, trainer: pl.Trainer) -> ExportRun | None:
        """Return the fit, on the one rank that watches its steps."""
        return self._run if self._run is not None and trainer.is_global_zero else None

    def _export(self, trainer: pl.Trainer) -> None:
        assert self._run is not None
        try:
            with self._reporting(trainer):
                self.reports = self._run.export()
        except ExportError as error:
            self._error = error  # raised after `teardown`, so that everything else still runs
        for report in self.reports:
            self._print(trainer, f"Export: {report.summary()}")
        if trainer.is_global_zero:
            for problem in log_reports(trainer, self.reports):
                warn(problem)

    def _finish(self) -> None:
        """Take back what the fit has put on the module and the Trainer."""
        if self._run is not None:
            self._run.sampler.end()
            self._run.undo.close()
        if self._raising is not None:
            self._raising.uninstall()
        self._run, self._raising, self._preflight_due = None, None, False

    def _run_preflight(self, trainer: pl.Trainer) -> None:
        """A preflight that had to wait runs again after each epoch. By then it only warns, and never ends the run."""
        assert self._run is not None
        waits, self._run.preflight_waits, self._preflight_due = self._run.preflight_waits, 0, False
        is_late = waits > 0
        advice = "Training goes on, but the export will fail if this persists." if is_late else _BEFORE_TRAINING
        with self._run.strategy.preemptible(), self._reporting(trainer, advice, only_warn=is_late):
            if not is_late:
                if trainer.ckpt_path is not None:
                    self._print(trainer, "Export: the preflight is skipped in a run that resumes.")
                    return
                self._print(trainer, "Export: running the preflight, a trial export before the first optimizer step.")
            result = self._run.preflight()
            if isinstance(result, NotFitted):
                self._run.preflight_waits = waits + 1
                message = f"Export: the preflight waits, and is tried again after each epoch. {result.reason}"
                if waits == int(result.is_certain):  # a model that is sure to need fitting gets one epoch for it
                    _warn(trainer, message)
                elif not is_late:
                    self._print(trainer, message)
                return
            self._print(trainer, f"Export: {result}")
            for reason in result.untraced.warnings:
                _warn(trainer, f"{reason}\nTraining goes on, but the export after it may fail.")
            for mismatch in result.mismatches:
                advice = "The model is untrained, so training goes on; the export will fail if this persists."
                _warn(trainer, f"{mismatch}\n{advice}")

    @contextlib.contextmanager
    def _reporting(self, trainer: pl.Trainer, advice: str = "", *, only_warn: bool = False) -> Iterator[None]:
        """Add `advice` to an `ExportError`, and treat it as `on_failure` says."""
        try:
            yield
        except ExportError as error:
            error.args = (f"{error}\n{advice}".rstrip(),)
            if self._on_failure == "error" and not only_warn:
                raise
            _warn(trainer, str(error))

    def _refuse_shared_files(self, run: ExportRun) -> None:
        def files(of: ExportRun) -> set[str]:
            return set(map(absolute, output_paths(of.paths, of.settings)))

        for other in run.trainer.callbacks:  # type: ignore[attr-defined]
            is_rival = isinstance(other, Export) and other is not self and other._run is not None
            if is_rival and (shared := files(run) & files(other._run)):
                raise ExportError(
                    f"Two Export callbacks would both write {min(shared)}. Give each a `path` of its own."
                )


def _warn(trainer: pl.Trainer, message: str) -> None:
    if trainer.is_global_zero:
        warn(message)
