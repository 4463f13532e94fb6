import copy
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
import transformers
from torch.distributed.fsdp import fully_shard

from lightning_forge import ForgeWarning, MaterializeError, MetaInit, materialize, meta_init
from lightning_forge.common.checkpoints import WeightSource
from tests.helpers import make_trainer
from tests.meta.architectures import CLASSES, builder
from tests.meta.oracle import Holder, assert_as_eager, assert_same, deferred, eager, seed
from tests.meta.test_sharding import as_rank

SAMPLE = [
    *("llama", "gpt2", "gpt_neox", "gptj", "opt", "bloom", "falcon", "mistral", "mixtral", "qwen3_moe", "gemma2"),
    *("phi3", "deepseek_v3", "gpt_oss", "mamba", "mamba2", "rwkv", "recurrent_gemma", "xlnet", "bert", "modernbert"),
    *("deberta-v2", "albert", "roformer", "t5", "bart", "marian", "m2m_100", "whisper", "wav2vec2", "encodec", "vit"),
    *("vit_mae", "swin", "beit", "dinov2", "mobilenet_v2", "segformer", "clip", "siglip"),
]

# What the architectures say about their own default configs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("model_type", SAMPLE)
@pytest.mark.heavy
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


@pytest.mark.heavy
def test_seventy_billion_parameters_can_be_recorded():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with meta_init():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=8))
    assert sum(parameter.numel() for parameter in model.parameters()) > 68e9
    assert torch.equal(materialize(model.model.norm).weight, torch.ones(8192))
    assert model.lm_head.weight.is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
@pytest.mark.heavy
def test_from_pretrained_with_a_new_head(model_type, dtype):
    eager(builder(model_type), 1).save_pretrained("saved")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    assert_as_eager(lambda: load("saved", dtype=dtype, num_labels=3))


@pytest.mark.heavy
def test_from_pretrained_with_more_tokens_and_a_frozen_copy():
    eager(builder("gpt2"), 1).save_pretrained("saved")

    def build():
        model = transformers.AutoModelForCausalLM.from_pretrained("saved")
        model.resize_token_embeddings(520)
        return torch.nn.ModuleList([model, copy.deepcopy(model).requires_grad_(False)])

    assert_as_eager(build)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.heavy
def test_lora(options, pretrained):
    build = builder("llama")
    eager(build, 1).save_pretrained("saved")

    def wrapped():
        base = transformers.AutoModelForCausalLM.from_pretrained("saved") if pretrained else build()
        return lora(base, **options)

    assert_as_eager(wrapped)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "t5"])
def test_weights_from_a_saved_folder_of_shards(model_type):
    build = builder(model_type)
    saved = eager(build, 1)
    saved.save_pretrained("saved", max_shard_size="100KB")
    assert_same(materialize(deferred(build), weights="saved"), saved)


@pytest.mark.parametrize("saved_as", ["safetensors", "shards", "bin"])
@pytest.mark.parametrize("model_type", ["llama", "t5", "mixtral"])
def test_from_pretrained_is_deferred(model_type, saved_as):
    saved = eager(builder(model_type), 1).bfloat16()
    saved.save_pretrained("saved", max_shard_size="100KB" if saved_as == "shards" else "1GB")
    if saved_as == "bin":
        torch.save(safetensors.torch.load_file("saved/model.safetensors"), "saved/pytorch_model.bin")
        os.remove("saved/model.safetensors")

    def build():
        return type(saved).from_pretrained("saved", dtype=torch.float32)

    before = dict(os.environ), transformers.PreTrainedModel._load_pretrained_model
    expected, model = eager(build), deferred(build)
    assert (dict(os.environ), transformers.PreTrainedModel._load_pretrained_model) == before
    assert all(parameter.is_meta for parameter in model.parameters())
    shutil.rmtree("saved")  # as a temporary folder is
    assert_same(materialize(model), expected)


def lora(base, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options))


