"""The `Export` callback: when a fit's model is sampled, tried and exported."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_forge.callbacks.base import ForgeCallback
from lightning_forge.callbacks.export_run import ExportRun
from lightning_forge.common.arguments import choice, flag, suggest
from lightning_forge.common.files import resolve
from lightning_forge.errors import ExportError, ForgeWarning
from lightning_forge.exporter import ExportReport, ExportSettings, check_example, check_paths, output_paths
from lightning_forge.strategies import support_for

_BEFORE_TRAINING = "This was found before the first optimizer step. To train without this check, set `preflight=False`."


class Export(ForgeCallback):
    """Export the model when `fit` ends. A file appears only after it has been reloaded and has matched the model.

    Args:
        path: The file to write, or a list of them. The extension picks the format: `.onnx`, `.pt2` (torch.export),
            `.pt` or `.ts` (TorchScript). The default is `model.onnx` in the run's log folder.
        inputs: One example call: a tensor, a tuple of positional arguments, a dict of keyword arguments, or a function
            that returns one (in YAML, its import path). The default is the module's `example_input_array`, or else the
            calls that the run's own batches lead to.
        method: The method or child to export. The default is `forward_for_export`, else `forward`, else the one child
            that the steps call.
        submodules: Submodules to export to one file each, as `encoder-model.onnx`, instead of the whole model.
        weights: "last" for the weights that the run ends with, "best" for those of the best checkpoint, or the path
            of a checkpoint.
        dynamic: "auto" frees the batch axis and each axis that varied between batches. False fixes all axes. A dict
            gives each input's free axes, as `{"input_ids": {0: "batch", 1: "tokens"}}`.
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

    Attributes:
        reports: One report for each file that the last fit wrote.
    """

    def __init__(
        self,
        path: str | Path | list[str | Path] | None = None,
        *,
        inputs: Any = None,
        method: str | None = None,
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
    ) -> None:
        weights = _checked_weights(weights)
        self._best = weights == "best"
        self._settings = ExportSettings(
            method=method,
            submodules=submodules,
            weights=None if self._best else weights,
            dynamic=dynamic,
            dtype=dtype,
            opset=opset,
            swaps=swaps,
            tolerance=tolerance,
            device=device,
            script=script,
            check_inputs=check_inputs,
        )
        paths = check_paths("model.onnx" if path is None else path, self._settings)
        self._paths = () if path is None else paths
        check_example("inputs", inputs)
        self._inputs = inputs
        self._preflight = flag("preflight", preflight)
        self._on_failure = choice("on_failure", on_failure, ["error", "warn"])
        self.reports: list[ExportReport] = []
        self._run: ExportRun | None = None
        self._preflight_due = False
        self._error: ExportError | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None, "_preflight_due": False, "_error": None}

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            support_for(trainer.strategy).check_export()

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.reports = []
        self._send_to_parent(trainer, "reports")
        run = self._run = ExportRun(trainer, self._paths, self._settings, self._inputs, best=self._best)
        self._refuse_shared_files(run)
        with self._reporting(trainer):
            run.check_best()
        if self._preflight:
            with self._reporting(trainer, _BEFORE_TRAINING):
                run.check_files()
                self._preflight_due = True

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if (run := self._run) is None:
            return
        kept = trainer.is_global_zero and run.sampler.offer("training_step", batch, batch_idx)
        if self._preflight_due and not run.preflight_follows_a_step:
            self._run_preflight(trainer)
        if kept and run.records_real_steps:
            run.sampler.record(pl_module)

    @override
    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if self._preflight_due:
            self._run_preflight(trainer)

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None:
            self._run.sampler.stop()
        if self._preflight_due:  # gradients are being accumulated
            self._run_preflight(trainer)

    @override
    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (run := self._run) is None or not trainer.is_global_zero:
            return
        if run.sampler.offer("validation_step", batch, batch_idx, dataloader_idx) and run.records_real_steps:
            run.sampler.record(pl_module)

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
        if self._run is not None:
            self._run.sampler.stop()

    @override
    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is None:
            return
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._print(trainer, "Export: nothing is written in a `fast_dev_run`.")
            return
        try:
            with self._reporting(trainer):
                self.reports = self._run.export()
        except ExportError as error:
            self._error = error  # raised in `teardown`, so that every other `on_fit_end` still runs
        for report in self.reports:
            self._print(trainer, f"Export: {report}")

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if (error := self._finish()) is not None:
            raise error

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if (error := self._finish()) is not None:
            exception.add_note(f"An export failed as well: {error}")

    def _finish(self) -> ExportError | None:
        """Forget the fit, and return the error that its export ended with."""
        if self._run is not None:
            self._run.sampler.stop()
        error, self._error, self._run, self._preflight_due = self._error, None, None, False
        return error

    def _run_preflight(self, trainer: pl.Trainer) -> None:
        assert self._run is not None
        self._preflight_due = False
        with self._reporting(trainer, _BEFORE_TRAINING):
            result = self._run.preflight()
            self._print(trainer, f"Export: {result}")
            for mismatch in result.mismatches if trainer.is_global_zero else ():
                advice = "The weights are untrained, so training goes on; the export will fail if this persists."
                warnings.warn(f"{mismatch}\n{advice}", ForgeWarning, stacklevel=1)

    @contextlib.contextmanager
    def _reporting(self, trainer: pl.Trainer, advice: str = "") -> Iterator[None]:
        """Add `advice` to an `ExportError`, and treat it as `on_failure` says."""
        try:
            yield
        except ExportError as error:
            error.args = (f"{error}\n{advice}".rstrip(),)
            if self._on_failure == "error":
                raise
            if trainer.is_global_zero:
                warnings.warn(str(error), ForgeWarning, stacklevel=1)

    def _refuse_shared_files(self, run: ExportRun) -> None:
        def files(of: ExportRun) -> set[str]:
            return {path if "://" in path else resolve(path)[1] for path in output_paths(of.paths, of.settings)}

        for other in run.trainer.callbacks:  # type: ignore[attr-defined]
            is_rival = isinstance(other, Export) and other is not self and other._run is not None
            if is_rival and (shared := files(run) & files(other._run)):
                raise ExportError(
                    f"Two Export callbacks would both write {min(shared)}. Give each a `path` of its own."
                )


def _checked_weights(weights: str | Path) -> str | Path:
    """A bare word that names no file is a slip for "last" or "best"."""
    word = weights.strip().lower() if isinstance(weights, str) else ""
    if word in ("last", "best"):
        return word
    if word.isalpha() and not Path(weights).exists():
        hint = suggest(word, ["last", "best"])
        raise ValueError(f'`weights={weights!r}` is not "last", "best" or the path of a checkpoint.{hint}')
    return weights
