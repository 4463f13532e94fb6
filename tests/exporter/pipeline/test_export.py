"""The course of an export: one trace for every format that can use it, and the next tracer when one fails."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from lightning_forge import ExportError, ExportReport, export_model
from lightning_forge.exporter.formats import pt2
from lightning_forge.exporter.tracing.base import Tracer
from tests.exporter.models import assert_matches, mlp, module_of, rows


@pytest.mark.parametrize("paths", [["m.onnx", "m.pt2"], ["m.pt2", "m.onnx"]])
@pytest.mark.heavy
def test_a_second_format_adds_no_second_trace(paths):
    traces = []
    model = module_of(lambda self, x: traces.append(torch.compiler.is_exporting()) or self.net(x))
    report = export_model(model, paths, rows())
    assert sum(traces) == 1
    assert [other.path for other in (report, *report.others)] == paths
    for path in paths:
        assert_matches(path, model, rows(9))


@pytest.mark.heavy
def test_the_first_tracer_whose_file_passes_is_kept_and_named(monkeypatch):
    stock = pt2.TRACERS[0]

    def raises(request):
        raise ExportError(f"No way through {__file__}:1.")

    def spoils(request):
        return stock.trace(dataclasses.replace(request, module=mlp()))

    monkeypatch.setattr(pt2, "TRACERS", (Tracer("first", raises), Tracer("second", spoils), stock))
    model = mlp()
    report = export_model(model, "m.pt2", rows())
    assert report.tracer == stock.name
    assert "first was tried first, and failed: ExportError: No way through test_export.py:1." in report.notes
    assert_matches("m.pt2", model, rows(9))

    monkeypatch.setattr(pt2, "TRACERS", pt2.TRACERS[:2])
    with pytest.raises(ExportError, match="No way through"):
        export_model(model, "m.pt2", rows())


@pytest.mark.parametrize(
    "content",
    ["[" * 200_000 + "]" * 200_000, " " * (17 << 20), "[]", json.dumps({"format_version": "x" * 9999}), "\0"],
    ids=["nested", "oversized", "a list", "a long value", "binary"],
)
def test_a_damaged_report_gets_a_short_error_and_is_kept(content):
    Path("m.pt.json").write_text(content)
    with pytest.raises(ExportError, match="Could not read the export report") as caught:
        ExportReport.load("m.pt")
    assert len(str(caught.value)) < 300
    with pytest.raises(ExportError, match="Move or delete that file"):
        export_model(mlp(), "m.pt", rows())
    Path("m.pt.json").unlink()
    assert export_model(mlp(), "m.pt", rows()) == ExportReport.load("m.pt")
