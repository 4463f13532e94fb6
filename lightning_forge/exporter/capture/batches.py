"""Choosing the few batches that are worth keeping."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor, nn

from lightning_forge.exporter import trees
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.capture.recording import Calls

_ALWAYS_KEPT = 3
_MOST_KEPT = 8
_ITEMS_SEEN = 16  # of a list, which may have one item for each example
_DEPTH_SEEN = 4
_SCALARS = (str, int, float, type(None))
_SEQUENCES = (list, tuple)


@dataclasses.dataclass(eq=False)
class Sample:
    """A batch, and what a step did with it.

    Attributes:
        source: The data loader that it came from. Those that start with "train" are preferred.
        batch: The batch, as the one argument of a call.
        step: Runs the step on a module and a batch.
        calls: The calls that the step made. If there are none, the step is replayed when they are needed.
    """

    source: str
    batch: Call
    step: Callable[[nn.Module, Any], object]
    calls: Calls = dataclasses.field(default_factory=dict)


class BatchFilter:
    """Accepts the first batches of a data loader, and each later one in which an axis varies for the first time."""

    def __init__(self) -> None:
        self._accepted = 0
        self._first: list[Size] = []
        self._varied: set[tuple[int, int]] = set()

    def accepts(self, batch: object) -> bool:
        """Whether to keep `batch`. This runs at every step, so it reads shapes and nothing else."""
        if self._accepted >= _MOST_KEPT:
            return False
        shapes: list[Size] = []
        _collect_shapes(batch, shapes, _DEPTH_SEEN)
        known = len(self._varied)
        if not self._accepted:
            self._first = shapes
        elif shapes != self._first:
            for index, (shape, first) in enumerate(zip(shapes, self._first, strict=False)):
                for axis, (size, first_size) in enumerate(zip(shape, first, strict=False)):
                    if size != first_size:
                        self._varied.add((index, axis))
        accepted = self._accepted < _ALWAYS_KEPT or len(self._varied) > known
        self._accepted += accepted
        return accepted


def _collect_shapes(node: Any, shapes: list[Size], depth: int) -> None:
    if isinstance(node, Tensor):
        if not node.is_nested:
            shapes.append(node.shape)
    elif depth and not isinstance(node, _SCALARS):
        children: Any
        if isinstance(node, _SEQUENCES):
            children = node[:_ITEMS_SEEN]
        else:
            children = (node if type(node) is dict else trees.children(node)).values()
        for child in children:
            _collect_shapes(child, shapes, depth - 1)
