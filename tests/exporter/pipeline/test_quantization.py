"""`quantize=`, and the checks that a caller adds to an export."""

import logging
import math
import os
import types

import onnx
import pytest
import torch
from torch import nn

from lightning_forge import ExportError, ExportReport, ForgeWarning, TensorSpec, export_model, verify_export
from lightning_forge.exporter import CheckResult, ExportRequest, ExportSettings, run_export, run_preflight
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.pipeline import quantization
from lightning_forge.exporter.verification.independence import Independence
from tests.exporter.models import mlp, module_of, rows, run_file

# Whether a tiny model is faster in int8 is a matter of chance.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*is not faster in int")]


def wide(*middle):
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), *middle, nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 16))


def with_outlier():
    """One hidden unit is huge and unused, so that the last layer's input rounds to nothing in int8."""
    model = wide()
    model[2].bias.data[0], model[4].weight.data[:, 0] = 500, 0
    return model


def relative_error(path, model, x):
    with torch.no_grad():
        want = model.eval()(x)
    return ((run_file(path, x)[0] - want).square().mean().sqrt() / want.std()).item()


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_linear_layers_are_quantized_dynamically_and_serve_fresh_inputs():
    model, handlers = wide(), list(logging.getLogger().handlers)
    report = export_model(model, ["m.onnx", "m.pt"], torch.randn(64, 64), quantize="int8", metadata={"version": 3})
    assert (report.quantization, report.float_layers, report.others[0].quantization) == ("int8, dynamic", (), "")
    assert "MatMulIntegerToFloat" in operators("m.onnx")
    assert report.size_bytes == os.path.getsize("m.onnx") < 0.3 * 4 * sum(map(torch.numel, model.parameters()))
    assert relative_error("m.onnx", model, torch.randn(50, 64)) < 0.05
    assert ExportReport.load("m.onnx") == report
    assert report.metadata == {"version": "3"}
    assert sorted(os.listdir()) == ["m.onnx", "m.onnx.json", "m.pt", "m.pt.json"]
    assert logging.getLogger().handlers == handlers

    assert verify_export(model, "m.onnx", torch.randn(8, 64)).passed
    assert "is off by" in verify_export(wide(), "m.onnx", torch.randn(8, 64)).failures[0]


def test_convolutions_are_quantized_statically_from_the_real_batches():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 256, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    batches = [torch.randn(8, 3, 12, 12) * 20 for _ in range(8)]
    report = export_model(model, "m.onnx", batches[0], check_inputs=batches[1:], quantize="int8")
    assert (report.quantization, "DequantizeLinear" in operators("m.onnx")) == ("int8, static", True)
    assert relative_error("m.onnx", model, torch.randn(5, 3, 12, 12) * 20) < 0.05


@pytest.mark.parametrize(("count", "form"), [(31, "int8, blocks"), (32, "int8, static")])
def test_ranges_are_measured_only_on_enough_rows(count, form):
    model, x = nn.Sequential(nn.Conv1d(4, 32, 3), nn.ReLU(), nn.Conv1d(32, 1, 3)), torch.randn(count, 4, 30)
    assert export_model(model, "m.onnx", x, quantize="int8", dynamic={"input": [0]}).quantization == form


def test_a_placeholder_is_never_taken_for_data():
    model = module_of(lambda self, x: self.net(x), net=wide(), example_input_array=torch.zeros(64, 64))
    with pytest.warns(ForgeWarning, match="too little real data.*is not known"):
        assert export_model(model, "m.onnx", quantize="int8").quantization == "int8, blocks"
    assert relative_error("m.onnx", model, torch.randn(50, 64) * 100) < 0.03
    with pytest.warns(ForgeWarning, match="too little real data.*stays in float"):
        assert not export_model(model, "m.onnx", quantize="auto").quantization
    with pytest.raises(ExportError, match="int4 needs real data"):
        export_model(model, "m.onnx", quantize="int4")


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_row_does_not_depend_on_its_batch(quantize):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 200))
    export_model(model, "m.onnx", torch.randn(256, 64), quantize=quantize)
    x = torch.randn(9, 64)
    alone, beside = (run_file("m.onnx", each)[0][:9] for each in (x, torch.cat([x, x * 1000])))
    torch.testing.assert_close(alone, beside)


