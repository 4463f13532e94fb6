"""Finding out why a file does not match its model, and what the user can do about it."""

import math

from lightning_forge.exporter import compare, diagnosis, limits, precision
from lightning_forge.exporter.formats import Job
from lightning_forge.exporter.interface import Tensors
from lightning_forge.exporter.probes import Plan, Probe
from lightning_forge.exporter.swaps import find_wrong_swaps
from lightning_forge.exporter.verification import Verdict

_SHOWN = 3


def explain(path: str, plan: Plan, job: Job, verdict: Verdict, found: list[limits.Limit]) -> str:
    """Return the message for a file that failed verification."""
    texts = [failure.text for failure in verdict.failures]
    more = [f"{len(texts) - _SHOWN} more checks failed."] if len(texts) > _SHOWN else []
    listed = "".join(f"\n  {text}" for text in [*texts[:_SHOWN], *more])
    cause = _cause(plan, job, verdict, found)
    return f"{path} was not written, because it does not match {plan.interface.target}:{listed}\n{cause}".rstrip()


def _cause(plan: Plan, job: Job, verdict: Verdict, found: list[limits.Limit]) -> str:
    failed = [failure.probe for failure in verdict.failures if failure.probe is not None]
    if not failed:
        return ""
    if compare.has_nan(failed[0].expected):
        return "No file can be verified against NaN. Check the weights, and that the example is a valid input."
    if job.swaps and (wrong := _wrong_swaps(plan, job, failed[0], verdict.tolerance)):
        return f"These swaps change the model's result: {'; '.join(wrong)}. Correct them with `swaps=`."
    traced = plan.axes.sizes(plan.traced)
    if verdict.passed and all(plan.axes.sizes(probe.tensors) != traced for probe in failed):
        if blamed := limits.to_blame(
            found, [each.tensors for each in failed], [each.tensors for each in verdict.passed]
        ):
            return f"The trace holds only for inputs with {max(blamed, key=lambda each: each.firm)}. {job.size_advice}"
        if job.frozen:
            return f"A size may have become a constant{diagnosis.at(job.frozen)}. {job.size_advice}"
    worst = max(verdict.errors.values(), default=0.0)
    if job.settings.file_dtype in precision.HALF and all(failure.numerical for failure in verdict.failures):
        looser = f", or accept the error with `tolerance={2 * worst:.0e}`" if math.isfinite(worst) else ""
        return f"The model may need more range or precision than {job.settings.file_dtype}. Leave `dtype` out{looser}."
    if all(failure.numerical for failure in verdict.failures) and worst < 100 * verdict.tolerance:
        return f"A model that amplifies rounding errors can cause this. If yours does, set `tolerance={2 * worst:.0e}`."
    return (
        "The model may compute something outside PyTorch, or the exporter may translate an operator wrongly. "
        "Export parts with `submodules=` to find which, and replace it with `swaps=`, or try another format."
    )


def _wrong_swaps(plan: Plan, job: Job, probe: Probe, tolerance: float) -> list[str]:
    def agree(expected: Tensors, actual: Tensors) -> bool:
        return compare.agree(expected, list(actual.values()), tolerance)

    with plan.eager.ready():
        return find_wrong_swaps(
            plan.eager.module, job.settings.swaps, lambda: plan.eager.run(plan.interface, probe.tensors), agree
        )
