"""`validate=`: running the module's own validation with the model, and again with the exported files in its place."""

import contextlib
import copy
import difflib
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_forge.callbacks._lightning import let_log_again, overrides, quiet, run_alone, whole_validation_loaders
from lightning_forge.callbacks.export import inert
from lightning_forge.callbacks.export.sampling import generators_in, own_loaders
from lightning_forge.callbacks.export.substitution import DISTORTIONS, Distortion, Substitute, substitutes_for
from lightning_forge.common.arguments import number
from lightning_forge.common.names import listing, suggest
from lightning_forge.common.randomness import rewound
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics, notes
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.guard import Guard
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.swaps import Swaps, portable_layers
from lightning_forge.exporter.verification.checks import CheckResult, LoadedFile

logger = logging.getLogger(__name__)

_PROBED_BATCHES = 16
_SETUP_HOOKS = ("setup", "configure_model", "configure_callbacks", "teardown")  # the fit ran these

Metrics = dict[str, float]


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


def is_misspelt(limits: Mapping[str, float], logged: Sequence[str]) -> bool:
    """Whether a limit is on a name that is nearly that of a metric."""
    return any(name not in logged and difflib.get_close_matches(name, logged, cutoff=0.85) for name in limits)


class Validation:
    """The check of one export. It runs on rank zero alone, in a Trainer of its own, on all of the validation data."""

    def __init__(
        self, trainer: Any, limits: Mapping[str, float], swaps: Swaps | None, progress: Mapping[str, int]
    ) -> None:
        """`progress` has the `current_epoch` and `global_step` of the weights, if those are not the run's last."""
        self._trainer, self._limits, self._swaps = trainer, limits, swaps
        self._progress = {"current_epoch": trainer.current_epoch, "global_step": trainer.global_step, **progress}
        self._loaders: Any = None
        self._expected: dict[torch.device, Metrics] = {}
        self._of_file: set[str] | None = None
        self._decided: frozenset[tuple[str, str]] | None = None

    def __call__(self, module: nn.Module, files: Sequence[LoadedFile]) -> CheckResult:
        if self._loaders is None:
            with Guard():
                self._loaders = whole_validation_loaders(self._trainer)
        if any(isinstance(loader, Iterator) for loader in _flat(self._loaders)):
            raise ExportError("`validate=` reads the validation data twice, and an iterator ends. Give a DataLoader.")
        wanted = devices.DeviceRequest(self._trainer.strategy.root_device, task="The validation ran")
        return wanted.run(lambda device: self._compare(module, device, files))

    def _compare(self, module: nn.Module, device: torch.device, files: Sequence[LoadedFile]) -> CheckResult:
        if device not in self._expected:
            self._expected[device] = self._of_model(module, device)
        expected, substitutes = self._expected[device], substitutes_for(files)
        if (problem := unlogged_metrics(self._limits, list(expected))) is not None:
            raise ExportError(problem)
        actual = self._validate(module, device, substitutes)
        for substitute in substitutes:
            _note_calls(substitute)
        if self._of_file is None:
            self._of_file = self._produced_by(module, device, files, any(each.unfit for each in substitutes))
            self._of_file -= self._records(module, device)
        others = [name for name in expected if name not in self._of_file]
        if limited := [name for name in others if name in self._limits]:
            raise ExportError(
                f"`validate` has a limit on {limited[0]!r}, which does not follow from the file's outputs alone, and "
                f"so says nothing about the file. These do: {listing(sorted(self._of_file)) or 'none'}."
            )
        if others:
            notes.note(f"These metrics are left out, as the file does not produce them: {listing(others)}.")
        metrics = {name: (value, actual.get(name, math.nan)) for name, value in expected.items() if name not in others}
        failures = tuple(
            f"`{name}` is {metrics[name][1]:.6g} with the file and {metrics[name][0]:.6g} with the model, and "
            f"`validate` allows a change of {limit:g}."
            for name, limit in self._limits.items()
            if not abs(metrics[name][0] - metrics[name][1]) <= limit
        )
        if not metrics:
            notes.warn("The validation logs no metric that the file produces, so `validate=` had nothing to compare.")
        if any(isinstance(getattr(loader, "sampler", None), DistributedSampler) for loader in _flat(self._loaders)):
            notes.warn("The validation loader has a DistributedSampler, so `validate=` saw only rank zero's share.")
        if self._decided is None and any(file.report.quantization for file in files):
            self._decided = self._limited_outputs(module, device, files)
        return CheckResult(failures, metrics, self._decided or frozenset())

    def _limited_outputs(
        self, module: nn.Module, device: torch.device, files: Sequence[LoadedFile]
    ) -> frozenset[tuple[str, str]]:
        """Name the outputs that a metric with a limit depends on."""
        outputs = [name for each in substitutes_for(files) for name in each.outputs] if self._limits else []
        if len(outputs) < 2:
            return frozenset(outputs)

        def limited(*distorted: Any) -> list[str]:
            metrics = self._probe(module, device, substitutes_for(files, *distorted), _PROBED_BATCHES)
            return [repr(metrics.get(name)) for name in self._limits] if metrics else []

        plain = limited()
        return frozenset(x for x in outputs if any(limited(each, None, x) not in ([], plain) for each in DISTORTIONS))

    def _probe(
        self, module: nn.Module, device: torch.device, substitutes: list[Substitute], batches: int | None
    ) -> Metrics:
        try:
            with notes.collected():
                return self._validate(module, device, substitutes, batches=batches)
        except ExportError:
            logger.debug("The validation raised on distorted outputs, or on few batches.", exc_info=True)
            return {}

    def _of_model(self, module: nn.Module, device: torch.device) -> Metrics:
        """The finished model's epoch is one past the last, and a step may log in only some epochs."""
        metrics = self._validate(module, device, [])
        is_past_the_last = 0 < self._progress["current_epoch"] == self._trainer.current_epoch
        if is_past_the_last and not (metrics and metrics.keys() >= self._limits.keys()):
            self._progress["current_epoch"] -= 1
            return self._validate(module, device, [])
        return metrics

    def _produced_by(
        self, module: nn.Module, device: torch.device, files: Sequence[LoadedFile], has_unfit_calls: bool
    ) -> set[str]:
        """Name the metrics that change with the files' outputs, and not with calls that the model had to answer."""

        def probe(
            batches: int | None, of_file: Distortion | None = None, of_model: Distortion | None = None
        ) -> Metrics:
            return self._probe(module, device, substitutes_for(files, of_file, of_model), batches)

        def changed(metrics: Metrics) -> set[str]:
            return {name for name, value in plain.items() if repr(metrics.get(name, value)) != repr(value)}

        names, found = set(self._expected[device]), set[str]()
        is_short = all(count <= _PROBED_BATCHES for count in self._trainer.num_val_batches or [math.inf])
        for batches in (None,) if is_short else (_PROBED_BATCHES, None):
            plain = probe(batches)
            for distortion in DISTORTIONS:
                if names - found:
                    found |= changed(probe(batches, distortion))
            if plain and self._limits.keys() <= found:  # all of the data is used only to be sure of an error
                break
        return found - changed(probe(batches, of_model=DISTORTIONS[0])) if has_unfit_calls else found

    def _records(self, module: nn.Module, device: torch.device) -> set[str]:
        """Name the metrics that repeat an attribute from before the validation, as the best loss so far does."""
        expected, found = self._expected[device], set[str]()
        numbers = {name: x for name, x in vars(module).items() if isinstance(x, float) or _is_scalar_tensor(x)}
        suspects = {name: x for name, x in numbers.items() if any(_is_close(x, value) for value in expected.values())}
        for sign in (-1, 1) if suspects else ():
            other = Replica(module).module
            vars(other).update({name: x + sign * (abs(x) + 1) for name, x in suspects.items()})
            with notes.collected(), contextlib.suppress(ExportError):
                metrics = self._validate(other, device, [], batches=_PROBED_BATCHES)
                found |= {
                    x
                    for x in metrics
                    if metrics[x] != expected.get(x)
                    and any(_is_close(vars(other)[name], metrics[x]) for name in suspects)
                }
        return found

    def _validate(
        self, model: nn.Module, device: torch.device, substitutes: list[Substitute], batches: int | None = None
    ) -> Metrics:
        """Run the validation once on a replica, and return its metrics."""
        replica, real = precision.placed(model, device), self._trainer
        module = replica.module
        with contextlib.ExitStack() as stack:
            if device != real.strategy.root_device:  # where its fused kernels do not run
                stack.enter_context(portable_layers(module, self._swaps))
            stack.enter_context(rewound([device], generators_in(_flat(self._loaders))))
            stack.enter_context(quiet())
            stack.enter_context(replica.guard)
            _make_independent(module)
            stand_in: Any = module.trainer
            for substitute in substitutes:
                substitute.install(module)
            trainer = self._own_trainer(device, stack.enter_context(tempfile.TemporaryDirectory()), batches)
            type(trainer).optimizers = getattr(module, inert.OPTIMIZERS, stand_in.optimizers)  # for hooks to read
            type(trainer).lr_scheduler_configs = stand_in.lr_scheduler_configs
            data = {"dataloaders": (loaders := own_loaders(self._loaders))}
            if real.datamodule is not None:  # for its batch hooks, and for steps that read it
                data = {"datamodule": (twin := copy.copy(real.datamodule))}
                vars(twin).update(dict.fromkeys(_SETUP_HOOKS, inert.ignore), val_dataloader=lambda: loaders)
            try:
                trainer.validate(module, verbose=False, **data)
            except ExportError:
                raise
            except SystemExit as ending:  # which a Trainer makes of Ctrl-C, and that is for the run's own to do
                if isinstance(ending.__context__, KeyboardInterrupt):
                    raise ending.__context__ from None
                raise
            except Exception as error:
                which = "the exported file" if substitutes else "the model"
                raise ExportError(
                    f"`validate=` ran the validation with {which}, and it raised {diagnostics.summary(error)}. "
                    "If the validation cannot run on one rank and without callbacks, leave `validate` out."
                ) from error
            return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}

    def _own_trainer(self, device: torch.device, folder: str, batches: int | None) -> Any:
        """Return a Trainer with the run's precision and progress, and no logger, callback or checkpoint."""
        real = self._trainer
        lightning: Any = pytorch_lightning if isinstance(real, pytorch_lightning.Trainer) else pl
        progress = self._progress

        class InPlace(lightning.strategies.SingleDeviceStrategy):  # type: ignore[misc]
            model_to_device = teardown = inert.ignore  # the model is in place, and is not moved back

        class Trainer(lightning.Trainer):  # type: ignore[misc]
            current_epoch, global_step = progress["current_epoch"], progress["global_step"]
            save_checkpoint = inert.ignore

        is_standard = str(real.precision).endswith(("-true", "-mixed"))
        trainer = Trainer(
            accelerator=device.type,
            strategy=InPlace(device),
            devices=[device.index] if device.index is not None and device.type == "cuda" else 1,
            precision=real.precision if is_standard else "32-true",
            max_epochs=real.max_epochs,
            limit_val_batches=batches or real.limit_val_batches,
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


def _note_calls(substitute: Substitute) -> None:
    """Raise unless the file answered a call, and say what it did not answer."""
    target = substitute.target
    if not substitute.served:
        why = substitute.unfit[0] if substitute.unfit else "the validation never calls it"
        raise ExportError(
            f"`validate=` could not put the file in the place of {target}: {why}. Export the method that "
            "`validation_step` calls, with the inputs that it passes, or leave `validate` out."
        )
    notes.note(f"In the validation, the file answered {substitute.served} calls of {target}.")
    if unfit := substitute.unfit:
        notes.warn(f"In the validation, the model itself answered {len(unfit)} calls of {target}: {unfit[0]}.")
    if names := "`, `".join(substitute.from_model):
        notes.warn(f"In the validation, `{names}` of {target} did not come from the file.")


def _make_independent(module: nn.Module) -> None:
    """Let a replica log from fresh metrics, and keep it from being set up again or syncing with other ranks."""
    methods = inert.optimizer_methods(module.trainer)
    for layer in module.modules():
        if isinstance(layer, pl.LightningModule | pytorch_lightning.LightningModule):
            let_log_again(layer)
        elif isinstance(layer, Metric):
            layer.distributed_available_fn = lambda: False
            layer.reset()
    vars(module).update(dict.fromkeys(_SETUP_HOOKS, inert.ignore), **methods)


def _is_scalar_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not value.ndim


def _is_close(held: Any, metric: float) -> bool:
    return math.isclose(held, metric, rel_tol=1e-5)


def _flat(loaders: Any) -> list[Any]:
    with quiet():
        return list(pl.utilities.CombinedLoader(getattr(loaders, "iterables", loaders)).flattened)
