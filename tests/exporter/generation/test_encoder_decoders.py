"""Encoder-decoders: one file for the encoder, and one for the decoder with its head."""

import os

import pytest
import torch

from lightning_forge import Export, export_model, verify_export
from lightning_forge.exporter.pipeline import preflight
from tests.exporter.generation import models
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy


@pytest.mark.slow
def test_t5_gives_its_own_tokens():
    module = models.Finetuner(models.t5())
    report = export_model(module, "m.onnx", generate=True)
    assert sorted(os.listdir()) == ["encoder-m.onnx", "encoder-m.onnx.json", "m.onnx", "m.onnx.json"]
    assert [spec.name for spec in report.others[0].outputs] == ["cross_key_values.0.key", "cross_key_values.0.value"]
    assert any("started the decoder with [0]" in note for note in report.notes)
    for length, padding in [(1, [0]), (40, [0, 39, 7])]:
        ids, mask = (tensor.flip(1) for tensor in models.prompts(length, padding))
        expected = models.own_tokens(module.model, 24, input_ids=ids, attention_mask=mask)
        assert models.file_tokens("m.onnx", 24, [0], input_ids=ids, attention_mask=mask) == expected
    assert len({tuple(row) for row in expected}) == 3
    with torch.no_grad():
        module.model.encoder.final_layer_norm.weight.neg_()
    assert not verify_export(module, "m.onnx", generate=True).passed


@pytest.mark.slow
def test_whisper_gives_its_own_tokens():
    model, features = models.whisper(), torch.randn(3, 8, 20)
    export_model(model, "m.onnx", generate=True)
    tokens = torch.ones(3, 1, dtype=torch.long)
    for _ in range(12):
        tokens = torch.hstack([tokens, model(features, decoder_input_ids=tokens).logits[:, -1:].argmax(2)])
    assert models.file_tokens("m.onnx", 12, [1], input_features=features) == tokens[:, 1:].tolist()


@pytest.mark.slow
def test_the_preflight_of_a_large_model_traces_both_graphs_without_weights(monkeypatch):
    monkeypatch.setattr(preflight, "LARGE_BYTES", 0)
    trainer = make_trainer(Export("m.onnx", generate=True), max_epochs=1, fast_dev_run=True)
    traced, try_tracers = [], preflight._try_tracers
    monkeypatch.setattr(preflight, "_try_tracers", lambda *given: traced.append(given[1]) or try_tracers(*given))
    trainer.fit(models.Finetuner(models.t5()), models.text_batches())
    assert [(trace.interface.target.key, trace.fake) for trace in traced] == [("", True), ("encoder", True)]


@pytest.mark.slow
def test_pretrained_t5_translates():
    transformers, name = pytest.importorskip("transformers"), "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    export_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), "m.onnx", generate=True)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    assert tokenizer.decode(models.file_tokens("m.onnx", 5, [0], **prompt)[0]) == "Das Haus ist wunderbar."


@pytest.mark.slow
def test_pretrained_whisper_starts_from_its_language_and_task():
    model = pytest.importorskip("transformers").AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    report = export_model(model, "m.onnx", generate=True)
    assert any("started the decoder with [50258, " in note for note in report.notes)
    assert any("`suppress_tokens`" in note for note in report.notes)
    features, start = torch.randn(1, 80, 3000), [50258, 50259, 50359, 50363]
    tokens = torch.tensor([start])
    for _ in range(4):
        tokens = torch.hstack([tokens, model(features, decoder_input_ids=tokens).logits[:, -1:].argmax(2)])
    assert models.file_tokens("m.onnx", 4, start, input_features=features) == tokens[:, 4:].tolist()
