"""Verification passes sound files, and catches each way of spoiling one."""

import copy
import dataclasses
import json
import math
import os
from pathlib import Path

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_forge import ExportError, ExportReport, export_model, verify_export
from lightning_forge.exporter import compare
from lightning_forge.exporter.verification import latency, suite
from tests.exporter.models import every_format, export_observed, mlp, module_of, rows

FIXTURES = Path(__file__).parent.parent / "fixtures"


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.spread = mlp(), nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        hidden = self.body(x)
        return {"mean": self.mean(hidden), "spread": self.spread(hidden)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("exported"), TwoHeads()
    export_model(model, [folder / name for name in ("m.onnx", "m.pt2", "m.pt")], rows())
    return folder, model


def edited(folder, edit):
    proto = onnx.load(folder / "m.onnx")
    edit(proto.graph)
    onnx.save(proto, "edited.onnx")
    return "edited.onnx"


@every_format
@pytest.mark.heavy
def test_a_sound_file_passes_on_inputs_that_it_was_not_traced_with(exported, path):
    folder, model = exported
    report = verify_export(model, folder / path, rows(), check_inputs=[rows(11)])
    assert (report.passed, report.device, list(report.errors)) == (True, "cpu", ["mean", "spread"])
    assert {"check_inputs[0]", "other values", "batch 1", "batch 7", "a repeated call"} <= set(report.checks)
    assert report.sha256 == ExportReport.load(folder / path).sha256
    assert min(report.latency_ms, report.eager_latency_ms) > 0


@every_format
@pytest.mark.parametrize("weight", ["body.0.weight", "body.1.weight", "spread.bias"])
def test_a_change_of_one_percent_in_a_weight_is_caught(exported, path, weight):
    folder, model = exported[0], copy.deepcopy(exported[1])
    model.get_parameter(weight).data *= 1.01
    report = verify_export(model, folder / path, rows())
    assert not report.passed
    assert report.errors["spread"] > 5 * report.tolerance


@every_format
def test_swapped_outputs_are_caught(exported, path):
    folder, model = exported[0], copy.deepcopy(exported[1])
    model.mean, model.spread = model.spread, model.mean
    assert "`mean` is off" in verify_export(model, folder / path, rows()).failures[0]


def test_outputs_in_another_order_or_number_are_caught(exported):
    folder, model = exported
    for edit in (lambda graph: graph.output.reverse(), lambda graph: graph.output.pop()):
        assert "the file returns" in verify_export(model, edited(folder, edit), rows()).failures[0]


@pytest.mark.parametrize("path", ["m.onnx", "m.pt2"])
def test_a_frozen_axis_is_caught(exported, path):
    def freeze(graph):
        graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4

    folder, model = exported
    if path == "m.onnx":
        path = edited(folder, freeze)
    else:
        torch.export.save(torch.export.export(model.eval(), (rows(),)), path)
    assert any("On batch 1, the file raised" in each for each in verify_export(model, path, rows()).failures)
    assert verify_export(model, path, rows(), dynamic=False).passed


@pytest.mark.parametrize("size", [1, 2, 32])
def test_a_heavy_model_is_checked_on_few_rows_and_still_on_more_than_it_was_traced_with(size, monkeypatch):
    monkeypatch.setattr(suite, "_HEAVY_WEIGHTS", 0)
    monkeypatch.setattr(latency, "_MAX_CALLS", 1)  # a heavy model uses up the time for timing in one call
    ran, traced = [], []

    def forward(self, x):
        with torch._C.DisableTorchFunction():  # or the tracer would see a size become a Python number
            (traced if torch.jit.is_tracing() else ran).append(int(x.shape[0]))
        return self.net(x)

    report = export_observed(module_of(forward), "m.pt", [(rows(size),), (rows(size),)])
    assert {"batch 1" if size > 1 else "the example", "negated values", "a repeated call"} <= set(report.checks)
    assert min(ran) < traced[0] < max(ran)
    assert sum(ran) <= size + 16 + 3 + 2  # and one row for each kind of edge value, and two to try another width


@pytest.mark.heavy
def test_a_wrong_swap_is_caught_and_named():
    model = nn.Sequential(nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3))
    swaps = {nn.GELU: lambda layer: nn.SiLU(), nn.LayerNorm: lambda layer: nn.Sequential(layer)}
    with pytest.raises(ExportError, match=r"swaps change the model's result: `1` \(.*GELU -> .*SiLU\)\. "):
        export_model(model, "m.pt2", rows(), swaps=swaps)
    assert not os.listdir()


def test_another_dtype_or_shape_is_caught():
    export_model(module_of(lambda self, x: x * 2), "m.pt", rows())
    assert "float64" in verify_export(module_of(lambda self, x: x.double() * 2), "m.pt", rows()).failures[0]
    assert "[1, 4, 6]" in verify_export(module_of(lambda self, x: x[None] * 2), "m.pt", rows()).failures[0]


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + (self.calls > 2)


