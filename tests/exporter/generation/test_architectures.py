"""Tiny configurations of current decoders. docs/generation.md has the same table."""

import re

import pytest
import torch

from lightning_forge import ExportError, export_model
from tests.exporter.generation import models
from tests.helpers import ROOT

EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"layers": 2, "sliding_window": 5, "head_dim": 8}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
EXPORTED = {
    "bloom": {},
    "cohere": {},
    "deepseek_v3": EXPERTS
    | LATENT
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    "falcon": {"alibi": True, "multi_query": False},
    "gemma": {"head_dim": 8},
    "gemma2": ALTERNATING,
    "gemma3_text": ALTERNATING,
    "glm4": {"head_dim": 8},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gpt_oss": EXPERTS | ALTERNATING,
    "gptj": {"rotary_dim": 4},
    "granite": {},
    "llama": {},
    "llama4_text": EXPERTS
    | {"layers": 2, "head_dim": 8, "attention_chunk_size": 5, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]},
    "mistral": WINDOW,
    "mixtral": EXPERTS,
    "mpt": {},
    "olmo2": {},
    "olmoe": EXPERTS,
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "phi": {},
    "phi3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS,
    "smollm3": {},
    "stablelm": {},
    "starcoder2": {},
}
REFUSED = {
    "lfm2": {"layers": 2, "full_attn_idxs": [1]},
    "mamba": {},
    "qwen3_next": EXPERTS | {"layers": 4, "head_dim": 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPORTED)
def test_each_row_gets_its_own_tokens_however_the_batch_is_padded(kind):
    model, (ids, mask) = models.decoder(kind, **EXPORTED[kind]), models.prompts(13, padding := [0, 12, 3])
    export_model(model, "m.onnx", generate=True)
    alone = [{"input_ids": ids[[n], count:], "attention_mask": mask[[n], count:]} for n, count in enumerate(padding)]
    expected = [models.own_tokens(model, 10, **prompt)[0] for prompt in alone]
    assert models.file_tokens("m.onnx", 10, input_ids=ids, attention_mask=mask) == expected
    ids, mask = (torch.stack([row.roll(-n) for row, n in zip(x, padding, strict=True)]) for x in (ids, mask))
    assert models.file_tokens("m.onnx", 10, input_ids=ids, attention_mask=mask) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", REFUSED)
def test_another_kind_of_state_is_refused_by_name(kind):
    with pytest.raises(ExportError, match="supports the keys and values of full or sliding-window attention"):
        export_model(models.decoder(kind, **REFUSED[kind]), "m.onnx", generate=True)


def test_the_manual_lists_these():
    table = (ROOT / "docs/generation.md").read_text().partition("## What is supported")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in table.splitlines() if line.count("|") == 4]
    listed = {
        name: result.split()[0].strip(".,") for _, _, names, result, _ in rows for name in re.findall("`(.+?)`", names)
    }
    assert listed == dict.fromkeys(EXPORTED, "Exported") | dict.fromkeys(REFUSED, "Refused")
