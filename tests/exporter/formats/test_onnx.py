"""What is particular to ONNX files: optional inputs, versions, and the TorchScript-based exporter."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization

from lightning_forge import ExportError, export_model, verify_export
from tests.exporter.models import assert_matches, module_of, rows, run_file, session_of

pytestmark = pytest.mark.heavy

LEGACY = "torch.onnx.export (TorchScript)"


def test_fields_that_are_never_read_may_be_fed_or_not():
    model = module_of(lambda self, batch, spare: self.net(batch["past"]))
    example = ({"future": rows(), "past": rows()}, rows())
    report = export_model(model, "m.onnx", example, metadata={"version": 3})
    assert "need not be fed: batch_future" in str(report).replace("`", "")
    onnx.checker.check_model("m.onnx", full_check=True)
    session, x = session_of("m.onnx"), rows(2)
    assert [spec.name for spec in session.get_inputs()] == ["batch_past", "spare"]
    assert session.get_modelmeta().custom_metadata_map == {"version": "3"}
    for more in ({}, {"batch_future": rows(9).numpy()}):
        (y,) = session.run(None, {"batch_past": x.numpy(), "spare": x.numpy(), **more})
        np.testing.assert_allclose(y, model.net(x).detach(), atol=1e-6)
    assert verify_export(model, "m.onnx", example).passed


def test_a_field_whose_size_decides_a_branch_stays_an_input():
    model = module_of(lambda self, batch: batch["x"] * (2 if batch["y"].shape[1] < 5000 else 3))
    export_model(model, "m.onnx", ({"x": rows(), "y": rows()}, {}), dynamic={"batch_x": [0], "batch_y": [0, 1]})
    with pytest.raises(Exception, match="exported for inputs with batch_y_dim1 <= 4999"):
        run_file("m.onnx", {"x": rows(), "y": torch.zeros(4, 5000)})


@pytest.mark.parametrize(("opset", "ir_version"), [(17, 8), (None, 9)])
def test_the_ir_version_is_the_lowest_for_the_opset(opset, ir_version):
    export_model(nn.Linear(6, 3), "m.onnx", rows(), opset=opset)
    assert onnx.load("m.onnx").ir_version == ir_version


@torch.jit.script_if_tracing
def scripted_keep(x: torch.Tensor) -> torch.Tensor:
    return x[x[:, 0] > 0] if bool(x.sum() > 0) else -x


def keep(x):
    """As detectors do it: a Python branch on values, and another path for the TorchScript-based exporter."""
    if x.numel() > 1000 and not torch.jit.is_tracing():
        x = x.clone()
    if torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export():
        raise NotImplementedError
    return scripted_keep(x)


def test_the_torchscript_based_exporter_comes_last():
    def forward(self, batch, spare):
        return {"kept": keep(self.net(batch["x"])), "log": nn.functional.logsigmoid(batch["x"])}

    model = module_of(forward)
    report = export_model(model, "m.onnx", ({"x": rows(), "labels": rows()}, rows()))
    assert (report.tracer, report.limits) == (LEGACY, ())
    assert [spec.name for spec in session_of("m.onnx").get_outputs()] == ["kept", "log"]
    assert __file__.encode() not in onnx.load("m.onnx").SerializeToString()
    for x in (rows(400) * 100, -rows(400) * 100, rows(1)):
        expected = [output.detach() for output in model({"x": x}, x).values()]
        torch.testing.assert_close(run_file("m.onnx", x, x), expected, atol=1e-3, rtol=1e-4)


def test_that_exporter_s_conditions_on_sizes_are_checked_if_they_matter():
    def forward(self, x):
        x = x.clone() if x.shape[0] > 1 else x
        return keep(x * (2 if x.shape[0] < 500 else 3) * int(x.shape[0] / 300 + 1))

    model = module_of(forward)
    report = export_model(model, "m.onnx", rows())
    assert (report.tracer, len(report.limits)) == (LEGACY, 1)
    assert_matches("m.onnx", model, rows(1))
    assert_matches("m.onnx", model, rows(299))
    for count, reason in [(300, "a number"), (500, "a test")]:
        with pytest.raises(Exception, match=f"exported for inputs with sizes for which {reason} at test_onnx.py"):
            run_file("m.onnx", rows(count))


@pytest.mark.filterwarnings("ignore:The file raises unless it gets values")
def test_a_branch_on_lengths_is_exported_with_a_check():
    def forward(self, x, lengths):
        if lengths.max() == 0:
            return x[:, :1]
        return x[:, : int(lengths.max())] * 2

    model = module_of(forward)
    report = export_model(model, "m.onnx", (rows(), torch.tensor([3, 6, 2, 4])))
    assert [limit.partition(" at ")[0] for limit in report.limits] == ["values for which a test"]
    assert_matches("m.onnx", model, rows(2), torch.tensor([1, 4]))
    with pytest.raises(Exception, match="exported for inputs with values for which a test"):
        run_file("m.onnx", rows(2), torch.tensor([0, 0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
def test_a_model_that_was_converted_to_int8():
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)]
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig("x86")
    model = quantization.prepare(model)
    model(torch.randn(32, 3, 6, 6))
    model, x = quantization.convert(model), torch.randn(7, 3, 6, 6)
    assert export_model(model, "m.onnx", torch.randn(4, 3, 6, 6)).tracer == LEGACY
    torch.testing.assert_close(run_file("m.onnx", x)[0], model(x), atol=1.01 * model[4].scale, rtol=0)


def test_a_failed_export_prints_nothing(capfd):
    with pytest.raises(ExportError, match="zeta"):
        export_model(module_of(lambda self, x: torch.special.zeta(x.abs() + 2, 2.0)), "m.onnx", rows())
    assert capfd.readouterr().out == ""


@pytest.mark.skipif(onnxruntime.__version__.startswith("1.26."), reason="it has no one-sided inverse DFT")
def test_a_spectrum_is_turned_back_into_a_wave_of_any_length():
    def forward(self, wave):
        spectrum = torch.stft(wave, 16, 4, window=self.window, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().tanh(), 16, 4, window=self.window, length=wave.shape[1])

    model = module_of(forward, window=torch.hann_window(16))
    export_model(model, "m.onnx", torch.randn(3, 50), dynamic={"wave": [0, 1]})
    assert_matches("m.onnx", model, torch.randn(2, 123))
