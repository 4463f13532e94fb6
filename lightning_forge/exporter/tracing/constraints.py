"""Conditions on the input sizes that a trace took for granted."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from lightning_forge.exporter import diagnostics
from lightning_forge.exporter.diagnostics import SourceLocation
from lightning_forge.exporter.model.interface import Tensors

# What a file says when it refuses a size, ahead of the condition.
REFUSAL = "this model was exported for inputs with "

Sizes = dict[str, int]


@dataclasses.dataclass(frozen=True, eq=False)
class ShapeConstraint:
    """One condition.

    Attributes:
        text: The condition, as the report and the file state it.
        locations: The model's lines that led to it.
        excludes: Whether a call's inputs break it.
        is_branch: Whether it comes from the model's own Python code.
        is_unbounded: Whether it is known to exclude more sizes than could be tested.
        nearest: Sizes that just break it.
        condition: What the format needs to check it, or None if it cannot be checked.
    """

    text: str
    locations: tuple[SourceLocation, ...]
    excludes: Callable[[Tensors], bool]
    is_branch: bool = False
    is_unbounded: bool = False
    nearest: Sequence[Sizes] = ()
    condition: Any = None

    def __str__(self) -> str:
        return f"{self.text}{diagnostics.at(self.locations)}"
