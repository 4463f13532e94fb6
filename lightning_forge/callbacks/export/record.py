"""What a run notes in its checkpoints, so that the command line can export them as the run's callbacks would."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, Self
from urllib.parse import urlsplit

from lightning_forge.callbacks.export.construction import fingerprint, magnitude, numbers_in, unsaved_tensors
from lightning_forge.callbacks.export.task import ExportTask
from lightning_forge.common.files import absolute, name_of
from lightning_forge.exporter.model.targets import with_named_method
from lightning_forge.exporter.paths import short_name
from lightning_forge.exporter.stored import import_path, script_name, storable

KEY = "lightning_forge"
TRAINER_ARGUMENTS = ("precision", "max_epochs", "limit_val_batches")


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """It is stored as JSON text under `KEY`. Fields may be added, and none may change its meaning.

    Attributes:
        run: The same in all checkpoints of a run, and of the runs that resume it.
        folder: The `folder_key` of the run's folder.
        script: The module that `__main__` was, if it can be imported.
        classes: The import paths of the "model" and the "data" module.
        trainer: The Trainer's arguments that bear on validation.
        exports: The arguments of each `Export`, with files by name alone. "lost" names those that JSON cannot hold,
            and "places" has the `folder_key` of each path.
        seed: That of `seed_everything`, for random tensors that no checkpoint holds.
        built: For the "model" and the "data" module, its `numbers_in` and its `fingerprint` before the fit. Under
            "tensors", the `magnitude` of the model's `unsaved_tensors` when the fit started.
    """

    run: str = ""
    folder: str = ""
    script: str | None = None
    classes: dict[str, str | None] = dataclasses.field(default_factory=dict)
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)
    exports: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seed: int | None = None
    built: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, trainer: Any, run: str, folder: str, tasks: Sequence[ExportTask], built: dict[str, Any]) -> Self:
        """Describe a fit."""
        module, data = trainer.lightning_module, trainer.datamodule
        classes = {"model": import_path(type(module))} | ({} if data is None else {"data": import_path(type(data))})
        arguments = storable({name: getattr(trainer, name) for name in TRAINER_ARGUMENTS})
        exports = [_stored(task, module) for task in tasks]
        seed = int(text) if (text := os.environ.get("PL_GLOBAL_SEED", "")).isdigit() else None
        return cls(run, folder_key(folder), script_name(), classes, arguments, exports, seed, built)

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Read a checkpoint's entry. A checkpoint without one gives an empty record."""
        values = json.loads(text or "{}")
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})

    def __str__(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def as_built(trainer: Any) -> dict[str, Any]:
    """Return a record's `built`. It is due before the module's `setup`, while the module is as it was constructed."""
    parts = {"model": trainer.lightning_module, "data": trainer.datamodule}
    return {name: [numbers_in(part), fingerprint(part)] for name, part in parts.items() if part is not None}


def as_started(module: Any) -> dict[str, Any]:
    """Return the rest of a record's `built`, once the model has its data."""
    return {"tensors": {name: magnitude(tensor) for name, tensor in unsaved_tensors(module).items()}}


def folder_key(folder: str) -> str:
    """Stand for a run's name and version, which are the last two parts of its folder, without showing them."""
    path = urlsplit(folder).path if "://" in folder else absolute(folder)
    return hashlib.sha256(repr(PurePosixPath(path).parts[-2:]).encode()).hexdigest()[:16]


def _stored(task: ExportTask, module: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = task.arguments
    arguments["weights"] = name_of(arguments["weights"])
    with contextlib.suppress(ValueError):  # a wrong `method`, which the export reports
        arguments["method"] = with_named_method(module, task.settings).method
    stored = storable(arguments) | {"path": list(map(short_name, task.paths)) or None}
    return stored | {"lost": [x for x in arguments if x not in stored], "places": list(map(folder_key, task.paths))}