def test_a_form_whose_rows_depend_on_each_other_is_noticed():
    def file_of(function):
        spec = TensorSpec("y", "float32", ("batch", 6))
        return types.SimpleNamespace(
            run=lambda x: {"y": function(x["x"])}, report=ExportReport("", 1, "", outputs=[spec])
        )

    def rounded(x, peak):
        return (x / peak * 127).round() * peak / 127

    check = Independence.of(file_of(torch.clone), DynamicAxes({"batch": (("x", 0),)}, "batch"), {"x": rows()})
    assert not check.failures(file_of(lambda x: rounded(x, x.abs().amax(1, keepdim=True))))
    assert "changes results that do not depend on it" in check.failures(file_of(lambda x: rounded(x, x.abs().max())))[0]


def test_shared_tied_and_stacked_weights_are_stored_once_in_8_bits():
    def forward(self, ids):
        x = self.net(self.net(self.table(ids)).tanh())
        return (x[:, None] @ self.stack).mean(1) @ self.table.weight.T

    stack = nn.Parameter(torch.randn(3, 128, 128))
    model = module_of(forward, net=nn.Linear(128, 128), table=nn.Embedding(300, 128), stack=stack)
    report = export_model(model, "m.onnx", torch.randint(300, (64, 5)), quantize="int8")
    assert (report.float_layers, relative_error("m.onnx", model, torch.randint(300, (9, 5))) < 0.05) == ((), True)
    weights = [each for each in onnx.load("m.onnx").graph.initializer if math.prod(each.dims) >= 64 * 64]
    assert {onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize for each in weights} == {1}
    assert sum(list(each.dims) == [128, 128] for each in weights) == 1


@pytest.mark.parametrize("layer", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_recurrent_weights_are_stored_in_8_bits(layer):
    model = module_of(lambda self, x: self.net(x)[0], net=layer(128, 128, batch_first=True, bidirectional=True))
    report = export_model(model, "m.onnx", torch.randn(16, 5, 128), quantize="int8")
    assert report.size_bytes < 0.3 * report.forms[0].size_bytes
    assert relative_error("m.onnx", model, torch.randn(3, 9, 128)) < 0.05


def test_int4_keeps_the_most_sensitive_layers_in_8_bits():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6)))
    report = export_model(model, "m.onnx", torch.randn(256, 256), quantize="int4")
    assert 0 < report.forms[-1].wider_layers < 6
    assert report.size_bytes < 0.27 * report.forms[0].size_bytes
    assert relative_error("m.onnx", model, torch.randn(50, 256)) < 0.15


def test_int4_that_cannot_hold_the_limits_gives_way_to_int8():
    def refuses_int4(module, files):
        return CheckResult(("Too rough.",) * ("int4" in files[0].report.quantization))

    settings, x = ExportSettings(quantize="int4"), torch.randn(64, 64)
    with pytest.warns(ForgeWarning, match="is in 8 bits, as no form with 4-bit"):
        (report,) = run_export(ExportRequest(nn.Linear(64, 1), ("m.onnx",), settings, x, checks=(refuses_int4,)))
    assert report.quantization == "int8, blocks"


def test_auto_publishes_the_fastest_form_that_holds_the_limits(monkeypatch):
    def refuses_int4(module, files):
        return CheckResult(("Too rough.",) * ("int4" in files[0].report.quantization), {"score": (1.0, 0.5)})

    monkeypatch.setattr(quantization, "in_turns", lambda sides: [3.0, 2.0, 1.0][: len(sides)])
    model, settings = wide(), ExportSettings(quantize="auto")
    (report,) = run_export(ExportRequest(model, ("m.onnx",), settings, torch.randn(64, 64), checks=(refuses_int4,)))
    assert (report.quantization, report.size_bytes) == ("int8, blocks", os.path.getsize("m.onnx"))
    times = {"float": 3.0, "int8, dynamic": 2.0, "int8, blocks": 1.0, "int4, blocks": None}
    assert {form.name: form.cpu_ms for form in report.forms} == times
    assert all(form.metrics == {"score": 0.5} and form.size_bytes for form in report.forms)
    assert ExportReport.load("m.onnx") == report
    monkeypatch.setattr(quantization, "in_turns", lambda sides: [1.0] * len(sides))
    assert not export_model(model, "m.onnx", x := torch.randn(64, 64), quantize="auto").quantization
    assert relative_error("m.onnx", model, x) < 1e-5


