"""Whether this machine has the memory and the disk space that an export will need."""

import collections
import itertools
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from lightning_forge.common.files import is_local, resolve
from lightning_forge.errors import ExportError
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.memory import available_memory, weight_bytes
from lightning_forge.exporter.model.targets import resolve_targets
from lightning_forge.exporter.settings import ExportSettings


def check_room(
    module: nn.Module,
    paths: Sequence[str],
    settings: ExportSettings,
    recovery_folders: Sequence[str],
    *,
    gathered: bool,
) -> None:
    """Raise `ExportError` if the export cannot fit. With `gathered`, the weights have yet to be brought here."""
    files = [weight_bytes(target.owner, settings.file_dtype) for target in resolve_targets(module, settings)]
    memory = max(files, default=0)  # the runtime's copy
    if precision.main_dtype(module) != settings.file_dtype:
        memory = max(memory, weight_bytes(module, settings.file_dtype), weight_bytes(module, torch.float32))
    memory += weight_bytes(module) if gathered else 0
    if memory > (available := available_memory()):
        raise ExportError(
            f"The export will need about {memory / 1e9:.1f} GB of memory on this machine, which has "
            f"{available / 1e9:.1f} GB available. Run `lightning-forge export` on a larger one instead."
        )
    needed: collections.Counter[int] = collections.Counter()
    weights, recovery_disk = weight_bytes(module), None
    for place in itertools.takewhile(is_local, recovery_folders):
        if weights <= shutil.disk_usage(folder := _existing(place)).free:
            needed[recovery_disk := os.stat(folder).st_dev] = weights
            break
    for path in paths:
        folder = _existing(os.path.dirname(resolve(path)[1]) if is_local(path) else tempfile.gettempdir())
        needed[disk := os.stat(folder).st_dev] += sum(files)
        if needed[disk] > (free := shutil.disk_usage(folder).free):
            recovery = ", with the recovery checkpoint," if disk == recovery_disk else ""
            raise ExportError(
                f"The export will need about {needed[disk] / 1e9:.3g} GB{recovery} in {folder}, which has "
                f"{free / 1e9:.3g} GB free. Make room, or choose another `path`."
            )


def _existing(folder: str) -> Path:
    path = Path(resolve(folder)[1])
    return next(each for each in (path, *path.parents) if each.exists())