@pytest.mark.heavy
def test_a_rank_reads_only_its_slices_of_a_pretrained_model_with_adapters(monkeypatch):
    sizes = {"hidden_size": 96, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 96}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).save_pretrained("saved")

    def build():
        return lora(transformers.LlamaForCausalLM.from_pretrained("saved", dtype=torch.bfloat16))

    whole, read, counts = eager(build), WeightSource.read, []

    def counted(*args, **kwargs):
        counts.append((result := read(*args, **kwargs)).numel())
        return result

    monkeypatch.setattr(WeightSource, "read", counted)
    with as_rank(1, 2):
        mesh = torch.distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("pretrained",))
        model = materialize(deferred(lambda: fully_shard(build(), mesh=mesh)))
        for ours, full in zip(model.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.to_local(), full.chunk(2)[1], rtol=0, atol=0)
    assert sum(counts) < 0.51 * sum(parameter.numel() for parameter in whole.parameters())


def test_another_thread_loads_a_pretrained_model_as_usual():
    eager(builder("gpt2"), 1).save_pretrained("saved")
    with meta_init(), ThreadPoolExecutor(1) as pool:
        ours = transformers.AutoModel.from_pretrained("saved")
        theirs = pool.submit(transformers.AutoModel.from_pretrained, "saved").result()
    assert (ours.wte.weight.is_meta, theirs.wte.weight.is_meta) == (True, False)
    assert_same(materialize(ours), theirs)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["norm"]}], ids=str)
def test_a_saved_folder_loads_into_a_model_with_adapters(options):
    build = builder("llama")
    (base := eager(build, 1)).save_pretrained("saved")
    model = materialize(deferred(lambda: Holder(net=lora(build(), **options))), weights="saved").net
    expected = lora(base, **options).state_dict()
    ours = {key: value for key, value in model.state_dict().items() if "lora_A" not in key}
    torch.testing.assert_close(ours, {key: expected[key] for key in ours}, rtol=0, atol=0)


def test_adapters_that_start_from_the_base_weights_need_from_pretrained():
    build = builder("llama")
    eager(build, 1).save_pretrained("saved")
    model = deferred(lambda: lora(build(), use_dora=True))
    with pytest.raises(MaterializeError, match="Build the base model with `from_pretrained`"):
        materialize(model, weights="saved")
    with pytest.warns(ForgeWarning, match="initialized from the base weights"):
        materialize(model, weights="saved", strict=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto"),
    [("distilbert/distilgpt2", "AutoModelForCausalLM"), ("google-t5/t5-small", "AutoModelForSeq2SeqLM")],
)
def test_a_published_model_is_deferred_and_equals_eager(name, auto):
    peft = pytest.importorskip("peft")

    def build():
        return peft.get_peft_model(getattr(transformers, auto).from_pretrained(name), peft.LoraConfig())

    model = deferred(build)
    assert all(parameter.is_meta for parameter in model.parameters())
    torch.testing.assert_close(materialize(model).state_dict(), eager(build).state_dict(), rtol=0, atol=0)


class FineTuned(pl.LightningModule):
    def configure_model(self):
        # On a GPU, transformers would otherwise look for kernels on the Hub.
        self.model = lora(transformers.AutoModelForCausalLM.from_pretrained("saved", use_kernels=False).train())

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD([parameter for parameter in self.parameters() if parameter.requires_grad], 1.0)


@pytest.mark.heavy
@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_fine_tuning_in_a_trainer_equals_eager(precision, monkeypatch):
    # transformers asks for these on a GPU, and the CUDA stand-in keeps no memory statistics.
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (8 << 30, 8 << 30))
    eager(builder("llama"), 1).save_pretrained("saved")

    def fit(*callbacks):
        seed()
        trainer = make_trainer(*callbacks, precision=precision)
        trainer.fit(model := FineTuned(), torch.utils.data.DataLoader(torch.arange(12).view(2, 6)))
        return model

    ours, theirs = fit(callback := MetaInit()), fit()
    assert callback.report.nbytes >= sum(parameter.nbytes for parameter in theirs.parameters())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [True, False])
def test_a_file_with_older_key_names_is_left_to_from_pretrained(strict):
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
    state = transformers.BertModel(config).state_dict()
    torch.save({key.replace("LayerNorm.weight", "LayerNorm.gamma"): x for key, x in state.items()}, "old.pt")
    with pytest.raises(MaterializeError, match="from_pretrained") as raised:
        materialize(deferred(lambda: transformers.BertModel(config)), weights="old.pt", strict=strict)
    assert "strict=False" not in str(raised.value)
