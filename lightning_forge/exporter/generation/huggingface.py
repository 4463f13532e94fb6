"""What generation knows about transformers: finding a model, calling it with a cache, and its own `generate`.

transformers is imported only once one of its models has been found.
"""

import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common.names import child_name, listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter.huggingface import can_generate, is_a, without_router_loss
from lightning_forge.exporter.model.huggingface_cache import CROSS, PAST, caches_in, flattened, other_kinds
from lightning_forge.exporter.model.interface import Tensors

# For each layer, its "key" and its "value", of shape [batch, heads, length, head size].
Layers = Sequence[Mapping[str, Tensor]]

_OTHER_MODALITIES = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
# Settings with which `generate` changes the logits before it picks a token, and the value at which each does nothing.
_TOKEN_RULES = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
_UNSUPPORTED = (
    "`generate=True` supports the keys and values of full or sliding-window attention in a DynamicCache. "
    "Leave `generate` out to export the model without a cache."
)


@dataclasses.dataclass(frozen=True)
class GenerativeModel:
    """A transformers model with a language modeling head.

    Attributes:
        path: Where it is in the user's module.
        outer_path: The path of the module whose `generate` the user calls: a PEFT wrapper, or the model itself.
    """

    module: Any
    path: str
    outer_path: str

    def __str__(self) -> str:
        return f"`{self.path}` ({type(self.module).__name__})" if self.path else type(self.module).__name__

    @property
    def has_encoder(self) -> bool:
        """Whether it is an encoder-decoder."""
        return bool(self.module.config.is_encoder_decoder)

    @property
    def input_name(self) -> str:
        """What a prompt consists of: "input_ids", or an encoder's "input_features" or "pixel_values"."""
        return str(self.module.main_input_name) if self.has_encoder else "input_ids"

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape of one input that is not text, where the configuration gives it."""
        config = self._prompt_config
        if self.input_name == "input_features" and hasattr(config, "num_mel_bins"):
            return config.num_mel_bins, 2 * config.max_source_positions
        if self.input_name == "pixel_values" and isinstance(size := getattr(config, "image_size", None), int):
            return config.num_channels, size, size
        return None

    @property
    def other_inputs(self) -> list[str]:
        """The images or sounds that a decoder takes beside text."""
        parameters = inspect.signature(self.module.forward).parameters
        return [] if self.has_encoder else [name for name in _OTHER_MODALITIES if name in parameters]

    @property
    def decoder_config(self) -> Any:
        """The configuration of the text decoder."""
        return self.module.config.get_text_config(decoder=True)

    @property
    def vocabulary(self) -> int:
        """The number of token ids that the decoder, and an encoder of text, both accept."""
        return min(getattr(config, "vocab_size", 1 << 62) for config in (self.decoder_config, self._prompt_config))

    @property
    def max_length(self) -> int | None:
        """The longest sequence that the decoder is meant for."""
        return _first_set(self.decoder_config, "max_target_positions", "max_position_embeddings", "max_seq_len")

    @property
    def max_prompt_length(self) -> int | None:
        """The longest text that the model is meant to read."""
        return _first_set(self._prompt_config, "max_position_embeddings") if self.has_encoder else self.max_length

    @property
    def window(self) -> int | None:
        """How far back the layers with local attention look."""
        return _first_set(self.decoder_config, "sliding_window", "attention_chunk_size", "window_size")

    @property
    def counts_columns(self) -> bool:
        """Whether padding between two tokens may add to their distance, as under a sliding window or ALiBi."""
        has_positions = "position_ids" in inspect.signature(self.module.forward).parameters
        return self.window is not None or not has_positions or bool(getattr(self.decoder_config, "alibi", False))

    @property
    def token_rules(self) -> list[str]:
        """The settings with which its `generate` penalizes, suppresses or forces tokens."""
        return [name for name, off in _TOKEN_RULES.items() if self.generation_setting(name) not in (None, off)]

    def generation_setting(self, name: str) -> Any:
        """Return an entry of the model's `generation_config`, or None."""
        return getattr(self.module.generation_config, name, None)

    def token_ids(self, kind: str) -> list[int]:
        """Return the ids of the "bos", "eos", "pad" or "decoder_start" token, of which there may be none or several."""
        name = f"{kind}_token_id"
        ids = self.generation_setting(name)
        ids = getattr(self.decoder_config, name, None) if ids is None else ids
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    @property
    def pad_id(self) -> int:
        """The token that pads a batch. A model that has none pads with its end token."""
        return next(id_ for id_ in (*self.token_ids("pad"), *self.token_ids("eos"), 0) if 0 <= id_ < self.vocabulary)

    @property
    def _prompt_config(self) -> Any:
        return getattr(self.module.config, "encoder", self.module.config) if self.has_encoder else self.decoder_config


