"""Leaving out of a call the optional arguments that only serve a loss. A served model is given no labels."""

import copy
import functools
import inspect
from collections import UserDict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common import trees
from lightning_forge.common.randomness import rewound
from lightning_forge.exporter import huggingface, notes
from lightning_forge.exporter._torch import is_fake
from lightning_forge.exporter.calls import Call, positional_parameters
from lightning_forge.exporter.model.interface import Interface
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.model.targets import Target

_LABEL_NAMES = {"labels", "label", "targets", "target", "y", *huggingface.LABEL_NAMES}
_TOLERANCE = 1e-5  # of an output's peak, for kernels that do not add in the same order each time


def without_labels(reference: ReferenceModel, target: Target, calls: Sequence[Call]) -> Sequence[Call]:
    """Return the calls without their labels, if running the model shows that no prediction depends on those.

    The name of an argument only makes it a candidate.
    """
    signature, fullest = target.signature(), max(calls, key=lambda call: len(call.tensors()))
    kept = unlabelled(fullest, signature).named_tensors(signature)
    names = ", ".join(f"`{name}`" for name in fullest.named_tensors(signature) if name not in kept)
    if not names:
        return calls
    note = f"{names} only served a loss or went unused, and so is no input. Give `inputs=` to keep it."
    reference.require(interface := Interface(target, fullest), interface.tensors, "a real batch")
    if _only_serve_a_loss(reference, target, fullest):
        notes.note(note)
        return [unlabelled(call, signature) for call in calls]
    extend = functools.partial(huggingface.with_decoder_inputs, reference.module)
    if len(extend(fullest).tensors()) > len(fullest.tensors()) and _only_serve_a_loss(
        reference, target, extend(fullest)
    ):
        notes.advise(f"{note} The decoder takes `{huggingface.DECODER_INPUT}` in its place.")
        return [unlabelled(extend(call), signature) for call in calls]
    if reference.errors:
        notes.note(f"{names} stays an input of {target}. With other labels or none, it raised {reference.errors[0]}.")
    return calls


def _only_serve_a_loss(reference: ReferenceModel, target: Target, labelled: Call) -> bool:
    def run(call: Call) -> list[Tensor] | None:
        with rewound([reference.device]):  # so that two calls can be compared
            outputs = reference.attempt(interface := Interface(target, call), interface.tensors)
        return outputs and list(outputs.values())  # type: ignore[return-value]

    bare = unlabelled(labelled, target.signature())
    reference.errors.clear()
    if not (outputs := run(bare)) or not (expected := run(labelled)):
        return False
    keys, inputs = iter(labelled.tensors()), bare.tensors()
    changed = run(labelled.map(lambda tensor: tensor if next(keys) in inputs else _other(tensor)))
    if changed is not None and len(changed) != len(expected):
        return False
    # A model may reject the other labels, as a detector does invalid boxes. Then only equal outputs count.
    stable = [
        output for output, other in zip(expected, changed or expected, strict=True) if nearly_equal(other, output)
    ]
    if len(outputs) == len(stable) == len(expected) and all(map(nearly_equal, outputs, expected)):
        return True  # the labels are not used
    if _scalars(outputs) >= _scalars(expected):
        return False  # no loss has gone
    if all(any(nearly_equal(output, other) for other in stable) for output in outputs):
        return True
    # Without labels the model takes another path, such as computing the logits of the last token only. That is its
    # own inference path, unless the labels were a condition: then other labels change more than the loss.
    return changed is not None and len(stable) - _scalars(stable) == len(expected) - _scalars(expected)


def _scalars(tensors: list[Tensor]) -> int:
    return sum(tensor.ndim == 0 for tensor in tensors)


def _other(labels: Tensor) -> Tensor:
    """Return other labels that are just as valid: the same ones in another order, if that differs."""
    if labels.layout != torch.strided or labels.is_nested:
        return labels * 0
    if not torch.equal(rolled := labels.roll(1), labels):
        return rolled
    return labels / 2 + 0.2 if labels.is_floating_point() else (labels == 0).to(labels.dtype)


def nearly_equal(first: Tensor, second: Tensor) -> bool:
    """Whether two runs gave the same tensor. Fake tensors, which only the preflight has, are compared by shape."""
    if first.shape != second.shape or (first.dtype, first.device) != (second.dtype, second.device):
        return False
    if is_fake(first) or is_fake(second) or not first.numel():
        return True
    if not first.is_floating_point():
        return torch.equal(first, second)
    peak = float(second.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=_TOLERANCE * peak, equal_nan=True)


def unlabelled(call: Call, signature: inspect.Signature) -> Call:
    """Return `call` without the optional arguments and dict entries that are named like labels."""
    required = {name for name, parameter in signature.parameters.items() if parameter.default is parameter.empty}
    positional = zip(positional_parameters(signature), call.args, strict=False)
    dropped = [
        index for index, (parameter, value) in enumerate(positional) if _is_label(parameter.name, value, required)
    ]
    args = [None if index in dropped else _without_entries(value) for index, value in enumerate(call.args)]
    while len(args) - 1 in dropped:
        args.pop()
    kwargs = _without_entries(dict(call.kwargs), required)
    return Call(tuple(args), {name: _without_entries(value) for name, value in kwargs.items()})


def _without_entries(value: Any, required: Collection[str] = ()) -> Any:
    if not isinstance(value, dict | UserDict):
        return value
    kept = copy.copy(value)
    for name in [name for name, item in value.items() if _is_label(name, item, required)]:
        del kept[name]
    return kept


def _is_label(name: object, value: object, required: Collection[str]) -> bool:
    return name in _LABEL_NAMES and name not in required and trees.has_tensors(value)
