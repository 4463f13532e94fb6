"""Finding out before training whether the export after it will work."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, formats, publishing, resources
from lightning_forge.exporter.calls import Observed
from lightning_forge.exporter.exporting import drafts
from lightning_forge.exporter.paths import format_of, output_paths
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.weightless import trace_without_weights

LARGE_BYTES = 2 * 10**9


@dataclasses.dataclass(frozen=True)
class Preflight:
    """What a preflight left out, and the numerical mismatches that it found."""

    skipped: tuple[str, ...]
    mismatches: tuple[str, ...]

    def __str__(self) -> str:
        outcome = "found a numerical mismatch" if self.mismatches else "passed"
        return "\n  ".join([f"the preflight {outcome}{' in part' if self.skipped else ''}.", *self.skipped])


def check_destination(paths: Sequence[str], settings: ExportSettings) -> None:
    """Raise `ExportError` if a package is missing, a path cannot be written or a required GPU cannot be used."""
    wanted = devices.Wanted.choose(settings.device, nn.Module(), None)
    for path in output_paths(paths, settings):
        file_format = formats.load(format_of(path))
        publishing.check_path(path)
        if wanted.required and (problem := file_format.device_problem(wanted.device)):
            wanted.fall_back(devices.DeviceError(problem))


def preflight(
    module: nn.Module,
    paths: Sequence[str],
    settings: ExportSettings,
    *,
    inputs: Any = None,
    observed: Mapping[str, Observed] | None = None,
    run_device: torch.device | None = None,
) -> Preflight:
    """Try what `export_all` would do with the model's present weights, and publish nothing.

    A model that is large, or whose weights are meta tensors, is only traced.
    """
    settings = dataclasses.replace(settings, weights=None)
    has_data = not any(each.is_meta for each in module.parameters())
    resources.check_room(module, paths, settings, gathered=not has_data)
    if not has_data or resources.weight_bytes(module, settings.file_dtype) > LARGE_BYTES:
        reason = "The model is over 2 GB" if has_data else "The weights are sharded"
        skipped = trace_without_weights(module, paths, settings, inputs, observed or {})
        return Preflight((f"{reason}, so no file was written, loaded or compared.", *skipped), ())
    mismatches = []
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(publishing.staged(path)).file for path in output_paths(paths, settings)}
        for draft in stack.enter_context(drafts(module, paths, files, settings, inputs, observed, run_device)):
            if draft.problem is not None and not draft.numerical:
                raise ExportError(draft.problem)
            mismatches += [] if draft.problem is None else [draft.problem]
    return Preflight((), tuple(mismatches))
