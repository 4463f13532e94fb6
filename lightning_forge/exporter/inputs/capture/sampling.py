"""Choosing the few batches that are worth keeping."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor, nn

from lightning_forge.common import trees
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture.recording import Calls

_ALWAYS_KEPT = 3
_MOST_KEPT = 8
_CALIBRATION_BATCHES = 16
_CALIBRATION_ELEMENTS = 1 << 26
_ITEMS_SEEN = 16

# Runs a step on a module and a batch.
Step = Callable[[nn.Module, Any], object]


@dataclasses.dataclass(eq=False)
class Sample:
    """A batch, and what a step did with it.

    Attributes:
        source: The step's name and its data loader's index. Those that start with "train" are preferred.
        batch: The batch, as the one argument of a call.
        step: The step that received the batch.
        calls: The calls that the step made. If there are none, the step is replayed when they are needed.
        predict: The module's own `predict_step`, if it has one that may be replayed.
    """

    source: str
    batch: Call
    step: Step
    calls: Calls = dataclasses.field(default_factory=dict)
    predict: Step | None = None

    @property
    def is_training(self) -> bool:
        """Whether the batch is from a training loader."""
        return self.source.startswith("train")


class BatchFilter:
    """Accepts the first batches of a data loader, and each later one in which an axis varies for the first time."""

    def __init__(self, *, calibrates: bool = False) -> None:
        """With `calibrates`, it accepts more for the quantizer: the first 8, then numbers 16, 32, 64 and so on."""
        self._calibrates = calibrates
        self._offered = self._accepted = self._elements = 0
        self._first: list[Size] = []
        self._varied: set[tuple[int, int]] = set()

    def accepts(self, batch: object) -> bool:
        """Whether to keep `batch`. This runs at every step, so it reads shapes and nothing else."""
        self._offered += 1
        if self._accepted >= (_CALIBRATION_BATCHES if self._calibrates else _MOST_KEPT):
            return False
        shapes = _shapes(batch)
        known = len(self._varied)
        if not self._accepted:
            self._first = shapes
        elif shapes != self._first:
            for index, (shape, first) in enumerate(zip(shapes, self._first, strict=False)):
                sizes = enumerate(zip(shape, first, strict=False))
                self._varied.update((index, axis) for axis, (size, first_size) in sizes if size != first_size)
        accepted = self._accepted < _ALWAYS_KEPT or len(self._varied) > known
        if self._calibrates and self._elements < _CALIBRATION_ELEMENTS:
            accepted |= self._offered <= _MOST_KEPT or self._offered.bit_count() == 1
        self._accepted += accepted
        self._elements += accepted * sum(shape.numel() for shape in shapes)
        return accepted


def _shapes(node: Any, depth: int = 4) -> list[Size]:
    """Return the shapes of a batch's tensors. Of a list, which may have an item for each example, the first few do."""
    if isinstance(node, Tensor):
        return [] if node.is_nested else [node.shape]
    if not depth or isinstance(node, str | int | float | None):
        return []
    items = node[:_ITEMS_SEEN] if isinstance(node, list | tuple) else trees.children(node).values()
    return [shape for item in items for shape in _shapes(item, depth - 1)]
