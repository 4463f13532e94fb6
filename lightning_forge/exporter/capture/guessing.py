"""Calls that a method has not received, but might accept: for one that the steps never call, and without labels."""

import copy
import inspect
from collections import UserDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from lightning_forge.exporter import trees
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.capture.batches import Sample
from lightning_forge.exporter.capture.recording import Place

_LABELS = {"labels", "label", "targets", "target", "y", "start_positions", "end_positions", "next_sentence_label"}
_Kind = inspect.Parameter


def guesses(sample: Sample, path: str, signature: inspect.Signature) -> dict[object, Call]:
    """Return calls that fit `signature`, the likeliest first, under keys that mean the same for every batch."""
    found: dict[object, Call | None] = {"forward": sample.calls.get(Place(path))}
    if not path:
        batch = sample.batch.args[0]
        is_named = isinstance(batch, Mapping) or (trees.is_container(batch) and not isinstance(batch, list | tuple))
        if is_named:
            found["fields"] = Call((), {str(key): value for key, value in trees.children(batch).items()})
        found.update(sample.calls.items())
        if isinstance(batch, list | tuple):
            required = [each for each in _positional(signature) if each.default is each.empty]
            found["items"] = Call(tuple(batch[: max(len(required), 1)]))
        found["batch"] = sample.batch
        found["batch and index"] = Call((batch, 0))
    fitted = {key: _cut_to(call, signature) for key, call in found.items() if call is not None}
    return {key: call for key, call in fitted.items() if call is not None and call.tensors()}


def without_labels(call: Call, signature: inspect.Signature) -> Iterator[Call]:
    """Yield forms of `call` without the optional arguments and dict entries from which models compute a loss."""
    required = {name for name, each in signature.parameters.items() if each.default is each.empty}
    positional = dict(zip((each.name for each in _positional(signature)), call.args, strict=False))
    hidden = [index for index, (name, value) in enumerate(positional.items()) if _is_label(name, value, required)]
    args = [None if index in hidden else value for index, value in enumerate(call.args)]
    while len(args) - 1 in hidden:
        args.pop()
    seen = [call.tensors().keys()]
    for feed_decoder in (False, True):
        kwargs = _unlabelled(dict(call.kwargs), feed_decoder, required)
        form = Call(
            tuple(_unlabelled(value, feed_decoder) for value in args),
            {name: _unlabelled(value, feed_decoder) for name, value in kwargs.items()},
        )
        if form.tensors().keys() not in seen:
            seen.append(form.tensors().keys())
            yield form


def _is_label(name: object, value: object, required: Collection[str]) -> bool:
    return name in _LABELS and name not in required and trees.has_tensors(value)


def _unlabelled(named: Any, feed_decoder: bool, required: Collection[str] = ()) -> Any:
    if not isinstance(named, dict | UserDict):
        return named
    kept = copy.copy(named)
    for name in [name for name, value in named.items() if _is_label(name, value, required)]:
        del kept[name]
    # Hugging Face's encoder-decoder models make the decoder's input from the labels. Any valid ids serve as an example.
    if feed_decoder and isinstance(labels := named.get("labels"), Tensor) and named.get("decoder_input_ids") is None:
        kept["decoder_input_ids"] = labels.clamp(min=0)
    return kept


def _positional(signature: inspect.Signature) -> list[inspect.Parameter]:
    kinds = (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
    return [each for each in signature.parameters.values() if each.kind in kinds]


def _cut_to(call: Call, signature: inspect.Signature) -> Call | None:
    """Return `call` less the arguments that `signature` has no place for, or None if it then lacks some."""
    kinds = {each.kind for each in signature.parameters.values()}
    args = call.args if _Kind.VAR_POSITIONAL in kinds else call.args[: len(_positional(signature))]
    kwargs = {
        name: value for name, value in call.kwargs.items() if name in signature.parameters or _Kind.VAR_KEYWORD in kinds
    }
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return None
    return Call(args, kwargs)
