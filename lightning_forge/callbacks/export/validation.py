"""`validate=`: running the module's own validation with the model, and again with the exported files in its place."""

import contextlib
import copy
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_forge.callbacks._lightning import overrides, run_alone, whole_validation_loaders
from lightning_forge.callbacks.export.sampling import inert_optimizers
from lightning_forge.callbacks.export.substitution import Substitute
from lightning_forge.common import sandbox
from lightning_forge.common.arguments import number, suggest
from lightning_forge.common.names import listing
from lightning_forge.common.randomness import rewound
from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics
from lightning_forge.exporter._torch import no_collectives
from lightning_forge.exporter.inputs.capture.replay import Replayer, replayers
from lightning_forge.exporter.model.memory import is_out_of_memory
from lightning_forge.exporter.swaps import Swaps
from lightning_forge.exporter.verification.checks import CheckResult, LoadedFile

logger = logging.getLogger(__name__)

_PREFLIGHT_BATCHES = 2
_SETUP_HOOKS = ("setup", "configure_model", "configure_callbacks", "teardown")  # the fit ran these


def checked_limits(validate: object) -> dict[str, float] | None:
    """Return the largest change allowed in each metric, of which there may be none, or None not to validate."""
    if isinstance(validate, bool):
        return {} if validate else None
    if not isinstance(validate, Mapping) or not all(isinstance(name, str) for name in validate):
        raise TypeError(f'`validate` must be True, False or a dict such as {{"val_acc": 0.01}}, not {validate!r}.')
    limits = {name: number(f"validate[{name!r}]", value) for name, value in validate.items()}
    if not all(0 <= limit < math.inf for limit in limits.values()):
        raise ValueError(f"Each limit in `validate` must be a finite number that is not negative: {validate!r}.")
    return limits


def require_validation(trainer: Any) -> None:
    """Raise unless the run has a validation loop."""
    if not overrides(trainer.lightning_module, "validation_step"):
        raise ExportError("`validate=` runs the module's `validation_step`, and it has none. Leave `validate` out.")
    if not trainer.enable_validation:
        raise ExportError(
            "`validate=` needs validation data. Give `fit` a validation loader, and `limit_val_batches` above 0."
        )


def unlogged_metrics(limits: Mapping[str, float], logged: Sequence[str]) -> str | None:
    """Return the error for a limit on a metric that is not among those `logged`."""
    name = next((name for name in limits if name not in logged), None)
    return name and (
        f"`validate` has a limit on {name!r}, which the validation does not log.{suggest(name, logged)} "
        f"It logs: {listing(logged) or 'nothing'}."
    )


