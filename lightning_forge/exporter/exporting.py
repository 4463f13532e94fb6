"""The course of an export: plan the checks, write each file aside, verify it, and publish them all."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnosis, evidence, formats, limits, publishing, reference
from lightning_forge.exporter.calls import Observed
from lightning_forge.exporter.eager import Eager
from lightning_forge.exporter.examples import gather
from lightning_forge.exporter.explaining import explain
from lightning_forge.exporter.formats import Job
from lightning_forge.exporter.paths import format_of, output_paths, path_for
from lightning_forge.exporter.probes import Need, Plan
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.verification import Verdict, tolerance_for, verify


@dataclasses.dataclass(frozen=True)
class Draft:
    """A file that has been written aside and checked. `problem` says why it may not be published."""

    report: ExportReport
    problem: str | None
    numerical: bool


def export_all(
    module: nn.Module,
    paths: Sequence[str],
    settings: ExportSettings,
    *,
    inputs: Any = None,
    observed: Mapping[str, Observed] | None = None,
    run_device: torch.device | None = None,
) -> list[ExportReport]:
    """Write and verify a file for each path and submodule. If any fails, raise `ExportError` and publish none.

    `observed` holds real calls by submodule ("" for the whole model), and `run_device` is where the run computed.
    """
    with contextlib.ExitStack() as stack:
        stages = {path: stack.enter_context(publishing.staged(path)) for path in output_paths(paths, settings)}
        files = {path: stage.file for path, stage in stages.items()}
        reports = []
        for draft in stack.enter_context(drafts(module, paths, files, settings, inputs, observed, run_device)):
            if draft.problem is not None:
                raise ExportError(draft.problem)
            reports.append(draft.report)
        publishing.publish([(stages[report.path], report) for report in reports])
    return reports


@contextlib.contextmanager
def drafts(
    module: nn.Module,
    paths: Sequence[str],
    files: Mapping[str, str],
    settings: ExportSettings,
    inputs: Any,
    observed: Mapping[str, Observed] | None,
    run_device: torch.device | None,
) -> Iterator[Iterator[Draft]]:
    """Give the drafts one by one, each written to the local file that `files` has for its path."""
    for path in paths:
        formats.load(format_of(path))
    wanted = devices.Wanted.choose(settings.device, module, run_device)
    with reference.opened(module, settings) as (plain, targets):
        reference.require_data(targets)

        def planned(eager: Eager) -> list[Plan]:
            gathered = gather(eager, targets, settings, inputs, observed or {})
            return [Plan(eager, examples, settings.dynamic) for examples in gathered]

        homes = reference.homes_of(plain, wanted, run_device)
        plans = reference.first_that_runs(plain, settings.file_dtype, homes, planned)
        for message in (message for plan in plans for message in plan.warnings):
            diagnosis.warn(message)
        named = [(path_for(path, plan.interface.target.key), plan) for path in paths for plan in plans]
        yield (_draft(plan, path, files[path], settings, wanted) for path, plan in named)


def _draft(plan: Plan, path: str, file: str, settings: ExportSettings, wanted: devices.Wanted) -> Draft:
    attempt = _Attempt(plan, path, file, settings, wanted)
    attempt.run()
    while attempt.tighten():
        attempt.run()
    for message in attempt.warnings():
        diagnosis.warn(message)
    return attempt.draft()


class _Attempt:
    """One file, which is written again when verification shows that it has to check more limits."""

    def __init__(self, plan: Plan, path: str, file: str, settings: ExportSettings, wanted: devices.Wanted) -> None:
        self.plan, self.path, self.file, self.settings, self.wanted = plan, path, file, settings, wanted
        self.format = formats.load(format_of(path))
        self.job = Job(plan.eager.module, plan.interface, plan.axes, plan.traced, settings, wanted.device)
        self.found: list[limits.Limit] = []
        self.enforced: list[limits.Limit] = []
        self.proven: set[str] = set()
        self.fallback: list[str] = []
        self.written: formats.Written | None = None

    def run(self) -> None:
        """Write and verify the file, on the CPU if the GPU turns out to be unusable."""
        self.written = None
        _, note = self.wanted.run(self._write_and_verify)
        if note is not None:
            self.fallback.append(note)
            self.wanted = devices.Wanted(devices.CPU, required=False)

    def _write_and_verify(self, device: torch.device) -> None:
        if device != self.job.device and self.format.TIED_TO_DEVICE:
            self.written = None
        self.job.device = device
        if self.written is None:
            with publishing.writing(self.path):
                self.written = self.format.write(self.job, self.file, self._choose)
        devices.release(self.job.device)
        dtype = self.settings.file_dtype
        runtime = formats.opened(self.path, self.file, self.job.device, dtype)
        tolerance = tolerance_for(self.plan, dtype, self.settings.tolerance)
        self.verdict: Verdict = verify(runtime, self.plan, dtype, tolerance, self.enforced)
        self.report = evidence.report_of(self.path, self.plan, dtype, runtime, self.verdict)

    def _choose(self, found: list[limits.Limit]) -> list[limits.Limit]:
        chosen = limits.to_enforce(self.plan, found, self.proven)
        if unwritable := [limit for limit in chosen if limit.condition is None and limit.firm]:
            raise ExportError(
                f"{self.plan.interface.target} was traced for inputs with {unwritable[0]}, which a file cannot "
                "check. Remove that branch, or fix the axis with `dynamic=`."
            )
        self.found, self.enforced = found, [limit for limit in chosen if limit.condition is not None]
        return self.enforced

    def tighten(self) -> bool:
        """Take on the limits that explain what went wrong, and return whether there are any."""
        failed = [failure.probe for failure in self.verdict.failures]
        if any(probe is None or probe.need is Need.RESULT for probe in failed):
            return False
        unexplained = [
            probe.tensors
            for probe in (*failed, *self.verdict.refused)
            if probe is not None and not any(limit.excludes(probe.tensors) for limit in self.enforced)
        ]
        checkable = [limit for limit in self.found if limit.condition is not None and limit.text not in self.proven]
        blamed = limits.to_blame(checkable, unexplained, [probe.tensors for probe in self.verdict.passed])
        self.proven.update(limit.text for limit in blamed)
        return bool(blamed)

    def warnings(self) -> list[str]:
        """What the user should not miss about a file that passed: a fallback, and sizes that only the model takes."""
        refused = [probe.tensors for probe in self.verdict.refused if probe.need is not Need.NOTHING]
        narrowing = [limit for limit in self.enforced if any(map(limit.excludes, refused))]
        if self.verdict.failures or not narrowing:
            return self.fallback
        return [
            *self.fallback,
            f"{self.path} raises unless {narrowing[0].text}, because the model takes another path for other sizes"
            f"{diagnosis.at(narrowing[0].places)}, and a trace holds one path.",
        ]

    def draft(self) -> Draft:
        assert self.written is not None
        unchecked = f"The file leaves out the assertions on values at {', '.join(sorted(self.job.skipped))}."
        report = dataclasses.replace(
            self.report,
            opset=self.written.opset,
            limits=self.written.limits,
            swaps=self.job.swaps,
            size_bytes=evidence.size_of(self.file, self.written.data),
            sha256=self.written.sha256 or evidence.checksum(self.file),
            external_data=dict(self.written.data),
            notes=(*self.fallback, *self.report.notes, *([unchecked] if self.job.skipped else [])),
        )
        if report.passed:
            return Draft(report, None, False)
        problem = explain(self.path, self.plan, self.job, self.verdict, self.found)
        return Draft(report, problem, all(failure.numerical for failure in self.verdict.failures))
