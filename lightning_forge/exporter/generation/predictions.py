"""Holding a language model's file to the model's own predictions on real text."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_forge.exporter import compare, notes
from lightning_forge.exporter.generation import graphs, huggingface
from lightning_forge.exporter.generation.huggingface import GenerativeModel
from lightning_forge.exporter.generation.stepping import after_each_token, step_through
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

    @functools.cached_property
    def _last_logits(self) -> list[Tensor]:
        run = functools.partial(graphs.run, self.reference, self.model.outer_path, huggingface.predict_last)
        with self.reference.ready():
            return [run({"input_ids": text[None]})["logits"][:, 0] for text in self.texts]

    def mismatches(self, files: Sequence[LoadedFile], tolerance: float) -> tuple[str, ...]:
        """Give a float file each text whole, so that whatever wraps the model and acts on some of its tokens shows."""
        for text, want in zip(self.texts, self._last_logits if self.texts else (), strict=True):
            (got,) = step_through(files, {"attention_mask": torch.ones_like(text)[None]}, text[None], len(text))
            if not (error := compare.error_of(want, got)) <= tolerance:
                return (
                    f"After a real text of {len(text)} tokens, the logits are off by {error:.1e} of their scale from "
                    f"the model's (tolerance {tolerance:.0e}). An adapter or wrapper does more than a file can hold.",
                )
        if self.texts:
            notes.note(f"The logits matched after each of {len(self.texts)} real texts.")
        return ()

    def misses(self, files: Sequence[LoadedFile]) -> tuple[str, ...]:
        """Hold a quantized file to the limits, at every position."""
        ids = nn.utils.rnn.pad_sequence(self.texts, batch_first=True)
        scores, tokens = (
            nn.utils.rnn.pad_sequence([getattr(each, name) for each in self._expected]) for name in ("scores", "tokens")
        )
        steps = list(map(Predictions.compare, map(Predictions, scores, tokens), after_each_token(files, ids)))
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
