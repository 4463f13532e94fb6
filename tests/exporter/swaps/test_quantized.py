"""The real layers of bitsandbytes and torchao, which both run on a CPU."""

import copy

import onnx
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_forge import Export, ExportError, export_model, portable_layers
from lightning_forge.exporter.pipeline import preflight
from lightning_forge.exporter.swaps import registry
from lightning_forge.exporter.swaps.layers import bitsandbytes
from tests.exporter.generation import models
from tests.exporter.models import run_file
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy
on_each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes").nn


def error_of(got, want):
    return ((got - want.cpu()).norm() / want.norm()).item()


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("LinearNF4", {"compute_dtype": torch.float32}, 1e-5),
        ("LinearFP4", {"compute_dtype": torch.bfloat16, "quant_storage": torch.bfloat16}, 0.02),
        ("Linear8bitLt", {"has_fp16_weights": False, "threshold": 6.0}, 0.03),
    ],
)
@on_each_device
def test_a_quantized_linear_layer_becomes_the_weights_that_it_stands_for(bnb, name, settings, limit, where):
    model, x = nn.Sequential(getattr(bnb, name)(64, 64, **settings), nn.Linear(64, 4)).to(where), torch.randn(9, 64)
    expected, state = model(x.to(where)), copy.deepcopy(model.state_dict())
    report = export_model(model, ["m.onnx", "m.pt2"], torch.randn(3, 64).to(where))
    assert [(swap.path, swap.replacement) for swap in report.swaps] == [("0", "torch.nn.modules.linear.Linear")]
    assert max(error_of(run_file(path, x)[0], expected) for path in ("m.onnx", "m.pt2")) < limit
    after = model(x.to(where)), model.state_dict()
    torch.testing.assert_close(after, (expected, state), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "settings"), [("LinearNF4", {}), ("Linear8bitLt", {"has_fp16_weights": False})])
def test_a_checkpoint_brings_its_own_scales_to_a_model_that_has_run(bnb, name, settings):
    live, saved = (nn.Sequential(getattr(bnb, name)(64, 64, **settings)) for _ in range(2))
    saved[0].weight.data *= 3
    x = torch.randn(9, 64)
    before, expected = (each.to("cpu")(x) for each in (live, saved))
    torch.save(saved.state_dict(), "saved.ckpt")
    report = export_model(live, "m.pt2", x, weights="saved.ckpt")
    assert not any("did not take" in note for note in report.notes)
    assert error_of(run_file("m.pt2", x)[0], expected) < 0.03
    assert torch.equal(live(x), before)


@pytest.mark.parametrize("name", ["EmbeddingNF4", "Embedding8bit"])
def test_a_quantized_embedding(bnb, name):
    model, ids = nn.Sequential(getattr(bnb, name)(20, 64)).to("cpu"), torch.randint(20, (3, 5))
    expected = model(ids)
    with portable_layers(model):
        assert type(model[0]) is nn.Embedding
        torch.testing.assert_close(model(ids), expected)


def test_weights_that_are_unpacked_wrongly_are_noticed(bnb, monkeypatch):
    wrong = bitsandbytes._plain(nn.Linear, lambda layer: bitsandbytes._from_4_bits(layer).T)
    monkeypatch.setitem(registry.BUILT_IN, "bitsandbytes.Linear4bit", wrong)
    monkeypatch.setattr(registry, "INEXACT", (wrong,))
    with pytest.raises(ExportError, match=r"differs by .* from the model with its own kernels"):
        export_model(nn.Sequential(bnb.LinearNF4(64, 64)).to("cpu"), "m.onnx", torch.randn(3, 64))


def qlora(folder, where):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    models.decoder("llama", hidden_size=64, intermediate_size=64, initializer_range=0.15).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=where)
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return models.Finetuner(peft.get_peft_model(base, adapters))


@on_each_device
def test_qlora_trains_as_without_export_and_its_adapters_are_merged(bnb, monkeypatch, where):
    monkeypatch.setattr(preflight, "LARGE_BYTES", 0)
    module, alone, export = qlora("base", where), qlora("base", where), Export("m.onnx", generate=True)
    make_trainer(export, accelerator=where, deterministic=True).fit(module, models.text_batches())
    make_trainer(accelerator=where, deterministic=True).fit(alone, models.text_batches())
    torch.testing.assert_close(module.state_dict(), alone.state_dict(), atol=0, rtol=0)
    assert not any("lora" in weight.name for weight in onnx.load("m.onnx").graph.initializer)
    assert sum(swap.original.startswith("bitsandbytes.") for swap in export.reports[0].swaps) == 7
    ids, mask = models.prompts(9, [0, 3])
    file = models.session("m.onnx")
    logits = models.run(file, {"input_ids": ids, "attention_mask": mask} | models.empty_cache(file, 2))["logits"]
    expected = alone.to(where).model(input_ids=ids.to(where), attention_mask=mask.to(where)).logits[:, -1:]
    assert error_of(torch.tensor(logits), expected) < 1e-4


def test_the_best_checkpoint_of_an_8_bit_model(bnb):
    class Tuner(models.Finetuner):
        def training_step(self, batch):
            self.log("loss", loss := self.model(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.model[1].parameters(), 0)

    model, x = nn.Sequential(bnb.Linear8bitLt(64, 64, has_fp16_weights=False), nn.Linear(64, 4)), torch.randn(8, 64)
    callbacks = (ModelCheckpoint(monitor="loss"), Export("m.pt2", weights="best", preflight=False))
    make_trainer(*callbacks, max_epochs=2, enable_checkpointing=True).fit(Tuner(model.to("cpu")), DataLoader(x, 8))
    assert error_of(run_file("m.pt2", x)[0], model(x)) < 0.03


@pytest.mark.slow
def test_float8_training_is_served_with_its_full_weights():
    float8, plain = (
        pytest.importorskip("torchao.float8"),
        nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16)),
    )
    model = float8.convert_to_float8_training(copy.deepcopy(plain), config=float8.Float8LinearConfig(emulate=True))
    report, x = export_model(model, "m.onnx", torch.randn(16, 32)), torch.randn(5, 32)
    assert [swap.original.rpartition(".")[2] for swap in report.swaps] == ["Float8Linear"] * 2
    assert any("from the model with its own kernels" in note for note in report.notes)
    torch.testing.assert_close(run_file("m.onnx", x)[0], plain(x))
    assert 1e-3 < error_of(run_file("m.onnx", x)[0], model(x)) < 0.1
