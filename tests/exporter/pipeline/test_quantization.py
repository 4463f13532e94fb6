"""`quantize="int8"`, and the checks that a caller adds to an export."""

import logging
import os

import onnx
import pytest
import torch
from torch import nn

from lightning_forge import ExportError, ExportReport, ForgeWarning, export_model, verify_export
from lightning_forge.exporter import CheckResult, ExportRequest, ExportSettings, run_export, run_preflight
from lightning_forge.exporter.pipeline import quantization
from tests.exporter.models import mlp, module_of, rows, run_file

# Whether a tiny model is faster in int8 is a matter of chance.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*is not faster in int8")]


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
    report = export_model(model, ["m.onnx", "m.pt"], torch.randn(8, 64), quantize="int8", metadata={"version": 3})
    assert (report.quantization, report.float_layers, report.others[0].quantization) == ("int8, dynamic", (), "")
    assert "MatMulInteger" in operators("m.onnx")
    assert report.size_bytes == os.path.getsize("m.onnx") < 0.3 * 4 * sum(map(torch.numel, model.parameters()))
    assert relative_error("m.onnx", model, torch.randn(50, 64)) < 0.05
    assert ExportReport.load("m.onnx") == report
    assert report.metadata == {"version": "3"}
    assert sorted(os.listdir()) == ["m.onnx", "m.onnx.json", "m.pt", "m.pt.json"]
    assert logging.getLogger().handlers == handlers

    assert verify_export(model, "m.onnx", torch.randn(8, 64)).passed
    assert "is off by" in verify_export(wide(), "m.onnx", torch.randn(8, 64)).failures[0]


def test_convolutions_are_quantized_statically_from_the_real_batches():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    batches = [torch.randn(8, 3, 12, 12) * 20 for _ in range(8)]
    report = export_model(model, "m.onnx", batches[0], check_inputs=batches[1:], quantize="int8")
    assert (report.quantization, "DequantizeLinear" in operators("m.onnx")) == ("int8, static", True)
    assert relative_error("m.onnx", model, torch.randn(5, 3, 12, 12) * 20) < 0.05
    with pytest.warns(ForgeWarning, match="only 8 rows"):
        export_model(model, "m.onnx", batches[0], quantize="int8")


def test_the_most_sensitive_layer_stays_in_float():
    model = with_outlier()
    report = export_model(model, "m.onnx", torch.randn(32, 64), quantize="int8")
    assert report.float_layers == ("4",)
    assert relative_error("m.onnx", model, torch.randn(50, 64)) < 0.05


def test_a_check_with_limits_decides_in_place_of_the_default():
    def accepts_anything(module, files):
        return CheckResult(metrics={"accuracy": (0.9, 0.8)}, has_limits=True)

    def wants_two_in_float(module, files):
        return CheckResult(("Too rough.",) * (len(files[0].report.float_layers) < 2), has_limits=True)

    def exported(check):
        settings = ExportSettings(quantize="int8")
        return run_export(ExportRequest(with_outlier(), ("m.onnx",), settings, torch.randn(32, 64), checks=(check,)))[0]

    report = exported(accepts_anything)
    assert (report.float_layers, ExportReport.load("m.onnx").metrics) == ((), {"accuracy": (0.9, 0.8)})
    assert len(exported(wants_two_in_float).float_layers) == 2
    with pytest.raises(ExportError, match=r"no int8 form of it passed\. Never\."):
        exported(lambda module, files: CheckResult(("Never.",), has_limits=True))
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
    monkeypatch.setattr(quantization, "median_latency", lambda call, seconds: (call(), 1.0))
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
        ("m.onnx", {"quantize": "int4"}, "Choose from 'int8'"),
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
    model = nn.Conv1d(32, 8, 1, groups=2)
    model.weight.data[:, 0], model.weight.data[:, 1:] = 1, 0.005
    x = torch.cat([torch.randn(64, 1, 4), torch.full((64, 15, 4), 3.0)] * 2, 1)
    report = export_model(model, "m.onnx", x, quantize="int8")
    assert report.float_layers == ()
    assert relative_error("m.onnx", model, x) < 0.03  # 0.22 without the correction
