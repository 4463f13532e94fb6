"""Gathering each target's example, and the real calls that go with it."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from lightning_forge.common import sandbox, trees
from lightning_forge.common.arguments import suggest
from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch
from lightning_forge.exporter.calls import Call, Observed, as_call, evaluate
from lightning_forge.exporter.inputs import axes
from lightning_forge.exporter.inputs.synthetic import Slot
from lightning_forge.exporter.model.huggingface_cache import other_step
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ExampleError, ReferenceModel
from lightning_forge.exporter.model.targets import Target, resolve_method
from lightning_forge.exporter.settings import ExportSettings


@dataclasses.dataclass(frozen=True)
class Examples:
    """What is known about the inputs of one target.

    Attributes:
        interface: The call to trace.
        real: Calls from the run's batches, with the same inputs.
        checks: The user's `check_inputs`.
        varied: The axes that differed between batches.
        captured: Whether the call to trace is itself from a batch.
        notes: What was found or guessed about the calls, for the report.
        warnings: Notes that the user should not miss.
    """

    interface: Interface
    real: list[Interface]
    checks: list[Tensors]
    varied: set[Slot]
    captured: bool
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def tensors_of(self, other: Interface) -> Tensors:
        """Return the tensors of another call that are our inputs."""
        return {name: other.tensors[name] for name in self.interface.names}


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
            if argument == "inputs" or not all(observed.get(target.key, Observed(())).calls for target in targets):
                raise
    extra = evaluate("check_inputs", settings.check_inputs)
    extra = [] if extra is None else extra if isinstance(extra, list) else [extra]
    checks = [_calls(reference, targets, "check_inputs", each) for each in extra]
    gathered = [
        _examples(
            target,
            given.get(target.key),
            observed.get(target.key, Observed(())),
            [calls[target.key] for calls in checks if target.key in calls],
            settings.outputs,
        )
        for target in targets
    ]
    for examples in gathered if settings.dynamic == "auto" else ():  # which makes a cache's length dynamic
        examples.checks.extend(other_step(examples.interface.call, examples.interface.tensors))
    for name in settings.dynamic if isinstance(settings.dynamic, dict) else ():
        if not any(axes.inputs_named(each.interface, name) for each in gathered):
            known = [name for each in gathered for name in each.interface.names]
            raise ValueError(f"`dynamic` names {name!r}, which is no input.{suggest(name, known)} They are {known}.")
    return gathered


def _examples(
    target: Target, given: Call | None, observed: Observed, checks: list[Call], outputs: Mapping[str, str] | None
) -> Examples:
    real = [Interface(target, call.snapshot(), outputs) for call in observed.calls]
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
    real = [each for each in real if _has_inputs(each, interface)]
    keys = real[0].keys if real else {}
    varied = {(keys[key], axis) for key, moved in observed.varied.items() if key in keys for axis in moved}
    checked = []
    for number, call in enumerate(checks):
        other = Interface(target, call.snapshot())
        if len(other.names) != len(interface.names) or not _has_inputs(other, interface):
            raise ExportError(
                f"`check_inputs[{number}]` has the tensors {_described(other)}, but the file's inputs are "
                f"{_described(interface)}. Give examples with the same tensors, of the same rank and kind."
            )
        checked.append({name: other.tensors[name] for name in interface.names})
    others = [call for call in real if call is not interface]
    notes = observed.notes
    if given is None and (flags := [f"`{name}={value}`" for name, value in interface.flags().items()]):
        notes += (f"The file is fixed to these flags, as the step passed them: {listing(flags, 4)}.",)
    return Examples(interface, others, checked, varied, given is None, notes, observed.warnings)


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
    calls: dict[str, Call] = {}

    def record(target: Target) -> None:
        method = getattr(target.owner, target.method)

        def hook(owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if target.key not in calls and trees.has_tensors((args, kwargs)):
                calls[target.key] = Call(args, kwargs).snapshot()

        def recording(*args: Any, **kwargs: Any) -> Any:
            hook(target.owner, args, kwargs)
            return method(*args, **kwargs)

        vars(target.owner)[target.method] = recording
        if target.method in ("forward", "forward_for_export"):
            stack.enter_context(target.owner.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    with sandbox.scratch(reference.module), contextlib.ExitStack() as stack:
        for target in targets:
            record(target)
        try:
            reference.call(whole, whole.tensors)
        except ExportError:  # its result need not be one that a file could hold
            pass
        except Exception as error:
            raise ExampleError(whole.target, f"`{argument}`", error) from error
    return {key: call.map(_torch.zeros_if_fake) for key, call in calls.items()}
