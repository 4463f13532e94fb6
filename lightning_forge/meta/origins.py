"""The states that a recording's random streams start from, so that one rank can take over another's."""

import itertools
from collections.abc import Iterable

from torch import Tensor

from lightning_forge.errors import MaterializeError
from lightning_forge.meta.graph import Call, Version, lineage
from lightning_forge.meta.streams import Origin, Position

_CHEAP = 1 << 24  # elements


def of(versions: Iterable[Version]) -> list[Origin]:
    """The origins that the values of `versions` depend on, oldest first."""
    draws = [(node.serial, node.start) for node in lineage(versions) if isinstance(node, Call) and node.start]
    return list(dict.fromkeys(start.origin for _, start in sorted(draws, key=lambda draw: draw[0])))


def export(origins: list[Origin]) -> list[Tensor]:
    """The state of each origin."""
    return [origin.state for origin in origins]


def assign(origins: list[Origin], states: list[Tensor]) -> None:
    """Make the origins start from other states."""
    if len(origins) != len(states):
        raise MaterializeError(
            "The ranks have recorded different models. Call `seed_everything` with one seed before building the model."
        )
    for origin, state in zip(origins, states, strict=True):
        origin.restart(state)


def is_cheap(position: Position) -> bool:
    """Whether little has to be drawn to learn the generator's state at `position`."""
    sizes = (output.geometry.numel for call in position.unknown_draws() for output in call.outputs)
    return all(total <= _CHEAP for total in itertools.accumulate(sizes))
