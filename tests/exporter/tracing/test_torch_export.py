"""Ordinary code that plain non-strict `torch.export` does not follow."""

import builtins
import math

import pytest
import sympy
import torch
from torch import nn
from torch.ao import quantization

from lightning_forge import export_model
from lightning_forge.exporter import _torch
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.tracing import conditions
from tests.exporter.models import assert_matches, module_of, rows
from tests.exporter.tracing.layers import asserted


@pytest.mark.parametrize("path", ["m.onnx", "m.pt2"])
@pytest.mark.heavy
def test_a_tensor_s_value_serves_as_a_size(path):
    def forward(self, x, graph):
        if graph.min() < 0:
            raise ValueError("negative index")
        count = int(graph.max()) + 1 if isinstance(x.ndim, int) else 0
        return self.net(x.new_zeros(count, x.shape[1]).index_add(0, graph, x)) / len(x)

    model = module_of(forward, net=nn.BatchNorm1d(6))
    assert export_model(model, path, (rows(), torch.tensor([0, 0, 1, 2]))).tracer == "torch.export"
    assert_matches(path, model, rows(5), torch.tensor([0, 1, 1, 4, 4]))
    assert not {"int", "len"} & globals().keys()


def test_len_is_shadowed_in_the_model_s_files_alone():
    stock, seen = len, []

    def forward(self, x):
        seen.append(builtins.len is stock)
        return x / len(x)

    export_model(model := module_of(forward), ["m.pt2", "m.pt"], rows())
    assert_matches("m.pt2", model, rows(7))
    assert all(seen)


@pytest.mark.heavy
@pytest.mark.parametrize("path", ["m.onnx", "m.pt2"])
def test_strict_tracing_comes_second(path):
    def forward(self, batch, *, scale):
        y = self.net(asserted(batch["x"])) * math.sqrt(batch["x"].shape[0]) * scale
        return {"y": y, "top": y.max(1)}

    model = module_of(forward)
    report = export_model(model, path, ({"x": rows()}, {"scale": rows()[:, :3]}))
    assert report.tracer == "torch.export (strict)"
    assert "assertions on values at layers.py" in str(report)
    assert [spec.name for spec in report.outputs] == ["y", "top_values", "top_indices"]
    assert_matches(path, model, {"x": rows(9)}, scale=rows(9)[:, :3])


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:Please use quant_min")
@pytest.mark.parametrize(("version", "path"), [(0, "m.pt2"), (1, "m.onnx"), (1, "m.pt")])
@pytest.mark.heavy
def test_fake_quantizers_whose_observers_are_off(version, path):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    model(rows(64))
    export_model(model.apply(quantization.disable_observer), path, rows())
    assert_matches(path, model, rows(7) * 3)


def test_a_constraint_reads_as_people_write_it():
    symbols = dict(zip(sympy.symbols("s1:4", integer=True, positive=True), ["past", "new", "mask"], strict=True))
    past, new, mask = symbols
    axes = DynamicAxes({name: ((name, 0),) for name in symbols.values()}, None)
    guards = [_torch.SizeGuard(sympy.Eq(past + new - mask, 0), (), True)]
    (constraint,) = conditions.read_constraints(guards, symbols, axes, {"past": 3, "new": 2, "mask": 5})
    assert constraint.text == "mask == new + past"
