"""What a run tells an export: a few of its batches, with the calls that its steps made for them."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture.recording import MethodPath, copied, layers_of
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.notes import Notes

TRAINING, VALIDATION, PREDICTION = "training_step", "validation_step", "predict_step"

# Attributes of a model, by the path of their submodule and their name.
State = dict[tuple[str, str], object]

_FIRST_BATCHES, _MOST_BATCHES = 3, 12
_CALIBRATION_BATCHES, _CALIBRATION_ELEMENTS = 16, 1 << 26
_MOST_METHODS, _MOST_CALLS, _MOST_VALUES = 4, 8, 4
_NO_TENSOR = torch.empty(0)

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Sample:
    """A batch, and what a step did with it.

    Attributes:
        batch: The batch, as the one argument of a call.
        index: Its index, and that of its data loader.
        calls: The first call of a few methods, and each later one that showed something new.
        counts: How often the step itself called each method.
        loaded: The batch before the batch hooks, if there are any.
        hooks: The names of those.
        state: The attributes that were not the same for every batch, as they were when the step began.
    """

    step: str
    batch: Call
    index: tuple[int, int] = (0, 0)
    calls: list[tuple[MethodPath, Call]] = dataclasses.field(default_factory=list)
    counts: collections.Counter[MethodPath] = dataclasses.field(default_factory=collections.Counter)
    loaded: Call | None = None
    hooks: tuple[str, ...] = ()
    state: State = dataclasses.field(default_factory=dict)

    def calls_of(self, where: MethodPath) -> list[Call]:
        """Return the calls of one method."""
        return [call for method, call in self.calls if method == where]


@dataclasses.dataclass(frozen=True)
class Run:
    """The training run that a model comes from. Without one, every field has its default.

    Attributes:
        device: Where it computed. The default is where the model is.
        steps: The names of the steps that the model has.
        replay: Calls the named step of a replica on a batch. It is None until training has ended.
        start_validation: Does to a replica what the model's own hooks did to it before each validation.
        stand_ins: What a replica has in the place of the Trainer and its like.
        attributes: Returns the attributes that a submodule's replica gets.
        prepare: Does to a replica what callbacks did to the model before each validation.
        needs_validation_calls: Whether it is an error that the validation does not call the exported method.
        data: Its data module and loaders, which may hold a tokenizer.
        provenance: Its step and epoch, for the file's metadata.
        notes: What else the report should say about it.
        warned: The warnings about the export that the user has had during the run.
    """

    samples: Sequence[Sample] = ()
    device: torch.device | None = None
    steps: Sequence[str] = ()
    replay: Callable[[str, nn.Module, Any, tuple[int, int]], object] | None = None
    start_validation: Callable[[nn.Module], None] | None = None
    stand_ins: Sequence[tuple[Any, Any]] = ()
    attributes: Callable[[nn.Module], Mapping[str, Any]] = vars
    prepare: Callable[[Replica], None] = lambda replica: None
    needs_validation_calls: bool = False
    data: Sequence[Any] = ()
    provenance: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: Notes = dataclasses.field(default_factory=Notes)
    warned: Sequence[str] = ()


def set_state(module: nn.Module, state: State) -> None:
    """Give a replica these attributes."""
    layers = layers_of(module) if state else {}
    for (path, name), value in state.items():
        if path in layers:
            vars(layers[path])[name] = value


class Source:
    """Keeps the batches of one data loader that show something new. It runs at every step, so it copies little.

    Args:
        targets: The methods whose calls are kept, however many others a step calls.
        calibrates: Keep more batches for the quantizer: the first 8, then numbers 16, 32, 64 and so on.
    """

    def __init__(self, step: str, targets: Sequence[MethodPath] = (), *, calibrates: bool = False) -> None:
        self._step, self._targets, self._calibrates = step, targets, calibrates
        self._kept: dict[Hashable, Sample] = {}  # by the reason for keeping it
        self._batches, self._calls = _History(step), dict[MethodPath, _History]()
        self._offered = self._elements = self._epoch = 0
        self._open: tuple[Sample, list[Hashable], bool] | None = None

    def begin(self, batch: Any, index: tuple[int, int], epoch: int = 0) -> Sample:
        """Take the batch that a step is about to get."""
        self._offered, self._epoch, call = self._offered + 1, epoch, Call((batch,))
        reasons = self._batches.new_sizes(call)
        is_spread = self._offered <= 8 or self._offered.bit_count() == 1
        is_affordable = self._elements < _CALIBRATION_ELEMENTS
        if self._offered <= _FIRST_BATCHES or (self._calibrates and is_spread and is_affordable):
            reasons.append(self._offered)
        is_copied = bool(reasons) and not self._is_full(reasons)
        if is_copied:
            call = copied(call) or Call((None,))
        elif self._step != TRAINING and type(batch) is dict:  # the step may take entries out of it
            call = Call((dict(batch),))
        self._open = (Sample(self._step, call, index), reasons if is_copied else [], is_copied)
        return self._open[0]

    def add(self, where: MethodPath, call: Call) -> None:
        """Take a call that the step makes. Its arguments can be anything, and a step must not fail for their sake."""
        try:
            self._add(where, call)
        except Exception:
            logger.debug("A call of %s could not be recorded.", where, exc_info=True)

    def _add(self, where: MethodPath, call: Call) -> None:
        assert self._open is not None
        sample, reasons, is_kept = self._open
        sample.counts[where] += 1
        is_followed = where in self._calls or where in self._targets or len(self._calls) < _MOST_METHODS
        if not is_followed or where.method == "generate":
            return
        history = self._calls[where] = self._calls.get(where) or _History(self._step)
        new = [(where, each) for each in (*history.new_sizes(call), *history.new_values(call, self._epoch, sample))]
        is_wanted = (is_kept and sample.counts[where] == 1) or (new and not self._is_full([*reasons, *new]))
        if is_wanted and len(sample.calls_of(where)) < _MOST_CALLS and (copy := copied(call)):
            sample.calls.append((where, copy))
            reasons += new

    def end(self) -> None:
        """Keep the batch, if it or one of its calls showed something new."""
        if self._open is not None:
            (sample, reasons, is_copied), self._open = self._open, None
            if reasons:
                sample.batch = sample.batch if is_copied else copied(sample.batch) or Call((None,))
                self._elements += sum(tensor.numel() for tensor in sample.batch.tensors().values())
                self._kept |= dict.fromkeys(reasons, sample)

    @property
    def samples(self) -> list[Sample]:
        """The batches that were kept. An argument that follows a schedule has its latest value in each call."""
        return [
            dataclasses.replace(
                sample, calls=[(where, self._calls[where].latest(call)) for where, call in sample.calls]
            )
            for sample in dict.fromkeys(self._kept.values())
        ]

    def scheduled(self) -> list[tuple[MethodPath, trees.Path, object]]:
        """Return the arguments that changed as training went on, each with its latest value."""
        return [(where, *item) for where, history in self._calls.items() for item in history.scheduled().items()]

    def _is_full(self, reasons: list[Hashable]) -> bool:
        others = {id(sample) for reason, sample in self._kept.items() if reason not in reasons}
        return len(others) >= (_CALIBRATION_BATCHES if self._calibrates else _MOST_BATCHES)


class _History:
    """How the batches of one data loader, or the calls of one method, have differed so far."""

    def __init__(self, step: str) -> None:
        self._is_training = step == TRAINING
        self._shapes: dict[trees.Path, torch.Size] = {}
        self._ranges: dict[tuple[trees.Path, int], tuple[int, int]] = {}
        self._values: dict[trees.Path, list[object]] = collections.defaultdict(list)
        self._last: dict[trees.Path, object] = {}
        self._moment: tuple[int, object] | None = None
        self._form = Call()
        # For each argument that has changed: "up", "down", "in an epoch" and "in a step", as far as they apply.
        self._changes: dict[trees.Path, set[str]] = collections.defaultdict(set)

    def new_sizes(self, call: Call) -> list[Hashable]:
        """Name each axis that varies for the first time, or in evaluation is larger or smaller than ever."""
        found = trees.leaves(call.arguments)
        shapes = {path: leaf.shape for path, leaf in found if isinstance(leaf, Tensor) and not leaf.is_nested}
        new: list[Hashable] = []
        for path, shape in shapes.items() - self._shapes.items():
            for axis, size in enumerate(shape):
                low, high = self._ranges.get((path, axis), (size, size))
                self._ranges[path, axis] = (min(low, size), max(high, size))
                if not low <= size <= high and (low == high or not self._is_training):
                    new.append((path, axis, size > high))
        self._shapes = shapes
        return new

    def new_values(self, call: Call, epoch: int, sample: Sample) -> list[Hashable]:
        """Name each argument that has a value that it has not had before, up to a few."""
        values, new, moment = call.constants(), list[Hashable](), (epoch, sample.index)
        if values != self._last:
            for path in values.keys() | self._last.keys():
                old, value = self._last.get(path, ...), values.get(path, ...)
                if self._moment is not None and old != value:
                    is_number = isinstance(old, int | float) and isinstance(value, int | float)
                    self._changes[path] |= {"up" if value > old else "down"} if is_number else {"up", "down"}  # type: ignore[operator]
                    self._changes[path] |= {"in an epoch"} if epoch == self._moment[0] else set()
                    self._changes[path] |= {"in a step"} if moment == self._moment else set()
                if value not in self._values[path] and len(self._values[path]) < _MOST_VALUES:
                    self._values[path].append(value)
                    new.append((path, len(self._values[path])))
            self._last, self._form = values, call.map(lambda _: _NO_TENSOR)
        self._moment = moment
        return new

    def scheduled(self) -> dict[trees.Path, object]:
        """Return the arguments that training changed only between epochs, or only in one direction."""
        return {
            path: self._last.get(path)
            for path, changes in self._changes.items()
            if self._is_training and "in a step" not in changes and not {"up", "down", "in an epoch"} <= changes
        }

    def latest(self, call: Call) -> Call:
        """Return `call` with the constants of the latest one, if it differs from that by a schedule alone."""
        values, tensors = call.constants(), call.tensors()
        changed = {path for path in values.keys() | self._last.keys() if values.get(path) != self._last.get(path)}
        if changed and changed <= self.scheduled().keys() and self._form.tensors().keys() <= tensors.keys():
            remaining = iter([tensors[key] for key in self._form.tensors()])
            return self._form.map(lambda _: next(remaining))
        return call
