"""Planning the checks: the inputs on which a file is compared with the model, and the model's outputs on them."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable

import torch
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import axes as free_axes
from lightning_forge.exporter import compare, invent, precision, repeatability, state
from lightning_forge.exporter.axes import Axes, Group
from lightning_forge.exporter.eager import Eager
from lightning_forge.exporter.examples import ExampleError, Examples
from lightning_forge.exporter.interface import Interface, Tensors
from lightning_forge.exporter.settings import NamedAxes

# A real batch is cut to as many rows as keep its inputs and outputs within this.
_MAX_CALL_BYTES = 128 << 20
# A model with more weights than this is run on as few rows as make each check.
_HEAVY_WEIGHTS = 1 << 23
_FEW_ROWS = 4


class Need(enum.Enum):
    """What a file owes a probe. It may never give a wrong result."""

    RESULT = enum.auto()
    RESULT_WITHIN_LIMITS = enum.auto()  # it may refuse the sizes by a limit that it declares
    NOTHING = enum.auto()  # it may raise


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """One check: inputs, and the model's outputs on them."""

    label: str
    tensors: Tensors
    expected: Tensors
    need: Need


class Plan:
    """The free axes and the probes of one target. Build it, and add probes, inside `eager.ready()`.

    Attributes:
        traced: The inputs to trace with, in which no free axis has size 1.
        repeated: The probe that is run twice, and timed.
        notes: For the report.
        warnings: Notes that the user should not miss.
    """

    def __init__(self, eager: Eager, examples: Examples, dynamic: str | NamedAxes, more: Group = ()) -> None:
        self.eager, self.interface = eager, examples.interface
        self.notes: list[str] = []
        self.warnings: list[str] = []
        if eager.accuracy in precision.HALF:
            self.notes.append(f"The model did not run in float32, so the reference is in {eager.accuracy}.")
        self._generator = torch.Generator().manual_seed(0)
        tables = [each.num_embeddings for each in eager.module.modules() if isinstance(each, nn.Embedding)]
        self._vocabulary = tables[0] if tables else None
        self._is_heavy = sum(each.numel() for each in self.interface.target.owner.parameters()) > _HEAVY_WEIGHTS
        self._other_batch: dict[Group, Probe] = {}
        self.probes = [self._example()]
        self.probes += [self._checked(f"check_inputs[{number}]", each) for number, each in enumerate(examples.checks)]
        real = [examples.tensors_of(each) for each in examples.real]
        self.axes = self._choose_axes(examples, real, dynamic, more)
        self.probes[0] = self._affordable(self.probes[0])
        self._add_real(examples)
        self._add_invented()
        self._require_other_sizes(explicit=not isinstance(dynamic, str))
        self.traced = self._to_trace()
        self.eager_latency_ms = repeatability.check(eager, self.interface, self.repeated, self.probes)

    def add(self, label: str, sizes: dict[str, int], need: Need) -> bool:
        """Add a probe with the named axes at `sizes` and with other values, if the model accepts such inputs."""
        for shaped in free_axes.resized(self.axes, self.probes[0].tensors, self._few_rows | sizes):
            fresh = invent.refreshed(shaped, self._generator, self._vocabulary)
            if self._add_first(label, itertools.islice(fresh, 1), need):
                return True
            if self.eager.attempt(self.interface, shaped) is not None and self._add_first(label, fresh, need):
                return True
        return False

    def can_afford(self, sizes: dict[str, int]) -> bool:
        """Whether a probe with the named axes at `sizes` would cost no more than a few of the others."""
        now = self.axes.sizes(self.repeated.tensors)
        growth = math.prod(max(size / max(now[name], 1), 1) for name, size in sizes.items())
        tensors = (*self.repeated.tensors.values(), *self.repeated.expected.values())
        small = growth * sum(each.nbytes for each in tensors) <= _MAX_CALL_BYTES
        return growth <= 4 or (
            small and all(size <= (64 if name == self.axes.batch else 4097) for name, size in sizes.items())
        )

    def _add_first(self, label: str, candidates: Iterable[Tensors], need: Need) -> bool:
        for tensors in candidates:
            expected = self.eager.attempt(self.interface, tensors)
            if expected is not None and not compare.has_nan(expected):
                self.probes.append(Probe(label, tensors, expected, need))
                return True
        return False

    def _example(self) -> Probe:
        left_out: list[str] = []
        tensors = invent.without_garbage(self.interface.tensors, self._generator, strict=False)
        probe = self._checked("the example", tensors, left_out)
        if compare.has_nan(probe.expected):  # as normalizing an example of zeros gives
            probe = self._checked("the example", invent.without_garbage(tensors, self._generator, strict=True))
        if any(tensor is not self.interface.tensors[name] for name, tensor in probe.tensors.items()):
            self.notes.append("The example's values are placeholders, so random ones were used instead.")
        if left_out:
            self.notes.append(f"Left out of the outputs, being no plain tensors: {', '.join(left_out[:5])}.")
        return probe

    def _checked(self, label: str, tensors: Tensors, left_out: list[str] | None = None) -> Probe:
        try:
            with state.scratch(self.eager.module):
                return Probe(label, tensors, self.eager.call(self.interface, tensors, left_out)[0], Need.RESULT)
        except ExportError:
            raise
        except Exception as error:
            raise ExampleError(self.interface.target, label, error) from error

    def _choose_axes(self, examples: Examples, real: list[Tensors], dynamic: str | NamedAxes, more: Group) -> Axes:
        calls = [*(probe.tensors for probe in self.probes), *real]
        if not isinstance(dynamic, str):
            return free_axes.explicit(self.interface, calls, dynamic)
        batch, rowwise = self._find_batch(calls, 0)
        sequences = any(each.ndim > 1 + each.is_floating_point() for each in calls[0].values())
        time_major = any(getattr(each, "batch_first", True) is False for each in self.eager.module.modules())
        if sequences and (time_major or not rowwise):
            second, second_rowwise = self._find_batch(calls, 1)
            if second and second_rowwise:
                batch, more = (batch, more + second) if rowwise else (second, more)
        found = free_axes.automatic(calls, examples.varied, batch, more, self._moves_alone)
        if batch is None and not any(axis == 0 for _, axis in found.names):
            self.warnings.append(
                f"{self.interface.target} runs at no other batch size than the example's, so the file's is fixed. "
                "Pass `dynamic=False` if that is intended."
            )
        return found

    def _moves_alone(self, part: Group) -> bool:
        tensors = self.probes[0].tensors
        size = tensors[part[0][0]].shape[part[0][1]]
        return all(
            self.eager.attempt(self.interface, next(invent.resized(tensors, {part: other}))) is not None
            for other in (size + 1, max(size - 1, 1))
        )

    def _find_batch(self, calls: list[Tensors], axis: int) -> tuple[Group | None, bool]:
        """Find the axes that go with `axis`, and whether the model treats their rows one by one."""
        example, rowwise = self.probes[0], False

        def accepts(group: Group, size: int) -> bool:
            nonlocal rowwise
            old = example.tensors[group[0][0]].shape[group[0][1]]
            for tensors in invent.resized(example.tensors, {group: size}):
                if outputs := self.eager.attempt(self.interface, tensors):
                    break
            else:
                return False
            if not compare.has_nan(outputs):
                self._other_batch[group] = Probe(f"batch {size}", tensors, outputs, Need.RESULT_WITHIN_LIMITS)
            rowwise = any(
                compare.agree({name: whole.index_select(along, invent.picked(old, size))}, [outputs[name]], 1e-3)
                for name, whole in example.expected.items()
                for along in range(whole.ndim)
                if whole.shape[along] == old and name in outputs
            )
            return True

        return free_axes.find_batch(calls, axis, accepts), rowwise

    def _affordable(self, probe: Probe) -> Probe:
        """Cut a call that would fill the memory down to fewer rows."""
        size = sum(each.nbytes for each in (*probe.tensors.values(), *probe.expected.values()))
        if self.axes.batch is None or size <= _MAX_CALL_BYTES:
            return probe
        rows = self.axes.sizes(probe.tensors)[self.axes.batch]
        fewer = max(2, rows * _MAX_CALL_BYTES // size)
        for tensors in free_axes.resized(self.axes, probe.tensors, {self.axes.batch: fewer}) if fewer < rows else ():
            if expected := self.eager.attempt(self.interface, tensors):
                return dataclasses.replace(probe, tensors=tensors, expected=expected)
        return probe

    def _add_real(self, examples: Examples) -> None:
        free = self.axes.names
        for number, call in enumerate(examples.real, 1):
            tensors = examples.tensors_of(call)
            fits = all(
                (name, axis) in free or size == self.probes[0].tensors[name].shape[axis]
                for name, tensor in tensors.items()
                for axis, size in enumerate(tensor.shape)
            )
            if not fits:
                continue
            if examples.captured:
                _refuse_varying_constants(self.eager, self.interface, call, tensors)
            label, batch = f"real batch {number}", self.axes.batch
            if self._is_heavy and batch and self.axes.sizes(tensors)[batch] > _FEW_ROWS:
                fewer = free_axes.resized(self.axes, tensors, {batch: _FEW_ROWS})
                if self._add_first(f"{_FEW_ROWS} rows of {label}", fewer, Need.RESULT):
                    continue
            if (expected := self.eager.attempt(self.interface, tensors)) is not None:
                self.probes.append(self._affordable(Probe(label, tensors, expected, Need.RESULT)))

    def _add_invented(self) -> None:
        sizes, batch = self.axes.sizes(self.probes[0].tensors), self.axes.batch
        self._few_rows = {batch: 2} if batch and sizes[batch] > 2 else {}
        if not (added := self.add("other values", {}, Need.RESULT_WITHIN_LIMITS)) and self._few_rows:
            self._few_rows = {}
            added = self.add("other values", {}, Need.RESULT_WITHIN_LIMITS)
        self.repeated = self.probes[-1] if added else self.probes[0]
        for name, size in sizes.items():
            if name == batch and self._is_heavy:  # it is traced on its fewest rows, so any second size is larger
                self.probes += filter(None, [self._other_batch.get(self.axes.groups[name])])
                seen = {self.axes.sizes(probe.tensors)[name] for probe in self.probes} - {1}
                most = max(seen, default=2)
                ladders = [[most + 1, 2 * most]] if len(seen) < 2 else []
            elif name == batch:
                ladders = [[size + 3, 2 * size] if size < 16 else [size + 1, size + 2, size + 8]]
            else:  # odd sizes first, then those that patches and strides divide
                steps = (3, size, 32, 16, 8, 1)
                ladders = [
                    [size + step for step in steps],
                    [size // 2 | 1, size // 2, *(size - step for step in steps)],
                ]
            for ladder in ladders:
                others = [other for other in dict.fromkeys(ladder) if 1 < other != size]
                any(self.add(f"{name} {other}", {name: other}, Need.RESULT_WITHIN_LIMITS) for other in others)
            if size != 1:
                added = self.add(f"{name} 1", {name: 1}, Need.RESULT if name == batch else Need.NOTHING)
                if added and name == batch and self._is_heavy:
                    self.repeated = self.probes[-1]
        if (negated := invent.negated(self.repeated.tensors)) is not None:
            self._add_first("negated values", [negated], Need.RESULT_WITHIN_LIMITS)

    def _require_other_sizes(self, *, explicit: bool) -> None:
        """Move together the axes that cannot move alone, and refuse a listed axis that the model fixes."""
        sizes = self.axes.sizes(self.probes[0].tensors)

        def stuck() -> list[str]:
            seen = [self.axes.sizes(probe.tensors) for probe in self.probes]
            return [name for name in sizes if all(each[name] == sizes[name] for each in seen)]

        if len(names := stuck()) > 1:
            moves = [{name: sizes[name] * 2 for name in names}, {name: sizes[name] + 3 for name in names}]
            any(self.add(f"larger {' and '.join(names)}", move, Need.RESULT_WITHIN_LIMITS) for move in moves)
        for name in stuck():
            listed = ", ".join(f"axis {axis} of `{owner}`" for owner, axis in self.axes.groups[name])
            if explicit:
                raise ExportError(
                    f"`dynamic` frees {listed}, but {self.interface.target} ran at no other size than {sizes[name]}. "
                    "Free the axes that must match it too, give `check_inputs` of another size, or leave it fixed."
                )
            self.notes.append(f"No check had another size than {sizes[name]} on {listed}.")

    def _to_trace(self) -> Tensors:
        """A tracer takes an axis of size 1 for one that broadcasts, and two axes of one size for the same axis."""

        def flaws(probe: Probe) -> tuple[bool, bool]:
            sizes = list(self.axes.sizes(probe.tensors).values())
            return min(sizes, default=2) < 2, len(set(sizes)) < len(sizes)

        def rows(probe: Probe) -> int:
            return self.axes.sizes(probe.tensors)[self.axes.batch] if self.axes.batch and self._is_heavy else 0

        if all(any(flaws(probe)) for probe in self.probes):
            sizes: dict[str, int] = {}
            for name, size in self.axes.sizes(self.probes[0].tensors).items():
                sizes[name] = next(each for each in itertools.count(max(size, 2)) if each not in sizes.values())
            self.add("distinct sizes above 1", sizes, Need.RESULT_WITHIN_LIMITS)
        return min(self.probes, key=lambda probe: (flaws(probe), rows(probe))).tensors


def _refuse_varying_constants(eager: Eager, traced: Interface, call: Interface, tensors: Tensors) -> None:
    """A Python number is a constant in the file, which is wrong if it differs between batches and matters."""
    ours, theirs = traced.constants(), call.constants()
    names = [name for name in ours if repr(theirs.get(name, ours[name])) != repr(ours[name])]
    if not names or call.names != traced.names or (own := eager.attempt(call, call.tensors)) is None:
        return
    expected = eager.attempt(traced, tensors)
    if expected is None or not compare.agree(own, list(expected.values()), compare.TOLERANCES[eager.accuracy]):
        raise ExportError(
            f"The argument `{names[0]}` of {traced.target} changes between batches and changes the result, but it is "
            "no tensor, so the file would hold one value of it for ever. Pass it as a tensor, or give `inputs=` with "
            "the value to keep."
        )
