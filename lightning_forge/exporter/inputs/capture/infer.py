"""From a run's samples to what is exported, and the calls to trace and verify it with."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence

from torch import nn

from lightning_forge.common import trees
from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import compare, devices, diagnostics, notes
from lightning_forge.exporter.calls import Call, Observed, positional_parameters
from lightning_forge.exporter.inputs.capture import forms, processing
from lightning_forge.exporter.inputs.capture.labels import without_labels
from lightning_forge.exporter.inputs.capture.recording import CallRecorder, MethodPath, layers_of, methods_of
from lightning_forge.exporter.inputs.capture.replay import StepReplay
from lightning_forge.exporter.inputs.capture.samples import PREDICTION, TRAINING, VALIDATION, Run, Sample
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.interface import Interface
from lightning_forge.exporter.model.reference import ExampleError, ReferenceModel
from lightning_forge.exporter.model.targets import Target, resolve_targets
from lightning_forge.exporter.settings import ExportSettings

_ENOUGH_ROWS = 32  # of evaluation, to do without those of training
_GIVE_INPUTS = "Give an example call with `inputs=`, or set the module's `example_input_array`."


class StepError(ExampleError):
    """The steps that were seen do not show what to export, or with which inputs."""


@dataclasses.dataclass(frozen=True)
class Observation:
    """The model as it is evaluated, the settings with any `method` that the steps decided, and each target's calls."""

    module: nn.Module
    settings: ExportSettings
    observed: Mapping[str, Observed]


def has_example(module: nn.Module, inputs: object) -> bool:
    """Whether the user has given an example call."""
    return inputs is not None or getattr(module, "example_input_array", None) is not None


def needs_batches(module: nn.Module, settings: ExportSettings, inputs: object) -> bool:
    """Whether the export needs a run's data: for int8, or to find its method or inputs. May raise `ValueError`."""
    if settings.generate:
        return False
    return bool(settings.quantize) or not resolve_targets(module, settings) or not has_example(module, inputs)


def observe(reference: ReferenceModel, settings: ExportSettings, inputs: object, run: Run) -> Observation:
    """Find the targets and their calls, inside `reference.ready()`."""
    steps = _Steps(reference, run, resolve_targets(reference.module, settings))
    if settings.method is None and not settings.submodules and (method := _scored_child(steps)):
        settings = dataclasses.replace(settings, method=method)
        steps.aim_at(resolve_targets(reference.module, settings))
    found = [(target, steps.first_calling(target)) for target in steps.targets]
    module = steps.evaluated_model(is_chosen=inputs is not None)
    evaluated = dataclasses.replace(reference, module=module)
    with evaluated.ready() if module is not reference.module else contextlib.nullcontext():
        observed = {
            target.key: _observed(evaluated, steps, target, samples, inputs, settings) for target, samples in found
        }
    return Observation(module, settings, observed)