class Validation:
    """The check of one export. It runs on rank zero alone, in a Trainer of its own, on all of the validation data."""

    def __init__(self, trainer: Any, limits: Mapping[str, float], swaps: Swaps | None, *, is_preflight: bool) -> None:
        """The preflight runs two batches, to see that the files are used and the metrics logged."""
        self._trainer, self._limits, self._swaps, self._is_preflight = trainer, limits, swaps, is_preflight
        self._loaders: Any = None
        self._expected: dict[torch.device, dict[str, float]] = {}

    def __call__(self, module: nn.Module, files: Sequence[LoadedFile]) -> CheckResult:
        if self._loaders is None:
            with no_collectives():
                self._loaders = whole_validation_loaders(self._trainer)
        if any(isinstance(loader, Iterator) for loader in _flat(self._loaders)):
            raise ExportError("`validate=` reads the validation data twice, and an iterator ends. Give a DataLoader.")
        *preferred, last = replayers(module, self._swaps, self._trainer.strategy.root_device)
        for replayer in preferred:
            try:
                return self._compare(replayer, files)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                logger.debug("The validation ran out of memory on %s.", replayer.device, exc_info=True)
        note = "The validation ran on the CPU, because the whole model did not fit on the run's device."
        return self._compare(last, files) | CheckResult(notes=(note,) if preferred else ())

    def _compare(self, replayer: Replayer, files: Sequence[LoadedFile]) -> CheckResult:
        substitutes = [Substitute(file) for file in files]
        with replayer.placed():
            if replayer.device not in self._expected:
                try:
                    self._expected[replayer.device] = self._validate(replayer, [])
                except ExportError as error:
                    if not self._is_preflight or is_out_of_memory(error):
                        raise
                    # The validation may need all of its batches, or a fitted model.
                    return CheckResult(warnings=(f"The preflight could not try `validate=` on two batches. {error}",))
            expected = self._expected[replayer.device]
            if (problem := unlogged_metrics(self._limits, list(expected))) is not None:
                raise ExportError(problem)
            actual = self._validate(replayer, substitutes)
        result = CheckResult(has_limits=bool(self._limits))
        for substitute in substitutes:
            result |= _evidence(substitute)
        if self._is_preflight:
            return result
        metrics = {name: (value, actual.get(name, math.nan)) for name, value in expected.items()}
        failures = tuple(
            f"`{name}` is {metrics[name][1]:.6g} with the file and {metrics[name][0]:.6g} with the model, and "
            f"`validate` allows a change of {limit:g}."
            for name, limit in self._limits.items()
            if not abs(metrics[name][0] - metrics[name][1]) <= limit
        )
        warned = [] if metrics else ["The validation logs no metric, so `validate=` had nothing to compare."]
        if any(isinstance(getattr(loader, "sampler", None), DistributedSampler) for loader in _flat(self._loaders)):
            warned += ["The validation loader has a DistributedSampler, so `validate=` saw only rank zero's share."]
        return result | CheckResult(failures, metrics, warnings=tuple(warned))

    def _validate(self, replayer: Replayer, substitutes: list[Substitute]) -> dict[str, float]:
        """Run the validation once, leave no trace of it, and return its metrics."""
        module, real = replayer.module, self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(replayer.isolated())
            stack.enter_context(sandbox.generators_rewound(module))
            stack.enter_context(rewound((), _generators_of(self._loaders)))
            stack.enter_context(_quiet())
            _detach_from_run(module, real)
            for substitute in substitutes:
                substitute.install(module)
            trainer = self._own_trainer(replayer.device, stack.enter_context(tempfile.TemporaryDirectory()))
            data = {"dataloaders": self._loaders}
            if real.datamodule is not None:  # for its batch hooks, and for steps that read it
                data = {"datamodule": (twin := copy.copy(real.datamodule))}
                vars(twin).update(dict.fromkeys(_SETUP_HOOKS, _skip), val_dataloader=lambda: self._loaders)
            try:
                trainer.validate(module, verbose=False, **data)
            except ExportError:
                raise
            except Exception as error:
                which = "the exported file" if substitutes else "the model"
                raise ExportError(
                    f"`validate=` ran the validation with {which}, and it raised {diagnostics.summary(error)}. "
                    "If the validation cannot run on one rank and without callbacks, leave `validate` out."
                ) from error
            return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}

    def _own_trainer(self, device: torch.device, folder: str) -> Any:
        """Return a Trainer with the run's precision and progress, and no logger, callback or checkpoint."""
        real = self._trainer
        lightning: Any = pytorch_lightning if isinstance(real, pytorch_lightning.Trainer) else pl
        planned = real.max_epochs if self._is_preflight and (real.max_epochs or 0) > 0 else real.current_epoch

        class InPlace(lightning.strategies.SingleDeviceStrategy):  # type: ignore[misc]
            model_to_device = teardown = _skip  # the model is in place, and is not moved back

        class Trainer(lightning.Trainer):  # type: ignore[misc]
            current_epoch, global_step = max(planned - 1, 0), real.global_step
            save_checkpoint = _skip

        is_standard = str(real.precision).endswith(("-true", "-mixed"))
        trainer = Trainer(
            accelerator=device.type,
            strategy=InPlace(device),
            devices=[device.index] if device.index is not None and device.type == "cuda" else 1,
            precision=real.precision if is_standard else "32-true",
            max_epochs=real.max_epochs,
            limit_val_batches=_PREFLIGHT_BATCHES if self._is_preflight else real.limit_val_batches,
            logger=DummyLogger(),
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
            inference_mode=False,
        )
        trainer.callbacks.clear()  # those that installed packages add to every Trainer
        run_alone(trainer)
        return trainer


def _evidence(substitute: Substitute) -> CheckResult:
    """Raise unless the file answered a call, and say what it did not answer."""
    target = substitute.target
    if not substitute.served:
        why = substitute.unfit[0] if substitute.unfit else "the validation never calls it"
        raise ExportError(
            f"`validate=` could not put the file in the place of {target}: {why}. Export the method that "
            "`validation_step` calls, with the inputs that it passes, or leave `validate` out."
        )
    warned = []
    if substitute.unfit:
        count, why = len(substitute.unfit), substitute.unfit[0]
        warned += [f"In the validation, the model itself answered {count} calls of {target}: {why}."]
    if substitute.from_model:
        warned += [
            f"In the validation, `{'`, `'.join(substitute.from_model)}` of {target} did not come from the file, so "
            "a metric that uses only that says nothing about the file."
        ]
    note = f"In the validation, the file answered {substitute.served} calls of {target}."
    return CheckResult(notes=(note,), warnings=tuple(warned))


def _detach_from_run(module: nn.Module, trainer: Any) -> None:
    """Let a borrowed module log, and keep it from being set up again, stepping an optimizer or syncing metrics."""
    sandbox.replace_tensors(module, lambda tensor, _: tensor if isinstance(tensor, nn.Parameter) else tensor.clone())
    for layer in module.modules():
        if isinstance(layer, pl.LightningModule | pytorch_lightning.LightningModule):
            for name in ("log", "log_dict", "_jit_is_scripting"):
                vars(layer).pop(name, None)
        elif isinstance(layer, Metric):
            layer.distributed_available_fn = lambda: False
    # A Trainer clears the gradients when it starts, and the preflight comes between a backward pass and its step.
    vars(module).update(dict.fromkeys(_SETUP_HOOKS, _skip), zero_grad=_skip, **inert_optimizers(trainer))


def _flat(loaders: Any) -> list[Any]:
    return list(pl.utilities.CombinedLoader(getattr(loaders, "iterables", loaders)).flattened)


def _generators_of(loaders: Any) -> list[torch.Generator]:
    """Return the generators that the loaders shuffle with."""
    found = _flat(loaders)
    owners: list[Any] = [*found, *(getattr(loader, "sampler", None) for loader in found)]
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence a second Trainer's greeting and advice, which the user has had from the first."""
    with contextlib.ExitStack() as stack:
        for package in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")):
            stack.callback(package.setLevel, package.level)
            package.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def _skip(*args: Any, **kwargs: Any) -> None:
    return None
