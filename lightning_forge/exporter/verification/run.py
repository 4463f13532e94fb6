"""Running a loaded file on a test suite, and comparing every output with the model's."""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_forge.common.names import dtype_name, listing
from lightning_forge.exporter import compare, devices, diagnostics, notes
from lightning_forge.exporter.inputs import edge_values
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.runtimes.base import Runtime
from lightning_forge.exporter.runtimes.child import CrashError
from lightning_forge.exporter.swaps import tf32_layers
from lightning_forge.exporter.tracing.constraints import REFUSAL, ShapeConstraint
from lightning_forge.exporter.verification.alternatives import Alternatives
from lightning_forge.exporter.verification.cases import Expectation, TestCase
from lightning_forge.exporter.verification.latency import median_latency
from lightning_forge.exporter.verification.suite import TestSuite

# Edge values are there to find a wrong operator, and an approximated one is least exact on them.
_EDGE_TOLERANCE_FACTOR = 10

NOTHING_COMPARED = "Every output was empty on every check, so nothing was compared. Give `check_inputs`."

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Failure:
    """A check that the file failed. `error` is None unless nothing but values differ."""

    text: str
    case: TestCase | None = None
    error: float | None = None


@dataclasses.dataclass
class Verdict:
    """The result of a test suite.

    Attributes:
        errors: The largest error of each output.
        checks: The labels of the cases that were compared.
        passed: The ordinary cases that matched.
        raised: The ordinary cases on which the file raised, as it may.
        compared: The ordinary cases that gave outputs of the right shapes, each with their dtypes.
    """

    tolerance: float
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    failures: list[Failure] = dataclasses.field(default_factory=list)
    checks: list[str] = dataclasses.field(default_factory=list)
    passed: list[TestCase] = dataclasses.field(default_factory=list)
    raised: list[TestCase] = dataclasses.field(default_factory=list)
    compared: dict[TestCase, list[torch.dtype]] = dataclasses.field(default_factory=dict)
    latency_ms: float | None = None


def verify(
    runtime: Runtime,
    suite: TestSuite,
    dtype: torch.dtype,
    tolerance: float | None,
    constraints: Sequence[ShapeConstraint] = (),
) -> Verdict:
    """Run every case, and one of them again at the end, when any state that the file keeps has built up.

    Args:
        dtype: That of the file's float inputs.
        tolerance: The user's. The default is that of the narrowest dtype in the file or the reference.
        constraints: Those that the file enforces.
    """
    default = max(compare.TOLERANCES[dtype], compare.TOLERANCES[suite.reference.accuracy])
    if suite.reference.device.type == "cuda" and tolerance is None and (layers := tf32_layers(suite.reference.module)):
        default = max(default, compare.TF32_TOLERANCE)
        notes.note(f"The tolerance is that of TF32, in which these layers always multiply: {listing(layers, 3)}.")
    comparison = _Comparison(suite, dtype, default if tolerance is None else tolerance, strict=tolerance is not None)
    verdict = Verdict(comparison.tolerance)
    again = dataclasses.replace(suite.repeated, label="a repeated call")
    for case in (*suite.cases, *suite.edge_cases, again):
        if case.ordinary is not None and (verdict.failures or case.ordinary not in verdict.passed):
            continue
        run = functools.partial(runtime.run, suite.interface, case.tensors, dtype)
        try:
            with devices.full_precision():
                actual, verdict.latency_ms = (
                    median_latency(run, lambda: runtime.seconds) if case is again else (run(), None)
                )
        except Exception as error:
            _log.debug("The file raised on %s.", case.label, exc_info=True)
            text = f"On {case.label}, the file raised {diagnostics.summary(error)}."
            if _may_raise(case, error, constraints):
                verdict.raised += [case] * (case.ordinary is None)
                continue
            if runtime.device.type == "cuda" and REFUSAL not in str(error) and _blames_gpu(runtime, case, error):
                raise devices.DeviceError(f"{runtime.provider} failed. {text}") from error
            verdict.failures.append(Failure(text, None if isinstance(error, CrashError) else case))
            if isinstance(error, CrashError):
                break
            continue
        verdict.checks.append(case.label)
        failures = comparison.mismatched_outputs(case, actual)
        if not failures and case.ordinary is None:
            verdict.compared[case] = [output.dtype for output in actual.values()]
        errors = dict(verdict.errors)
        failures = failures or comparison.mismatched_values(case, actual, verdict)
        if failures and case.ordinary and _is_by_chance(suite, case, failures):
            notes.warn(f"{failures[0].text} The model ranks equal values there, so the file was kept.")
            verdict.errors, failures = errors, []
        verdict.failures += failures
        if not failures and case.ordinary is None:
            verdict.passed.append(case)
    if not verdict.failures:
        verdict.failures += _unchecked(suite, verdict)
    return verdict


def _is_by_chance(suite: TestSuite, case: TestCase, failures: list[Failure]) -> bool:
    """A blank image gives a detector equal scores everywhere, and rounding then decides which boxes it keeps."""
    return all(failure.error != math.inf for failure in failures) and Alternatives(suite, case).ranks_equal_values()


def _blames_gpu(runtime: Runtime, case: TestCase, error: Exception) -> bool:
    """ONNX Runtime's CUDA provider may lack a kernel or a library. If the file is at fault, it fails on the CPU too."""
    return devices.is_unusable(error) or ("CUDA" in runtime.provider and case.expectation is Expectation.MUST_RUN)


