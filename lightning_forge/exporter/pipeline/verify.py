"""Checking files that already exist."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import torch

from lightning_forge.common.arguments import float_dtype
from lightning_forge.common.files import checksum, fetching
from lightning_forge.errors import ExportError, safe_cause
from lightning_forge.exporter import devices, notes
from lightning_forge.exporter.formats.base import FileInfo
from lightning_forge.exporter.formats.registry import format_of_file, import_format
from lightning_forge.exporter.generation import graphs
from lightning_forge.exporter.paths import path_for
from lightning_forge.exporter.pipeline import generation, reporting
from lightning_forge.exporter.pipeline.drafts import run_checks
from lightning_forge.exporter.pipeline.request import ExportRequest, Subject, subject_of
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.runtimes.base import Runtime
from lightning_forge.exporter.verification import agreement
from lightning_forge.exporter.verification.cases import Expectation
from lightning_forge.exporter.verification.checks import LoadedFile
from lightning_forge.exporter.verification.run import Failure, Verdict, verify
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
    "forms",
    "fused",
    "side_files",
    "side_checksums",
    "settings",
)


def run_verify(request: ExportRequest) -> list[ExportReport]:
    """Compare the file of each path and submodule with the model, and write nothing."""
    request = generation.locate_model(request)
    with notes.collected() as of_all_files, subject_of(request) as subject, contextlib.ExitStack() as stack:
        plan = generation.plan_generation(subject) if request.settings.generate else None
        suites = {suite.interface.target.key: suite for suite in plan.suites} if plan else {}
        checks = [*([plan.check] if plan else []), *request.checks]
        reports, said = [], of_all_files
        for path in request.paths:
            keys = suites or [target.key for target in subject.targets]
            results = [_verify_file(subject, path_for(path, key), key, suites.get(key), stack) for key in keys]
            with notes.collected() as of_check:
                result = run_checks(checks, subject.finished, [file for file, _ in results])
            for file, own in results:
                is_decided = file.report.quantization and (plan or result.decided >= {*file.outputs})
                failures = (*(() if is_decided else file.report.failures), *result.failures)
                found = of_all_files | own | of_check
                facts = {"failures": failures, "metrics": dict(result.metrics), **found.for_report()}
                reports.append(dataclasses.replace(file.report, passed=not failures, **facts))
                said |= found
    said.issue_warnings()
    return reports


def _verify_file(
    subject: Subject, path: str, key: str, given: TestSuite | None, runtimes: contextlib.ExitStack
) -> tuple[LoadedFile, notes.Notes]:
    with _fetched(path) as (file, declared), notes.collected() as found:
        stored, request, settings = _stored(path, file, declared), subject.request, subject.request.settings
        dtype = settings.dtype or (float_dtype("dtype", stored.dtype) if stored.dtype else declared.dtype)
        known = (stored.axes if settings.dynamic == "auto" else {}, declared.dynamic)
        request = dataclasses.replace(request, settings=dataclasses.replace(settings, dtype=dtype))
        suite = (
            given or dataclasses.replace(subject, request=request).suites(guess_lengths=False, only=key, known=known)[0]
        )
        notes.add(suite.notes)
        subject.check_swaps(suite)
        suite = graphs.in_place_suite(suite) if given and graphs.IN_PLACE in stored.fused else suite
        if settings.quantize in ("int8", "int4") and not stored.dtype:  # another tool's file
            stored = dataclasses.replace(stored, quantization=settings.quantize)

        def check(device: torch.device) -> LoadedFile:
            runtime = runtimes.enter_context(contextlib.closing(reporting.load_runtime(path, file, device, dtype)))
            if stored.quantization:
                verdict = _verify_quantized(runtime, suite, settings.tolerance)
            else:
                verdict = verify(runtime, suite, dtype, settings.tolerance)
            report = reporting.describe_checks(path, suite, dtype, runtime, verdict)
            facts = {name: getattr(stored, name) for name in _FACTS_OF_THE_FILE}
            return LoadedFile(suite.interface, runtime, dtype, dataclasses.replace(report, **facts))

        wanted = devices.DeviceRequest(devices.CPU) if stored.quantization else request.device
        return wanted.run(check, import_format(stored.format).device_problem), found


def _verify_quantized(runtime: Runtime, suite: TestSuite, tolerance: float | None) -> Verdict:
    """Compare a quantized file with the model on the real batches, or without any on the cases that must run."""
    required = [case for case in suite.cases if case.expectation is Expectation.MUST_RUN]
    verdict = Verdict(agreement.ERROR_LIMIT if tolerance is None else tolerance, checks=[x.label for x in required])
    results = [runtime.run(suite.interface, case.tensors, torch.float32) for case in required]
    verdict.compared = {case: [x.dtype for x in got.values()] for case, got in zip(required, results, strict=True)}
    expected = [case.expected for case in required]
    if suite.real_inputs:
        with suite.reference.ready():
            expected = [suite.reference.require(suite.interface, x, "a real batch") for x in suite.real_inputs]
        results = [runtime.run(suite.interface, batch, torch.float32) for batch in suite.real_inputs]
    if len(results[0]) != len(expected[0]):
        verdict.failures = [Failure(f"The file returns {list(results[0])}, but the model {list(expected[0])}.")]
        return dataclasses.replace(verdict, compared={})
    found = agreement.agreement(expected, results, reporting.output_specs(suite, verdict))
    verdict.errors = {name: each.error or each.changed for name, each in found.items()}
    verdict.failures = list(map(Failure, agreement.misses(found, tolerance)))
    return verdict


def _stored(path: str, file: str, declared: FileInfo) -> ExportReport:
    """The report beside the file if it describes these very bytes, or else one with only the facts about them."""
    report, sha256 = ExportReport.beside(path), checksum(file)
    if report is None or report.sha256 != sha256:
        report = ExportReport(path, False, "")
    data = {name: checksum(os.path.join(os.path.dirname(file), name)) for name in declared.data}
    size = reporting.size_of(file, data)
    report = dataclasses.replace(report, format=format_of_file(path, file))
    return dataclasses.replace(report, opset=declared.opset, size_bytes=size, sha256=sha256, external_data=data)


@contextlib.contextmanager
def _fetched(path: str) -> Iterator[tuple[str, FileInfo]]:
    """Give the file as a local one with its data files beside it, and what it declares."""
    with contextlib.ExitStack() as stack:
        try:
            file = (fetch := stack.enter_context(fetching(path)))("")
            declared = import_format(format_of_file(path, file)).inspect(file)
            for name in declared.data:
                fetch(name)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(f"{path} cannot be read: {type(error).__name__}: {error}") from safe_cause(error)
        yield file, declared
