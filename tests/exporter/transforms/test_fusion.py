"""`optimize=True` on encoders, whose attention is written in several ways."""

import math

import pytest
import torch
from torch import nn

from lightning_forge import ExportReport, ForgeWarning, export_model, verify_export
from lightning_forge.exporter.pipeline import optimization
from tests.exporter.models import mlp, rows, run_file

pytestmark = pytest.mark.heavy


def by_hand(q, k, v, keep):
    scores = (q @ k.transpose(-1, -2) / math.sqrt(8)).masked_fill(~keep[:, None, None], -1e9)
    return scores.softmax(-1) @ v


def with_scaled_query(q, k, v, keep):
    return torch.softmax((q * 0.2) @ k.mT + (1 - keep[:, None, None].float()) * -1e4, 3) @ v


def stock(q, k, v, keep):
    return nn.functional.scaled_dot_product_attention(q, k, v, keep[:, None, None])


def causal_and_grouped(q, k, v, keep):
    return nn.functional.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True) * 1


def with_einsum(q, k, v, keep):
    scores = torch.einsum("b h i d, b h j d -> b h i j", q, k).masked_fill(~keep[:, None, None], -1e9)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


def with_soft_cap(q, k, v, keep):
    return (q @ k.mT).tanh().softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.out, self.norm = attend, nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x, keep):
        q, k, v = (part.unflatten(2, (4, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        return self.norm(x + self.out(self.attend(q, k, v, keep).transpose(1, 2).flatten(2))) * keep[..., None]


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, x, keep):
        return self.layer(x, src_key_padding_mask=~keep) * keep[..., None]


class WithWeights(nn.Module):
    """By default the layer also computes the weights, and so takes another path."""

    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x, keep):
        return self.layer(x, x, x, key_padding_mask=(~keep).float() * -1e9)[0]


def padded(length, lengths):
    return torch.randn(len(lengths), length, 32), torch.arange(length) < torch.tensor(lengths)[:, None]


@pytest.mark.parametrize(
    "attend", [by_hand, with_scaled_query, stock, causal_and_grouped, with_einsum, Stock, WithWeights]
)
def test_attention_is_fused_however_it_is_written(attend):
    model = (attend() if isinstance(attend, type) else Block(attend)).eval()
    report = export_model(model, "m.onnx", padded(6, [6, 3]), optimize=True, dynamic={"x": [0, 1], "keep": [0, 1]})
    assert report.fused["MultiHeadAttention"] == 1
    assert ExportReport.load("m.onnx") == report
    for inputs in (padded(40, [40, 1, 17]), padded(1, [1])):
        torch.testing.assert_close(run_file("m.onnx", *inputs)[0], model(*inputs), atol=1e-4, rtol=0)


def test_bert_keeps_its_inputs_and_outputs():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, initializer_range=0.3, **sizes)).eval()
    inputs = {"input_ids": torch.randint(50, (2, 6)), "attention_mask": padded(6, [6, 3])[1].long()}
    report = export_model(model, "m.onnx", inputs, optimize=True)
    assert (report.fused["MultiHeadAttention"], report.fused["SkipLayerNormalization"]) == (2, 4)
    ids, mask = torch.randint(50, (3, 30)), padded(30, [30, 2, 11])[1].long()
    torch.testing.assert_close(run_file("m.onnx", ids, mask), [*model(ids, mask).values()], atol=1e-4, rtol=0)
    assert verify_export(model, "m.onnx", inputs).fused == report.fused


def test_attention_of_another_kind_is_reported():
    with pytest.warns(ForgeWarning, match="1 attention layers of m.onnx were not fused"):
        export_model(Block(with_soft_cap), "m.onnx", padded(6, [6, 3]), optimize=True)


def test_a_model_without_attention_is_exported_all_the_same():
    model, x = mlp().eval(), rows()
    assert export_model(model, "m.onnx", x, optimize=True).fused == {}
    torch.testing.assert_close(run_file("m.onnx", x)[0], model(x))


def test_a_fused_file_that_does_not_match_is_not_published(monkeypatch):
    def verify(runtime, suite, dtype, tolerance, enforced):
        return real(runtime, suite, dtype, 0.0, enforced)

    real, model, inputs = optimization.verify, Block(stock).eval(), padded(6, [6, 3])
    monkeypatch.setattr(optimization, "verify", verify)
    with pytest.warns(ForgeWarning, match="No operator was fused"):
        assert export_model(model, "m.onnx", inputs, optimize=True).fused == {}
    assert verify_export(model, "m.onnx", inputs).passed