def _may_raise(case: TestCase, error: Exception, constraints: Sequence[ShapeConstraint]) -> bool:
    if devices.is_out_of_memory(error) or isinstance(error, CrashError):
        return False
    declared = REFUSAL in str(error) or any(constraint.excludes(case.tensors) for constraint in constraints)
    return case.expectation is Expectation.MAY_RAISE or (declared and case.expectation is not Expectation.MUST_RUN)


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """Compares a file's outputs with a case's. `strict` says that the user chose the tolerance."""

    suite: TestSuite
    dtype: torch.dtype
    tolerance: float
    strict: bool

    def mismatched_outputs(self, case: TestCase, actual: Tensors) -> list[Failure]:
        """Compare names, shapes and dtypes."""
        ours, theirs = list(case.expected), list(actual)
        misplaced = any(name in case.expected and name != own for own, name in zip(ours, theirs, strict=False))
        if len(ours) != len(theirs) or misplaced:
            return [Failure(f"On {case.label}, the file returns {theirs}, but the model {ours}.", case)]
        failures = []
        for (name, want), got in zip(case.expected.items(), actual.values(), strict=True):
            want = _like(want, got)
            allowed = {want.dtype}
            if compare.is_inexact(want) and self.dtype != self.suite.reference.dtype:
                allowed.add(torch.promote_types(self.dtype, torch.complex64) if want.is_complex() else self.dtype)
            if want.shape != got.shape or got.dtype not in allowed:
                found, wanted = (f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in (got, want))
                text = f"On {case.label}, `{name}` is {found} in the file, but {wanted} in the model."
                failures.append(Failure(text, case))
        return failures

    def mismatched_values(self, case: TestCase, actual: Tensors, verdict: Verdict) -> list[Failure]:
        """Compare values, and record the errors in `verdict`."""
        failures, alternatives = [], Alternatives(self.suite, case)
        for (name, want), got in zip(case.expected.items(), actual.values(), strict=True):
            tolerance = self.tolerance * (1 if case.ordinary is None else _EDGE_TOLERANCE_FACTOR)
            error_of = functools.partial(self._error, case, name)
            error = error_of(want, got)
            if error > tolerance and (found := alternatives.judge(name, got, tolerance, error_of, strict=self.strict)):
                error, tolerance = found
                if case.ordinary is None:
                    verdict.tolerance = max(verdict.tolerance, tolerance)
            text = f"On {case.label}, `{name}` {_describe(case, want, error, tolerance)}."
            if error > tolerance and case.label == edge_values.PADDED_ROW and math.isfinite(error):
                notes.warn(f"{text} Attention to nothing has no one right value, so the file was kept.")
                continue
            if error > tolerance:
                failures.append(Failure(text, case, error))
            elif case.ordinary is None and compare.has_nan({name: want}):
                notes.note(f"`{name}` holds NaN in the model, and in the same places in the file.")
            if want.numel() and (case.ordinary is None or error > tolerance):
                verdict.errors[name] = max(error, verdict.errors.get(name, 0.0))
        return failures

    def _error(self, case: TestCase, name: str, want: Tensor, got: Tensor) -> float:
        want, scale = _like(want, got), None
        if want.shape != got.shape:
            return math.inf
        if case.ordinary is not None and compare.is_inexact(want):
            undefined = ~want.isfinite()  # the model overflows or divides by zero there
            want, got = want.masked_fill(undefined, 0), got.masked_fill(undefined, 0)
            scale = max(compare.scale_of(want), compare.scale_of(case.ordinary.expected.get(name, want)))
        elif compare.has_nan({name: want}) and not want.isnan().all() and self._has_finite_weights:
            want, got = compare.without_shared_nan(want, got)
        return compare.error_of(want, got, scale)

    @functools.cached_property
    def _has_finite_weights(self) -> bool:
        return all(weight.isfinite().all() for weight in self.suite.interface.target.owner.parameters())


def _like(want: Tensor, got: Tensor) -> Tensor:
    """ONNX holds a complex number as two real ones."""
    return torch.view_as_real(want.resolve_conj()) if want.is_complex() and not got.is_complex() else want


def _describe(case: TestCase, want: Tensor, error: float, tolerance: float) -> str:
    if math.isinf(error):
        in_model = case.ordinary is None and compare.has_nan({"": want})
        return "holds NaN in the model itself" if in_model else "holds NaN or infinity in one of the file and the model"
    if not compare.is_inexact(want):
        return f"differs in {error:.2%} of its elements"
    return f"is off by {error:.1e} of its scale (tolerance {tolerance:.0e})"


def _unchecked(suite: TestSuite, verdict: Verdict) -> list[Failure]:
    """A file fails if no value was compared, or if its constraints leave a dynamic axis with one size."""
    if not verdict.errors:
        return [Failure(NOTHING_COMPARED)]
    passed = [suite.axes.sizes(case.tensors) for case in verdict.passed]
    raised = {case: suite.axes.sizes(case.tensors) for case in verdict.raised}
    failures = []
    for name in suite.axes.groups:
        sizes = {seen[name] for seen in passed}
        if len(sizes) == 1 and (others := [case for case, seen in raised.items() if seen[name] not in (1, *sizes)]):
            text = (
                f"Dynamic axis `{name}` was specialized to {min(sizes)} during export; the model accepts other sizes."
            )
            failures.append(Failure(text, others[0]))
    return failures
