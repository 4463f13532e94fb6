"""Holding a quantized language model to the model's own predictions, at every position of real text."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.exporter import notes
from lightning_forge.exporter.generation import graphs, huggingface
from lightning_forge.exporter.generation.huggingface import GenerativeModel
from lightning_forge.exporter.model.huggingface_cache import PAST, PRESENT
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.verification.checks import LoadedFile

DIVERGENCE_LIMIT = 0.1  # of the mean KL divergence, in nats
SURE_LEAD = 0.5  # by which the model's token is likelier than the next, where it must stay the first

_KEPT_TOKENS = 256  # the rest of the vocabulary counts as one


@dataclasses.dataclass(frozen=True)
class Predictions:
    """For each position, the model's likeliest `tokens` and their log-probabilities."""

    scores: Tensor
    tokens: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "Predictions":
        """Keep the likeliest tokens of each row."""
        return cls(*logits.float().log_softmax(1).topk(min(_KEPT_TOKENS, logits.shape[1])))

    def compare(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return for each position the KL divergence of `logits`, and whether they change a token that was sure."""
        want, got = self.scores.double().exp(), logits.double().softmax(1).gather(1, self.tokens)
        is_changed = (logits.argmax(1) != self.tokens[:, 0]) & (want[:, 0] - want[:, 1] > SURE_LEAD)
        want, got = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1).clamp(min=1e-6) for each in (want, got))
        return (want * (want / got).log()).sum(1).clamp(min=0), is_changed

    def failures(self, logits: Tensor, source: str) -> tuple[str, ...]:
        """Note how far `logits` are from these predictions, and return that if it is too far."""
        divergences, changes = self.compare(logits)
        return _verdict(divergences, changes, source)


@dataclasses.dataclass(frozen=True)
class RealTexts:
    """Sequences without padding. A quantizer has seen at most every other one, from the second on."""

    reference: ReferenceModel
    model: GenerativeModel
    texts: list[Tensor]

    @functools.cached_property
    def _expected(self) -> list[Predictions]:
        run = functools.partial(graphs.run, self.reference, self.model.outer_path, huggingface.predict)
        with self.reference.ready():
            return [Predictions(**run({"input_ids": text[None], "count": _KEPT_TOKENS})) for text in self.texts]

    def failures(self, file: LoadedFile) -> tuple[str, ...]:
        """Feed an ONNX file all texts one token at a time, since it gives the logits of the last alone."""
        runtime: Any = file.runtime
        ids = nn.utils.rnn.pad_sequence(self.texts, batch_first=True)  # what follows a text's end is not looked at
        pasts = {name: tensor for name, tensor in file.interface.tensors.items() if name.startswith(PAST)}
        feed = {name: x.new_zeros(len(ids), x.shape[1], 0, x.shape[3]) for name, x in pasts.items()}
        carried = {name.replace(PAST, PRESENT): name for name in pasts}
        scores, tokens = (
            nn.utils.rnn.pad_sequence([getattr(each, name) for each in self._expected]) for name in ("scores", "tokens")
        )
        steps = []
        for end in range(1, ids.shape[1] + 1):
            feed |= {"input_ids": ids[:, end - 1 : end], "attention_mask": torch.ones_like(ids[:, :end])}
            steps.append(Predictions(scores[end - 1], tokens[end - 1]).compare(runtime.step(feed, carried)[:, 0]))
            feed = {}
        divergences, changes = (torch.stack(each, 1) for each in zip(*steps, strict=True))
        is_real = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, self.texts)))[:, None]
        worse = max(divergences[is_real], divergences[::2][is_real[::2]], key=lambda each: float(each.mean()))
        return _verdict(worse, changes[is_real], "of real text")


def _verdict(divergences: Tensor, changes: Tensor, source: str) -> tuple[str, ...]:
    """A search stops at the first form that passes, so without a margin other text would miss the limit by chance."""
    mean, margin = float(divergences.mean()), 2 * float(divergences.std(correction=0)) / len(divergences) ** 0.5
    text = (
        f"At {len(changes)} positions {source}, the mean KL divergence was {mean:.2g} +/- {margin:.1g} (limit "
        f"{DIVERGENCE_LIMIT}), and {int(changes.sum())} of the tokens that the model is sure of changed."
    )
    notes.note(text)
    return () if mean + margin <= DIVERGENCE_LIMIT and not changes.any() else (text,)
