"""Gathering each target's example, and the real calls that go with it."""

import collections
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_forge.common.names import listing, suggest
from lightning_forge.errors import ExportError
from lightning_forge.exporter import notes
from lightning_forge.exporter.calls import Call, Observed, as_call, evaluate
from lightning_forge.exporter.inputs import axes, synthetic
from lightning_forge.exporter.inputs.capture import forms
from lightning_forge.exporter.inputs.capture.recording import MethodPath
from lightning_forge.exporter.inputs.capture.replay import StepReplay
from lightning_forge.exporter.inputs.capture.samples import Sample
from lightning_forge.exporter.model.huggingface_cache import other_step
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.observers import remove_observers
from lightning_forge.exporter.model.reference import ExampleError, ReferenceModel
from lightning_forge.exporter.model.targets import Target, resolve_method
from lightning_forge.exporter.settings import ExportSettings


@dataclasses.dataclass(frozen=True)
class Examples:
    """What is known about the inputs of one target.

    Attributes:
        interface: The call to trace.
        real: The inputs in further calls from the run's batches, those of evaluation first.
        checks: The user's `check_inputs`.
        captured: Whether the call to trace is itself from a batch.
        evaluated: How many of `real` are from evaluation, and so have to be answered.
        data: The inputs whose values are real: a run's, or without a run the user's `inputs`, and `check_inputs`.
    """

    interface: Interface
    real: list[Tensors]
    checks: list[Tensors]
    captured: bool
    evaluated: int = 0
    data: list[Tensors] = dataclasses.field(default_factory=list)


def gather(
    reference: ReferenceModel,
    targets: list[Target],
    settings: ExportSettings,
    inputs: Any,
    observed: Mapping[str, Observed],
) -> list[Examples]:
    """Return the examples of each target: from `inputs`, else `example_input_array`, else `observed`."""
    argument = "inputs"
    if inputs is None:
        argument, inputs = "example_input_array", getattr(reference.module, "example_input_array", None)
    given: dict[str, Call] = {}
    if inputs is not None:
        try:
            given = _calls(reference, targets, argument, inputs)
        except TypeError:  # `example_input_array` is for `forward`, which may not be what is exported
            known = [observed.get(target.key, Observed()) for target in targets]
            if argument == "inputs" or not all(each.calls or each.others for each in known):
                raise
    extra = evaluate("check_inputs", settings.check_inputs)
    extra = [] if extra is None else extra if isinstance(extra, list) else [extra]
    checks = [_calls(reference, targets, "check_inputs", each) for each in extra]
    gathered = []
    for target in targets:
        call, seen = given.get(target.key), observed.get(target.key, Observed())
        if call is not None and argument != "inputs" and not _stands_for(reference, Interface(target, call), seen):
            notes.note("A file for `example_input_array` could not answer evaluation's calls, so it has their form.")
            call = None
        own_checks = [calls[target.key] for calls in checks if target.key in calls]
        gathered.append(examples := _examples(target, call, seen, own_checks, settings.outputs))
        if argument == "inputs" and not observed:
            examples.data.insert(0, examples.interface.tensors)
        others = synthetic.refreshed(examples.interface.tensors, torch.Generator().manual_seed(0), None)
        remove_observers(reference, examples.interface, others)
        if settings.dynamic == "auto":  # which makes a cache's length dynamic
            examples.checks.extend(other_step(examples.interface.call, examples.interface.tensors))
    for name in settings.dynamic if isinstance(settings.dynamic, dict) else ():
        if not any(axes.inputs_named(each.interface, name) for each in gathered):
            names = [name for each in gathered for name in each.interface.names]
            raise ValueError(f"`dynamic` names {name!r}, which is no input.{suggest(name, names)} They are {names}.")
    return gathered


def _stands_for(reference: ReferenceModel, example: Interface, observed: Observed) -> bool:
    """Whether a file for `example` answers the calls of evaluation. It may take further tensors."""
    if not observed.is_evaluation or reference.fake is not None:
        return True
    call = Interface(example.target, observed.calls[0])
    if set(forms.differences(example, call)) <= example.tensors.keys() - call.tensors.keys():
        return True
    return forms.as_inputs(example, call, reference.attempt, reference.accuracy) is not None


