import copy

import peft
import pytest
import torch
import transformers

from lightning_forge.meta import materialize, meta_init
from tests.meta.architectures import CLASSES, builder
from tests.meta.oracle import assert_as_eager, assert_same, deferred, eager

SAMPLE = [
    *("llama", "gpt2", "gpt_neox", "gptj", "opt", "bloom", "falcon", "mistral", "mixtral", "qwen3_moe", "gemma2"),
    *("phi3", "deepseek_v3", "gpt_oss", "mamba", "mamba2", "rwkv", "recurrent_gemma", "xlnet", "bert", "modernbert"),
    *("deberta-v2", "albert", "roformer", "t5", "bart", "marian", "m2m_100", "whisper", "wav2vec2", "encodec", "vit"),
    *("vit_mae", "swin", "beit", "dinov2", "mobilenet_v2", "segformer", "clip", "siglip"),
]

# What the architectures say about their own default configs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample_of_architectures_equals_eager(model_type):
    assert_as_eager(builder(model_type))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(set(CLASSES) - set(SAMPLE)))
def test_every_other_architecture_equals_eager(model_type):
    if (build := builder(model_type)) is None:
        pytest.skip("its default config cannot be made small")
    try:
        eager(build)
    except Exception as error:
        pytest.skip(f"eager cannot build it: {error!r}")
    assert_as_eager(build)


@pytest.mark.parametrize("model_type", ["llama", "vit", "mixtral"])
def test_recording_computes_no_parameter(model_type):
    assert all(parameter.is_meta for parameter in deferred(builder(model_type)).parameters())


def test_seventy_billion_parameters_can_be_recorded():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with meta_init():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=8))
    assert sum(parameter.numel() for parameter in model.parameters()) > 68e9
    assert torch.equal(materialize(model.model.norm).weight, torch.ones(8192))
    assert model.lm_head.weight.is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_from_pretrained_with_a_new_head(model_type, dtype):
    eager(builder(model_type), 1).save_pretrained("saved")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    assert_as_eager(lambda: load("saved", dtype=dtype, num_labels=3))


def test_from_pretrained_with_more_tokens_and_a_frozen_copy():
    eager(builder("gpt2"), 1).save_pretrained("saved")

    def build():
        model = transformers.AutoModelForCausalLM.from_pretrained("saved")
        model.resize_token_embeddings(520)
        return torch.nn.ModuleList([model, copy.deepcopy(model).requires_grad_(False)])

    assert_as_eager(build)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
@pytest.mark.parametrize("pretrained", [False, True])
def test_lora(options, pretrained):
    build = builder("llama")
    eager(build, 1).save_pretrained("saved")

    def wrapped():
        base = transformers.AutoModelForCausalLM.from_pretrained("saved") if pretrained else build()
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options))

    assert_as_eager(wrapped)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "t5"])
def test_weights_from_a_saved_folder_of_shards(model_type):
    build = builder(model_type)
    saved = eager(build, 1)
    saved.save_pretrained("saved", max_shard_size="100KB")
    assert_same(materialize(deferred(build), weights="saved"), saved)
