"""Finding the swaps that change a model's outputs."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch import nn

from lightning_forge.exporter.swaps.apply import Swap, swapped
from lightning_forge.exporter.swaps.registry import Swaps, check_swaps

logger = logging.getLogger(__name__)

_NAMED_PER_KIND = 4


def find_wrong_swaps(
    module: nn.Module, swaps: Swaps | None, run: Callable[[], Any], agree: Callable[[Any, Any], bool]
) -> list[str]:
    """Describe the swaps with which the model raises or gives other outputs, at most four of each kind.

    `module` is unswapped. `run` calls it once, and `agree(expected, actual)` compares two results of that.
    """
    checked = check_swaps(swaps)
    with swapped(module, checked) as made:
        kinds: dict[tuple[str, str], list[Swap]] = {}
        for swap in made:
            kinds.setdefault((swap.original, swap.replacement), []).append(swap)
    if not kinds:
        return []
    expected = run()
    if not agree(expected, run()):
        return []  # the model disagrees with itself, which is no swap's fault

    def is_sound(group: list[Swap]) -> bool:
        with swapped(module, checked, {swap.path for swap in group}.__contains__):
            try:
                actual = run()
            except Exception:
                logger.debug("The model raised with the swaps %s.", list(map(str, group)), exc_info=True)
                return False
            return agree(expected, actual)

    def faulty(group: list[Swap]) -> Iterator[Swap]:
        if is_sound(group):
            return
        found = False
        if middle := len(group) // 2:
            for half in (group[:middle], group[middle:]):
                for swap in faulty(half):
                    found = True
                    yield swap
        if not found:  # one swap, or several small errors that add up
            yield from group

    return [str(swap) for group in kinds.values() for swap in islice(faulty(group), _NAMED_PER_KIND)]
