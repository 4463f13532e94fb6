"""The ways to export one file, as a flat list: each tracer with the guessed dynamic axes, and then without them."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection

import torch

from lightning_forge.common.names import dtype_name, listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics, notes
from lightning_forge.exporter.formats.base import Format
from lightning_forge.exporter.model import precision, ranges
from lightning_forge.exporter.pipeline import publishing
from lightning_forge.exporter.pipeline.drafts import Draft
from lightning_forge.exporter.pipeline.reporting import describe_export, load_runtime
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.tracing.base import Traced, Tracer, TraceRequest
from lightning_forge.exporter.tracing.errors import ValueBranchError
from lightning_forge.exporter.verification.cases import Expectation
from lightning_forge.exporter.verification.enforcement import blame_constraints, select_constraints
from lightning_forge.exporter.verification.run import verify
from lightning_forge.exporter.verification.suite import TestSuite

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Traces:
    """The traces of one export. One may hold a copy of the model, so it is kept only for a `wanted` tracer."""

    settings: ExportSettings
    wanted: Collection[Tracer] = ()
    _kept: dict[object, tuple[Traced, notes.Notes]] = dataclasses.field(default_factory=dict)

    def take(self, tracer: Tracer, suite: TestSuite, device: torch.device) -> Traced:
        """Return a trace."""
        if (kept := self._kept.pop((tracer, suite, device), None)) is None:
            arguments = (suite.reference.module, suite.interface, suite.axes, suite.trace_inputs, self.settings, device)
            with notes.collected() as found:
                wide = _wide_layers(suite, self.settings.file_dtype)
                kept = tracer.trace(TraceRequest(*arguments, writes=bool(suite.reference.writers), wide=wide)), found
        if tracer in self.wanted:
            self._kept[tracer, suite, device] = kept
        notes.add(kept[1])
        return kept[0]


def _wide_layers(suite: TestSuite, dtype: torch.dtype) -> frozenset[str]:
    if dtype not in precision.HALF:
        return frozenset()
    cases = [case.tensors for case in suite.cases if case.expectation is not Expectation.MAY_RAISE]
    if found := ranges.layers_in_need(suite.reference, suite.interface, cases, dtype):
        names = listing(sorted(path or "the model itself" for path in found), 6)
        notes.note(f"These compute in float32, as {dtype_name(dtype)} cannot hold their values: {names}.")
    return found


def export_file(
    file_format: Format,
    stage: publishing.Stage,
    guessed: TestSuite,
    fixed: Callable[[], TestSuite],
    traces: Traces,
    device: torch.device,
) -> Draft:
    """Return the first file that passes, or else the first tracer's. Raises that tracer's error if it wrote none."""
    suites = [lambda: guessed, fixed] if guessed.axes.guessed else [lambda: guessed]
    failures: dict[Tracer, Draft | ExportError] = {}
    for tracer, suite in [(tracer, suite) for tracer in file_format.TRACERS for suite in suites]:
        if isinstance(failures.get(tracer), ValueBranchError):
            continue
        try:
            with notes.collected() as found:
                outcome: Draft | ExportError = _attempt(file_format, stage, tracer, suite(), traces, device)
        except ExportError as error:
            if isinstance(error.__cause__, OSError):
                raise
            _log.debug("An attempt to export failed.", exc_info=True)
            diagnostics.clear_frames(outcome := error)  # which hold a copy of the model
        if isinstance(outcome, Draft) and outcome.report.passed:
            notes.add(found)
            for earlier, failure in failures.items():
                if earlier is not tracer:
                    notes.note(f"{earlier.name} was tried first, and failed: {_reason(failure)}")
            return outcome
        failures[tracer] = outcome
    if isinstance(first := failures[file_format.TRACERS[0]], ExportError):  # whose message is the most useful
        raise first
    return first


def _attempt(
    file_format: Format, stage: publishing.Stage, tracer: Tracer, given: TestSuite, traces: Traces, device: torch.device
) -> Draft:
    """Write and test a file. If shape constraints that it does not check explain a failure, write it with those."""
    required, settings = set[str](), traces.settings
    while True:
        with notes.collected() as found:
            traced = file_format.convert(traces.take(tracer, given, device))
            enforced, suite = select_constraints(given, traced.constraints, required)
            with publishing.writing(stage.path):
                artifact = file_format.write(traced, enforced, stage.file)
            traced = traced.without_program()  # before a runtime needs the memory
            devices.release(device)
            with contextlib.closing(load_runtime(stage.path, stage.file, device, settings.file_dtype)) as runtime:
                verdict = verify(runtime, suite, settings.file_dtype, settings.tolerance, enforced)
            report = describe_export(stage, suite, runtime, verdict, traced, artifact)
        draft = Draft(stage, dataclasses.replace(report, tracer=tracer.name), suite, traced, enforced, verdict)
        if not (more := _missing_constraints(draft) - required):
            notes.add(given.notes | found)
            _note_narrowing(draft)
            return draft
        required |= more


def _reason(failure: Draft | ExportError) -> str:
    """Why an attempt failed, in a few words that name no path of this machine."""
    if isinstance(failure, Draft):
        return failure.report.failures[0]
    return diagnostics.without_folders(diagnostics.without_data(failure))[:200] + "."


def _missing_constraints(draft: Draft) -> set[str]:
    """The texts of the constraints that explain why the file failed or raised, and that it does not check yet."""
    failed = [failure.case for failure in draft.verdict.failures]
    if any(case is None or case.ordinary or case.expectation is Expectation.MUST_RUN for case in failed):
        return set()
    unexplained = [
        case
        for case in (*failed, *draft.verdict.raised)
        if case is not None and not any(constraint.excludes(case.tensors) for constraint in draft.enforced)
    ]
    checkable = [constraint for constraint in draft.traced.constraints if constraint.condition is not None]
    return {constraint.text for constraint in blame_constraints(checkable, unexplained, draft.verdict.passed)}


def _note_narrowing(draft: Draft) -> None:
    """Warn of sizes that only the model accepts. Far below the data, or on a guessed axis, only note it."""
    axes, example = draft.suite.axes, draft.suite.axes.sizes(draft.suite.cases[0].tensors)
    said: dict[bool, str] = {}
    for case in draft.verdict.raised:
        sizes = axes.sizes(case.tensors)
        is_guessed = any(sizes[name] != example[name] for name in axes.guessed)
        is_remote = is_guessed or any(sizes[name] * 8 < example[name] for name in sizes if name != axes.batch)
        for constraint in draft.enforced:
            if case.expectation is not Expectation.MAY_RAISE and constraint.excludes(case.tensors):
                condition = f"it gets {constraint.text}" if " for which " in constraint.text else constraint.text
                said.setdefault(
                    is_remote,
                    f"The file raises unless {condition}, because the model takes another path for other sizes"
                    f"{diagnostics.at(constraint.locations, short=True)}, and a trace holds one path.",
                )
    for is_remote, text in said.items():
        (notes.note if is_remote else notes.warn)(text)
