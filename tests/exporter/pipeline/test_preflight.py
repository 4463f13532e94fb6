"""Trying an export before training, with and without the weights."""

import os
import shutil

import pytest
import torch
from torch import nn

from lightning_forge import ExportError
from lightning_forge.exporter import ExportRequest, ExportSettings, run_preflight
from lightning_forge.exporter.formats import onnx as onnx_format
from lightning_forge.exporter.formats.onnx import translation
from lightning_forge.exporter.pipeline import resources
from tests.exporter.models import every_format, mlp, module_of, rows
from tests.exporter.zoo import ZOO


def tried(model, path="m.pt2", inputs=None, **settings):
    return run_preflight(
        ExportRequest(model, (path,), ExportSettings(**settings), rows() if inputs is None else inputs)
    )


def without_data(model):
    """As a sharded model is handed over: meta parameters, and real buffers."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(parameter.to("meta")))
    return model


def test_a_sound_model_passes_and_nothing_is_left():
    result = tried(mlp(), weights="not-written-yet.ckpt")
    assert (result.skipped, result.mismatches, str(result), os.listdir()) == ((), (), "the preflight passed.", [])


@pytest.mark.heavy
def test_a_slight_mismatch_is_returned_and_any_other_raised():
    rough = {nn.Tanh: lambda layer: module_of(lambda self, x: x.tanh() * 1.01)}
    assert "These swaps change" in tried(mlp(), swaps=rough).mismatches[0]
    with pytest.raises(ExportError, match="SiLU"):
        tried(mlp(), swaps={nn.Tanh: lambda layer: nn.SiLU()})
    with pytest.raises(ExportError, match=r"\[4, 1\] in the file"):
        tried(mlp(), swaps={"4": nn.Linear(8, 1)})


@every_format
def test_weights_without_data_are_traced_and_the_rest_is_reported_as_skipped(path):
    model = without_data(mlp().bfloat16())
    result = tried(model, path, rows(1))
    assert "no file was written" in result.skipped[0]
    assert (len(result.untraced.texts), "passed" in str(result)) == ((1, False) if path == "m.pt" else (0, True))
    assert model[0].weight.is_meta


@pytest.mark.heavy
def test_a_language_model_and_submodules_are_traced_without_data():
    model, make = ZOO["lora"]()
    assert len(tried(without_data(model), inputs=make(2, 5)).skipped) == 1
    assert len(tried(without_data(mlp()), submodules=["1", "4"], dtype="fp16").skipped) == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.net(x) if self.net(x).sum() > 0 else x[:, :3],
        lambda self, x: torch.stack([self.net(row) for row in x]),
    ],
    ids=["branch", "loop"],
)
@pytest.mark.heavy
def test_an_unexportable_model_is_found_without_data(forward):
    with pytest.raises(ExportError, match=r"test_preflight.py:\d+"):
        tried(without_data(module_of(forward)))


def test_a_large_model_never_runs(monkeypatch):
    monkeypatch.setattr("lightning_forge.exporter.pipeline.preflight.LARGE_BYTES", 10)
    seen = set()
    model = module_of(lambda self, x: seen.add(type(x).__name__) or self.net(x))
    assert "over 2 GB" in tried(model).skipped[0]
    assert seen == {"FakeTensor"}


def test_too_little_memory_or_disk_is_found(monkeypatch):
    width = int((shutil.disk_usage(".").free + resources.available_memory()) ** 0.5)
    model = nn.Linear(width, width, device="meta")
    with pytest.raises(ExportError, match="GB of memory"):
        tried(model)
    monkeypatch.setattr(resources, "available_memory", lambda: 1 << 80)
    with pytest.raises(ExportError, match="GB free"):
        tried(model)


@pytest.mark.heavy
def test_a_gross_mismatch_stops_the_run_and_names_the_operator(monkeypatch):
    """The fault is put into the translation, so that the trace is right and the file is wrong."""

    def forward(self, x):
        return self.net(x.exp().tanh())

    def mistranslated(program, *args, stock=translation.to_onnx, **kwargs):
        translated = stock(program, *args, **kwargs)
        next(node for node in translated.model.graph if node.op_type == "Tanh").op_type = "Softsign"
        return translated

    monkeypatch.setattr(translation, "to_onnx", mistranslated)
    monkeypatch.setattr(onnx_format, "TRACERS", onnx_format.TRACERS[:1])
    with pytest.raises(ExportError, match=r"first operator that differs is `aten.tanh.*test_preflight.py:\d+"):
        tried(module_of(forward), "m.onnx")


def test_a_train_method_that_needs_the_weights_is_not_called_without_them():
    class Tuned(nn.Linear):
        def train(self, mode=True):
            self.peak = self.weight.max().item()
            return super().train(mode)

    assert "no file was written" in tried(without_data(nn.Sequential(Tuned(6, 3), nn.Dropout()))).skipped[0]
