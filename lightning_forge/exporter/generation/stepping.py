"""Feeding a decoder's files given tokens one at a time, since a file gives the logits of the last token alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.exporter.huggingface import DECODER_INPUT
from lightning_forge.exporter.model.huggingface_cache import PAST, PRESENT
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.verification.checks import LoadedFile


def step_through(files: Sequence[LoadedFile], prompt: Tensors, sequences: Tensor, start: int) -> Iterator[Tensor]:
    """Yield the logits after the first `start` tokens of `sequences`, and after each further one.

    `files` are the decoder and any encoder. `prompt` is the encoder's input, or has the mask of those first tokens.
    """
    decoder = files[0]
    pasts = {name: tensor for name, tensor in decoder.interface.tensors.items() if name.startswith(PAST)}
    feed = {name: past.new_zeros(len(sequences), past.shape[1], 0, past.shape[3]) for name, past in pasts.items()}
    for encoder in files[1:]:
        feed |= encoder.run({name: prompt[name] for name in encoder.interface.names})
        feed |= {"encoder_attention_mask": prompt["attention_mask"]} if "attention_mask" in prompt else {}
    carried = {name.replace(PAST, PRESENT): name for name in pasts}
    # Copying the cache to and from the runtime's process would take longer than a step.
    step = getattr(decoder.runtime, "step", None) if decoder.dtype == torch.float32 else None
    for cached, end in zip([0, *range(start, sequences.shape[1])], range(start, sequences.shape[1] + 1), strict=True):
        feed["input_ids"] = sequences[:, cached:end]
        if "attention_mask" in decoder.interface.names:
            feed["attention_mask"] = nn.functional.pad(prompt["attention_mask"], (0, end - start), value=1)
        if step is not None:
            yield step(feed, carried)[:, -1]
            feed = {}
        else:
            outputs = decoder.run({name: feed[name] for name in decoder.interface.names})
            feed |= {past: outputs[present] for present, past in carried.items()}
            yield outputs["logits"][:, -1]


def after_each_token(files: Sequence[LoadedFile], ids: Tensor) -> Iterator[Tensor]:
    """Yield a decoder's logits for each column of texts that start in the first. What follows a text's end is idle."""
    return step_through(files, {"attention_mask": torch.ones_like(ids[:, :1])}, ids, 1)


def unfit_argument(files: Sequence[LoadedFile], given: Mapping[str, Any], tensors: Tensors) -> str | None:
    """Return why the files cannot answer a call of the model with these arguments, or None if they can."""
    known = ["labels", "attention_mask", *(files[1].interface.names if files[1:] else ["input_ids"])]
    needed = [known[2], *[DECODER_INPUT] * (len(files) > 1)]
    if missing := [name for name in needed if name not in tensors]:
        return f"it was called without `{missing[0]}`"
    if "position_ids" in tensors:  # they may only count the tokens, as the file does
        mask = tensors.get("attention_mask", torch.ones_like(tensors[known[2]])) != 0
        known += ["position_ids"] * bool(((tensors["position_ids"] == mask.cumsum(1) - 1) | ~mask).all())
    taken = {*known, *needed, "decoder_attention_mask", "cache_position"}
    others = [name for name, value in given.items() if name not in taken and trees.has_tensors(value)]
    return f"it was called with `{others[0]}`, which the file does not take" if others else None


def logits_of(files: Sequence[LoadedFile], tensors: Tensors, own: Tensor) -> Tensor:
    """Return the files' logits in the place of the model's `own`, which may be only the last. Padding keeps those."""
    if len(files) > 1:
        prompt = {"attention_mask": torch.ones_like(tensors["input_ids"])} if "input_ids" in tensors else {}
        steps = step_through(files, prompt | tensors, tensors[DECODER_INPUT], 1)
        return torch.stack(list(steps), 1)[:, -own.shape[1] :]
    ids = tensors["input_ids"].long()
    mask = tensors.get("attention_mask", torch.ones_like(ids)).ne(0).long()
    if own.shape[1] == 1:
        logits = torch.stack(list(step_through(files, {"attention_mask": mask}, ids, ids.shape[1])), 1)
    else:
        order = mask.argsort(dim=1, stable=True, descending=True)[:, : max(int(mask.sum(1).max()), 1)]
        found = torch.stack(list(after_each_token(files, ids.gather(1, order))), 1)
        places = (mask.cumsum(1) - 1).clamp(min=0)[:, -own.shape[1] :]
        logits = found[torch.arange(len(ids))[:, None], places]
    return logits.to(own).where(mask[:, -own.shape[1] :, None] != 0, own)
