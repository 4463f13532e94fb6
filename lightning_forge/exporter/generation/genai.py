"""The configuration with which onnxruntime-genai loads a decoder."""

import json

from lightning_forge.exporter.generation.huggingface import GenerativeModel
from lightning_forge.exporter.model.huggingface_cache import PAST, PRESENT
from lightning_forge.exporter.model.interface import Tensors

CONFIG_NAME = "genai_config.json"

_DEFAULT_CONTEXT = 2048  # for a model without a limit of its own
_SEARCH_SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size", "min_length"),
    *("num_beams", "length_penalty"),
)


def problem(model: GenerativeModel, inputs: Tensors) -> str | None:
    """Return why onnxruntime-genai cannot run the decoder that takes `inputs`, or None if it can."""
    if model.has_encoder:
        return "it is an encoder-decoder"
    if len({(tensor.shape[1], tensor.shape[3]) for name, tensor in inputs.items() if name.startswith(PAST)}) > 1:
        return "its cached keys and values are not all of one shape"
    return None


def config_text(model: GenerativeModel, file_name: str, inputs: Tensors, vocabulary: int, *, in_place: bool) -> str:
    """Return the content of the configuration for the decoder in `file_name`, which gives `vocabulary` logits."""
    _, heads, _, head_size = inputs[f"{PAST}.0.key"].shape
    query_heads = getattr(model.decoder_config, "num_attention_heads", heads)
    context = model.max_length or _DEFAULT_CONTEXT
    decoder: dict[str, object] = {
        "filename": file_name,
        "session_options": {"provider_options": []},
        "head_size": head_size,
        "hidden_size": getattr(model.decoder_config, "hidden_size", query_heads * head_size),
        "num_attention_heads": query_heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": sum(name.startswith(PAST) for name in inputs) // 2,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": f"{PAST}.%d.key",
            "past_value_names": f"{PAST}.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": f"{PRESENT}.%d.key",
            "present_value_names": f"{PRESENT}.%d.value",
        },
    }
    tokens = {f"{kind}_token_id": [id_ for id_ in model.token_ids(kind) if id_ < vocabulary] for kind in ("bos", "eos")}
    search = {name: value for name in _SEARCH_SETTINGS if (value := model.generation_setting(name)) is not None}
    config = {
        "model": {
            "type": "decoder",  # a named type such as "gpt2" stands for another layout of the cache
            "vocab_size": vocabulary,
            "context_length": context,
            "pad_token_id": model.pad_id,
            "bos_token_id": next(iter(tokens["bos_token_id"]), model.pad_id),
            "eos_token_id": tokens["eos_token_id"] or model.pad_id,
            "decoder": decoder,
        },
        "search": {"do_sample": False, "max_length": context, "past_present_share_buffer": in_place} | search,
    }
    return json.dumps(config, indent=1) + "\n"
