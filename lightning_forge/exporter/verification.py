"""Running a loaded file on a plan's probes, and comparing every output with the model's."""

import dataclasses
import math
import time
from collections.abc import Sequence

import torch

from lightning_forge.common.names import dtype_name
from lightning_forge.exporter import compare, devices, diagnosis
from lightning_forge.exporter.formats import Runtime
from lightning_forge.exporter.interface import Tensors
from lightning_forge.exporter.limits import REFUSAL, Limit
from lightning_forge.exporter.probes import Need, Plan, Probe
from lightning_forge.exporter.report import TensorSpec


@dataclasses.dataclass(frozen=True)
class Failure:
    """A check that the file failed. It is `numerical` if nothing but values differ."""

    text: str
    probe: Probe | None = None
    numerical: bool = False


@dataclasses.dataclass
class Verdict:
    """The result of all checks. A probe is `refused` if the file raised on it, as it may."""

    tolerance: float
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    failures: list[Failure] = dataclasses.field(default_factory=list)
    checks: list[str] = dataclasses.field(default_factory=list)
    passed: list[Probe] = dataclasses.field(default_factory=list)
    refused: list[Probe] = dataclasses.field(default_factory=list)
    outputs: tuple[TensorSpec, ...] = ()
    latency_ms: float | None = None


def tolerance_for(plan: Plan, dtype: torch.dtype, given: float | None) -> float:
    """Return the tolerance that the user gave, or that of the narrowest dtype in the file or the reference."""
    return max(compare.TOLERANCES[dtype], compare.TOLERANCES[plan.eager.accuracy]) if given is None else given


def verify(runtime: Runtime, plan: Plan, dtype: torch.dtype, tolerance: float, limits: Sequence[Limit] = ()) -> Verdict:
    """Run every probe, and one of them again at the end, when any state that the file keeps has built up."""
    verdict, seen = Verdict(tolerance), []
    for label, probe in [*((probe.label, probe) for probe in plan.probes), ("a repeated call", plan.repeated)]:
        try:
            start = time.perf_counter()
            with devices.full_precision():
                actual = runtime.run(plan.interface, probe.tensors, dtype)
            milliseconds = (time.perf_counter() - start) * 1000
        except Exception as error:
            if runtime.device.type == "cuda" and devices.is_unusable(error):
                raise
            declared = REFUSAL in str(error) or any(limit.excludes(probe.tensors) for limit in limits)
            if probe.need is Need.NOTHING or (probe.need is Need.RESULT_WITHIN_LIMITS and declared):
                verdict.refused.append(probe)
            else:
                verdict.failures.append(Failure(f"On {label}, the file raised {diagnosis.summary(error)}.", probe))
            continue
        if probe is plan.repeated:
            verdict.latency_ms = milliseconds
        verdict.checks.append(label)
        if failures := _compare(verdict, label, probe, actual, dtype, plan.eager.dtype):
            verdict.failures += failures
        else:
            verdict.passed.append(probe)
            seen.append((probe, [each.dtype for each in actual.values()]))
    if seen:
        verdict.outputs = _output_specs(plan, verdict.passed, seen[0][1])
    if not verdict.failures:
        verdict.failures += _unchecked(plan, verdict)
    return verdict


def _compare(
    verdict: Verdict, label: str, probe: Probe, actual: Tensors, dtype: torch.dtype, reference: torch.dtype
) -> list[Failure]:
    ours, theirs = list(probe.expected), list(actual)
    if len(ours) != len(theirs) or any(name in ours and ours[index] != name for index, name in enumerate(theirs)):
        return [Failure(f"On {label}, the file returns {theirs}, but the model {ours}.", probe)]
    failures = []
    for (name, want), got in zip(probe.expected.items(), actual.values(), strict=True):
        if want.is_complex() and not got.is_complex():  # ONNX holds a complex number as two real ones
            want = torch.view_as_real(want.resolve_conj())
        allowed = {want.dtype}
        if compare.is_inexact(want) and dtype != reference:
            allowed.add(torch.promote_types(dtype, torch.complex64) if want.is_complex() else dtype)
        if want.shape != got.shape or got.dtype not in allowed:
            found, wanted = (f"{dtype_name(each.dtype)}{list(each.shape)}" for each in (got, want))
            failures.append(Failure(f"On {label}, `{name}` is {found} in the file, but {wanted} in the model.", probe))
            continue
        error = compare.error_of(want, got)
        if want.numel():
            verdict.errors[name] = max(error, verdict.errors.get(name, 0.0))
        if error > verdict.tolerance:
            failures.append(Failure(f"On {label}, `{name}` {_how(want, error, verdict.tolerance)}.", probe, True))
    return failures


def _how(want: torch.Tensor, error: float, tolerance: float) -> str:
    if compare.has_nan({"": want}):
        return "holds NaN in the model itself"
    if math.isinf(error):
        return "holds NaN or infinity in one of the file and the model"
    if not compare.is_inexact(want):
        return f"differs in {error:.2%} of its elements"
    return f"is off by {error:.1e} of its scale (tolerance {tolerance:.0e})"


def _unchecked(plan: Plan, verdict: Verdict) -> list[Failure]:
    """A file fails if no value was compared, or if its limits leave a free axis with one size."""
    if not verdict.errors:
        return [Failure("Every output was empty on every check, so nothing was compared. Give `check_inputs`.")]
    failures = []
    for name in plan.axes.groups:
        sizes = {plan.axes.sizes(probe.tensors)[name] for probe in verdict.passed}
        others = [probe for probe in verdict.refused if plan.axes.sizes(probe.tensors)[name] not in (1, *sizes)]
        if len(sizes) == 1 and others:
            text = f"The file takes no other size than {min(sizes)} on the axis `{name}`, but the model does."
            failures.append(Failure(text, others[0]))
    return failures


def _output_specs(plan: Plan, probes: list[Probe], dtypes: list[torch.dtype]) -> tuple[TensorSpec, ...]:
    """Name each output axis that moved after the input axis that it followed."""
    followed = {tuple(plan.axes.sizes(probe.tensors)[name] for probe in probes): name for name in plan.axes.groups}
    specs = []
    for (name, first), dtype in zip(probes[0].expected.items(), dtypes, strict=True):
        shapes = [probe.expected.get(name, first).shape for probe in probes]
        histories = [
            tuple(shape[axis] if len(shape) == first.ndim else 1 for shape in shapes) for axis in range(first.ndim)
        ]
        sizes = (
            history[0] if len(set(history)) == 1 else followed.get(history, f"{name}_dim{axis}")
            for axis, history in enumerate(histories)
        )
        specs.append(TensorSpec(name, dtype_name(dtype), tuple(sizes)))
    return tuple(specs)


def input_specs(plan: Plan, dtype: torch.dtype) -> tuple[TensorSpec, ...]:
    """Describe the file's inputs."""
    return tuple(
        TensorSpec(
            name,
            dtype_name(dtype if tensor.is_floating_point() else tensor.dtype),
            tuple(plan.axes.names.get((name, axis), size) for axis, size in enumerate(tensor.shape)),
        )
        for name, tensor in plan.probes[0].tensors.items()
    )