def find_model(root: nn.Module, within: str = "") -> GenerativeModel:
    """Return the one generative model in the submodule `within` of `root`, or raise `ExportError`."""
    found: dict[str, nn.Module] = {}
    for name, module in root.get_submodule(within).named_modules(prefix=within):
        if can_generate(module) and not any(_is_inside(name, path) for path in found):
            found[name] = module
    if not found:
        raise ExportError(
            f"`generate=True` needs a Hugging Face model with a language modeling head, such as `AutoModelForCausalLM` "
            f"or `AutoModelForSeq2SeqLM` gives, and {f'`{within}`' if within else type(root).__name__} holds none. "
            "Leave `generate` out to export another kind of model."
        )
    if len(found) > 1:
        raise ExportError(
            f"`generate=True` found several models that can generate: {listing([f'`{path}`' for path in found])}. "
            f'Choose one, as in `method="{next(iter(found))}"`.'
        )
    ((path, module),) = found.items()
    wrappers = [(name, outer) for name, outer in root.named_modules() if is_a(outer, "PeftModel")]
    outer_path, outer = next(((name, outer) for name, outer in wrappers if _is_inside(path, name)), (path, None))
    model = GenerativeModel(module, path, outer_path)
    if outer is not None and (adapter := outer.active_peft_config).is_prompt_learning:
        raise ExportError(
            f"{model} has a {type(adapter).__name__} adapter, whose virtual tokens `generate=True` cannot put in a "
            "file. Use an adapter that changes the weights, such as LoRA, or leave `generate` out."
        )
    if outer is not None and getattr(adapter, "alora_invocation_tokens", None):
        raise ExportError(
            f"{model} has an activated LoRA (`alora_invocation_tokens`). It applies from those tokens on, which a file "
            "that sees only a cache cannot know. Use a plain LoRA."
        )
    if model.generation_setting("cache_implementation") == "quantized":
        raise ExportError(f"{model} is configured to generate with a QuantizedCache. {_UNSUPPORTED}")
    if kind := next((kind for kind in _rope_types(module) if "dynamic" in kind or kind == "longrope"), None):
        raise ExportError(
            f'{model} has "{kind}" RoPE scaling, which changes its frequencies as a sequence grows, and a file holds '
            "one set of them. Load the model with a fixed scaling in its `rope_parameters`, or leave `generate` out."
        )
    return model


def check_cache(cache: Any, holder: str) -> None:
    """Refuse another kind of cache. A sliding window becomes a full cache, in which the model's mask hides the rest."""
    if kinds := other_kinds(cache, sliding=True):
        raise ExportError(f"{holder} a cache of the kind {listing(kinds)}. {_UNSUPPORTED}")


def probe(model: Any, **prompt: Tensor) -> Tensors:
    """Let the model make its own cache, and refuse it if it is of another kind. Returns any encoder's output."""
    arguments = _first_step(model, prompt) if model.config.is_encoder_decoder else prompt
    outputs = model(**arguments, **without_router_loss(model), use_cache=True, return_dict=True)
    caches = list(caches_in(outputs))
    if not caches:
        states = [f"`{name}` ({type(value).__name__})" for name, value in outputs.items() if name != "logits"]
        kept = f"keeps its state in {listing(states)}" if states else "returns no cache"
        raise ExportError(f"{type(model).__name__} {kept}. {_UNSUPPORTED}")
    check_cache(caches[0], f"{type(model).__name__} keeps")
    return {"encoded": outputs.get("encoder_last_hidden_state", outputs.logits)}


def decode(model: Any, input_ids: Tensor, attention_mask: Tensor, past_key_values: Layers) -> Tensors:
    """Run a decoder on new tokens. The mask covers the cached tokens and then the new ones."""
    count, cache = input_ids.shape[1], _as_cache(past_key_values)
    past = past_key_values[0]["key"].shape[2] if past_key_values else 0
    # With these indices the trace has the length that transformers expects, and a mask that is too short raises.
    attention_mask = attention_mask.index_select(1, torch.arange(past + count, device=input_ids.device))
    if GenerativeModel(model, "", "").counts_columns:
        input_ids, attention_mask = _padded_on_the_left(input_ids, attention_mask, past)
    new_mask = attention_mask.narrow(1, past, count)
    arguments = {"input_ids": input_ids, "attention_mask": attention_mask, _cache_argument(model): cache}
    if "position_ids" in inspect.signature(model.forward).parameters:
        arguments["position_ids"] = (attention_mask.cumsum(1).narrow(1, past, count) - 1) * new_mask
    last = (new_mask * torch.arange(count, device=input_ids.device)).argmax(1)
    return {"logits": _logits_at(model, arguments, last), **flattened(cache)}


def encode(model: Any, **prompt: Tensor) -> Tensors:
    """Run the encoder, and return the keys and values that the decoder's cross-attention makes of its output.

    They come from one step of the decoder. No output depends on the rest of that step, so a graph does not keep it.
    """
    cache = _as_cache([], cross=[])
    model(**_first_step(model, prompt), **{_cache_argument(model): cache}, use_cache=True)
    return {name: tensor for name, tensor in flattened(cache).items() if name.startswith(CROSS)}


