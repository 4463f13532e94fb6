"""Keeping samples of a run's batches, and calling a LightningModule's steps on them outside the Trainer's loops."""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from lightning_forge.callbacks._lightning import overrides
from lightning_forge.common.randomness import rewound
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture import BatchFilter, CallRecorder, Sample
from lightning_forge.exporter.inputs.capture.recording import copied
from lightning_forge.exporter.model.targets import resolve_targets
from lightning_forge.exporter.settings import ExportSettings

logger = logging.getLogger(__name__)

_BATCHES_DRAWN = 16
_MUTED = ("log", "log_dict", "print", "manual_backward", "toggle_optimizer", "untoggle_optimizer", "clip_gradients")


class Sampler:
    """Keeps a few batches of each data loader, and where it may, records what the real step does with them."""

    def __init__(self, trainer: pl.Trainer, settings: ExportSettings) -> None:
        self.samples: list[Sample] = []
        self._trainer, self._settings = trainer, settings
        self._filters: dict[tuple[str, int], BatchFilter] = {}
        self._recorder: CallRecorder | None = None

    def offer(self, step: str, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> bool:
        """Keep a copy of the batch if it shows something new, and say whether it was kept."""
        self.stop()
        if (step, dataloader_idx) not in self._filters:
            self._filters[step, dataloader_idx] = BatchFilter(calibrates=self._settings.quantize is not None)
        if not self._filters[step, dataloader_idx].accepts(batch):
            return False
        sample = Sample(
            f"{step} {dataloader_idx}",
            copied(Call((batch,))) or Call((None,)),  # the step's calls may still be recorded
            functools.partial(_run_step, self._trainer, step, batch_idx, dataloader_idx),
        )
        if overrides(self._trainer.lightning_module, "predict_step"):
            sample.predict = functools.partial(_run_step, self._trainer, "predict_step", batch_idx, 0)
        self.samples.append(sample)
        return True

    def record(self, module: nn.Module) -> None:
        """Record the calls that the step makes with the batch just kept, until `stop`."""
        try:
            targets = resolve_targets(module, self._settings)
        except ValueError:  # a wrong name, which the preflight or the export reports
            logger.debug("No calls are recorded.", exc_info=True)
            return
        self._recorder = CallRecorder(module, targets)
        self.samples[-1].calls = self._recorder.calls
        self._recorder.start()

    def stop(self) -> None:
        """End the recording, if there is one."""
        if self._recorder is not None:
            self._recorder.stop()
            self._recorder = None

    def draw(self, step: str, loaders: Any) -> None:
        """Take batches from the data loaders of `step`, through the hooks that they would pass in a run."""
        trainer = self._trainer
        combined = CombinedLoader(loaders, "min_size" if step == "training_step" else "sequential")
        with rewound():
            for batch, batch_idx, dataloader_idx in itertools.islice(combined, _BATCHES_DRAWN):
                batch = trainer.precision_plugin.convert_input(batch)
                batch = _data_hook(trainer, "on_before_batch_transfer")(batch, dataloader_idx)
                batch = _data_hook(trainer, "transfer_batch_to_device")(batch, torch.device("cpu"), dataloader_idx)
                batch = _data_hook(trainer, "on_after_batch_transfer")(batch, dataloader_idx)
                self.offer(step, batch, batch_idx, dataloader_idx)
        combined.reset()


def _data_hook(trainer: Any, name: str) -> Any:
    """Return the data module's hook if it has its own, or else the model's."""
    hook = getattr(trainer.datamodule, name, None)
    is_own = hook is not None and getattr(hook, "__qualname__", "") != f"DataHooks.{name}"
    return hook if is_own else getattr(trainer.lightning_module, name)


def _run_step(trainer: pl.Trainer, step: str, batch_idx: int, dataloader_idx: int, module: Any, batch: Any) -> object:
    """Call a step with its logging and optimizing switched off. The caller restores the module's attributes."""
    optimizers = [_Inert(optimizer) for optimizer in trainer.optimizers]
    vars(module).update(
        dict.fromkeys(_MUTED, _ignore) | inert_optimizers(trainer),
        _trainer=_Inert(trainer, optimizers=optimizers, logger=DummyLogger(), loggers=[DummyLogger()]),
        all_gather=lambda data, *args, **kwargs: data,
    )
    method = getattr(module, step)
    indices = (batch_idx, dataloader_idx)
    return method(batch, *indices[: max(len(inspect.signature(method).parameters) - 1, 0)])


def inert_optimizers(trainer: pl.Trainer) -> dict[str, Callable[..., Any]]:
    """Return a module's methods `optimizers` and `lr_schedulers`, such that what they give steps nothing."""
    optimizers = [_Inert(optimizer) for optimizer in trainer.optimizers]
    schedulers = [_Inert(config.scheduler) for config in trainer.lr_scheduler_configs]
    return {
        "optimizers": lambda *args, **kwargs: optimizers[0] if len(optimizers) == 1 else optimizers,
        "lr_schedulers": lambda: schedulers[0] if len(schedulers) == 1 else schedulers or None,
    }


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


class _Inert:
    """A Trainer, optimizer or scheduler that can be read, but whose methods do nothing."""

    def __init__(self, real: object, **replaced: object) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if name == "step":
            return _run_closure
        return _ignore if inspect.ismethod(value) and not name.startswith("get_") else value


def _run_closure(closure: Callable[[], object] | float | None = None, *args: Any, **kwargs: Any) -> object:
    return closure() if callable(closure) else None
