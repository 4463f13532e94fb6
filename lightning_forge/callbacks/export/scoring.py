"""`validate_export`: scoring a file that exists with the module's own validation."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from lightning_forge.callbacks._lightning import (
    attach_data,
    idle_trainer,
    namespace_of,
    overrides,
    whole_validation_loaders,
)
from lightning_forge.callbacks.export.sampling import Sampler
from lightning_forge.callbacks.export.task import ExportTask, call_in
from lightning_forge.common.compiled import uncompiled
from lightning_forge.common.files import PathLike, as_path
from lightning_forge.common.randomness import rewound
from lightning_forge.errors import ExportError
from lightning_forge.exporter import ExportReport, run_verify
from lightning_forge.exporter.devices import DeviceRequest
from lightning_forge.exporter.inputs.capture.samples import VALIDATION
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.paths import existing_file


def validate_export(
    module: nn.Module, path: PathLike, data: Any = None, *, device: str | torch.device | None = None
) -> dict[str, tuple[float, float]]:
    """Run the module's validation as it is, and again with the file in the place of the method that it stands for.

    The module is not touched. `.pt2` and TorchScript files must be trusted.

    Args:
        module: The LightningModule.
        path: The exported file, or its model folder.
        data: A LightningDataModule, or validation loaders. None takes the module's own.
        device: Where both run: "cpu", "cuda" or "cuda:N". The default is where the module is.

    Returns:
        For each metric that follows from the file's outputs, its value for the model and for the file.

    Raises:
        ExportError: The file cannot be loaded, or the validation does not call the method that it stands for.
    """
    if not overrides(module, VALIDATION):
        raise TypeError(
            f"`validate_export` needs a LightningModule with a `{VALIDATION}`, not {type(module).__name__}."
        )
    file = existing_file(as_path("path", path))
    wanted = "auto" if device is None else str(device)
    report = ExportReport.beside(file)
    arguments = {"path": file, "device": wanted} | (call_in(report, module) if report else {})
    task = ExportTask.from_arguments(**arguments, validate=True)
    place = DeviceRequest.choose(task.settings.device, module, None).device
    with uncompiled(module) as plain:
        replica: Any = Replica(plain).module
    trainer = idle_trainer(namespace_of(module), place)
    with rewound([]):
        if not _attach(trainer, replica, data):
            raise ExportError(f"{type(module).__name__} has no `val_dataloader`. Give the validation data as `data`.")
        sampler = Sampler(trainer, task.settings)
        sampler.draw(VALIDATION, whole_validation_loaders(trainer))
        run = dataclasses.replace(sampler.run(place, has_ended=True), needs_validation_calls=True)
        return dict(run_verify(task.request(replica, task.paths, run, trainer, {}))[0].metrics)


def _attach(trainer: Any, module: Any, data: Any) -> bool:
    """Set the data up as `Trainer.validate` does, and return whether there is any."""
    if data is not None and namespace_of(data) is None:  # loaders
        attach_data(trainer, module, None, data)
        return True
    owner = module if data is None else copy.copy(data)
    attach_data(trainer, module, None if data is None else owner)
    owner.prepare_data()
    owner.setup("validate")
    return overrides(owner, "val_dataloader")
