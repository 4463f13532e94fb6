"""From a run's samples to what is exported, and the calls to trace and verify it with."""

import dataclasses
import inspect
import logging
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from lightning_forge.common import trees
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices
from lightning_forge.exporter.calls import Call, Observed, positional_parameters
from lightning_forge.exporter.inputs.capture.labels import without_labels
from lightning_forge.exporter.inputs.capture.processing import left_out_processing
from lightning_forge.exporter.inputs.capture.recording import CallRecorder, MethodPath
from lightning_forge.exporter.inputs.capture.replay import Replayer, is_device_error, replayers, with_data
from lightning_forge.exporter.inputs.capture.sampling import Sample
from lightning_forge.exporter.model.borrowing import eager_inference
from lightning_forge.exporter.model.memory import is_out_of_memory
from lightning_forge.exporter.model.targets import Target, resolve_targets
from lightning_forge.exporter.settings import ExportSettings

logger = logging.getLogger(__name__)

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
    """Find the calls of each target. Raises `ExportError` where there is no target, or no call that is `required`.

    Replays run on `run_device`, and again on the CPU if the device or its memory got in their way.
    """
    ordered = sorted(samples, key=lambda sample: not sample.is_training)
    results: list[Captured] = []
    failures: list[Exception] = []
    with eager_inference(module) as plain:
        for replayer in replayers(plain, settings.swaps, run_device):
            try:
                with replayer.placed():
                    results.append(_capture(replayer, settings, ordered, required))
            except (StepError, torch.OutOfMemoryError) as error:
                logger.debug("No inputs were found on %s.", replayer.device, exc_info=True)
                failures.append(error)
                replayer.errors.append(error)
            if replayer.device != devices.CPU:
                devices.release(replayer.device)
            if not any(map(is_device_error, replayer.errors)):
                break
    if not results:
        raise min(failures, key=is_out_of_memory)
    return min(reversed(results), key=lambda result: sum(len(found.warnings) for found in result.observed.values()))


def _capture(replayer: Replayer, settings: ExportSettings, samples: Sequence[Sample], required: bool) -> Captured:
    targets = resolve_targets(replayer.module, settings)
    samples = _with_calls(replayer, samples, targets)
    shared_notes = []
    if not targets:
        settings = dataclasses.replace(settings, method=_only_child(replayer, samples))
        targets = resolve_targets(replayer.module, settings)
        shared_notes = [f"There is no `forward`, so `{settings.method}`, the child that the steps call, was exported."]
    observed = {}
    for target in targets:
        where, notes, warnings = MethodPath.of(target), list(shared_notes), list[str]()
        calls = [sample.calls[where] for sample in samples if where in sample.calls]
        if not calls and required:
            origin, calls = _guessed_calls(replayer, target, samples)
            notes.append(f"The steps never call {target}, so its inputs were taken from {origin}.")
        if not calls:
            continue
        if shared_notes or not target.owner_name:  # a submodule that the user names is known to be only a part
            more, warnings = left_out_processing(replayer, target, samples)
            notes += more
        found = without_labels(replayer, target, calls)
        # With an example of the user's, these calls decide nothing about the inputs.
        labels = found if required else Observed(())
        observed[target.key] = _summary(found.calls, (*notes, *labels.notes), (*warnings, *labels.warnings))
    return Captured(settings, observed)


def _with_calls(replayer: Replayer, samples: Sequence[Sample], targets: list[Target]) -> list[Sample]:
    """Replay the steps that were not recorded, each only as far as it makes calls of interest."""
    calls_by_source: dict[str, set[MethodPath]] = {}
    complete = []
    for sample in samples:
        if not sample.calls:
            until = calls_by_source.get(sample.source) or set(map(MethodPath.of, targets))
            recorder = CallRecorder(replayer.module, targets, until)
            with replayer.attempt():  # in eval mode and without gradients, a step need not get to its end
                recorder.start()
                replayer.run_step(sample.step, sample.batch)
            sample = dataclasses.replace(sample, calls={key: with_data(call) for key, call in recorder.calls.items()})
        calls_by_source.setdefault(sample.source, set(sample.calls))
        complete.append(sample)
    return complete