def test_the_most_sensitive_layer_stays_in_float():
    model = with_outlier()
    report = export_model(model, "m.onnx", torch.randn(32, 64), quantize="int8")
    assert report.float_layers == ("4",)
    assert relative_error("m.onnx", model, torch.randn(50, 64)) < 0.05


@pytest.mark.slow
def test_a_check_with_limits_decides_in_place_of_the_default():
    def accepts_anything(module, files):
        return CheckResult(metrics={"accuracy": (0.9, 0.8)}, decided=frozenset(files[0].outputs))

    def wants_two_in_float(module, files):
        failures = ("Too rough.",) * (len(files[0].report.float_layers) < 2)
        return CheckResult(failures, decided=frozenset(files[0].outputs))

    def exported(check):
        settings = ExportSettings(quantize="int8")
        return run_export(ExportRequest(with_outlier(), ("m.onnx",), settings, torch.randn(32, 64), checks=(check,)))[0]

    report = exported(accepts_anything)
    assert (report.float_layers, ExportReport.load("m.onnx").metrics) == ((), {"accuracy": (0.9, 0.8)})
    assert len(exported(wants_two_in_float).float_layers) == 2
    with pytest.raises(ExportError, match=r"no int8 form of it passed\. Never\."):
        exported(lambda module, files: CheckResult(("Never.",)))
    assert len(ExportReport.load("m.onnx").float_layers) == 2


def test_a_failed_check_keeps_a_float_file_from_being_published():
    def check(module, files):
        (file,) = files
        torch.testing.assert_close(file.run({"input": (x := rows())})["output"], module(x))
        return CheckResult(("Not this one.",))

    with pytest.raises(ExportError, match=r"m.pt was not written\. Not this one\."):
        run_export(ExportRequest(mlp(), ("m.pt",), inputs=rows(), checks=(check,)))
    assert not os.listdir()


def test_a_file_that_is_not_faster_gets_a_warning(monkeypatch):
    monkeypatch.setattr(quantization, "in_turns", lambda sides: [1.0, 1.1, 1.1][: len(sides)])
    with pytest.warns(ForgeWarning, match="is not faster in int8"):
        export_model(wide(), "m.onnx", torch.randn(8, 64), quantize="int8")


def test_the_preflight_quantizes_but_leaves_accuracy_to_the_trained_model():
    request = ExportRequest(with_outlier(), ("m.onnx",), ExportSettings(quantize="int8"), torch.randn(8, 64))
    assert (run_preflight(request).mismatches, os.listdir()) == ((), [])
    with pytest.raises(ExportError, match="no linear, convolutional"):
        run_preflight(ExportRequest(module_of(lambda self, x: x * 2), request.paths, request.settings, rows()))


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("m.pt2", {"quantize": "int8"}, "applies to ONNX files"),
        ("m.onnx", {"quantize": "int2"}, "Choose from 'int8'"),
        ("m.onnx", {"quantize": "int8", "dtype": "float16"}, "Leave `dtype` out"),
    ],
)
def test_settings_that_cannot_be_quantized(path, settings, message):
    with pytest.raises(ValueError, match=message):
        export_model(mlp(), path, rows(), **settings)


def test_a_convolution_that_is_kept_in_float_also_runs_in_float():
    """Its large weights read a dead channel, so that any scale for them rounds all the others to zero."""
    convolutions = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(4)]
    convolutions[0].weight.data[0], convolutions[0].bias.data[0], convolutions[1].weight.data[:, 0] = 0, -1, 100
    model = nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.ReLU())))
    report = export_model(model, "m.onnx", torch.randn(32, 16, 6, 6) * 9, quantize="int8")
    assert report.float_layers == ("2",)
    assert relative_error("m.onnx", model, torch.randn(9, 16, 6, 6) * 9) < 0.1


def test_the_mean_rounding_error_of_a_convolution_is_taken_off_its_bias():
    """One large weight makes the others round to zero, and their inputs are nearly constant."""
    model = nn.Sequential(nn.Conv1d(32, 8, 1, groups=2), nn.Linear(4, 4))
    model[0].weight.data[:, 0], model[0].weight.data[:, 1:] = 1, 0.005
    x = torch.cat([torch.randn(64, 1, 4), torch.full((64, 15, 4), 3.0)] * 2, 1)
    report = export_model(model, "m.onnx", x, quantize="int8")
    assert (report.quantization, report.float_layers) == ("int8, static", ())
    assert relative_error("m.onnx", model, x) < 0.03  # 0.22 without the correction