def test_a_file_that_remembers_its_calls_is_caught():
    torch.jit.save(torch.jit.script(Drifting()), "m.pt")
    report = verify_export(nn.Identity(), "m.pt", rows())
    assert not any("the example" in each for each in report.failures)
    assert "a repeated call" in report.failures[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_file_of_the_legacy_exporter_is_fed_what_it_lists():
    model = module_of(lambda self, x, unused: self.net(x))
    options = {"input_names": ["x", "unused"], "dynamic_axes": {"x": [0]}}
    with pytest.warns(UserWarning, match="dynamic axes"):
        torch.onnx.export(model, (rows(), rows()), "m.onnx", dynamo=False, **options)
    assert verify_export(model, "m.onnx", (rows(), rows())).passed


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.net(x) * torch.nan, "NaN in the model itself"),
        (lambda self, x: x[:, :0], "nothing was compared"),
        (lambda self, x: None, "returned no tensor"),
        (lambda self, x: nn.functional.dropout(x), r"different results.*test_run.py:\d+"),
        (lambda self, x: x @ x, r"raised on the example.*test_run.py:\d+"),
    ],
)
def test_a_model_that_nothing_can_be_verified_against(forward, message):
    with pytest.raises(ExportError, match=message):
        export_model(module_of(forward), "m.pt2", rows())
    assert not os.listdir()


def test_a_buffer_that_forward_updates_is_refused():
    def forward(self, x):
        self.total += x.mean()
        return x + self.total

    model = module_of(forward)
    model.register_buffer("total", torch.zeros(()))
    with pytest.raises(ExportError, match=r"changes `total`.*first call only"):
        export_model(model, "m.onnx", rows())
    assert model.total == 0


@pytest.mark.parametrize("example", [torch.zeros(4, 6), torch.full((4, 6), 3e38)])
def test_an_example_of_placeholders_still_checks_the_weights(example):
    model = module_of(lambda self, x: self.net(x / x.norm(dim=1, keepdim=True)))
    assert export_model(model, "m.pt", example).passed
    model.net.weight.data *= 1.01
    assert not verify_export(model, "m.pt", example).passed


@every_format
def test_a_missing_or_truncated_file_is_an_error(exported, path):
    folder, model = exported
    with pytest.raises(ExportError, match="cannot be read"):
        verify_export(model, path, rows())
    Path(path).write_bytes((folder / path).read_bytes()[:500])
    with pytest.raises(ExportError, match="cannot be read"):
        verify_export(model, path, rows())


@given(st.integers(0, 999), st.integers(-12, 12), st.sampled_from([None, -1e4, -1e9, -math.inf, -3.4e38]))
def test_errors_are_relative_to_the_output_whatever_fills_its_masked_places(seed, exponent, fill):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(50, generator=generator) * 10.0 ** (exponent if fill is None else exponent % 2)
    noise = torch.randn(50, generator=generator).sign() * values.abs().max()
    expected, near, far = (
        each if fill is None else torch.cat([each, torch.full((seed % 99 + 1,), fill)])
        for each in (values, values + noise * 1e-6, values + noise * 1e-2)
    )
    assert compare.error_of(expected, near) < 1e-4 < compare.error_of(expected, far)


def test_nan_and_a_lone_infinity_are_infinitely_wrong():
    one, nan, inf = (torch.tensor([1.0, each]) for each in (1.0, math.nan, math.inf))
    assert {compare.error_of(*pair) for pair in [(one, nan), (nan, one), (nan, nan), (one, inf), (inf, one)]} == {
        math.inf
    }
    assert compare.error_of(inf, inf) == 0


def test_the_report_beside_a_file_is_the_one_returned():
    report = export_model(mlp(), "m.pt", rows(), swaps={nn.Dropout: lambda layer: nn.Identity()})
    assert ExportReport.load("m.pt") == ExportReport.load("m.pt.json") == report
    assert report.size_bytes == os.path.getsize("m.pt")
    assert {"torch", "python"} <= report.versions.keys()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.passed = False


def test_a_stored_report_of_version_1_still_loads_and_a_newer_one_is_refused():
    stored = json.loads((FIXTURES / "report-v1.onnx.json").read_text())
    report = ExportReport.load(FIXTURES / "report-v1.onnx")
    assert stored.items() <= (report.to_dict() | {"path": stored["path"]}).items()
    assert (report.axes, report.swaps[0].path) == ({"input": {0: "batch"}}, "2")
    Path("m.onnx.json").write_text(json.dumps(stored | {"format_version": 2}))
    with pytest.raises(ExportError, match="upgrade"):
        ExportReport.load("m.onnx")
