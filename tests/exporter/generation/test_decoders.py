"""Decoders: from a fit to files that ONNX Runtime and onnxruntime-genai decode from."""

import json
import shutil
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from lightning_forge import Export, ExportError, ExportReport, ForgeWarning, export_model, verify_export
from tests.exporter.generation import models
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A Llama with grouped-query attention and LoRA adapters, trained on 6 tokens."""
    peft, folder = pytest.importorskip("peft"), tmp_path_factory.mktemp("llama")
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    module = models.Finetuner(peft.get_peft_model(models.decoder("llama", layers=2), adapters))
    export = Export(folder / "m.onnx", generate=True, preflight=False)
    make_trainer(export, max_epochs=1, default_root_dir=folder).fit(module, models.text_batches())
    return types.SimpleNamespace(module=module, folder=folder, path=folder / "m.onnx", report=export.reports[0])


@pytest.mark.parametrize(("length", "padding"), [(1, [0]), (9, [0, 8, 3, 5]), (70, [30, 0])])
def test_the_file_gives_the_models_own_tokens(fitted, length, padding):
    ids, mask = models.prompts(length, padding)
    expected = models.own_tokens(fitted.module.model, 20, input_ids=ids, attention_mask=mask)
    assert len(set(expected[0])) > 5
    assert models.file_tokens(fitted.path, 20, input_ids=ids, attention_mask=mask) == expected


def test_the_report_names_the_cache_and_what_was_decoded(fitted):
    report, cache = ExportReport.load(fitted.path), [f"{n}.{kind}" for n in (0, 1) for kind in ("key", "value")]
    assert [spec.name for spec in report.inputs[2:]] == [f"past_key_values.{name}" for name in cache]
    assert [spec.name for spec in report.outputs] == ["logits", *(f"present.{name}" for name in cache)]
    assert (report.inputs[2].shape, report.limits) == (("batch_size", 2, "past_sequence", 8), ())
    assert any("left-padded" in note and "real prompts" in note and "160 tokens" in note for note in report.notes)
    assert report.side_files == ("genai_config.json",)


def test_adapters_are_merged_in_the_file_alone_and_heads_are_not_repeated(fitted):
    graph = onnx.load(fitted.path).graph
    assert not any("lora" in weight.name for weight in graph.initializer)
    assert not any(getattr(layer, "merged", False) for layer in fitted.module.modules())
    readers = [node.op_type for node in graph.node if "present.1.value" in node.input]
    assert readers == ["MatMul"]


def test_a_prompt_may_come_in_parts_and_be_padded_on_the_right(fitted):
    ids, mask = (tensor.flip(1) for tensor in models.prompts(9, [0, 2]))
    file = models.session(fitted.path)
    first = models.run(file, {"input_ids": ids[:, :4], "attention_mask": mask[:, :4]} | models.empty_cache(file, 2))
    cache = {name.replace("present", "past_key_values"): value for name, value in first.items() if name != "logits"}
    logits = models.run(file, {"input_ids": ids[:, 4:], "attention_mask": mask} | cache)["logits"]
    expected = fitted.module.model.eval()(ids, attention_mask=mask).logits[[0, 1], [8, 6]].detach()
    np.testing.assert_allclose(logits[:, 0], expected, atol=1e-4)


def test_a_mask_that_leaves_out_the_cache_raises(fitted):
    file = models.session(fitted.path)
    cache = {name: np.zeros((1, 2, 3, 8), np.float32) for name in models.empty_cache(file, 1)}
    with pytest.raises(Exception, match="out of data bounds"):
        models.run(file, {"input_ids": [[5]], "attention_mask": [[1]]} | cache)


@pytest.mark.parametrize("padding", [[0], [0, 4, 2]])
def test_onnxruntime_genai_gives_the_models_own_tokens(fitted, padding, monkeypatch):
    """It pads on the right, and the model's `generate` on the left."""
    ids, mask = models.prompts(7, padding)
    expected = fitted.module.model.eval().generate(input_ids=ids, attention_mask=mask, max_new_tokens=10)
    ids = torch.stack([row.roll(-count) for row, count in zip(ids, padding, strict=True)])
    assert models.genai_tokens(fitted.folder, 10, ids, monkeypatch) == expected[:, 7:].tolist()


def test_an_existing_file_is_verified_by_decoding(fitted):
    report = verify_export(fitted.module, fitted.path)
    assert report.passed
    assert any("56 of 56 greedy tokens" in note for note in report.notes)


