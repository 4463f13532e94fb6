"""Finding out why a file does not match its model, and what the user can do about it."""

import logging
import math
from collections.abc import Callable
from typing import Any

from lightning_forge.exporter import compare, diagnostics
from lightning_forge.exporter.model import memory, precision
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.swaps import find_wrong_swaps
from lightning_forge.exporter.tracing.base import Traced, TraceRequest
from lightning_forge.exporter.verification.cases import TestCase
from lightning_forge.exporter.verification.enforcement import blame_constraints
from lightning_forge.exporter.verification.run import Verdict
from lightning_forge.exporter.verification.suite import TestSuite

# Returns the first operator at which a format's runtime departs from PyTorch on some inputs, by more than a tolerance.
FindOperator = Callable[[TraceRequest, Tensors, float], str | None]

_SHOWN = 3
_MAX_SEARCHED_BYTES = 1 << 30  # the search holds the weights several times, and every intermediate result

_log = logging.getLogger(__name__)


def explain(path: str, suite: TestSuite, traced: Traced, verdict: Verdict, find_operator: FindOperator | None) -> str:
    """Return the message for a file that failed verification."""
    texts = [failure.text for failure in verdict.failures]
    more = [f"{len(texts) - _SHOWN} more checks failed."] if len(texts) > _SHOWN else []
    listed = "".join(f"\n  {text}" for text in [*texts[:_SHOWN], *more])
    cause = _cause(suite, traced, verdict, find_operator)
    return f"{path} was not written, because it does not match {suite.interface.target}:{listed}\n{cause}".rstrip()


def _cause(suite: TestSuite, traced: Traced, verdict: Verdict, find_operator: FindOperator | None) -> str:
    failed = [failure.case for failure in verdict.failures if failure.case is not None]
    if not failed:
        return ""
    settings, is_edge = traced.request.settings, failed[0].ordinary is not None
    if not is_edge and compare.has_nan(failed[0].expected) and verdict.failures[0].error == math.inf:
        return "No file can be verified against NaN. Check the weights, and that the example is a valid input."
    if traced.swaps and (wrong := _wrong_swaps(suite, settings.swaps, failed[0], verdict.tolerance)):
        return f"These swaps change the model's result: {'; '.join(wrong)}. Correct them with `swaps=`."
    traced_sizes = suite.axes.sizes(suite.trace_inputs)
    if verdict.passed and not is_edge and all(suite.axes.sizes(case.tensors) != traced_sizes for case in failed):
        if blamed := blame_constraints(traced.constraints, failed, verdict.passed):
            likeliest = max(blamed, key=lambda constraint: constraint.is_branch)
            return f"The trace holds only for inputs with {likeliest}. {traced.size_advice}"
        if traced.frozen:
            return f"A size may have become a constant{diagnostics.at(traced.frozen)}. {traced.size_advice}"
    worst = max(verdict.errors.values(), default=0.0)
    is_numerical = all(failure.error is not None for failure in verdict.failures)
    if is_numerical and settings.file_dtype in precision.HALF:
        looser = f", or accept the error with `tolerance={2 * worst:.0e}`" if math.isfinite(worst) else ""
        return f"The model may need more range or precision than {settings.file_dtype}. Leave `dtype` out{looser}."
    if is_numerical and worst < 100 * verdict.tolerance:
        return f"A model that amplifies rounding errors can cause this. If yours does, set `tolerance={2 * worst:.0e}`."
    if is_numerical and find_operator and (operator := _first_operator(find_operator, traced, failed, verdict)):
        return (
            f"The first operator that differs is {operator}. Write that line another way, replace its layer with "
            "`swaps=`, or export to .pt2."
        )
    return (
        "The model may compute something outside PyTorch, or the exporter may translate an operator wrongly. "
        "Export parts with `submodules=` to find which, and replace it with `swaps=`, or try another format."
    )


def _first_operator(find: FindOperator, traced: Traced, failed: list[TestCase], verdict: Verdict) -> str | None:
    if memory.weight_bytes(traced.request.module) > _MAX_SEARCHED_BYTES:
        return None
    try:
        return find(traced.request, min(failed, key=lambda case: case.nbytes).tensors, 10 * verdict.tolerance)
    except Exception:
        _log.debug("The operator at fault could not be searched for.", exc_info=True)
        return None


def _wrong_swaps(suite: TestSuite, swaps: Any, case: TestCase, tolerance: float) -> list[str]:
    def agree(expected: Tensors, actual: Tensors) -> bool:
        return compare.agree(expected, list(actual.values()), tolerance)

    reference = suite.reference
    with reference.ready() as placed:
        return find_wrong_swaps(placed, swaps, lambda: reference.run(suite.interface, case.tensors), agree)
