"""Loading a file to check it, and putting its report together."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
from collections.abc import Iterable
from typing import Any

import torch

from lightning_forge.common import trees
from lightning_forge.common.files import checksum
from lightning_forge.common.names import dtype_name
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics, notes
from lightning_forge.exporter.formats.base import Artifact
from lightning_forge.exporter.formats.registry import format_of, format_of_file, import_format
from lightning_forge.exporter.pipeline.publishing import Stage
from lightning_forge.exporter.report import ExportReport, TensorSpec
from lightning_forge.exporter.runtimes.base import Runtime
from lightning_forge.exporter.tracing.base import Traced
from lightning_forge.exporter.verification.run import Verdict
from lightning_forge.exporter.verification.suite import TestSuite


def load_runtime(path: str, file: str, device: torch.device, dtype: torch.dtype, *, in_child: bool = True) -> Runtime:
    """Load the local `file` that stands for `path`, or raise `ExportError`."""
    try:
        with diagnostics.quiet():
            return import_format(format_of_file(path, file)).load(file, device, in_child=in_child)
    except Exception as error:
        if device.type != "cpu" and devices.is_unusable(error):
            raise
        advice = ""
        if "NOT_IMPLEMENTED" in str(error) or "INVALID_GRAPH" in str(error):
            fix = "Leave `dtype` out" if dtype != torch.float32 else "Compute that operator in float32"
            advice = f" ONNX Runtime lacks that operator for that type or opset on {device}. {fix}, or export to .pt2."
        raise ExportError(f"{path} does not load: {diagnostics.summary(error).replace(file, path)}.{advice}") from error


def describe_export(
    stage: Stage, suite: TestSuite, runtime: Runtime, verdict: Verdict, traced: Traced, artifact: Artifact
) -> ExportReport:
    """Return the report of a file that was just written and checked."""
    report = describe_checks(stage.path, suite, traced.request.settings.file_dtype, runtime, verdict)
    return dataclasses.replace(
        report,
        format=format_of(stage.path, traced.request.settings.format),
        structure=_structure(suite, traced),
        opset=artifact.opset,
        limits=artifact.constraints,
        swaps=traced.swaps,
        metadata=traced.request.settings.metadata,
        size_bytes=size_of(stage.file, artifact.data),
        sha256=artifact.sha256 or checksum(stage.file),
        external_data=dict(artifact.data),
    )


def describe_checks(
    path: str, suite: TestSuite, dtype: torch.dtype, runtime: Runtime, verdict: Verdict
) -> ExportReport:
    """Return what verification found, without the facts about the file itself."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), **runtime.versions}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a source tree
        versions["lightning-forge"] = importlib.metadata.version("lightning-forge")
    if suite.reference.device != runtime.device:
        notes.note(f"The model ran on {suite.reference.device}, so the two latencies are from different devices.")
    return ExportReport(
        path=path,
        passed=not verdict.failures,
        device=str(runtime.device),
        format=format_of(path),
        provider=runtime.provider,
        method=str(suite.interface.target),
        dtype=dtype_name(dtype),
        inputs=_input_specs(suite, dtype),
        outputs=output_specs(suite, verdict),
        errors=verdict.errors,
        tolerance=verdict.tolerance,
        checks=tuple(verdict.checks),
        failures=tuple(failure.text for failure in verdict.failures),
        latency_ms=verdict.latency_ms,
        eager_latency_ms=suite.eager_latency_ms,
        versions=versions,
    )


def size_of(file: str, data: Iterable[str]) -> int:
    """Return the size of a local file and of the data files beside it."""
    return sum(map(os.path.getsize, [file, *(os.path.join(os.path.dirname(file), name) for name in data)]))


def _structure(suite: TestSuite, traced: Traced) -> dict[str, list[Any]]:
    return {
        "inputs": [list(path) for path, _ in trees.tensors(trees.plain(suite.interface.arguments))],
        "outputs": list(map(list, traced.output_paths)),
        "complex": [name for name, output in suite.cases[0].expected.items() if output.is_complex()],
    }


def _input_specs(suite: TestSuite, dtype: torch.dtype) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            name,
            dtype_name(dtype if tensor.is_floating_point() else tensor.dtype),
            tuple(suite.axes.names.get((name, axis), size) for axis, size in enumerate(tensor.shape)),
        )
        for name, tensor in suite.cases[0].tensors.items()
    )


def output_specs(suite: TestSuite, verdict: Verdict) -> tuple[TensorSpec, ...]:
    """Name each output axis that changed size after the input axis that it followed."""
    if not (cases := list(verdict.compared)):
        return ()
    input_sizes = [suite.axes.sizes(case.tensors) for case in cases]
    followed = {tuple(sizes[name] for sizes in input_sizes): name for name in suite.axes.groups}
    specs = []
    for (name, first), dtype in zip(cases[0].expected.items(), verdict.compared[cases[0]], strict=True):
        shapes = [case.expected.get(name, first).shape for case in cases]
        histories = [
            tuple(shape[axis] if len(shape) == first.ndim else 1 for shape in shapes) for axis in range(first.ndim)
        ]
        sizes = (
            history[0] if len(set(history)) == 1 else followed.get(history, f"{name}_dim{axis}")
            for axis, history in enumerate(histories)
        )
        specs.append(TensorSpec(name, dtype_name(dtype), tuple(sizes)))
    return tuple(specs)
