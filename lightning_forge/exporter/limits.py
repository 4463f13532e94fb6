"""Conditions on the input sizes that a trace took for granted, and which of them a file has to check.

A trace follows one side of each branch on a size. Most such conditions come from torch's own choice between equivalent
kernels; the file is tried on sizes that break them, and checks only those that turn out to matter.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from lightning_forge.exporter import diagnosis
from lightning_forge.exporter.diagnosis import Place
from lightning_forge.exporter.interface import Tensors
from lightning_forge.exporter.probes import Need, Plan

# What a file says when it refuses a size, ahead of the condition.
REFUSAL = "this model was exported for inputs with "

Sizes = dict[str, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Limit:
    """One condition.

    Attributes:
        text: The condition, as the report and the file state it.
        places: The model's lines that led to it.
        excludes: Whether a call's inputs break it.
        firm: Whether it is the model's own branch with no end of sizes on the other side, which no probes can cover.
        nearest: Sizes that just break it.
        condition: What the format needs to check it, or None if it cannot be checked.
    """

    text: str
    places: tuple[Place, ...]
    excludes: Callable[[Tensors], bool]
    firm: bool = False
    nearest: Sequence[Sizes] = ()
    condition: Any = None

    def __str__(self) -> str:
        return f"{self.text}{diagnosis.at(self.places)}"


def to_enforce(plan: Plan, limits: list[Limit], proven: Collection[str]) -> list[Limit]:
    """Add probes beyond the limits, and return those to check: the firm, the untried and the `proven` ones."""

    def needs(limit: Limit) -> set[Need]:
        return {probe.need for probe in plan.probes if limit.excludes(probe.tensors)}

    if untried := [limit for limit in limits if limit.nearest and not needs(limit)]:
        tried: list[Sizes] = []
        with plan.eager.ready():
            for limit in untried:
                for sizes in limit.nearest:
                    if sizes not in tried and not needs(limit) and plan.can_afford(sizes):
                        tried.append(sizes)
                        label = " and ".join(f"{name} {size}" for name, size in sizes.items())
                        plan.add(label, sizes, Need.RESULT_WITHIN_LIMITS)
    return [
        limit
        for limit in limits
        if limit.text in proven or not needs(limit) or (limit.firm and Need.RESULT not in needs(limit))
    ]


def to_blame(limits: list[Limit], failed: Sequence[Tensors], passed: Sequence[Tensors]) -> list[Limit]:
    """Return the limits that explain the failed calls, preferring those that no passed call breaks."""
    blamed: list[Limit] = []
    for tensors in failed:
        broken = [limit for limit in limits if limit.excludes(tensors)]
        blamed += [limit for limit in broken if not any(map(limit.excludes, passed))] or broken
    return list(dict.fromkeys(blamed))
