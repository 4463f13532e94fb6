"""The dynamic axes of a model's inputs, and those that the user lists in `dynamic=`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from lightning_forge.common import trees
from lightning_forge.exporter.inputs import synthetic
from lightning_forge.exporter.inputs.synthetic import Slot
from lightning_forge.exporter.model.interface import Interface, Tensors, identifier
from lightning_forge.exporter.settings import NamedAxes

Group = tuple[Slot, ...]


@dataclasses.dataclass(frozen=True)
class DynamicAxes:
    """The axes whose size may change.

    Attributes:
        groups: By name, the axes that always have one size.
        batch: The name of the batch axis, if it is dynamic.
        guessed: The groups that had one size in every example. They are fixed again if the export needs that.
    """

    groups: dict[str, Group]
    batch: str | None
    guessed: tuple[str, ...] = ()

    @functools.cached_property
    def names(self) -> dict[Slot, str]:
        """The name of each dynamic axis."""
        return {slot: name for name, group in self.groups.items() for slot in group}

    def sizes(self, tensors: Tensors) -> dict[str, int]:
        """Return the size of each group in a call."""
        return {name: tensors[group[0][0]].shape[group[0][1]] for name, group in self.groups.items()}


def inputs_named(interface: Interface, name: str) -> list[str]:
    """Return the inputs that a key of `dynamic` stands for: one input, or all of those in one argument."""
    if identifier(name) in interface.names:
        return [identifier(name)]
    inside = {id(tensor) for _, tensor in trees.tensors(interface.arguments.get(name))}
    return [each for each, tensor in interface.tensors.items() if id(tensor) in inside]


def explicit(interface: Interface, calls: Sequence[Tensors], dynamic: NamedAxes) -> DynamicAxes:
    """Make exactly the listed axes dynamic. Unnamed ones of one size move together."""
    example = calls[0]
    listed: dict[Slot, str | None] = {}
    for key, axes in dynamic.items():
        for name, (axis, label) in itertools.product(inputs_named(interface, key), axes.items()):
            rank = example[name].ndim
            if not -rank <= axis < rank:
                raise ValueError(
                    f"`dynamic` frees axis {axis} of `{name}`, whose shape is {tuple(example[name].shape)}."
                )
            listed[name, axis % rank] = label
    groups: dict[str, Group] = {}
    for slot in (slot for slot in slots_of(example) if slot in listed):
        alike = (
            label
            for label, group in groups.items()
            if sizes_seen(calls, group[0]) == sizes_seen(calls, slot) and (group[0][1] == 0) == (slot[1] == 0)
        )
        default = "batch" if slot[1] == 0 and "batch" not in [*groups, *listed.values()] else f"{slot[0]}_dim{slot[1]}"
        label = listed[slot] or next(alike, default)
        groups[label] = (*groups.get(label, ()), slot)
    for label, group in groups.items():
        if len(sizes := {example[name].shape[axis] for name, axis in group}) > 1:
            raise ValueError(f"`dynamic` gives the name {label!r} to axes of different sizes, {sorted(sizes)}.")
    named = [label for label in groups if "batch" in label.lower()]
    return DynamicAxes(
        groups, next(iter(named or [label for label, group in groups.items() if group[0][1] == 0]), None)
    )


def resized(axes: DynamicAxes, tensors: Tensors, sizes: dict[str, int]) -> Iterator[Tensors]:
    """Yield `tensors` with the named groups at other sizes."""
    return synthetic.resized(tensors, {axes.groups[name]: size for name, size in sizes.items()})


def slots_of(tensors: Tensors) -> list[Slot]:
    """Return every axis of every input."""
    return [(name, axis) for name, tensor in tensors.items() for axis in range(tensor.ndim)]


def sizes_seen(calls: Sequence[Tensors], slot: Slot) -> tuple[int, ...]:
    """Return the size of one axis in each call."""
    return tuple(call[slot[0]].shape[slot[1]] for call in calls)
