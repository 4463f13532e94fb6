"""`dynamic="auto"`: finding the dynamic axes from the examples, and by running the model at other sizes."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from torch import Tensor

from lightning_forge.exporter import compare
from lightning_forge.exporter.inputs import synthetic
from lightning_forge.exporter.inputs.axes import DynamicAxes, Group, explicit, sizes_seen, slots_of
from lightning_forge.exporter.inputs.synthetic import Slot
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.settings import NamedAxes

# Each guess costs a run of the model, so their number must not grow with the number of inputs.
_MAX_GUESSES = 16
_MAX_FIXED_SIZES = 6
_MAX_SPLIT = 6
_SHORTEST_WAVEFORM = 32


@dataclasses.dataclass(frozen=True)
class InferredAxes:
    """The dynamic axes, and what else was learnt on the way.

    Attributes:
        flexible: The axes that stay fixed, although the model runs at other sizes on them.
        other_batch: Inputs and outputs at another batch size, which can serve as a test case.
    """

    axes: DynamicAxes
    flexible: Group = ()
    other_batch: tuple[Tensors, Tensors] | None = None


@dataclasses.dataclass(frozen=True)
class AxisInference:
    """Runs a model on resized copies of its example. Use it inside `reference.ready()`.

    Attributes:
        calls: The example, and after it every other known call.
        outputs: The model's outputs on the example, or None if its weights are fake.
    """

    reference: ReferenceModel
    interface: Interface
    calls: Sequence[Tensors]
    outputs: Tensors | None

    def infer(self, varied: Collection[Slot], *, guess_lengths: bool) -> InferredAxes:
        """Make dynamic the batch axis, the axes that differ among the calls, and the axes `varied`.

        With `guess_lengths`, so is a sequence length that is the same in every call, if the model accepts another.
        """
        example = self.calls[0]
        batch, rowwise, other_batch = self._find_batch(0)
        sequences = any(tensor.ndim > 1 + tensor.is_floating_point() for tensor in example.values())
        time_major = any(getattr(layer, "batch_first", True) is False for layer in self.reference.module.modules())
        if sequences and (time_major or not rowwise) and self.outputs is not None:
            second, second_rowwise, second_batch = self._find_batch(1)
            if second_rowwise and rowwise:
                varied = [*varied, *second]
            elif second_rowwise:
                batch, other_batch = second, second_batch
        others = [slot for slot in slots_of(example) if slot not in batch]
        moving = [slot for slot in others if slot in varied or len(set(sizes_seen(self.calls, slot))) > 1]
        lengths, flexible = self._try_fixed(sorted(set(others) - set(moving), key=others.index), batch, moving)
        if not guess_lengths:
            lengths, flexible = [], [*lengths, *flexible]
        groups = [part for group in _grouped(self.calls, moving) for part in _split(example, group, self._moves_alone)]
        groups += [
            part for group in _grouped(self.calls, lengths) for part in _split(example, group, self._moves_alone)
        ]
        named = _named(groups, guessed=lengths)
        guessed = tuple(name for name, group in named.items() if group[0] in lengths)
        axes = DynamicAxes(({"batch": batch} if batch else {}) | named, "batch" if batch else None, guessed)
        return InferredAxes(axes, tuple(flexible), other_batch)

    def listed(self, dynamic: NamedAxes) -> DynamicAxes:
        """Make exactly the listed axes dynamic. Two unnamed ones of one input are tied only if the model needs that."""
        axes, groups = explicit(self.interface, self.calls, dynamic), dict[str, Group]()
        named = {label for labels in dynamic.values() for label in labels.values()}
        for label, group in axes.groups.items():
            is_square = label not in named and len(dict(group)) < len(group)
            groups[label], *others = _split(self.calls[0], group, self._moves_alone) if is_square else [group]
            groups |= {f"{part[0][0]}_dim{part[0][1]}": part for part in others}
        return dataclasses.replace(axes, groups=groups)

    def _find_batch(self, axis: int) -> tuple[Group, bool, tuple[Tensors, Tensors] | None]:
        """Find the axes that change size with `axis` of a leading input, and whether rows are computed one by one."""
        example = self.calls[0]
        leading = [sizes_seen(self.calls, (name, axis)) for name, tensor in example.items() if tensor.ndim > axis]
        for history, _ in collections.Counter(leading).most_common(3):
            old = history[0]
            for size in dict.fromkeys([3 if old > 3 else old + 1, 2 if old > 2 else 4, 2 * old if old <= 16 else 16]):
                for group in itertools.islice(_guesses(self.calls, history, axis), _MAX_GUESSES):
                    for tensors in synthetic.resized(example, {group: size}) if size != old else ():
                        if outputs := self.reference.attempt(self.interface, tensors):
                            return group, self._is_rowwise(outputs, old, size), (tensors, outputs)
        return (), False, None

    def _is_rowwise(self, resized: Tensors, old: int, size: int) -> bool:
        return any(
            compare.agree({name: whole.index_select(axis, synthetic.picked(old, size))}, [resized[name]], 1e-3)
            for name, whole in (self.outputs or {}).items()
            for axis in range(whole.ndim)
            if whole.shape[axis] == old and name in resized
        )

    def _try_fixed(self, fixed: list[Slot], batch: Group, moving: list[Slot]) -> tuple[list[Slot], list[Slot]]:
        """Return the sequence lengths and the other axes among `fixed` on which the model accepts another size."""
        example = self.calls[0]
        few_rows = {batch: min(2, sizes_seen(self.calls, batch[0])[0])} if batch else {}
        has_weights = any(True for _ in self.interface.target.owner.parameters())
        lengths: list[Slot] = []
        flexible: list[Slot] = []
        for same_size in _grouped(self.calls, fixed)[:_MAX_FIXED_SIZES] if self.outputs is not None else ():
            size = sizes_seen(self.calls, same_size[0])[0]
            no_features = tuple(slot for slot in same_size if not _is_last_of_floats(example[slot[0]], slot[1]))
            for group in dict.fromkeys(filter(None, [same_size, no_features, same_size[:1]])) if size else ():
                # A smaller size is cheaper, but a model that slices its features would take any larger one.
                smaller = dict.fromkeys([max(size // 2, 2), size - 1, size - 8]) if size > 2 else [3]
                if not any(self._runs(few_rows | {group: other}) for other in smaller if other > 1):
                    continue
                # An axis of size 1 may only broadcast, so it is never made dynamic by a guess.
                taken = {name for name, _ in (*moving, *lengths)}
                is_length = any(_is_sequence(example[name], has_weights) and name not in taken for name, _ in group)
                (lengths if is_length and batch and size > 1 else flexible).extend(group)
                break
        return lengths, flexible

    def _runs(self, sizes: dict[Group, int]) -> bool:
        candidates = synthetic.resized(self.calls[0], sizes)
        return any(self.reference.attempt(self.interface, tensors) is not None for tensors in candidates)

    def _moves_alone(self, part: Group) -> bool:
        size = sizes_seen(self.calls, part[0])[0]
        resized = (next(synthetic.resized(self.calls[0], {part: other})) for other in (size + 1, max(size - 1, 1)))
        return all(self.reference.attempt(self.interface, tensors) is not None for tensors in resized)


def _is_last_of_floats(tensor: Tensor, axis: int) -> bool:
    return tensor.is_floating_point() and tensor.ndim > 2 and axis == tensor.ndim - 1


def _is_sequence(tensor: Tensor, has_weights: bool) -> bool:
    """Token ids, a series of feature vectors, or a waveform. Images are not: their size is usually meant."""
    if not tensor.is_floating_point():
        return tensor.ndim == 2
    return has_weights and (tensor.ndim == 3 or (tensor.ndim == 2 and tensor.shape[1] >= _SHORTEST_WAVEFORM))


def _named(groups: list[Group], guessed: Collection[Slot]) -> dict[str, Group]:
    """Name the groups other than the batch. Guessing more of them does not rename those that the examples showed."""
    seen = [group for group in groups if group[0] not in guessed]
    counts = collections.Counter(name for group in groups for name, _ in group)
    named = {}
    for group in groups:
        name, axis = group[0]
        is_only = [group] in (groups, seen)
        named["length" if is_only else f"{name}_length" if counts[name] == 1 else f"{name}_dim{axis}"] = group
    return named


def _grouped(calls: Sequence[Tensors], slots: list[Slot]) -> list[Group]:
    groups = collections.defaultdict(list)
    for slot in slots:
        groups[sizes_seen(calls, slot)].append(slot)
    return [tuple(group) for group in groups.values()]


def _split(example: Tensors, group: Group, moves_alone: Callable[[Group], bool]) -> list[Group]:
    """Take off the last inputs that can move alone, as a target can beside its source. A mask stays with its input."""

    def family(slot: Slot) -> str:
        return slot[0].partition("_")[0]

    data = [slot for slot in group if not synthetic.is_mask(slot[0], example[slot[0]])]
    for slot in data[:0:-1] if len(data) <= _MAX_SPLIT else ():
        kin = tuple(each for each in group if family(each) == family(slot))
        for part in dict.fromkeys([kin, (slot,)]):
            if data[0] not in part and moves_alone(part):
                return [*_split(example, tuple(each for each in group if each not in part), moves_alone), part]
    return [group]


def _guesses(calls: Sequence[Tensors], history: tuple[int, ...], axis: int) -> Iterator[Group]:
    """Ways to take the batch axis of each input, among its axes of the right size, the most usual first."""
    options: list[list[Group]] = []
    for name, tensor in calls[0].items():
        slots = [(name, each) for each in range(tensor.ndim) if sizes_seen(calls, (name, each)) == history]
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
