"""The prompts on which the files are checked: the user's own, and made-up ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common import trees
from lightning_forge.errors import ExportError
from lightning_forge.exporter.generation import huggingface
from lightning_forge.exporter.generation.huggingface import GenerativeModel
from lightning_forge.exporter.model.huggingface_cache import caches_in
from lightning_forge.exporter.model.interface import Tensors

NEW_TOKENS = 8
LEFT_PADDED = "a left-padded batch"

_ROWS, _SHORT = 3, 12
# Past the distance up to which T5 tells positions apart. The upper bound is for the memory that attention takes.
_LONG, _LONGEST = 160, 1100
_MAX_REAL = 2
_MOST_TEXTS, _MOST_TOKENS = 32, 2048


def read_prompt(model: GenerativeModel, example: Any) -> Tensors | None:
    """Return the prompt in a call or a batch: the tensor named as the model's input, or else the first like it."""
    for cache in caches_in(example):
        huggingface.check_cache(cache, "The example holds")
    found, is_text = dict(trees.tensors(example)), model.input_name == "input_ids"

    def fits(tensor: Tensor) -> bool:
        if not is_text:
            return tensor.is_floating_point() and tensor.ndim > 1 and model.input_shape in (None, tensor.shape[1:])
        is_integer = tensor.dtype in (torch.int32, torch.int64) and tensor.ndim == 2 and tensor.numel() > 0
        return is_integer and bool(tensor.min() >= 0) and bool(tensor.max() < model.vocabulary)

    paths = sorted((path for path in found if fits(found[path])), key=lambda path: path[-1:] != (model.input_name,))
    if not paths:
        return None
    data = found[paths[0]].detach().cpu()
    if not is_text:
        return {model.input_name: data}
    mask = found.get((*paths[0][:-1], "attention_mask"), data[:0])
    mask = mask.ne(0).cpu() if mask.shape == data.shape else torch.ones_like(data)
    return {"input_ids": data.long(), "attention_mask": mask.long()}


def choose_prompts(model: GenerativeModel, real: list[Tensors]) -> dict[str, Tensors]:
    """Return the prompts to decode from, by label. The first has several rows."""
    if model.input_name != "input_ids":
        return _signals(model, real)
    prompts = {LEFT_PADDED: _random_text(model, _ROWS, _SHORT)}
    for number, prompt in enumerate(real[:_MAX_REAL], 1):
        if (rows := prompt["attention_mask"].any(1)).any():
            prompts[f"real prompts {number}"] = _left_padded(model, {k: v[rows][:_ROWS] for k, v in prompt.items()})
    long = _random_text(model, 1, long_length(model, real))
    return prompts | {f"a prompt of {long['input_ids'].shape[1]} tokens": long}


def texts_in(model: GenerativeModel, real: list[Tensors]) -> list[Tensor]:
    """Return a decoder's real sequences without their padding, each once, and as many as are affordable."""
    texts: dict[tuple[int, ...], Tensor] = {}
    for prompt in [] if model.has_encoder else real:
        for ids, mask in zip(prompt["input_ids"], prompt["attention_mask"], strict=True):
            text = ids[mask != 0][: min(model.max_length or _MOST_TOKENS, _MOST_TOKENS)]
            if len(text) and len(texts) < _MOST_TEXTS and sum(map(len, texts)) < _MOST_TOKENS:
                texts[tuple(text.tolist())] = text
    return list(texts.values())


def calibration(model: GenerativeModel, real: list[Tensors], texts: list[Tensor]) -> list[Tensors]:
    """Return the prompts that a quantizer may see: an encoder's after those that are decoded, or every other text."""
    if model.has_encoder:
        return real[_MAX_REAL:]
    return [{"input_ids": text[None], "attention_mask": torch.ones_like(text)[None]} for text in texts[1::2]]


def long_length(model: GenerativeModel, real: Iterable[Tensors] = ()) -> int:
    """Return a length beyond that of the real prompts and of any sliding window, as far as that is affordable."""
    lengths = [model.window or 0, *(prompt["input_ids"].shape[1] for prompt in real)]
    return max([_LONG, *(length + NEW_TOKENS for length in lengths if length < _LONGEST)])


def _room(model: GenerativeModel) -> int:
    """The longest prompt that leaves positions for the new tokens."""
    return max(2, (model.max_prompt_length or 2 * _LONGEST) - (0 if model.has_encoder else NEW_TOKENS))


def _random_text(model: GenerativeModel, rows: int, length: int) -> Tensors:
    """Each row has more padding than the one before."""
    length = min(length, _room(model))
    ids = torch.randint(model.vocabulary, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= torch.arange(rows)[:, None] * length // (rows + 1)
    return {"input_ids": ids.masked_fill(~mask, model.pad_id), "attention_mask": mask.long()}


def _left_padded(model: GenerativeModel, prompt: Tensors) -> Tensors:
    """Training pads on the right, and a decoder continues from the last column."""
    order = prompt["attention_mask"].argsort(dim=1, stable=True, descending=model.has_encoder)
    length = min(int(prompt["attention_mask"].sum(1).max()), _room(model), _LONG)
    kept = order[:, :length] if model.has_encoder else order[:, -length:]
    return {name: tensor.gather(1, kept) for name, tensor in prompt.items()}


def _signals(model: GenerativeModel, real: list[Tensors]) -> dict[str, Tensors]:
    """Sounds or images, of one shape."""
    name = model.input_name
    if real:
        rows = torch.cat([prompt[name] for prompt in real if prompt[name].shape[1:] == real[0][name].shape[1:]])
        return {"real inputs": {name: rows[:2] if len(rows) > 1 else torch.cat([rows, rows.flip(-1)])}}
    if model.input_shape is None:
        raise ExportError(f'The shape of the `{name}` of {model} is not known. Give `inputs={{"{name}": ...}}`.')
    noise = torch.randn(2, *model.input_shape, generator=torch.Generator().manual_seed(0))
    return {"random inputs": {name: 0.3 * noise}}
