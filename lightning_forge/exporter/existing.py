"""Checking files that already exist."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_forge.common.arguments import float_dtype
from lightning_forge.common.files import is_local, join_inside, resolve
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnosis, evidence, formats, reference
from lightning_forge.exporter.calls import Observed
from lightning_forge.exporter.eager import Eager
from lightning_forge.exporter.examples import gather
from lightning_forge.exporter.paths import format_of, path_for
from lightning_forge.exporter.probes import Plan
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.verification import tolerance_for, verify


def verify_all(
    module: nn.Module,
    paths: Sequence[str],
    settings: ExportSettings,
    *,
    inputs: Any = None,
    observed: Mapping[str, Observed] | None = None,
    run_device: torch.device | None = None,
) -> list[ExportReport]:
    """Compare the file of each path and submodule with the model. The arguments are those of `export_all`."""
    wanted = devices.Wanted.choose(settings.device, module, run_device)
    with reference.opened(module, settings) as (plain, targets):
        reference.require_data(targets)

        def checked(path: str, index: int) -> ExportReport:
            with _fetched(path) as (file, declared):
                stored = _stored(path, file, declared)
                dtype = settings.dtype or (float_dtype("dtype", stored.dtype) if stored.dtype else declared.dtype)

                def planned(eager: Eager) -> Plan:
                    examples = gather(eager, targets, settings, inputs, observed or {})[index]
                    names = examples.interface.names
                    if settings.dynamic == "auto" and list(stored.axes) == names:
                        return Plan(eager, examples, {name: dict(axes) for name, axes in stored.axes.items()})
                    ranks = {name: tensor.ndim for name, tensor in examples.interface.tensors.items()}
                    free = tuple((name, axis) for name, axis in declared.free if axis < ranks.get(name, 0))
                    return Plan(eager, examples, settings.dynamic, free)

                plan = reference.first_that_runs(plain, dtype, reference.homes_of(plain, wanted, run_device), planned)
                report = _verified(path, file, plan, dtype, tolerance_for(plan, dtype, settings.tolerance), wanted)
            kept = ("opset", "limits", "swaps", "size_bytes", "sha256", "external_data")
            return dataclasses.replace(report, **{name: getattr(stored, name) for name in kept})

        return [checked(path_for(path, target.key), index) for path in paths for index, target in enumerate(targets)]


def _verified(
    path: str, file: str, plan: Plan, dtype: torch.dtype, tolerance: float, wanted: devices.Wanted
) -> ExportReport:
    def on(device: torch.device) -> ExportReport:
        runtime = formats.opened(path, file, device, dtype)
        return evidence.report_of(path, plan, dtype, runtime, verify(runtime, plan, dtype, tolerance))

    report, note = wanted.run(on)
    if note is None:
        return report
    diagnosis.warn(note)
    return dataclasses.replace(report, notes=(note, *report.notes))


def _stored(path: str, file: str, declared: formats.Declared) -> ExportReport:
    """The report beside the file if it describes these very bytes, or else one with only the facts about them."""
    report, sha256 = ExportReport(path, False, ""), evidence.checksum(file)
    with contextlib.suppress(ExportError):
        if (beside := ExportReport.load(path)).sha256 == sha256:
            report = beside
    data = {name: evidence.checksum(os.path.join(os.path.dirname(file), name)) for name in declared.data}
    size = evidence.size_of(file, data)
    return dataclasses.replace(report, opset=declared.opset, size_bytes=size, sha256=sha256, external_data=data)


@contextlib.contextmanager
def _fetched(path: str) -> Iterator[tuple[str, formats.Declared]]:
    """Give the file as a local one with its data files beside it, and what it declares."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            filesystem, inner = resolve(path)
            file = os.path.realpath(inner) if is_local(path) else os.path.join(folder, os.path.basename(inner))
            if not is_local(path):
                filesystem.get_file(inner, file)
            declared = formats.load(format_of(path)).inspect(file)
            for name in declared.data:
                local = join_inside(os.path.dirname(file), name)
                if not is_local(path):
                    os.makedirs(os.path.dirname(local), exist_ok=True)
                    filesystem.get_file(join_inside(os.path.dirname(inner), name), local)
                os.stat(local)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
        yield file, declared
