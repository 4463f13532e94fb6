"""What is tried next when a file does not come out right: more constraints, the CPU, fixed lengths, another tracer."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence

import torch

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.formats.base import Format
from lightning_forge.exporter.pipeline.drafts import Draft
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.tracing.base import Traced, Tracer, TraceRequest
from lightning_forge.exporter.verification.cases import Expectation
from lightning_forge.exporter.verification.enforcement import blame_constraints
from lightning_forge.exporter.verification.suite import TestSuite

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One way to export a graph. `required` has the texts of the constraints that earlier attempts showed to matter."""

    tracer: Tracer
    suite: TestSuite
    device: torch.device
    required: frozenset[str]


class TraceCache:
    """Keeps a trace only until the last format that needs it has taken it, because it may hold a copy of the model."""

    def __init__(self, settings: ExportSettings, tracers_by_path: Sequence[Sequence[Tracer]]) -> None:
        self._settings = settings
        self._users = collections.Counter(tracers[0] for tracers in tracers_by_path)
        self._kept: dict[tuple[Tracer, int, torch.device], tuple[Traced, int]] = {}

    def take(self, attempt: Attempt) -> Traced:
        """Return the trace for an attempt."""
        suite, key = attempt.suite, (attempt.tracer, id(attempt.suite), attempt.device)
        if key in self._kept:
            traced, users = self._kept.pop(key)
        else:
            module = suite.reference.module
            request = TraceRequest(module, suite.interface, suite.axes, suite.trace_inputs, self._settings, key[2])
            traced, users = attempt.tracer.trace(request), self._users[attempt.tracer]
        if users := users - (not attempt.required):  # a retry with more constraints is no new user
            self._kept |= {key: (traced, users)} if users > 0 else {}
        return traced


class Attempts:
    """The attempts at one file, up to the first that passes. Each must end in `record`, or in an error.

    Args:
        fixed_lengths: Given a target's key, returns its suite without the dynamic axes that were only guessed.
    """

    def __init__(
        self,
        file_format: Format,
        suite: TestSuite,
        fixed_lengths: Callable[[str], TestSuite],
        device: devices.DeviceRequest,
    ) -> None:
        self._format, self._suite, self._fixed_lengths, self._device = file_format, suite, fixed_lengths, device
        self._outcome: Draft | Exception = ExportError("Nothing was tried.")
        self._notes: list[str] = []
        self._warnings: list[str] = []

    def __iter__(self) -> Iterator[Attempt]:
        if self._device.device.type != "cpu" and (problem := self._format.device_problem(self._device.device)):
            self._fall_back_to_cpu(devices.DeviceError(problem))
        failures = []
        for tracer in self._format.TRACERS:
            yield from self._attempts_with(tracer, self._suite)
            if not self._has_passed and self._suite.axes.guessed:
                _log.debug("%s failed with guessed dynamic axes: %s", tracer.name, self._reason)
                yield from self._attempts_with(tracer, self._fixed_lengths(self._suite.interface.target.key))
            if self._has_passed:
                return
            failures.append(self._outcome)
            self._notes.append(f"{tracer.name} was tried first, and failed: {self._reason}")
        self._outcome, self._notes = failures[0], []  # the first tracer's message is the most useful

    def record(self, draft: Draft) -> None:
        """End the present attempt with a file, which may have failed its checks."""
        self._outcome = draft

    @contextlib.contextmanager
    def recording_errors(self) -> Iterator[None]:
        """End the present attempt with any error that another attempt may avoid."""
        try:
            yield
        except Exception as error:
            is_ours = isinstance(error, ExportError) and not isinstance(error.__cause__, OSError)
            if not is_ours and not self._is_gpu_fault(error):
                raise
            _log.debug("An attempt to export failed.", exc_info=True)
            diagnostics.clear_frames(error)  # which hold a copy of the model
            self._outcome = error

    def result(self) -> Draft:
        """Return the file that passed, or else the first tracer's. Raises that tracer's error if it wrote none."""
        if isinstance(draft := self._outcome, Exception):
            raise draft
        narrowing, narrowing_notes = _narrowing(draft)
        warnings = (*self._warnings, *draft.suite.warnings, *draft.verdict.warnings, *narrowing)
        notes = tuple(dict.fromkeys([*warnings, *draft.report.notes, *narrowing_notes, *self._notes]))
        return dataclasses.replace(draft, report=dataclasses.replace(draft.report, notes=notes), warnings=warnings)

    def _attempts_with(self, tracer: Tracer, suite: TestSuite) -> Iterator[Attempt]:
        required = frozenset[str]()
        while True:
            yield Attempt(tracer, suite, self._device.device, required)
            if isinstance(self._outcome, Draft):
                report = dataclasses.replace(self._outcome.report, tracer=tracer.name)
                self._outcome = dataclasses.replace(self._outcome, report=report)
                if not (more := _missing_constraints(self._outcome) - required):
                    return
                required |= more
            elif self._is_gpu_fault(self._outcome):
                self._fall_back_to_cpu(self._outcome)
            else:
                return

    @property
    def _has_passed(self) -> bool:
        return isinstance(self._outcome, Draft) and self._outcome.report.passed

    @property
    def _reason(self) -> str:
        """Why the last attempt failed, in a few words that name no path of this machine."""
        if isinstance(self._outcome, Draft):
            return diagnostics.without_folders(self._outcome.report.failures[0])
        return diagnostics.without_folders(diagnostics.summary(self._outcome))[:200] + "."

    def _is_gpu_fault(self, error: Exception) -> bool:
        return self._device.device.type != "cpu" and devices.is_unusable(error)

    def _fall_back_to_cpu(self, error: Exception) -> None:
        self._warnings.append(self._device.fall_back(error))
        self._device = devices.DeviceRequest(devices.CPU, required=False)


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


def _narrowing(draft: Draft) -> tuple[list[str], list[str]]:
    """A warning if the file raises for sizes that the model accepts. On a guessed axis, that is only worth a note."""
    axes, example = draft.suite.axes, draft.suite.axes.sizes(draft.suite.cases[0].tensors)
    warnings, notes = list[str](), list[str]()
    for case in draft.verdict.raised if draft.report.passed else ():
        is_guessed = any(axes.sizes(case.tensors)[name] != example[name] for name in axes.guessed)
        for constraint in draft.enforced if case.expectation is not Expectation.MAY_RAISE else ():
            if constraint.excludes(case.tensors):
                (notes if is_guessed else warnings).append(
                    f"The file raises unless {constraint.text}, because the model takes another path for other sizes"
                    f"{diagnostics.at(constraint.locations, short=True)}, and a trace holds one path."
                )
    return warnings[:1], notes[:1]