class _Steps:
    """What each step does with the run's batches: replayed on the finished model, or else as it was recorded."""

    def __init__(self, reference: ReferenceModel, run: Run, targets: list[Target]) -> None:
        self.reference, self.run, self.targets = reference, run, targets
        self.replays: dict[str, StepReplay] = {}
        self._samples: dict[str, list[Sample]] = {}
        self._validated: nn.Module | None = None
        if run.start_validation is not None:
            replica = reference.replica()
            with reference.running(replica.guard):
                run.start_validation(replica.module)
            self._validated = replica.module

    def aim_at(self, targets: list[Target]) -> None:
        """Follow other targets from here on."""
        self.targets, self.replays, self._samples = targets, {}, {}

    def __getitem__(self, step: str) -> list[Sample]:
        if step not in self._samples:
            self._samples[step] = self._play(step)
        return self._samples[step]

    def first_calling(self, target: Target) -> list[Sample]:
        """Return the samples of the first step that calls `target`: validation, prediction, and only then training."""
        for step in (VALIDATION, PREDICTION, TRAINING) if target.function is None else ():
            if samples := [sample for sample in self[step] if sample.calls_of(MethodPath.of(target))]:
                return samples
        return []

    def evaluated_model(self, *, is_chosen: bool) -> nn.Module:
        """Return the model in the state in which evaluation calls it."""
        replays = [self.replays[step] for step in (VALIDATION, PREDICTION) if step in self.replays]
        replay = next((each for each in replays if each.has_called or each.state is not None), None)
        if replay and replay.conflicts:
            weights = self.reference.module.state_dict().keys()
            problem = f"Evaluation calls {self.targets[0]} in several states, which differ in `{replay.conflicts[0]}`."
            if not is_chosen and not any(name in weights for name in replay.conflicts):
                raise ExportError(f"{problem} Give `method=` a function that sets the state to keep, or `inputs=`.")
            notes.warn(f"{problem} The file has that of the first call.")
        module = replay.state if replay and replay.state is not None else self._validated
        return self.reference.module if module is None else precision.placed(module, devices.CPU).module

    def _play(self, step: str) -> list[Sample]:
        run, own = self.run, [sample for sample in self.run.samples if sample.step == step]
        module = self._validated if step == VALIDATION and self._validated is not None else self.reference.copies[-1]
        new_replay = functools.partial(StepReplay, self.reference, module, list(map(MethodPath.of, self.targets)))
        is_recorded = any(sample.counts for sample in own)
        if run.replay is not None and step in run.steps and not (step == TRAINING and is_recorded):
            replay = self.replays[step] = new_replay()
            for batches in [own] if own else _borrowed_batches(step, run.samples):
                played = [replay.run(x, functools.partial(_call_step, run, x)) for x in batches]
                if any(sample.counts for sample in played) and not (replay.errors and is_recorded):
                    return played
            if replay.errors and is_recorded:
                cause = diagnostics.without_data(replay.errors[0])
                notes.note(f"`{step}` raised when it was run again ({cause}), so its calls are those of the run.")
        return list(map(new_replay().inside, own))


def _call_step(run: Run, sample: Sample, module: nn.Module, batch: object) -> None:
    assert run.replay is not None
    run.replay(sample.step, module, batch, sample.index)