def test_a_generate_that_does_more_than_the_graph_is_noticed(fitted, monkeypatch):
    """Each step still equals the model's `forward`, so only the comparison with `generate` can tell."""
    own = fitted.module.model.generate

    def reversing(input_ids, **settings):
        outputs = own(input_ids=input_ids.flip(1), **settings)
        outputs.sequences[:, : input_ids.shape[1]] = input_ids
        return outputs

    monkeypatch.setattr(fitted.module.model, "generate", reversing, raising=False)
    report = verify_export(fitted.module, fitted.path, generate=True)
    assert not report.passed
    assert all("in the model's own `generate`" in failure for failure in report.failures)


def test_int8_keeps_the_distribution_and_takes_over_the_folders_config(fitted, monkeypatch):
    sizes = {"hidden_size": 64, "max_position_embeddings": 24, "eos_token_id": None}
    model = models.decoder("gpt2", initializer_range=0.1, **sizes)
    for name in ("m.onnx", "m.onnx.json", "genai_config.json"):
        shutil.copy(fitted.folder / name, name)
    with pytest.warns(ForgeWarning) as caught:
        report = export_model(model, "small.onnx", generate=True, quantize="int8")
    assert any("replaces the genai_config.json of m.onnx" in str(warning.message) for warning in caught)
    assert json.loads(Path("genai_config.json").read_text())["model"]["decoder"]["filename"] == "small.onnx"
    assert report.size_bytes < 0.6 * 4 * model.num_parameters()
    ids, mask = models.prompts(7, [0])
    file = models.session("small.onnx")
    logits = models.run(file, {"input_ids": ids, "attention_mask": mask} | models.empty_cache(file, 1))["logits"]
    assert np.corrcoef(logits[0, 0], model(ids).logits[0, -1].detach())[0, 1] > 0.99
    expected = models.file_tokens("small.onnx", 3, input_ids=ids, attention_mask=mask)
    assert models.genai_tokens(".", 3, ids, monkeypatch) == expected
    assert verify_export(model, "small.onnx", generate=True).passed
    other = models.decoder("gpt2", initializer_range=0.5, **sizes)
    assert "KL divergence" in verify_export(other, "small.onnx", generate=True).failures[0]


def test_what_a_wrapper_does_late_in_a_real_text_is_noticed(fitted, monkeypatch):
    """As an activated adapter does, past the part of the prompts that is decoded."""
    own, text = fitted.module.model.forward, torch.randint(3, 60, (1, 300))
    text[0, 5] = 63

    def late(input_ids, **arguments):
        return own(input_ids=input_ids.flip(1) if (input_ids == 63).any() else input_ids, **arguments)

    monkeypatch.setattr(fitted.module.model, "forward", late, raising=False)
    assert (
        "After a real text of 300 tokens" in verify_export(fitted.module, fitted.path, text, generate=True).failures[0]
    )


def test_an_activated_lora_is_refused_by_name():
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5, 6])
    with pytest.raises(ExportError, match="activated LoRA"):
        export_model(peft.get_peft_model(models.decoder("llama"), adapter), "m.onnx", generate=True)


@pytest.mark.slow
def test_a_half_precision_model_goes_to_both_formats():
    model = models.decoder("llama", initializer_range=0.1).bfloat16()
    report = export_model(model, ["m.onnx", "m.pt2"], generate=True, dtype="float16")
    assert (report.inputs[2].dtype, report.others[0].side_files, model.dtype) == ("float16", (), torch.bfloat16)
    ids, mask = models.prompts(5, [0, 2])
    empty = [{kind: torch.zeros(2, 2, 0, 8).half() for kind in ("key", "value")}]
    logits = torch.export.load("m.pt2").module()(input_ids=ids, attention_mask=mask, past_key_values=empty)["logits"]
    expected = model.float()(ids, attention_mask=mask).logits[:, -1:]
    torch.testing.assert_close(logits.float(), expected, atol=0.02, rtol=0)


@pytest.mark.slow
def test_the_preflight_decodes_before_the_first_step():
    """This model's `generate` ignores the mask, which the graph does not."""
    model = models.decoder("gpt2")
    own = model.generate
    model.generate = lambda attention_mask, **settings: own(attention_mask=torch.ones_like(attention_mask), **settings)
    trainer = make_trainer(Export("m.onnx", generate=True))
    with pytest.raises(ExportError, match="Decoding from a left-padded batch"):
        trainer.fit(models.Finetuner(model), models.text_batches())
    assert (trainer.global_step, list(Path().glob("*.onnx*"))) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained(name, monkeypatch):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    prompt = tokenizer(["The capital of France is", "Once upon a time, in a small town by the sea,"], padding=True)
    prompt = {name: torch.tensor(prompt[name]) for name in ("input_ids", "attention_mask")}
    export_model(model, "m.onnx", generate=True)
    expected = models.own_tokens(model, 12, **prompt)
    assert models.file_tokens("m.onnx", 12, **prompt) == expected
    assert models.genai_tokens(".", 12, prompt["input_ids"][1:], monkeypatch) == expected[1:]
