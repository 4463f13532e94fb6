"""Noticing the work between the data loader and the exported method, which the file leaves out."""

import torch
from torch import Tensor

from lightning_forge.exporter import notes
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture.recording import MethodPath
from lightning_forge.exporter.inputs.capture.samples import TRAINING, Sample
from lightning_forge.exporter.model.targets import Target

REMEDY = "Do the same where it is served, or give `method=` a method or function that includes it."

_VALUES_TRIED = 64


def note_preprocessing(target: Target, sample: Sample, call: Call) -> None:
    """Say what the batch hooks and the step computed for `call`.

    In a training step that may be augmentation, which a served model does not want, so there it is no warning.
    """
    say = notes.advise if sample.step == TRAINING else notes.warn
    inputs = call.named_tensors(target.signature())
    by_step = [name for name, tensor in inputs.items() if _is_computed(tensor, sample.batch)]
    if by_step and sample.calls_of(MethodPath.of(target)):
        say(
            f"`{sample.step}` computes `{'`, `'.join(by_step)}` before it calls {target}, so the exported model takes "
            f"those values, and not the batch's own. {REMEDY}"
        )
    if (loaded := sample.loaded) is None:
        return
    by_hooks = [name for name, tensor in inputs.items() if _is_computed(tensor, loaded)]
    if by_hooks and any(_is_computed(tensor, loaded) for tensor in sample.batch.tensors().values()):
        say(
            f"`{'` or `'.join(sample.hooks)}` changes the batch, so the exported model takes "
            f"`{'`, `'.join(by_hooks)}` as that leaves it, and not as the data loader gives it. {REMEDY}"
        )


def _is_computed(tensor: Tensor, batch: Call) -> bool:
    """Whether a tensor has values that are not the batch's. Reshaping, slicing, casting and padding make none."""
    sources = [source.flatten() for source in batch.tensors().values() if _is_dense(source)]
    if not _is_dense(tensor) or not sources or not tensor.any():
        return False
    values = tensor.flatten()
    if tensor.is_floating_point():
        values = values[:: tensor.numel() // _VALUES_TRIED | 1]
        values = values[values.isfinite() & (values != 0)]
        return any(all(not (source.to(tensor.dtype) == value).any() for source in sources) for value in values)
    # Other integers are often ones that the batch has somewhere, so how often each occurs has to fit too.
    own, counts = values[values != 0].long().unique(return_counts=True)
    integers = [source.long() for source in sources if not source.is_floating_point() or (source % 1 == 0).all()]
    alike = [source for source in integers if len(source) == len(values)]
    found = [source[source != 0].unique(return_counts=True) for source in alike or integers]
    if alike:
        return not any(torch.equal(own, known) and torch.equal(counts, times) for known, times in found)
    if tensor.dtype == torch.bool:  # a part of a mask, or a mask that was made from other values
        return not any(known.tolist() == [1] for known, _ in found)
    return not found or not bool(torch.isin(own, torch.cat([known for known, _ in found])).all())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex() or tensor.is_quantized)
