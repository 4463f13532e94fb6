"""Keeping samples of a run's batches."""

import functools
import itertools
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from lightning_forge.callbacks.export_steps import run_step
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.capture import BatchFilter, Recording, Sample
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.targets import resolve_targets

_BATCHES_DRAWN = 16


class Sampler:
    """Keeps a few batches of each data loader, and where it may, records what the real step does with them."""

    def __init__(self, trainer: pl.Trainer, settings: ExportSettings) -> None:
        self.samples: list[Sample] = []
        self._trainer, self._settings = trainer, settings
        self._filters: dict[tuple[str, int], BatchFilter] = {}
        self._recording: Recording | None = None

    def offer(self, step: str, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> bool:
        """Keep a copy of the batch if it shows something new, and say whether it was kept."""
        self.stop()
        if (step, dataloader_idx) not in self._filters:
            self._filters[step, dataloader_idx] = BatchFilter()
        if not self._filters[step, dataloader_idx].accepts(batch):
            return False
        try:
            with torch.inference_mode(False):
                copied = Call((batch,)).snapshot()
        except Exception:  # a batch that cannot be copied must not end the run; the step's calls may still be recorded
            copied = Call((None,))
        run = functools.partial(run_step, self._trainer, step, batch_idx, dataloader_idx)
        self.samples.append(Sample(f"{step} {dataloader_idx}", copied, run))
        return True

    def record(self, module: nn.Module) -> None:
        """Record the calls that the step makes with the batch just kept, until `stop`."""
        try:
            targets = resolve_targets(module, self._settings)
        except ValueError:  # a wrong name, which the preflight or the export reports
            return
        self._recording = Recording(module, targets)
        self.samples[-1].calls = self._recording.calls
        self._recording.start()

    def stop(self) -> None:
        """End the recording, if there is one."""
        if self._recording is not None:
            self._recording.stop()
            self._recording = None

    def draw(self, step: str, loaders: Any) -> None:
        """Take batches from the data loaders of `step`, through the hooks that they would pass in a run."""
        trainer = self._trainer
        combined = CombinedLoader(loaders, "min_size" if step == "training_step" else "sequential")
        with torch.random.fork_rng(devices=[]):
            for batch, batch_idx, dataloader_idx in itertools.islice(combined, _BATCHES_DRAWN):
                batch = trainer.precision_plugin.convert_input(batch)
                batch = _data_hook(trainer, "on_before_batch_transfer")(batch, dataloader_idx)
                batch = _data_hook(trainer, "transfer_batch_to_device")(batch, torch.device("cpu"), dataloader_idx)
                batch = _data_hook(trainer, "on_after_batch_transfer")(batch, dataloader_idx)
                self.offer(step, batch, batch_idx, dataloader_idx)
        combined.reset()


def _data_hook(trainer: Any, name: str) -> Any:
    """The data module's hook if it has its own, or else the model's."""
    hook = getattr(trainer.datamodule, name, None)
    is_own = hook is not None and getattr(hook, "__qualname__", "") != f"DataHooks.{name}"
    return hook if is_own else getattr(trainer.lightning_module, name)
