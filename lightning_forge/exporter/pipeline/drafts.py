"""Files that have been written aside and tested, and the caller's own checks on them."""

import contextlib
import dataclasses
import functools
import operator
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, notes
from lightning_forge.exporter.formats.registry import import_format
from lightning_forge.exporter.notes import Notes
from lightning_forge.exporter.pipeline.publishing import Stage
from lightning_forge.exporter.pipeline.reporting import load_runtime, size_of
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.tracing.base import Traced
from lightning_forge.exporter.tracing.constraints import ShapeConstraint
from lightning_forge.exporter.verification.checks import Check, CheckResult, LoadedFile
from lightning_forge.exporter.verification.explain import explain
from lightning_forge.exporter.verification.run import NOTHING_COMPARED, Verdict
from lightning_forge.exporter.verification.suite import TestSuite

# An error this large, on a model that does not amplify rounding errors, is a fault that no weights will hide.
_GROSS_ERROR = 0.1
_TO_VERIFY = ("inputs", "check_inputs", "method", "outputs", "tolerance", "generate", "validate")


@dataclasses.dataclass(frozen=True)
class Draft:
    """A file that has been written aside and checked.

    Attributes:
        enforced: The shape constraints that the file checks.
        problem: Why the file did not pass, once `explained` has found out.
    """

    stage: Stage
    report: ExportReport
    suite: TestSuite
    traced: Traced
    enforced: list[ShapeConstraint]
    verdict: Verdict
    notes: Notes = dataclasses.field(default_factory=Notes)
    problem: str | None = None

    @property
    def may_be_cured_by_training(self) -> bool:
        """Whether values differ only slightly, or the untrained model gives NaN, overflows or nothing."""
        is_half = self.traced.request.settings.file_dtype.itemsize < 4
        return all(
            failure.text == NOTHING_COMPARED
            or (
                failure.case is not None
                and failure.error is not None
                and (failure.error < _GROSS_ERROR or is_half or not failure.case.is_well_defined)
            )
            for failure in self.verdict.failures
        )

    def explained(self) -> "Draft":
        """Return the draft with its `problem`, if it has one. This runs the model."""
        if self.report.passed:
            return self
        find_operator = getattr(import_format(self.report.format), "first_divergence", None)
        problem = explain(self.report.path, self.suite, self.traced, self.verdict, find_operator)
        return dataclasses.replace(self, problem=problem)

    def aside(self) -> "Draft":
        """Return the draft for another form of its file, which is to be written in a new folder."""
        folder, name = os.path.split(self.stage.file)
        file = os.path.join(tempfile.mkdtemp(dir=folder), name)
        return dataclasses.replace(self, stage=dataclasses.replace(self.stage, file=file))

    def written(self, sha256: str, data: dict[str, str], **facts: Any) -> "Draft":
        """Return the draft with the checksums of a new file, and with other facts in its report."""
        facts |= {"sha256": sha256, "external_data": data, "size_bytes": size_of(self.stage.file, data)}
        return dataclasses.replace(self, report=dataclasses.replace(self.report, **facts))

    def replacing(self, other: "Draft") -> "Draft":
        """Move the files to where those of `other` are."""
        source, target = (os.path.dirname(each.stage.file) for each in (self, other))
        for name in other.report.external_data:
            os.remove(os.path.join(target, name))
        for name in (os.path.basename(self.stage.file), *self.report.external_data):
            os.replace(os.path.join(source, name), os.path.join(target, name))
        return dataclasses.replace(self, stage=other.stage)

    def with_notes(self, more: Notes, result: CheckResult | None = None) -> "Draft":
        """Return the draft with further notes, and with the metrics of a check, in its report."""
        found, metrics = more | self.notes, dict(result.metrics) if result else self.report.metrics
        report = dataclasses.replace(self.report, metrics=metrics, **found.for_report())
        return dataclasses.replace(self, report=report, notes=found)

    def with_settings(self, settings: Mapping[str, Any]) -> "Draft":
        """Return the draft with those of the stored settings that verifying it needs, and which part it is."""
        own = {name: value for name, value in settings.items() if name in _TO_VERIFY}
        own |= {"part": key} if (key := self.suite.interface.target.key) else {}
        return dataclasses.replace(self, report=dataclasses.replace(self.report, settings=own))


def checked(drafts: list[Draft], module: nn.Module, checks: Sequence[Check]) -> list[Draft]:
    """Load the files of one path and run the caller's checks on them. Raises `ExportError` if one fails."""
    if not checks:
        return drafts
    files = []
    with notes.collected() as found, contextlib.ExitStack() as stack:
        for draft in drafts:
            dtype, device = draft.traced.request.settings.file_dtype, torch.device(draft.report.device)
            runtime = stack.enter_context(
                contextlib.closing(load_runtime(draft.stage.path, draft.stage.file, device, dtype))
            )
            files.append(LoadedFile(draft.suite.interface, runtime, dtype, draft.report))
        result = run_checks(checks, module, files)
    if result.failures:
        raise ExportError(
            f"{listing([draft.report.path for draft in drafts])} was not written. {' '.join(result.failures)}"
        )
    return [draft.with_notes(found, result) for draft in drafts]


def run_checks(checks: Sequence[Check], module: nn.Module, files: Sequence[LoadedFile]) -> CheckResult:
    """Return what all of the checks found."""
    with devices.full_precision():
        result = functools.reduce(operator.or_, (check(module, files) for check in checks), CheckResult())
    return result if result.decided else result | CheckResult(result.by_default)
