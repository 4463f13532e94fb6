"""ONNX files compute what PyTorch computes, also on values that no example has."""

import json
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_forge import ExportError, export_model
from tests.exporter.formats.operators import Call, outcomes
from tests.exporter.models import assert_matches, module_of, rows
from tests.helpers import run_python


def assigned(x, row):
    x = x.clone()
    x[:] = row
    return x


def constants(x, y, ids):
    return [
        (lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-8), x),
        (lambda x: (x.abs() + 1e-10).log(), x),
        (lambda x: (1e-30 + x.abs()).log(), x),
        (lambda x: (x.abs() - -1e-9).log(), x),
        (lambda x: (1 - x.abs().clamp(max=1) * 0.999999).log(), x),
        (lambda x: (1 - x.abs().clamp(max=1) / 1.000001).log(), x),
        (lambda x: (x.double().abs() + 1e-100).log(), x),
        (lambda x: (1 - x.double().abs().clamp(max=1) * (1 - 1e-12)).log(), x),
        (lambda x: (x.double().abs() - -1e-300).log(), x),
        (lambda x: ((x.double() + 1e15) * 0.1).sin(), x),
        (lambda x, w: w * (x / (x.pow(2).mean(-1, keepdim=True) + 1e-12).sqrt()), x, y[0]),
        (lambda x: (x - 25).sigmoid(), x),
    ]


def floats(x, y, ids):
    unary = [F.logsigmoid, torch.expm1, torch.signbit, lambda x: x.abs().log1p(), lambda x: x.round() // 0.1]
    binary = [torch.atan2, torch.logaddexp, torch.hypot, torch.remainder, F.binary_cross_entropy_with_logits]
    return [*((function, x) for function in unary), *((function, x, y) for function in binary)]


def integers(x, y, ids):
    return [
        (lambda t: torch.div(t, 1000, rounding_mode="trunc"), ids),
        (lambda t: torch.div(t, -7, rounding_mode="floor"), ids),
        (lambda t: (t.clamp(1, 4), t.sign(), t.relu(), t.floor()), ids),
        (lambda t: (t.max(), t.min(1), t.sum(1), t**2), ids),
    ]


def indexing(x, y, ids):
    return [
        (lambda x, i, y: x.scatter_reduce(1, i, y, "mean", include_self=False), x, ids, y),
        (lambda x, i, y: x.scatter_reduce(1, i, y, "mean"), x, ids, y),
        (lambda x, i: (torch.where(x > 0, 0, -1.5), torch.where(x > 0, i, 0.5)), x, ids),
        (lambda x: (x.logcumsumexp(1), x.cummax(0)), x),
        (lambda x: x.abs().log().diagonal(1), x),
        (assigned, x, y[0]),
    ]


def layers(x, y, ids):
    return [
        (lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.2), x, ids[:, 0]),
        (lambda x: F.scaled_dot_product_attention(x, x, x), x[None]),
        (lambda x: x.norm(keepdim=True), x),
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("family", [constants, floats, integers, indexing, layers])
def test_operators_match_on_edge_values(family):
    calls = [Call.of(*call) for call in family(rows(), rows(), torch.arange(6).repeat(4, 1))]
    assert outcomes(calls) == ["ok"] * len(calls)


def test_the_comparison_notices_a_wrong_translation():
    def differs_when_traced(x):
        return x + 1e-8 * (not torch.compiler.is_exporting())

    assert outcomes([Call.of(differs_when_traced, rows())])[0].startswith("wrong: zeros")


@pytest.mark.heavy
def test_an_epsilon_survives_in_the_file():
    model = module_of(lambda self, x: self.net(x / (x.norm(dim=1, keepdim=True) + 1e-8)))
    export_model(model, "m.onnx", rows())
    assert_matches("m.onnx", model, torch.zeros(2, 6))


@pytest.mark.heavy
def test_a_gate_keeps_the_runtime_s_own_sigmoid():
    export_model(nn.SiLU(), "m.onnx", rows())
    assert [node.op_type for node in onnx.load("m.onnx").graph.node] == ["Sigmoid", "Mul"]


@pytest.mark.heavy
def test_an_option_that_onnx_lacks_is_refused_by_name():
    with pytest.raises(ExportError, match="no `divisor_override`"):
        export_model(nn.AvgPool2d(2, divisor_override=3), "m.onnx", torch.randn(2, 1, 4, 4))


@pytest.mark.heavy
def test_adaptive_pooling_takes_images_of_any_size():
    model = module_of(lambda self, x: (F.adaptive_avg_pool2d(x, (3, 2)), *F.adaptive_max_pool2d(x, (2, 3), True)))
    assert not export_model(model, "m.onnx", torch.randn(2, 3, 10, 14), dynamic={"x": [0, 2, 3]}).limits
    for size in [(20, 7), (9, 6), (2, 1)]:
        assert_matches("m.onnx", model, torch.randn(1, 3, *size))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_common_operator_is_right_or_refused():
    run_python("-m", "tests.exporter.formats.opinfo", "results.jsonl", timeout=3600)
    results = dict(map(json.loads, Path("results.jsonl").read_text().splitlines()))
    calls = [(name, label, outcome) for name, found in results.items() for label, outcome in found]
    assert [call for call in calls if call[2].startswith("wrong")] == []
    assert sum(any(outcome == "ok" for _, outcome in found) for found in results.values()) >= 430
