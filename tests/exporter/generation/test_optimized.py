"""Decoders with fused operators, in fewer bits, and in half precision."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from lightning_forge import ExportError, export_model, verify_export
from lightning_forge.exporter.generation.predictions import Predictions
from tests.exporter.generation import models
from tests.exporter.models import module_of, rows, run_file

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*is not faster in int")]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "settings", "rotations"),
    [
        ("llama", {}, 2),
        slow("mistral", {"sliding_window": 5}, 2),
        slow("mistral", {"sliding_window": 2000}, 2),
        slow("gpt2", {}, 0),
        slow("qwen3", {"head_dim": 16}, 2),
    ],
)
def test_the_cache_is_written_in_place(kind, settings, rotations, monkeypatch):
    model = models.decoder(kind, **settings | {"eos_token_id": None})
    report = export_model(model, "m.onnx", generate=True, optimize=True)
    assert (report.fused["GroupQueryAttention"], report.fused.get("RotaryEmbedding", 0)) == (1, rotations)
    assert json.loads(Path("genai_config.json").read_text())["search"]["past_present_share_buffer"]
    ids, mask = models.prompts(9, padding := [0, 8, 3])
    expected = models.own_tokens(model, 12, input_ids=ids, attention_mask=mask)
    assert models.file_tokens("m.onnx", 12, input_ids=ids, attention_mask=mask) == expected
    on_the_right = torch.stack([row.roll(-count) for row, count in zip(ids, padding, strict=True)])
    tokens = models.genai_tokens(".", 12, on_the_right, monkeypatch)
    assert tokens == [row[: row.index(0) + 1] + [0] * (11 - row.index(0)) if 0 in row else row for row in expected]
    ids, mask = models.prompts(2030 if settings.get("sliding_window", 0) > 1000 else 100, [0])
    expected = models.own_tokens(model, 4, input_ids=ids, attention_mask=mask)
    assert models.file_tokens("m.onnx", 4, input_ids=ids, attention_mask=mask) == expected
    assert verify_export(model, "m.onnx", generate=True).passed


@pytest.mark.slow
def test_int4_keeps_a_fact_and_stores_a_tied_table_once():
    model = models.decoder("llama", vocab_size=512, hidden_size=64, tie_word_embeddings=True, initializer_range=0.05)
    texts, optimizer = torch.randint(3, 512, (8, 12)), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        model(texts, labels=texts).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    report = export_model(model, "m.onnx", texts, generate=True, quantize="int4", optimize=True)
    assert report.quantization == "int4, blocks"
    assert any("At 96 positions of real text" in note for note in report.notes)
    assert sum(np.prod(weight.dims) == 512 * 64 for weight in onnx.load("m.onnx").graph.initializer) == 1
    start = {"input_ids": texts[:, :3], "attention_mask": torch.ones_like(texts[:, :3])}
    assert models.file_tokens("m.onnx", 9, **start) == texts[:, 3:].tolist()


def test_int4_needs_real_text():
    with pytest.raises(ExportError, match="int4 needs real data"):
        export_model(models.decoder("gpt2"), "m.onnx", generate=True, quantize="int4")


def test_one_changed_fact_fails_though_the_mean_divergence_is_small():
    logits = 10 * torch.eye(50).repeat(20, 1)
    changed = logits.clone()
    changed[7, 8] = 11
    assert "1 of the tokens that the model is sure of changed" in Predictions.of(logits).failures(changed, "")[0]
    assert not Predictions.of(logits).failures(logits * 0.9, "")


@pytest.mark.parametrize("method", [None, lambda model, x: nn.functional.normalize(model(x))])
def test_float16_keeps_an_epsilon_that_it_would_round_to_zero(method):
    model = module_of(lambda self, x: nn.functional.normalize(self.net(x)), net=nn.Linear(6, 3, bias=False))
    export_model(model, "m.onnx", rows(), dtype="float16", method=method)
    x = rows() * torch.tensor([[0], [1], [1], [1]])
    torch.testing.assert_close(run_file("m.onnx", x.half())[0].float(), model(x), atol=5e-3, rtol=0)


def test_float16_keeps_rotary_angles_exact_at_late_positions():
    model = models.decoder("llama", initializer_range=0.15, max_position_embeddings=4096)
    report = export_model(model, "m.onnx", generate=True, dtype="float16")
    assert any("compute in float32" in note and "rotary_emb" in note for note in report.notes)
    (ids, mask), file = models.prompts(3000, [0]), models.session("m.onnx")
    logits = models.run(file, {"input_ids": ids, "attention_mask": mask} | models.empty_cache(file, 1))["logits"]
    np.testing.assert_allclose(logits[0, 0], model(ids).logits[0, -1].detach(), atol=0.02)
