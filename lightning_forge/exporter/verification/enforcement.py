"""Deciding which of a trace's shape constraints the exported model has to check.

A trace follows one side of each branch on a size. A branch in the model's own code is enforced, unless the file is
tested at every size on its other side. Most conditions come from torch's own choice between equivalent kernels. For
those the file is tested on sizes that break them, and checks only the ones that turn out to matter.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics, notes
from lightning_forge.exporter.tracing.constraints import ShapeConstraint, Sizes
from lightning_forge.exporter.verification.cases import Expectation, TestCase
from lightning_forge.exporter.verification.suite import MAX_CASE_BYTES, TestSuite

# A branch whose other side has no more sizes than this is tested on all of them.
MOST_SIZES_TESTED = 8
_SIZES = (*range(1, 65), 100, 128, 257)


def select_constraints(
    suite: TestSuite, constraints: Sequence[ShapeConstraint], required: Collection[str]
) -> tuple[list[ShapeConstraint], TestSuite]:
    """Return the constraints to enforce, and the suite with further cases that test the file outside the others.

    A constraint is enforced if its text is in `required`, or if no test can show that it is safe to drop.
    """
    cases, made, selected = list(suite.cases), dict[str, bool](), []
    # A case that runs out of memory is not made, which leaves its constraint enforced.
    maker = dataclasses.replace(suite.maker, reference=dataclasses.replace(suite.reference, skips_if_full=True))

    def outside(constraint: ShapeConstraint) -> set[Expectation]:
        return {case.expectation for case in cases if constraint.excludes(case.tensors)}

    def add_case(sizes: Sizes) -> bool:
        label = " and ".join(f"{name} {size}" for name, size in sizes.items())
        if label not in made and all(case.label != label for case in cases):
            with notes.collected():  # the model may well raise outside its own limits
                case = maker.resized(label, sizes) if _is_affordable(suite, sizes) else None
            made[label] = case is not None
            cases.extend(filter(None, [case]))
        return made.get(label, True)

    def is_safe_to_drop(constraint: ShapeConstraint) -> bool:
        is_served = Expectation.MUST_RUN in outside(constraint)
        if constraint.text in required or (constraint.is_branch and constraint.is_unbounded and not is_served):
            return False
        for sizes in constraint.nearest:
            add_case(sizes)
        if not constraint.is_branch or not outside(constraint):
            return bool(outside(constraint))
        excluded = list(itertools.islice(_excluded(suite, constraint), None if is_served else MOST_SIZES_TESTED + 1))
        is_few = len(excluded) <= MOST_SIZES_TESTED and not constraint.is_unbounded
        is_few &= len({name for sizes in excluded for name in sizes}) == 1
        tested = [sizes for sizes in excluded if (is_few or is_served) and add_case(sizes)]
        if is_few and tested == excluded:
            return True
        if is_served:  # enforcing it would refuse a real batch
            notes.note(
                f"The file takes one side of the branch{diagnostics.at(constraint.locations, short=True)} for all "
                "sizes. Real batches take both, so it was tested on those of the other side up to 64, as far as "
                "memory allows."
            )
        return is_served

    if constraints:
        with maker.reference.ready():
            selected = [constraint for constraint in constraints if not is_safe_to_drop(constraint)]
    for constraint in selected:
        if constraint.condition is None and constraint.is_branch and constraint.nearest:
            raise ExportError(
                f"{suite.interface.target} was traced for inputs with {constraint}, which a file cannot check. "
                "Remove that branch, or fix the axis with `dynamic=`."
            )
    enforced = [constraint for constraint in selected if constraint.condition is not None]
    return enforced, dataclasses.replace(suite, cases=tuple(cases))


def _excluded(suite: TestSuite, constraint: ShapeConstraint) -> Iterator[Sizes]:
    """Yield the sizes that break a constraint, moving one axis at a time."""
    names = [name for sizes in constraint.nearest for name in sizes] or suite.axes.groups
    for name, size in itertools.product(dict.fromkeys(names), _SIZES):
        if _is_affordable(suite, {name: size}) and constraint.excludes(suite.maker.shaped({name: size})):
            yield {name: size}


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
