"""Giving calls that differ in more than their tensors' values one form, which a file can have."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import torch

from lightning_forge.common.names import listing
from lightning_forge.common.randomness import rewound
from lightning_forge.errors import ExportError
from lightning_forge.exporter import compare, notes
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.model.targets import Target

# Returns a method's outputs for a form and its tensors, or None if it raises.
Attempt = Callable[[Interface, Tensors], Tensors | None]


class VaryingArgumentError(ExportError):
    """No one file can answer all of a method's calls."""


def in_one_form(reference: ReferenceModel, target: Target, calls: Sequence[Call]) -> list[Call]:
    """Return the calls in the form of the one with the most tensors, or raise `VaryingArgumentError`."""
    interfaces = [Interface(target, call) for call in calls]
    form = max(interfaces, key=lambda interface: len(interface.names))
    conformed = []
    for other in sorted(interfaces, key=lambda interface: interface is not form):
        names = differences(form, other)
        if names and _is_shorter_list(form, other):
            notes.warn(f"{target} takes lists of several lengths, and the file only that of {listing(form.names, 4)}.")
        elif names and reference.fake is not None:
            continue
        elif (tensors := as_inputs(form, other, reference.attempt, reference.accuracy)) is not None:
            conformed.append(form.bind(tensors.values()))
        elif reference.attempt(other, other.tensors) is not None:
            raise VaryingArgumentError(
                f"The argument `{names[0]}` of {target} changes between calls and changes the result, but a file would "
                "hold one form of it for ever. Give `inputs=` with the value to keep or with a tensor in its place, "
                "or give `method=` a function that takes tensors alone."
            )
    return conformed


def differences(form: Interface, other: Interface) -> list[str]:
    """Name the arguments in which two calls differ, other than by their tensors' sizes and values."""
    ours, theirs = (
        each.constants() | {name: (x.ndim, x.is_floating_point() or x.dtype) for name, x in each.tensors.items()}
        for each in (form, other)
    )
    return [name for name in ours | theirs if repr(ours.get(name)) != repr(theirs.get(name))]


def as_inputs(form: Interface, call: Interface, attempt: Attempt, accuracy: torch.dtype) -> Tensors | None:
    """Return the inputs with which a file of that `form` answers `call`, or None if there are none.

    The model decides: the constants that differ may not matter, and zeros or ones may stand for a tensor that is None.
    """
    names = differences(form, call)
    if any(name in form.tensors and name in call.tensors for name in names):
        return None
    if not names:
        return {name: call.tensors[name] for name in form.names}
    devices = [tensor.device for tensor in call.tensors.values()][:1]
    with rewound(devices):
        expected = attempt(call, call.tensors)
    for fill, tensors in _filled(form, call) if expected is not None else ():
        with rewound(devices):
            actual = attempt(form, tensors)
        if expected and actual and compare.agree(expected, list(actual.values()), compare.TOLERANCES[accuracy]):
            for name in tensors.keys() - call.tensors.keys():
                notes.advise(f"Where the model is called without `{name}`, give the file {fill} for it.")
            return tensors
    return None


def _filled(form: Interface, call: Interface) -> Iterator[tuple[str, Tensors]]:
    """Yield the call's tensors with those that it lacks. An axis of these may follow one that has changed its size."""
    shared = [name for name in form.names if name in call.tensors]
    missing = {name: tensor for name, tensor in form.tensors.items() if name not in shared}
    pairs = (pair for name in shared for pair in zip(form.tensors[name].shape, call.tensors[name].shape, strict=True))
    sizes = {old: new for old, new in pairs if old != new}
    options = dict.fromkeys(
        tuple(
            tuple(sizes.get(size, size) if axis not in kept else size for axis, size in enumerate(tensor.shape))
            for tensor in missing.values()
        )
        for kept in ((), (0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2, 3))
    )
    device = call.tensors[shared[0]].device if shared else None
    for (fill, value), shapes in itertools.product({"zeros": 0, "ones": 1}.items(), options):
        made = {
            name: torch.full(shape, value, dtype=tensor.dtype, device=device)
            for (name, tensor), shape in zip(missing.items(), shapes, strict=True)
        }
        yield fill, {name: made[name] if name in made else call.tensors[name] for name in form.names}
        if not missing:
            return


def _is_shorter_list(form: Interface, other: Interface) -> bool:
    """Whether a call has the same arguments with fewer items, as a detector's last batch of images has."""
    ours, theirs = ({re.sub(r"_\d+", "_0", name) for name in each.names} for each in (form, other))
    return ours == theirs and len(other.names) < len(form.names)