def decode_encoded(
    model: Any,
    input_ids: Tensor,
    past_key_values: Layers,
    cross_key_values: Layers,
    encoded_width: int,
    encoder_attention_mask: Tensor | None = None,
) -> Tensors:
    """Run the decoder of an encoder-decoder on new tokens."""
    from transformers.modeling_outputs import BaseModelOutput

    cache, key = _as_cache(past_key_values, cross_key_values), cross_key_values[0]["key"]
    # With a full cross-attention cache, the model reads only the shape of the encoder's output.
    encoded: Any = key.new_zeros(()).expand(key.shape[0], key.shape[2], encoded_width)
    arguments = {"decoder_input_ids": input_ids, "encoder_outputs": BaseModelOutput(encoded)}
    arguments |= {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
    logits = _logits_at(model, arguments | {_cache_argument(model): cache}, None)
    return {"logits": logits, **flattened(cache.self_attention_cache)}


def generate(model: Any, count: int, pad_id: int, **prompt: Tensor) -> Tensors:
    """Decode `count` tokens with the model's own `generate`. Returns the whole sequences and each step's raw logits."""
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "stop_strings": None}
    lengths = {"max_length": None, "max_new_tokens": count, "min_new_tokens": count, "pad_token_id": pad_id}
    cached = {"use_cache": True, "cache_implementation": None, **without_router_loss(model)}
    alone = {"synced_gpus": False}  # after a sharded run it would wait for the other ranks, which wait for this one
    with contextlib.ExitStack() as stack:
        logger = logging.getLogger("transformers")  # which comments on each setting that ours override
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        outputs = model.generate(
            **prompt, **greedy, **lengths, **cached, **alone, output_logits=True, return_dict_in_generate=True
        )
    return {"sequences": outputs["sequences"], "logits": torch.stack(outputs["logits"], 1)}


def predict(model: Any, input_ids: Tensor, count: int) -> Tensors:
    """Return the `count` likeliest tokens after each position of a text, with their log-probabilities."""
    logits = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), return_dict=True).logits[0]
    best = logits.float().log_softmax(1).topk(min(count, logits.shape[1]))
    return {"scores": best.values, "tokens": best.indices}


def predict_last(model: Any, input_ids: Tensor) -> Tensors:
    """Return the logits after a whole text."""
    return {"logits": _logits_at(model, {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}, None)}


def _padded_on_the_left(ids: Tensor, mask: Tensor, past: int) -> tuple[Tensor, Tensor]:
    """Move each row's padding before its tokens, where the cache then has it. Padding after cached tokens raises."""
    count, total = ids.shape[1], mask.sum(1, keepdim=True)
    new_mask = mask.narrow(1, past, count)
    real = new_mask.sum(1, keepdim=True)
    places = torch.where(new_mask != 0, count - real + new_mask.cumsum(1), (1 - new_mask).cumsum(1)) - 1
    is_late = (real < count) & (real < total)
    columns = torch.arange(past + count, device=ids.device)
    return ids.scatter(1, places + is_late * count, ids), (columns >= past + count - total).long()


def _logits_at(model: Any, arguments: Mapping[str, Any], positions: Tensor | None) -> Tensor:
    """Call the model, with its head on one position of each row alone. By default that is the last."""

    def select(states: Tensor) -> Tensor:
        if positions is None:
            return states.select(1, -1).unsqueeze(1)
        return states.gather(1, positions[:, None, None].expand(-1, 1, states.shape[2]))

    def before_head(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        selected.append(True)
        return select(args[0]), *args[1:]

    selected: list[bool] = []
    with (model.get_output_embeddings() or nn.Identity()).register_forward_pre_hook(before_head):
        logits: Tensor = model(**arguments, **without_router_loss(model), use_cache=True, return_dict=True).logits
    return logits if selected else select(logits)


def _first_step(model: Any, prompt: Mapping[str, Tensor]) -> dict[str, Tensor]:
    first = next(iter(prompt.values()))
    return {**prompt, "decoder_input_ids": torch.zeros(first.shape[0], 1, dtype=torch.long, device=first.device)}


def _as_cache(layers: Layers, cross: Layers | None = None) -> Any:
    from transformers import DynamicCache, EncoderDecoderCache

    cache = DynamicCache()
    for index, layer in enumerate(layers):
        cache.update(layer["key"], layer["value"], index)
    return cache if cross is None else EncoderDecoderCache(cache, _as_cache(cross))


def _cache_argument(model: Any) -> str:
    """Newer versions of transformers have renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else PAST


def _rope_types(model: nn.Module) -> Iterator[str]:
    for layer in model.modules():
        kind = getattr(layer, "rope_type", None)  # one, or one for each type of attention
        yield from map(str, kind.values() if isinstance(kind, dict) else filter(None, [kind]))


def _is_inside(path: str, ancestor: str) -> bool:
    return path.startswith(child_name(ancestor, ""))


def _first_set(config: Any, *names: str) -> int | None:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value > 0), None)
