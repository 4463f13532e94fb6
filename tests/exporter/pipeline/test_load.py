"""`load_export` gives the exported method back, or says why not."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from lightning_forge import ExportError, export_model, load_export
from lightning_forge.exporter.formats.onnx import storage
from tests.exporter.models import every_format, mlp, module_of, rows


@dataclasses.dataclass
class Batch:
    pair: list
    name: str = "text"


@every_format
def test_nested_arguments_and_results_are_the_method_s(path):
    def forward(self, batch, scale, *, shift):
        y = self.net(batch.pair[0] - batch.pair[1]) * scale + shift
        return y, {"mean": y.mean(1), "top": y.argmax(1)}

    model = module_of(forward)
    report = export_model(model, path, (Batch([rows(), rows()]), 2.0, {"shift": torch.randn(4, 3)}))
    loaded, batch, shift = load_export(Path(path)), Batch([rows(7), rows(7).double()]), torch.randn(7, 3)
    assert (loaded.report.sha256, loaded.device) == (report.sha256, torch.device("cpu"))
    expected = model(Batch([x.float() for x in batch.pair]), 2.0, shift=shift)
    torch.testing.assert_close(loaded(batch, shift=shift), expected)
    torch.testing.assert_close(loaded(shift=shift, batch={"pair": batch.pair}), expected)


def test_wrong_arguments_are_named():
    export_model(module_of(lambda self, x, other, scale: self.net(x + other) * scale), "m.pt", (rows(), rows(), 2))
    loaded = load_export("m.pt")
    with pytest.raises(TypeError, match=r"`scale` is not an argument.*takes x, other"):
        loaded(rows(), rows(), scale=3)
    with pytest.raises(TypeError, match="3 positional arguments"):
        loaded(rows(), rows(), 3)
    with pytest.raises(TypeError, match=r"`other float32\[batch, 6\]` is missing"):
        loaded(rows())
    with pytest.raises(ValueError, match=r"where batch is 4, was given as float32\[1, 6\]"):
        loaded(rows(), rows(1))
    with pytest.raises(ValueError, match=r"was given as int64\[4, 6\]"):
        loaded(rows(), rows().long())


@pytest.mark.heavy
def test_a_remote_onnx_file_with_data_and_a_field_that_is_never_read(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "ONE_FILE_BYTES", 0)
    model = module_of(lambda self, batch: torch.fft.rfft(self.net(batch["x"])), net=torch.nn.Linear(6, 300))
    path, x = f"memory://{tmp_path.name}/m.onnx", rows(2)
    assert export_model(model, path, ({"x": rows(), "labels": rows()}, {})).external_data
    torch.testing.assert_close(load_export(path)({"x": x}), model({"x": x}), atol=1e-3, rtol=1e-3)


def test_a_file_that_its_report_does_not_describe_is_refused():
    export_model(mlp(), "other.pt", rows())
    export_model(mlp(), "m.pt", rows())
    Path("other.pt").replace("m.pt")
    with pytest.raises(ExportError, match="checksums differ"):
        load_export("m.pt")
    with pytest.raises(ExportError, match=r"other\.pt cannot be read"):
        load_export("other.pt")
    with pytest.raises(ExportError, match="Could not read the export report"):
        load_export("none.pt")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@every_format
def test_there_is_no_fallback_to_the_cpu(path):
    model, x, report = mlp().eval(), rows(), Path(f"{path}.json")
    export_model(model, path, x)
    stored = json.loads(report.read_text()) | {"device": "cuda:3"}
    del stored["structure"]  # as version 0.1.0 wrote it
    report.write_text(json.dumps(stored))
    with pytest.raises(ExportError, match=r'cannot run on cuda:0.*device="cpu"'):
        load_export(path)
    with pytest.raises(ValueError, match="`device` must be"):
        load_export(path, device="gpu0")
    torch.testing.assert_close(load_export(path, device="cpu")(x), model(x))


@pytest.mark.gpu
def test_inputs_go_to_the_gpu_and_outputs_stay_there():
    model, x = mlp().eval(), rows()
    export_model(model, "m.pt2", x)
    torch.testing.assert_close(load_export("m.pt2", device="cuda:0")(x), model(x).to("cuda:0"))