def _borrowed_batches(step: str, samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return another step's batches for `step`, and then their first items, as batches to predict on have no labels."""
    lent = [sample for sample in samples if sample.step == VALIDATION] or samples
    whole = [Sample(step, sample.batch, (sample.index[0], 0)) for sample in lent]
    if step != PREDICTION or not all(isinstance(sample.batch.args[0], list | tuple) for sample in whole):
        return [whole]
    return [whole, [dataclasses.replace(sample, batch=Call(tuple(sample.batch.args[0][:1]))) for sample in whole]]


def _observed(
    reference: ReferenceModel,
    steps: _Steps,
    target: Target,
    samples: list[Sample],
    inputs: object,
    settings: ExportSettings,
) -> Observed:
    where, is_needed = MethodPath.of(target), not has_example(reference.module, inputs)
    is_evaluation = bool(samples) and samples[0].step != TRAINING
    is_validated = bool(samples) and samples[0].step == VALIDATION
    if steps.run.needs_validation_calls and not is_validated and (target.function or _children(steps, VALIDATION)):
        raise ExportError(
            f"`validate=` could not put the file in the place of {target}: the validation never calls it. Export "
            "the method that `validation_step` calls, or leave `validate` out."
        )
    calls = [call for sample in samples for call in sample.calls_of(where)]
    data = calls or (_equivalent_calls(reference, steps, target) if settings.quantize else [])
    if not calls and is_needed:
        samples, calls = _guessed_calls(reference, steps, target)
    if not calls:
        return Observed(data=data)
    if not target.key and (is_needed or is_evaluation):  # a submodule that the user names is known to be only a part
        processing.note_preprocessing(target, samples[0], calls[0])
        _note_prediction(steps, target)
    recorded = [sample for sample in steps.run.samples if sample.step == TRAINING and is_evaluation]
    others = [call for sample in recorded for call in sample.calls_of(where)]
    rows = sum(len(tensor) for call in data for tensor in list(call.tensors().values())[:1] if tensor.ndim)
    data = data if rows >= _ENOUGH_ROWS else [*data, *others]
    if not is_needed and (inputs is not None or not is_evaluation):  # the user's example decides the form
        return Observed(others=[*calls, *others], data=data)
    first, *rest = (Interface(target, call) for call in calls)
    varying = frozenset(name for other in rest for name in forms.differences(first, other))
    try:
        calls = forms.in_one_form(reference, target, without_labels(reference, target, calls))
    except forms.VaryingArgumentError as error:
        plainest = [min(own, key=lambda call: len(call.constants())) for x in samples if (own := x.calls_of(where))]
        if is_evaluation or not plainest:
            raise
        calls = forms.in_one_form(reference, target, without_labels(reference, target, plainest))
        notes.warn(f"The file has the form of the call with the fewest arguments in `training_step`. {error}")
    return Observed(calls, is_evaluation, others, varying, data)


def _note_prediction(steps: _Steps, target: Target) -> None:
    """Say what `predict_step` does around the target."""
    where = MethodPath.of(target)
    if where.method not in ("", PREDICTION) and (samples := [x for x in steps[PREDICTION] if x.calls_of(where)]):
        processing.note_preprocessing(target, samples[0], samples[0].calls_of(where)[0])
        if operation := steps.replays[PREDICTION].operation:
            notes.advise(
                f"`predict_step` goes on to apply `{operation}` to the result of {target}, and the exported model "
                f"does not. {processing.REMEDY}"
            )


def _children(steps: _Steps, step: str) -> list[str]:
    """Return the paths of the parts with weights that a step calls itself."""
    layers = layers_of(steps.reference.module)
    paths = dict.fromkeys(where.path for sample in steps[step] for where in sample.counts)
    return [path for path in paths if path in layers and next(layers[path].parameters(), None) is not None]


def _scored_child(steps: _Steps) -> str | None:
    """Return the child to export if there is no `forward`, or if validation uses none of its weights."""
    module, scored = steps.reference.module, _children(steps, VALIDATION)
    if steps.targets:
        if not scored or "" in scored:
            return None
        default, used = None, _parts_run_by(steps, steps.targets[0])
    else:
        trained = _children(steps, TRAINING)
        if len(only := trained if len(trained) == 1 else scored) != 1:
            raise _no_target(steps, trained or scored)
        default, used = only[0], only

    def weights(paths: Sequence[str]) -> list[nn.Parameter]:
        return [weight for path in paths for weight in layers_of(module)[path].parameters()]

    shares_weights = bool({*map(id, weights(used))} & {*map(id, weights(scored))})
    if (
        steps.targets
        and (shares_weights or any("[" in path for path in scored))
        and _uses_averages(steps, used, scored)
    ):
        return None
    if not used or not scored or shares_weights:
        if default:
            notes.note(f"There is no `forward`, so `{default}`, the child that the steps call, was exported.")
        return default
    shapes = {weight.shape for weight in weights(used)}
    copies = [path for path in scored if {weight.shape for weight in weights([path])} == shapes] or scored
    problem = f"`validation_step` scores `{'`, `'.join(copies)}`, and none of the weights of `{'`, `'.join(used[:4])}`."
    if len(copies) > 1 or "[" in copies[0]:
        raise ExportError(f'{problem} Say what to export with `method=`, as in `method="{default or "forward"}"`.')
    notes.warn(f"{problem} So `{copies[0]}` was exported. Give `method=` to choose yourself.")
    return copies[0]


def _uses_averages(steps: _Steps, used: list[str], scored: list[str]) -> bool:
    """Replace each part of the target by a copy of it that does not train, if validation scores that instead."""
    module, layers = steps.reference.module, layers_of(steps.reference.module)

    def shapes(path: str) -> list[object]:
        return [(name, weight.shape) for name, weight in layers[path].named_parameters()]

    def is_average(path: str) -> bool:
        if "[" in path:  # which no checkpoint holds
            return steps.run.attributes is vars
        return not any(weight.requires_grad for weight in layers[path].parameters())

    averages = [path for path in scored if path not in used and is_average(path)]
    copies = {part: [path for path in averages if shapes(path) == shapes(part)] for part in used if part not in scored}
    replaced = {part: paths[0] for part, paths in copies.items() if len(paths) == 1}
    for part, average in replaced.items():
        notes.warn(f"`validation_step` scores `{average}` in the place of `{part}`, and so the file has that.")
        for replica in (module, *steps.reference.copies):
            replica.set_submodule(part, layers_of(replica)[average].eval())
    return bool(replaced)


def _parts_run_by(steps: _Steps, target: Target) -> list[str]:
    """Return the paths of the parts with weights that a method of the model calls, or none if that is not known."""
    reference, where, used = steps.reference, MethodPath.of(target), dict[str, None]()
    calls = [call for sample in steps.run.samples for call in sample.calls_of(where)]
    with notes.collected(), contextlib.suppress(StepError):
        calls = calls or _guessed_calls(reference, steps, target)[1]
    for call in calls[:1]:
        replica = reference.replica()
        parts = {part: owner for part, owner in methods_of(replica.module, ()).items() if part.path}
        CallRecorder(parts, lambda part, _: used.update({part.path: None})).start()
        reference.attempt(interface := Interface(target, call), interface.tensors, replica)
    return list(used)


def _no_target(steps: _Steps, called: list[str]) -> StepError:
    problem = f"{type(steps.reference.module).__name__} has no `forward`, and"
    if called:
        return StepError(
            f"{problem} its steps call several children. Export each with `submodules={called}`, or define "
            "`forward`, or give `method=` a method, a child or a function."
        )
    errors = [diagnostics.summary(error) for replay in steps.replays.values() for error in replay.errors]
    cause = f" Trying a batch raised {errors[0]}." if errors else ""
    return StepError(
        f"{problem} no step was seen to call one of its children.{cause} Define `forward`, or say what to export with "
        f"`method=` or `submodules=`. Its children are: {listing(list(steps.reference.module._modules)) or 'none'}."
    )


def _guessed_calls(reference: ReferenceModel, steps: _Steps, target: Target) -> tuple[list[Sample], list[Call]]:
    """Return the calls that come from the first way to build one from a sample that the target accepts."""
    first_error = len(reference.errors)
    for step in (VALIDATION, TRAINING):
        samples = [sample for sample in steps[step] if sample.index[1] == steps[step][0].index[1]]
        options = [_candidate_calls(sample, target) for sample in samples]
        for origin, call in options[0].items() if options else ():
            if reference.attempt(interface := Interface(target, call), interface.tensors) is not None:
                notes.note(f"The steps never call {target}, so its inputs were taken from {origin}.")
                return samples, [candidates[origin] for candidates in options if origin in candidates]
    if not steps.run.samples:
        raise ExportError(f"There is no example call of {target} to trace. {_GIVE_INPUTS}")
    cause = "".join(f" It raised {error}." for error in reference.errors[first_error:][:1])
    raise StepError(f"The steps never call {target}, and it accepts nothing found in a batch.{cause} {_GIVE_INPUTS}")


def _equivalent_calls(reference: ReferenceModel, steps: _Steps, target: Target) -> list[Call]:
    """Return calls of a target that no step calls, which give some part of the model just what a step gave it."""

    def is_equivalent(call: Call, sample: Sample) -> bool:
        replica, made = reference.replica(), list[tuple[MethodPath, Call]]()
        for where, owner in methods_of(replica.module, ()).items():
            if sample.calls_of(where):
                CallRecorder({where: owner}, lambda *found: made.append(found)).start()
        reference.attempt(interface := Interface(target, call), interface.tensors, replica)
        pairs = [(own.tensors(), other.tensors()) for where, own in made for other in sample.calls_of(where)]
        return any(
            own and compare.agree({str(path): x.cpu() for path, x in own.items()}, [*other.values()], 1e-2)
            for own, other in pairs
        )

    for step in (VALIDATION, TRAINING):
        samples = steps[step]
        unhooked = [dataclasses.replace(x, batch=x.loaded or Call((None,)), calls=[]) for x in samples]
        for options in ([_candidate_calls(x, target) for x in each] for each in (samples, unhooked)):
            for origin, call in options[0].items() if options else ():
                if is_equivalent(call, samples[0]):
                    return [candidates[origin] for candidates in options if origin in candidates]
    return []


def _candidate_calls(sample: Sample, target: Target) -> dict[str, Call]:
    """Return the calls that fit the target's signature, the likeliest first, by where they come from."""
    signature = target.signature()
    firsts = dict(reversed(sample.calls))
    found = {"the call of `forward`": firsts.get(MethodPath(target.owner_name))}
    if not target.owner_name:
        (batch,) = sample.batch.args
        if isinstance(batch, Mapping) or (trees.is_container(batch) and not isinstance(batch, list | tuple)):
            found["the batch's fields"] = Call((), {str(key): value for key, value in trees.children(batch).items()})
        found |= {f"the call of `{key.path}`": firsts[key] for key, _ in sample.calls if key.path}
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
