"""Deciding which of a trace's shape constraints the exported model has to check.

A trace follows one side of each branch on a size. Most such conditions come from torch's own choice between equivalent
kernels, so the file is tested on sizes that break them, and checks only those that turn out to matter.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence

from lightning_forge.errors import ExportError
from lightning_forge.exporter.tracing.constraints import ShapeConstraint, Sizes
from lightning_forge.exporter.verification.cases import Expectation, TestCase
from lightning_forge.exporter.verification.suite import MAX_CASE_BYTES, TestSuite


def select_constraints(
    suite: TestSuite, constraints: Sequence[ShapeConstraint], required: Collection[str]
) -> tuple[list[ShapeConstraint], TestSuite]:
    """Return the constraints to enforce, and the suite with further cases that test the file outside the others.

    A constraint is enforced if its text is in `required`, or if no test can show that it is safe to drop.
    """
    cases = list(suite.cases)

    def outside(constraint: ShapeConstraint) -> set[Expectation]:
        return {case.expectation for case in cases if constraint.excludes(case.tensors)}

    if untested := [constraint for constraint in constraints if constraint.nearest and not outside(constraint)]:
        # A case that runs out of memory is not made, which leaves its constraint enforced.
        maker = dataclasses.replace(suite.maker, reference=dataclasses.replace(suite.reference, skipped=[]))
        tried: list[Sizes] = []
        with maker.reference.ready():
            for constraint in untested:
                for sizes in constraint.nearest:
                    if sizes not in tried and not outside(constraint) and _is_affordable(suite, sizes):
                        tried.append(sizes)
                        label = " and ".join(f"{name} {size}" for name, size in sizes.items())
                        cases += filter(None, [maker.resized(label, sizes)])
    selected = [
        constraint
        for constraint in constraints
        if constraint.text in required
        or not outside(constraint)
        or (constraint.always_enforce and Expectation.MUST_RUN not in outside(constraint))
    ]
    for constraint in selected:
        if constraint.condition is None and constraint.always_enforce:
            raise ExportError(
                f"{suite.interface.target} was traced for inputs with {constraint}, which a file cannot check. "
                "Remove that branch, or fix the axis with `dynamic=`."
            )
    enforced = [constraint for constraint in selected if constraint.condition is not None]
    return enforced, dataclasses.replace(suite, cases=tuple(cases))


def blame_constraints(
    constraints: Sequence[ShapeConstraint], failed: Sequence[TestCase], passed: Sequence[TestCase]
) -> list[ShapeConstraint]:
    """Return the constraints that explain the failed cases, preferring those that no passed case breaks."""
    blamed: list[ShapeConstraint] = []
    for case in failed:
        broken = [constraint for constraint in constraints if constraint.excludes(case.tensors)]
        needed = [constraint for constraint in broken if not any(constraint.excludes(ok.tensors) for ok in passed)]
        blamed += needed or broken
    return list(dict.fromkeys(blamed))


def _is_affordable(suite: TestSuite, sizes: Sizes) -> bool:
    """Whether a case with the named axes at `sizes` would cost no more than a few of the others."""
    now = suite.axes.sizes(suite.repeated.tensors)
    growth = math.prod(max(size / max(now[name], 1), 1) for name, size in sizes.items())
    modest = all(size <= (64 if name == suite.axes.batch else 4097) for name, size in sizes.items())
    return growth <= 4 or (modest and growth * suite.repeated.nbytes <= MAX_CASE_BYTES)
