"""Building a run's model again, without initializing it, and drawing example batches for it."""

from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import nn

from lightning_forge.callbacks.export_sampler import Sampler
from lightning_forge.cli.saved_run import SavedRun
from lightning_forge.errors import ForgeError
from lightning_forge.exporter import ExportSettings
from lightning_forge.exporter.capture import Captured, Sample, has_example, observe
from lightning_forge.meta import materialize, meta_init

_LOADERS = {"training_step": "train_dataloader", "validation_step": "val_dataloader"}


class Rebuilt:
    """The model with its trained weights. The data is touched only if the model's `setup` or `observe` needs it."""

    def __init__(self, run: SavedRun, model: str | None, data: str | None) -> None:
        self._run, self._data_path = run, data
        self._trainer: Any = None
        cls = run.class_of("model", model, nn.Module)
        if cls is None:
            raise ForgeError(
                "Name the model's nn.Module class with --model, as in `--model my_package.models.MyModel`."
            )
        if type(seed := run.config.get("seed_everything")) is int:  # for random buffers that are not saved
            pl.seed_everything(seed, verbose=False)
        self._lightning: Any = pytorch_lightning if issubclass(cls, pytorch_lightning.LightningModule) else pl
        with meta_init():
            self.module: Any = run.build("model", cls)
        if isinstance(self.module, self._lightning.LightningModule):
            if self._overrides(self.module, "setup"):
                self._set_up()
            with meta_init():
                self.module.configure_model()
        materialize(self.module, weights=run.checkpoint)

    def observe(self, settings: ExportSettings, inputs: Any) -> Captured:
        """Replay the steps on batches of the run's data."""
        required = not has_example(self.module, inputs)
        samples = self._samples(settings)
        if not samples:
            lacking = "no example call" if required else "no `forward`"
            fix = "--inputs, the import path of a function that returns one" if required else "--method"
            raise ForgeError(
                f"{type(self.module).__name__} has {lacking}, and no data loader to run its steps on. "
                f"Name the run's data module with --data, or give {fix}."
            )
        return observe(self.module, settings, samples, required=required, run_device=_training_device())

    def _samples(self, settings: ExportSettings) -> list[Sample]:
        """Draw batches from the data module's loaders, or else from the model's own."""
        if not isinstance(self.module, self._lightning.LightningModule):
            return []
        if self._trainer is None:
            self._set_up()
        sampler = Sampler(self._trainer, settings)
        for step, hook in _LOADERS.items():
            owners = [each for each in (self._trainer.datamodule, self.module) if self._overrides(each, hook)]
            if owners and self._overrides(self.module, step):
                sampler.draw(step, getattr(owners[0], hook)())
        return sampler.samples

    def _set_up(self) -> None:
        """Attach the data module and the model to a Trainer that runs nothing, and set both up as `fit` does."""
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = self._trainer = self._lightning.Trainer(accelerator="cpu", devices=1, **quiet)
        cls = self._run.class_of("data", self._data_path, self._lightning.LightningDataModule)
        trainer.datamodule = None if cls is None else self._run.build("data", cls)
        trainer.strategy.connect(self.module)
        parts = [each for each in (trainer.datamodule, self.module) if each is not None]
        for part in parts:
            part.trainer = trainer
            part.prepare_data()
        for part in parts:
            part.setup("fit")

    def _overrides(self, owner: object, hook: str) -> bool:
        return owner is not None and bool(self._lightning.utilities.model_helpers.is_overridden(hook, owner))


def _training_device() -> torch.device:
    """Where fused kernels would run. The model is on the CPU, so if this is a GPU a replay swaps them out."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
