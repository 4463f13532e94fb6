"""From a run's samples to what is exported, and the calls to trace and verify it with."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import state, trees
from lightning_forge.exporter.calls import Call, Observed
from lightning_forge.exporter.capture import guessing
from lightning_forge.exporter.capture.batches import Sample
from lightning_forge.exporter.capture.recording import Enough, Place, Recording
from lightning_forge.exporter.capture.rehearsal import Rehearsal, with_data
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.targets import Target, resolve_targets

_GIVE_INPUTS = "Give an example call with `inputs=`, or set the module's `example_input_array`."


class StepError(ExportError):
    """The inputs were not found, perhaps only because a step or a call could not be replayed."""


@dataclasses.dataclass(frozen=True)
class Captured:
    """The settings, with `method` set if the steps decided it, and the calls of each target by its key."""

    settings: ExportSettings
    observed: dict[str, Observed]


def has_example(module: nn.Module, inputs: object) -> bool:
    """Whether the user has given an example call."""
    return inputs is not None or getattr(module, "example_input_array", None) is not None


def needs_batches(module: nn.Module, settings: ExportSettings, inputs: object) -> bool:
    """Whether only the steps can show what is exported, or with which inputs. A wrong name raises `ValueError`."""
    return not resolve_targets(module, settings) or not has_example(module, inputs)


def observe(
    module: nn.Module,
    settings: ExportSettings,
    samples: Sequence[Sample],
    *,
    required: bool = True,
    run_device: torch.device | None = None,
) -> Captured:
    """Find the calls of each target. Raises `ExportError` where there is no target, or no call that is `required`."""
    with state.borrowed(module) as plain:
        observer = _Observer(Rehearsal(plain, settings.swaps, run_device), samples)
        targets = resolve_targets(plain, settings)
        observer.replay(targets)
        if not targets:
            settings = dataclasses.replace(settings, method=observer.only_child())
            targets = resolve_targets(plain, settings)
        calls = {target.key: observer.calls_of(target, required) for target in targets}
    return Captured(settings, {key: _summary(found) for key, found in calls.items() if found})


class _Observer:
    def __init__(self, rehearsal: Rehearsal, samples: Sequence[Sample]) -> None:
        self.rehearsal = rehearsal
        self.samples = sorted(samples, key=lambda sample: not sample.source.startswith("train"))
        self.error: Exception | None = None

    def replay(self, targets: list[Target]) -> None:
        """Run the steps that were not recorded, each only as far as it makes calls of interest."""
        wanted = {Place(target.owner_name, target.method) for target in targets}
        made: dict[str, set[Place]] = {}
        for index, sample in enumerate(self.samples):
            if not sample.calls:
                sample = self.samples[index] = self._replayed(sample, targets, made.get(sample.source) or wanted)
            made.setdefault(sample.source, set(sample.calls))

    def _replayed(self, sample: Sample, targets: list[Target], until: set[Place]) -> Sample:
        module = self.rehearsal.module
        (batch,) = self.rehearsal.fitted(sample.batch).args
        with self.rehearsal.take():  # which also takes the recording's wrappers off
            recording = Recording(module, targets, until)
            recording.start()
            try:
                with contextlib.suppress(Enough):
                    sample.step(module, batch)
            except Exception as error:  # in eval mode and without gradients, a step need not get to its end
                self.error = self.error or error
        return dataclasses.replace(sample, calls={place: with_data(call) for place, call in recording.calls.items()})

    def only_child(self) -> str:
        """Return the path of the one child with weights that the steps call."""
        module = self.rehearsal.module
        samples = [sample for sample in self.samples if sample.source == self.samples[0].source]
        paths = dict.fromkeys(place.path for sample in samples for place in sample.calls)
        called = [path for path in paths if next(module.get_submodule(path).parameters(), None) is not None]
        if len(called) == 1:
            return called[0]
        problem = f"{type(module).__name__} has no `forward`, and"
        if called:
            raise ExportError(
                f"{problem} its steps call several children. Export each with `submodules={called}`, or define "
                "`forward`, or name a method or one child with `method=`."
            )
        raise self._failure(
            f"{problem} no step was seen to call one of its children.",
            "Define `forward`, or say what to export with `method=` or `submodules=`.",
        )

    def calls_of(self, target: Target, required: bool) -> list[Call]:
        place = Place(target.owner_name, target.method)
        calls = [sample.calls[place] for sample in self.samples if place in sample.calls]
        if not calls and required:
            calls = self._guessed(target)
        return self._for_inference(target, calls) if calls else []

    def _guessed(self, target: Target) -> list[Call]:
        """Use the first way to build a call, from a batch or from a child's inputs, that the target accepts."""
        if not self.samples:
            raise ExportError(f"There is no batch to take the inputs of {target} from. {_GIVE_INPUTS}")
        options = [guessing.guesses(sample, target.owner_name, target.signature()) for sample in self.samples]
        for key, call in options[0].items():
            try:
                self.rehearsal.result(target.owner_name, target.method, call)
            except Exception as error:
                self.error = self.error or error
            else:
                return [each[key] for each in options if key in each]
        raise self._failure(f"The steps never call {target}, and it accepts nothing found in a batch.", _GIVE_INPUTS)

    def _for_inference(self, target: Target, calls: list[Call]) -> list[Call]:
        """Leave out the labels, if they only serve a loss or are not used. A served model has none to be given."""
        signature = target.signature()

        @functools.cache
        def outputs(call: Call) -> list[Tensor]:
            result = self.rehearsal.result(target.owner_name, target.method, call)
            return [tensor for _, tensor in trees.tensors(result)]

        for index, form in enumerate(guessing.without_labels(calls[0], signature)):
            with contextlib.suppress(Exception):  # the target needs what was left out
                if _is_as_useful(outputs(form), outputs(calls[0])):
                    forms = (itertools.islice(guessing.without_labels(call, signature), index, None) for call in calls)
                    return [next(others, call) for others, call in zip(forms, calls, strict=True)]
        return calls

    def _failure(self, problem: str, fix: str) -> ExportError:
        if self.error is None:
            return ExportError(f"{problem} {fix}")
        failure = StepError(f"{problem} Trying a batch raised {type(self.error).__name__}: {self.error}\n{fix}")
        failure.__cause__ = self.error
        return failure


def _is_as_useful(outputs: list[Tensor], labelled: list[Tensor]) -> bool:
    """Whether a result lacks a scalar, which was the loss, or is the same."""
    if outputs and sum(each.ndim == 0 for each in outputs) < sum(each.ndim == 0 for each in labelled):
        return True
    return len(outputs) == len(labelled) and all(map(torch.equal, outputs, labelled))


def _summary(calls: list[Call]) -> Observed:
    """Note the axes that vary, and put one call of each shape before those that repeat a shape."""
    shapes = [{key: tensor.shape for key, tensor in call.tensors().items()} for call in calls]
    varied: dict[str, set[int]] = {}
    for other in shapes:
        for key, first in shapes[0].items():
            if other.keys() == shapes[0].keys() and len(other[key]) == len(first):
                varied.setdefault(key, set()).update(
                    axis for axis, size in enumerate(first) if size != other[key][axis]
                )
    order = sorted(range(len(calls)), key=lambda index: shapes[index] in shapes[:index])
    return Observed([calls[index] for index in order], {key: axes for key, axes in varied.items() if axes})
