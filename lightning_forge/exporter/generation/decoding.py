"""Decoding with the loaded files, and comparing each token with that of the model's own `generate`.

The test cases of a graph go through our own way of calling the model. This check does not, so it also finds a wrong
position, a wrong mask, or anything that the model's `generate` adds.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_forge.common.names import listing
from lightning_forge.exporter import compare, diagnostics, notes
from lightning_forge.exporter.generation import graphs, huggingface, prompts
from lightning_forge.exporter.generation.huggingface import GenerativeModel
from lightning_forge.exporter.generation.predictions import Predictions, RealTexts
from lightning_forge.exporter.generation.stepping import step_through
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.verification.checks import CheckResult, LoadedFile

# Each step reads the cache that the file itself has made, so rounding errors add up.
_ACCUMULATION = 10

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Decoded:
    """What the model's own `generate` made of a prompt.

    Attributes:
        sequences: What the decoder started from, and then the new tokens.
        logits: Those of each new token, before any penalty or suppression: [batch, new tokens, vocabulary].
    """

    prompt: Tensors
    sequences: Tensor
    logits: Tensor

    def right_padded(self) -> "Decoded":
        """Return the same with a decoder's prompt padded on the right, as onnxruntime-genai pads it."""
        order = self.prompt["attention_mask"].argsort(dim=1, stable=True, descending=True)
        prompt = {name: tensor.gather(1, order) for name, tensor in self.prompt.items()}
        return Decoded(prompt, torch.cat([prompt["input_ids"], self.sequences[:, order.shape[1] :]], 1), self.logits)


@dataclasses.dataclass(frozen=True)
class DecodingCheck:
    """A check on the decoder's file, followed by the encoder's if there is one. `expected` is by label."""

    expected: Mapping[str, Decoded]
    texts: RealTexts

    @classmethod
    def build(
        cls, reference: ReferenceModel, model: GenerativeModel, chosen: Mapping[str, Tensors], texts: list[Tensor]
    ) -> "DecodingCheck":
        """Run the model's own `generate` on each prompt, inside `reference.ready()`."""
        count = min(prompts.NEW_TOKENS, (model.max_length or 1 << 62) // 2)
        settings = {"count": count, "pad_id": model.pad_id}
        expected = {}
        for label, prompt in chosen.items():
            outputs = graphs.run(reference, model.outer_path, huggingface.generate, prompt | settings)
            expected[label] = Decoded(prompt, outputs["sequences"], outputs["logits"])
        if (left := expected.get(prompts.LEFT_PADDED)) is not None and not model.has_encoder:
            expected["the same padded on the right"] = left.right_padded()
        return cls(expected, RealTexts(reference, model, texts))

    def __call__(self, module: nn.Module, files: Sequence[LoadedFile]) -> CheckResult:
        """Decode from each prompt. A quantized file is held to the model's distribution, and not to its tokens."""
        if files[0].report.quantization and self.texts.texts:
            return CheckResult(by_default=self.texts.misses(files))
        actual = {}
        for label, decoded in self.expected.items():
            try:
                actual[label] = _decode(files, decoded)
            except Exception as error:
                _log.debug("The file raised while decoding from %s.", label, exc_info=True)
                return CheckResult((f"Decoding from {label}, the file raised {diagnostics.summary(error)}.",))
        want = torch.cat([decoded.logits.flatten(0, 1) for decoded in self.expected.values()])
        got = torch.cat([logits.flatten(0, 1) for logits in actual.values()])
        same = int((want.argmax(1) == got.argmax(1)).sum())
        note = f"{same} of {len(want)} greedy tokens were the model's own (from {listing(list(actual))})"
        if files[0].report.quantization:
            failures = Predictions.of(want).failures(got, f"of decoding from {listing(list(actual))}")
            return CheckResult(by_default=failures)
        tolerance = max(file.report.tolerance for file in files)
        found = (_mismatch(label, self.expected[label].logits, logits, tolerance) for label, logits in actual.items())
        failures = tuple(filter(None, found)) or self.texts.mismatches(files, _ACCUMULATION * tolerance)
        ties = "" if failures or same == len(want) else ", and the others were tied with them within the tolerance"
        notes.note(f"{note}{ties}.")
        return CheckResult(failures)


def _decode(files: Sequence[LoadedFile], decoded: Decoded) -> Tensor:
    """Return the file's logits for each new token. It is fed the model's tokens, so one tie does not spoil the rest."""
    start = decoded.sequences.shape[1] - decoded.logits.shape[1]
    return torch.stack(list(step_through(files, decoded.prompt, decoded.sequences[:, :-1], start)), 1)


def _mismatch(label: str, want: Tensor, got: Tensor, tolerance: float) -> str | None:
    """Describe the first token that differs by more than a tie, or else an error in the logits."""
    ours, theirs = got.argmax(2, keepdim=True), want.argmax(2, keepdim=True)
    is_wrong = want.gather(2, theirs) - want.gather(2, ours) > 2 * tolerance * compare.scale_of(want)
    advice = "If the model's `generate` does more than call it with a cache, leave `generate` out."
    if is_wrong.any():
        step, row, _ = is_wrong.transpose(0, 1).nonzero()[0].tolist()
        return (
            f"Decoding from {label}, new token {step + 1} of row {row} is {int(ours[row, step])} in the file, but "
            f"{int(theirs[row, step])} in the model's own `generate`. {advice}"
        )
    if (error := compare.error_of(want, got)) > (limit := _ACCUMULATION * tolerance):
        return (
            f"Decoding from {label}, the logits are off by {error:.1e} of their scale from those of the model's own "
            f"`generate` (tolerance {limit:.0e}). {advice}"
        )
    return None
