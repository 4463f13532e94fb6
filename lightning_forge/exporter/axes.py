"""Deciding which axes of the inputs are free, and which of them move together."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from lightning_forge.exporter import invent, trees
from lightning_forge.exporter.interface import Interface, Tensors, identifier
from lightning_forge.exporter.invent import Slot
from lightning_forge.exporter.settings import NamedAxes

Group = tuple[Slot, ...]

_MAX_GUESSES = 16


@dataclasses.dataclass(frozen=True)
class Axes:
    """The free axes.

    Attributes:
        groups: By name, the axes that always have one size.
        batch: The name of the batch axis, if it is free.
    """

    groups: dict[str, Group]
    batch: str | None

    @property
    def names(self) -> dict[Slot, str]:
        """The name of each free axis."""
        return {slot: name for name, group in self.groups.items() for slot in group}

    def sizes(self, tensors: Tensors) -> dict[str, int]:
        """Return the size of each group in a call."""
        return {name: tensors[group[0][0]].shape[group[0][1]] for name, group in self.groups.items()}


def find_batch(calls: Sequence[Tensors], axis: int, accepts: Callable[[Group, int], bool]) -> Group | None:
    """Return the axes that must change size together with `axis` of a leading input, or None if none can.

    `accepts(group, size)` says whether the model runs with the group at that size.
    """
    example = calls[0]
    leading = [_history(calls, (name, axis)) for name, tensor in example.items() if tensor.ndim > axis]
    for history, _ in collections.Counter(leading).most_common(3):
        old = history[0]
        for size in dict.fromkeys([3 if old > 3 else old + 1, 2 if old > 2 else 4, 2 * old if old <= 16 else 16]):
            for group in itertools.islice(_guesses(calls, history, axis), _MAX_GUESSES):
                if size != old and accepts(group, size):
                    return group
    return None


def automatic(
    calls: Sequence[Tensors],
    varied: Collection[Slot],
    batch: Group | None,
    more: Group = (),
    moves_alone: Callable[[Group], bool] = lambda part: False,
) -> Axes:
    """Free the batch axis, the axes `more`, and every axis that differs among `calls` or is in `varied`.

    Axes that always had one size keep it, unless `moves_alone` says that the model takes them apart.
    """
    moving = [
        slot
        for slot in _slots(calls[0])
        if slot not in (batch or ()) and (slot in varied or slot in more or len(set(_history(calls, slot))) > 1)
    ]
    others = [part for group in _grouped(calls, moving) for part in _split(calls[0], group, moves_alone)]
    firsts = [group[0] for group in others]
    counts = collections.Counter(name for name, _ in moving)
    names = [f"{name}_length" if counts[name] == 1 else f"{name}_dim{axis}" for name, axis in firsts]
    names = ["length"] if len(others) == 1 else names
    groups = ({"batch": batch} if batch else {}) | dict(zip(names, others, strict=True))
    return Axes(groups, "batch" if batch else None)


def inputs_named(interface: Interface, name: str) -> list[str]:
    """Return the inputs that a key of `dynamic` stands for: one input, or all of those in one argument."""
    if identifier(name) in interface.names:
        return [identifier(name)]
    inside = {id(tensor) for _, tensor in trees.tensors(interface.arguments.get(name))}
    return [each for each, tensor in interface.tensors.items() if id(tensor) in inside]


def explicit(interface: Interface, calls: Sequence[Tensors], dynamic: NamedAxes) -> Axes:
    """Free exactly the axes that the user listed. Unnamed ones of one size move together."""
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
    for slot in (slot for slot in _slots(example) if slot in listed):
        alike = (
            label
            for label, group in groups.items()
            if _history(calls, group[0]) == _history(calls, slot) and (group[0][1] == 0) == (slot[1] == 0)
        )
        default = "batch" if slot[1] == 0 and "batch" not in [*groups, *listed.values()] else f"{slot[0]}_dim{slot[1]}"
        label = listed[slot] or next(alike, default)
        groups[label] = (*groups.get(label, ()), slot)
    for label, group in groups.items():
        if len(sizes := {example[name].shape[axis] for name, axis in group}) > 1:
            raise ValueError(f"`dynamic` gives the name {label!r} to axes of different sizes, {sorted(sizes)}.")
    named = [label for label in groups if "batch" in label.lower()]
    return Axes(groups, next(iter(named or [label for label, group in groups.items() if group[0][1] == 0]), None))


def resized(axes: Axes, tensors: Tensors, sizes: dict[str, int]) -> Iterator[Tensors]:
    """Yield `tensors` with the named groups at other sizes."""
    return invent.resized(tensors, {axes.groups[name]: size for name, size in sizes.items()})


def _slots(tensors: Tensors) -> list[Slot]:
    return [(name, axis) for name, tensor in tensors.items() for axis in range(tensor.ndim)]


def _history(calls: Sequence[Tensors], slot: Slot) -> tuple[int, ...]:
    return tuple(call[slot[0]].shape[slot[1]] for call in calls)


def _grouped(calls: Sequence[Tensors], slots: list[Slot]) -> list[Group]:
    groups = collections.defaultdict(list)
    for slot in slots:
        groups[_history(calls, slot)].append(slot)
    return [tuple(group) for group in groups.values()]


def _split(example: Tensors, group: Group, moves_alone: Callable[[Group], bool]) -> list[Group]:
    """Take off the last inputs that can move alone, as a target can beside its source. A mask stays with its input."""

    def family(slot: Slot) -> str:
        return slot[0].partition("_")[0]

    data = [slot for slot in group if not invent.is_mask(slot[0], example[slot[0]])]
    for slot in data[:0:-1]:
        kin = tuple(each for each in group if family(each) == family(slot))
        for part in dict.fromkeys([kin, (slot,)]):
            if data[0] not in part and moves_alone(part):
                return [*_split(example, tuple(each for each in group if each not in part), moves_alone), part]
    return [group]


def _guesses(calls: Sequence[Tensors], history: tuple[int, ...], axis: int) -> Iterator[Group]:
    """Ways to take the batch axis of each input, among its axes of the right size, the most usual first."""
    options: list[list[Group]] = []
    for name, tensor in calls[0].items():
        slots = [(name, each) for each in range(tensor.ndim) if _history(calls, (name, each)) == history]
        slots.sort(key=lambda slot: slot[1] != axis)
        singles: list[Group] = [(slot,) for slot in slots]
        usual = singles[:1] if slots and slots[0][1] <= 1 else []
        options.append(list(dict.fromkeys([*usual, (), *singles, tuple(slots)])))
    doubtful = [index for index, each in enumerate(options) if len(each) > 1][::-1]  # the first input is the surest
    for changes in range(len(options) + 1):
        for changed in itertools.combinations(doubtful, changes):
            picks = [each[1:] if index in changed else each[:1] for index, each in enumerate(options)]
            for parts in itertools.product(*picks):
                group = tuple(slot for part in parts for slot in part)
                if any(slot[1] == axis for slot in group):
                    yield group