def _only_child(replayer: Replayer, samples: Sequence[Sample]) -> str:
    """Return the path of the one child with weights that the steps call."""
    module = replayer.module
    paths = dict.fromkeys(key.path for sample in samples if sample.source == samples[0].source for key in sample.calls)
    called = [path for path in paths if next(module.get_submodule(path).parameters(), None) is not None]
    if len(called) == 1:
        return called[0]
    problem = f"{type(module).__name__} has no `forward`, and"
    if called:
        raise ExportError(
            f"{problem} its steps call several children. Export each with `submodules={called}`, or define "
            "`forward`, or give `method=` a method, a child or a function."
        )
    raise _failure(
        replayer,
        f"{problem} no step was seen to call one of its children.",
        "Define `forward`, or say what to export with `method=` or `submodules=`.",
    )


def _guessed_calls(replayer: Replayer, target: Target, samples: Sequence[Sample]) -> tuple[str, list[Call]]:
    """Return the first way to build a call from a sample that the target accepts, and the calls built that way."""
    if not samples:
        raise ExportError(f"There is no batch to take the inputs of {target} from. {_GIVE_INPUTS}")
    options = [_candidate_calls(sample, target) for sample in samples]
    for origin, call in options[0].items():
        if replayer.outputs(target, call) is not None:
            return origin, [candidates[origin] for candidates in options if origin in candidates]
    raise _failure(replayer, f"The steps never call {target}, and it accepts nothing found in a batch.", _GIVE_INPUTS)


def _candidate_calls(sample: Sample, target: Target) -> dict[str, Call]:
    """Return the calls that fit the target's signature, the likeliest first, by where they come from."""
    signature = target.signature()
    found = {"the call of `forward`": sample.calls.get(MethodPath(target.owner_name))}
    if not target.owner_name:
        (batch,) = sample.batch.args
        if isinstance(batch, Mapping) or (trees.is_container(batch) and not isinstance(batch, list | tuple)):
            found["the batch's fields"] = Call((), {str(key): value for key, value in trees.children(batch).items()})
        found |= {f"the call of `{key.path}`": call for key, call in sample.calls.items() if key.path}
        if isinstance(batch, list | tuple):
            required = sum(parameter.default is parameter.empty for parameter in positional_parameters(signature))
            found["the batch's first items"] = Call(tuple(batch[: max(required, 1)]))
        found |= {"the batch": sample.batch, "the batch and its index": Call((batch, 0))}
    fitted = {origin: _cut_to(call, signature) for origin, call in found.items() if call is not None}
    return {origin: call for origin, call in fitted.items() if call is not None and call.tensors()}


def _cut_to(call: Call, signature: inspect.Signature) -> Call | None:
    """Return `call` without the arguments that `signature` does not take, or None if it then lacks some."""
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    args = (
        call.args if inspect.Parameter.VAR_POSITIONAL in kinds else call.args[: len(positional_parameters(signature))]
    )
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    kwargs = {name: value for name, value in call.kwargs.items() if takes_any or name in signature.parameters}
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return None
    return Call(args, kwargs)


def _failure(replayer: Replayer, problem: str, fix: str) -> ExportError:
    if not replayer.errors:
        return ExportError(f"{problem} {fix}")
    cause = replayer.errors[0]
    failure = StepError(f"{problem} Trying a batch raised {type(cause).__name__}: {cause}\n{fix}")
    failure.__cause__ = cause
    return failure


def _summary(calls: Sequence[Call], notes: tuple[str, ...], warnings: tuple[str, ...]) -> Observed:
    """Note the axes that vary, and put one call of each shape before those that repeat a shape."""
    shapes = [{key: tensor.shape for key, tensor in call.tensors().items()} for call in calls]
    varied: dict[str, set[int]] = {}
    for other in (other for other in shapes if other.keys() == shapes[0].keys()):
        for key, first in shapes[0].items():
            if len(other[key]) == len(first) and other[key] != first:
                varied.setdefault(key, set()).update(
                    axis for axis, size in enumerate(first) if size != other[key][axis]
                )
    order = sorted(range(len(calls)), key=lambda index: shapes[index] in shapes[:index])
    return Observed([calls[index] for index in order], varied, notes, warnings)
