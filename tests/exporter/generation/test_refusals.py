"""What `generate=True` cannot export is refused by name, and nothing is written."""

import os

import pytest
import torch
from torch import nn

from lightning_forge import Export, ExportError, export_model
from tests.exporter.generation import models
from tests.helpers import make_trainer


def refusal(module, *inputs, **settings):
    with pytest.raises(ExportError) as caught:
        export_model(module, "m.onnx", *inputs, generate=True, **settings)
    assert os.listdir() == []
    return str(caught.value)


def test_a_model_without_a_head():
    assert "language modeling head" in refusal(nn.Sequential(nn.Linear(2, 2), models.decoder("llama").model))


def test_method_chooses_among_several_models():
    both = nn.ModuleDict({"student": models.decoder("llama"), "teacher": models.decoder("mamba")})
    assert '`student`, `teacher`. Choose one, as in `method="student"`' in refusal(both)
    assert "MambaForCausalLM keeps" in refusal(both, method="teacher")


@pytest.mark.parametrize(("kind", "name"), [("mamba", "LinearAttentionLayer"), ("rwkv", "`state`")])
def test_a_recurrent_state(kind, name):
    assert name in refusal(models.decoder(kind, layers=2))


def test_a_quantized_cache():
    model = models.decoder("llama")
    model.generation_config.cache_implementation = "quantized"
    assert "QuantizedCache" in refusal(model)


def test_rotary_frequencies_that_depend_on_the_length():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert '"dynamic" RoPE scaling' in refusal(models.decoder("llama", rope_parameters=rope))


def test_a_static_cache_in_the_example():
    model = models.decoder("llama")
    cache = pytest.importorskip("transformers").StaticCache(model.config, max_cache_len=8)
    assert "StaticCache" in refusal(model, {"input_ids": torch.ones(1, 2, dtype=torch.long), "cache": cache})


def test_virtual_tokens():
    peft = pytest.importorskip("peft")
    adapter = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert "PromptTuningConfig" in refusal(peft.get_peft_model(models.decoder("llama"), adapter))


@pytest.mark.parametrize("example", [torch.randn(2, 3), torch.tensor([[64]]), torch.tensor([1, 2])])
def test_an_example_that_is_no_prompt(example):
    assert "holds no `input_ids`" in refusal(models.decoder("llama"), example)


@pytest.mark.parametrize("setting", [{"submodules": "model"}, {"dynamic": False}, {"outputs": ["logits"]}])
def test_settings_that_generation_decides(setting):
    with pytest.raises(ValueError, match="decides the files"):
        Export("m.onnx", generate=True, **setting)


def test_the_refusal_comes_before_the_first_step():
    trainer = make_trainer(Export("m.onnx", generate=True), max_epochs=1)
    with pytest.raises(ExportError, match="LinearAttentionLayer"):
        trainer.fit(models.Finetuner(models.decoder("mamba")), models.text_batches())
    assert trainer.global_step == 0
