"""What the exporter knows about the calling conventions of Hugging Face models. transformers is never imported."""

import copy
from collections import UserDict
from typing import Any

from torch import Tensor, nn

from lightning_forge.exporter.calls import Call

LABEL_NAMES = ("start_positions", "end_positions", "next_sentence_label")
DECODER_INPUT = "decoder_input_ids"


def with_decoder_inputs(module: nn.Module, call: Call) -> Call:
    """Add `decoder_input_ids` beside `labels`, made from those as an encoder-decoder model in `module` makes them."""

    def extended(value: Any) -> Any:
        if not isinstance(value, dict | UserDict) or value.get(DECODER_INPUT) is not None:
            return value
        if isinstance(labels := value.get("labels"), Tensor):
            value = copy.copy(value)
            value[DECODER_INPUT] = _shifted_right(module, labels)
        return value

    kwargs = extended(dict(call.kwargs))
    return Call(tuple(map(extended, call.args)), {name: extended(value) for name, value in kwargs.items()})


def can_generate(module: nn.Module) -> bool:
    """Whether `module` has the `generate` of transformers, whose calls of `forward` are its own business."""
    return is_a(module, "GenerationMixin")


def without_router_loss(model: Any) -> dict[str, bool]:
    """Return the argument that stops a mixture of experts from computing its training loss, which fails on a cache."""
    return {"output_router_logits": False} if getattr(model.config, "output_router_logits", False) else {}


def is_a(value: object, name: str) -> bool:
    """Whether `value` is an instance of a class with this name."""
    return any(cls.__name__ == name for cls in type(value).__mro__)


def _shifted_right(module: nn.Module, labels: Tensor) -> Tensor:
    models: list[Any] = [
        part for part in module.modules() if getattr(getattr(part, "config", None), "is_encoder_decoder", False)
    ]
    if not models or labels.ndim != 2:
        return labels.clamp(min=0)  # any valid ids serve as an example
    for model in models:
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return model.prepare_decoder_input_ids_from_labels(labels=labels)  # type: ignore[no-any-return]
    config = models[0].config
    shifted = labels.roll(1, 1)
    shifted[:, 0] = getattr(config, "decoder_start_token_id", None) or 0
    return shifted.masked_fill(shifted < 0, getattr(config, "pad_token_id", None) or 0)