def _examples(
    target: Target, given: Call | None, observed: Observed, checks: list[Call], outputs: Mapping[str, str] | None
) -> Examples:
    real = [Interface(target, call.snapshot(), outputs) for call in (*observed.calls, *observed.others)]
    if given is None and not real:
        raise ExportError(
            f"There is no example call of {target} to trace. Give `inputs=`, or set the module's `example_input_array`."
        )
    interface = real[0] if given is None else Interface(target, given.snapshot(), outputs)
    if not interface.names:
        arrays = any(isinstance(each, np.ndarray | list) for each in interface.arguments.values())
        raise ExportError(
            f"The example call of {target} holds no tensor, so the file would have no input. "
            + ("Pass tensors rather than lists or arrays." if arrays else "Give `inputs=` with tensors.")
        )
    checked = []
    for number, call in enumerate(checks):
        other = Interface(target, call.snapshot())
        if len(other.names) != len(interface.names) or not _has_inputs(other, interface):
            raise ExportError(
                f"`check_inputs[{number}]` has the tensors {_described(other)}, but the file's inputs are "
                f"{_described(interface)}. Give examples with the same tensors, of the same rank and kind."
            )
        checked.append({name: other.tensors[name] for name in interface.names})
    if given is None and (flags := _flags(interface, observed.varying)):
        notes.advise(f"The file is fixed to these flags, as the step passed them: {listing(flags, 4)}.")
    fitting = [call for call in real if call is not interface and _has_inputs(call, interface)]
    evaluated = sum(call in real[: len(observed.calls)] for call in fitting) * observed.is_evaluation
    others = [{name: call.tensors[name] for name in interface.names} for call in fitting]
    seen = [each for call in observed.data if _has_inputs(each := Interface(target, call), interface)]
    data = [*checked, *({name: call.tensors[name] for name in interface.names} for call in seen)]
    return Examples(interface, others, checked, given is None, evaluated, data)


def _flags(interface: Interface, varying: frozenset[str]) -> list[str]:
    """Name the constants that a step passed. Strings, and numbers that vary or are in a container, may be data."""
    passed = {
        name: value for name, value in interface.constants().items() if name.startswith(tuple(interface.arguments))
    }
    return [
        f"`{name}={value}`"
        for name, value in passed.items()
        if isinstance(value, bool | enum.Enum)
        or (name in interface.arguments.keys() - varying and isinstance(value, int | float))
    ]


def _has_inputs(call: Interface, interface: Interface) -> bool:
    return all(
        (other := call.tensors.get(name)) is not None
        and other.ndim == tensor.ndim
        and (other.dtype == tensor.dtype or (other.is_floating_point() and tensor.is_floating_point()))
        for name, tensor in interface.tensors.items()
    )


def _described(interface: Interface) -> str:
    return ", ".join(f"{name} {list(tensor.shape)} {tensor.dtype}" for name, tensor in interface.tensors.items())


def _calls(reference: ReferenceModel, targets: list[Target], argument: str, value: Any) -> dict[str, Call]:
    """Read an example as a call of each target."""
    value = evaluate(argument, value)
    by_key = {target.key: target for target in targets}
    if "" in by_key:
        return {"": as_call(argument, value, targets[0].signature())}
    if isinstance(value, Mapping) and value and value.keys() <= by_key.keys():
        return {key: as_call(f"{argument}[{key!r}]", each, by_key[key].signature()) for key, each in value.items()}
    whole = resolve_method(reference.module)
    if whole is None:
        raise TypeError(
            f"The model has no `forward` to run `{argument}` through. Give a dict with an example for each of "
            f"{list(by_key)}."
        )
    return _first_calls(reference, targets, Interface(whole, as_call(argument, value, whole.signature())), argument)


def _first_calls(reference: ReferenceModel, targets: list[Target], whole: Interface, argument: str) -> dict[str, Call]:
    """Run the whole model, and return the first call that each target receives."""
    paths = {target.key: MethodPath.of(target) for target in targets}
    paths |= {f"{key}.": MethodPath(where.path) for key, where in paths.items() if where.method == "forward_for_export"}
    replay = StepReplay(reference, reference.copies[-1], list(paths.values()))
    batch = Sample("", Call((whole.call,)), counts=collections.Counter({MethodPath("", ""): 1}))  # run to the end
    sample = replay.run(batch, whole.target.invoke)
    if replay.errors:
        raise ExampleError(whole.target, f"`{argument}`", replay.errors[0]) from replay.errors[0]
    found = [(key.rstrip("."), call) for key, where in paths.items() for call in sample.calls_of(where)]
    return {key: call for key, call in reversed(found) if call.tensors()}
