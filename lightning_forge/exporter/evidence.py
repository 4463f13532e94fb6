"""Putting a file's report together."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
from collections.abc import Iterable

import torch

from lightning_forge.common.names import dtype_name
from lightning_forge.exporter.formats import Runtime
from lightning_forge.exporter.paths import format_of
from lightning_forge.exporter.probes import Plan
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.verification import Verdict, input_specs


def report_of(path: str, plan: Plan, dtype: torch.dtype, runtime: Runtime, verdict: Verdict) -> ExportReport:
    """Return what verification found. The file's size, checksums, swaps and limits are for the caller to add."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), **runtime.versions}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a source tree
        versions["lightning-forge"] = importlib.metadata.version("lightning-forge")
    notes = [*plan.notes, *plan.warnings, *runtime.notes]
    if plan.eager.device != runtime.device:
        notes.append(f"The model ran on {plan.eager.device}, so the two latencies are from different devices.")
    return ExportReport(
        path=path,
        passed=not verdict.failures,
        device=str(runtime.device),
        format=format_of(path),
        provider=runtime.provider,
        method=str(plan.interface.target),
        dtype=dtype_name(dtype),
        inputs=input_specs(plan, dtype),
        outputs=verdict.outputs,
        errors=verdict.errors,
        tolerance=verdict.tolerance,
        checks=tuple(verdict.checks),
        failures=tuple(failure.text for failure in verdict.failures),
        latency_ms=verdict.latency_ms,
        eager_latency_ms=plan.eager_latency_ms,
        versions=versions,
        notes=tuple(notes),
    )


def checksum(file: str) -> str:
    """Return the SHA-256 of a local file."""
    with open(file, "rb") as reader:
        return hashlib.file_digest(reader, "sha256").hexdigest()


def size_of(file: str, data: Iterable[str]) -> int:
    """Return the size of a local file and of the data files beside it."""
    return sum(map(os.path.getsize, [file, *(os.path.join(os.path.dirname(file), name) for name in data)]))
