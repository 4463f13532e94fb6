"""Checking files that already exist."""

import contextlib
import dataclasses
import logging
import os
import tempfile
from collections.abc import Iterator

import torch

from lightning_forge.common.arguments import float_dtype
from lightning_forge.common.files import is_local, join_inside, resolve
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.formats.base import FileInfo
from lightning_forge.exporter.formats.registry import format_of_file, import_format
from lightning_forge.exporter.model.borrowing import BorrowedModel, borrow, require_data
from lightning_forge.exporter.paths import path_for
from lightning_forge.exporter.pipeline import generation, reporting
from lightning_forge.exporter.pipeline.drafts import run_checks
from lightning_forge.exporter.pipeline.request import ExportRequest, build_suites
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.runtimes.base import Runtime
from lightning_forge.exporter.verification import agreement
from lightning_forge.exporter.verification.checks import LoadedFile
from lightning_forge.exporter.verification.run import verify
from lightning_forge.exporter.verification.suite import TestSuite

_FACTS_OF_THE_FILE = (
    "format",
    "structure",
    "opset",
    "limits",
    "swaps",
    "size_bytes",
    "sha256",
    "external_data",
    "tracer",
    "metadata",
    "quantization",
    "float_layers",
    "side_files",
)
_ON_CPU = devices.DeviceRequest(devices.CPU, required=False)

_log = logging.getLogger(__name__)


def run_verify(request: ExportRequest) -> list[ExportReport]:
    """Compare the file of each path and submodule with the model, and write nothing."""
    request = generation.locate_model(request)
    with borrow(request.module, request.settings) as model:
        require_data(model.targets)
        if request.settings.generate:
            plan = generation.plan_generation(request, model)
            return [report for path in request.paths for report in _verify_generation(request, model, path, plan)]
        return [
            _verify_file(request, model, path_for(path, target.key), target.key).report
            for path in request.paths
            for target in model.targets
        ]


def _verify_generation(
    request: ExportRequest, model: BorrowedModel, path: str, plan: generation.GenerationPlan
) -> list[ExportReport]:
    keys = [suite.interface.target.key for suite in plan.suites]
    files = [
        _verify_file(request, model, path_for(path, key), key, suite)
        for key, suite in zip(keys, plan.suites, strict=True)
    ]
    result = run_checks([plan.check], model.module, files)
    reports = []
    for file in files:
        failures = (*(() if result.has_limits else file.report.failures), *result.failures)
        notes = (*file.report.notes, *result.notes)
        reports.append(dataclasses.replace(file.report, passed=not failures, failures=failures, notes=notes))
    return reports


def _verify_file(
    request: ExportRequest, model: BorrowedModel, path: str, key: str, given: TestSuite | None = None
) -> LoadedFile:
    with _fetched(path) as (file, declared):
        stored, settings = _stored(path, file, declared), request.settings
        dtype = settings.dtype or (float_dtype("dtype", stored.dtype) if stored.dtype else declared.dtype)
        stored_axes = stored.axes if settings.dynamic == "auto" else {}
        request = dataclasses.replace(request, settings=dataclasses.replace(settings, dtype=dtype))
        known = (stored_axes, declared.dynamic)
        suite = given or build_suites(request, model, guess_lengths=False, only=key, known=known)[0]

        def check(device: torch.device) -> tuple[Runtime, ExportReport, list[str]]:
            runtime = reporting.load_runtime(path, file, device, dtype)
            if stored.quantization:
                verdict = agreement.verify_quantized(runtime, suite, settings.tolerance)
            else:
                verdict = verify(runtime, suite, dtype, settings.tolerance)
            return runtime, reporting.describe_checks(path, suite, dtype, runtime, verdict), verdict.warnings

        (runtime, report, warnings), fallback = (_ON_CPU if stored.quantization else request.device).run(check)
    fallbacks = [] if fallback is None else [fallback]
    for message in dict.fromkeys([*fallbacks, *warnings, *suite.warnings]):
        diagnostics.warn(message)
    facts = {name: getattr(stored, name) for name in _FACTS_OF_THE_FILE}
    report = dataclasses.replace(report, notes=(*fallbacks, *report.notes), **facts)
    return LoadedFile(suite.interface, runtime, dtype, report)


def _stored(path: str, file: str, declared: FileInfo) -> ExportReport:
    """The report beside the file if it describes these very bytes, or else one with only the facts about them."""
    report, sha256 = ExportReport(path, False, ""), reporting.checksum(file)
    try:
        if (beside := ExportReport.load(path)).sha256 == sha256:
            report = beside
    except ExportError:
        _log.debug("%s has no readable report.", path, exc_info=True)
    data = {name: reporting.checksum(os.path.join(os.path.dirname(file), name)) for name in declared.data}
    size = reporting.size_of(file, data)
    report = dataclasses.replace(report, format=format_of_file(path, file))
    return dataclasses.replace(report, opset=declared.opset, size_bytes=size, sha256=sha256, external_data=data)


@contextlib.contextmanager
def _fetched(path: str) -> Iterator[tuple[str, FileInfo]]:
    """Give the file as a local one with its data files beside it, and what it declares."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            filesystem, inner = resolve(path)
            file = os.path.realpath(inner) if is_local(path) else os.path.join(folder, os.path.basename(inner))
            if not is_local(path):
                filesystem.get_file(inner, file)
            declared = import_format(format_of_file(path, file)).inspect(file)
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
