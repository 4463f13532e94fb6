"""Small models of the architectures in transformers."""

import contextlib

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

CLASSES = {**MODEL_MAPPING_NAMES, **MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
MAX_PARAMETERS = 30_000_000

_COUNTS = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_encoder_layers num_experts_per_tok moe_topk",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
}
_WIDTHS = {
    4: "num_attention_heads num_heads n_head n_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads",
    16: "head_dim d_kv",
    64: "hidden_size d_model n_embd embed_dim dim emb_dim projection_dim",
    96: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size expert_ffn_hidden_size",
    512: "vocab_size max_position_embeddings vocab_size_per_layer_input",
}


def _shrink(config, tables):
    for table in tables:
        for limit, names in table.items():
            for name in names.split():
                with contextlib.suppress(Exception):  # a setting that is derived, or differs between layers
                    if type(value := getattr(config, name)) is int and value > limit:
                        setattr(config, name, limit)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, tables)
        elif name.endswith(("_token_id", "_index")) and type(value) is int and value >= 512 and _WIDTHS in tables:
            setattr(config, name, 1)
    return config


def builder(model_type):
    """A function that builds a small model of this type, or None if the default config cannot be made small."""
    name = CLASSES[model_type]
    for tables in ([_COUNTS, _WIDTHS], [_WIDTHS], [_COUNTS], []):

        def build(tables=tables):
            cls = getattr(transformers, name if isinstance(name, str) else name[0])
            config = _shrink(transformers.AutoConfig.for_model(model_type), tables)
            return cls(config if isinstance(config, cls.config_class) else config.get_text_config())

        with contextlib.suppress(Exception), torch.device("meta"):
            if sum(tensor.numel() for tensor in build().state_dict().values()) <= MAX_PARAMETERS:
                return build
    return None
