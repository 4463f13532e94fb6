"""How well a quantized model agrees with the float one on real batches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_forge.exporter import compare
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.runtimes.base import Runtime
from lightning_forge.exporter.verification.cases import Expectation
from lightning_forge.exporter.verification.run import Failure, Verdict
from lightning_forge.exporter.verification.suite import TestSuite

# An error of this share of an output's spread is a correlation of about 0.99 with the float output.
FLOAT_LIMIT = 0.15
INTEGER_LIMIT = 0.05


def disagreement(expected: Sequence[Tensors], actual: Sequence[Tensors]) -> dict[str, float]:
    """Return each output's error over all batches.

    For floats it is the root mean square error divided by the standard deviation of the expected values. For integers
    it is the share that differs. A batch in which the shapes differ, as a detector's may, is infinitely wrong.
    """
    errors = {}
    for name in expected[0]:
        pairs = [(want[name], got.get(name, want[name][None])) for want, got in zip(expected, actual, strict=True)]
        if any(want.shape != got.shape for want, got in pairs):
            errors[name] = math.inf
        else:
            errors[name] = _error(*(torch.cat([part.flatten() for part in side]) for side in zip(*pairs, strict=True)))
    return errors


def verify_quantized(runtime: Runtime, suite: TestSuite, tolerance: float | None) -> Verdict:
    """Compare an existing int8 file with the model on the cases that must run, which hold the real batches."""
    cases = [case for case in suite.cases if case.expectation is Expectation.MUST_RUN]
    results = [runtime.run(suite.interface, case.tensors, torch.float32) for case in cases]
    verdict = Verdict(FLOAT_LIMIT if tolerance is None else tolerance, checks=[case.label for case in cases])
    verdict.errors = disagreement([case.expected for case in cases], results)
    verdict.compared = {
        case: [output.dtype for output in got.values()] for case, got in zip(cases, results, strict=True)
    }
    verdict.failures = [Failure(text) for text in misses(verdict.errors, cases[0].expected, tolerance)]
    return verdict


def misses(errors: dict[str, float], outputs: Tensors, tolerance: float | None = None) -> list[str]:
    """Describe each error that is above `tolerance`, or by default above the limit for its kind of output."""
    limits = {name: FLOAT_LIMIT if compare.is_inexact(output) else INTEGER_LIMIT for name, output in outputs.items()}
    limits = limits if tolerance is None else dict.fromkeys(limits, tolerance)
    return [
        f"On real batches, `{name}` is off by {error:.1%}, and the limit is {limits[name]:.1%}."
        for name, error in errors.items()
        if not error <= limits[name]
    ]


def _error(want: Tensor, got: Tensor) -> float:
    if not compare.is_inexact(want):
        return compare.error_of(want, got)
    kept = want.isfinite() & (want > -compare.MASK_FILL)
    want, got = want[kept].float(), got[kept].float()
    if not want.numel():
        return 0.0
    spread = want.std(correction=0).item() or want.abs().max().item() or 1.0
    return (want - got).square().mean().sqrt().nan_to_num(math.inf, math.inf).item() / spread
