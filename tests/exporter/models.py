"""Small models, and ways to run a file without this package."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from lightning_forge.common._torch import tree_leaves
from lightning_forge.exporter import ExportRequest, ExportSettings, Run, run_export
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture import Sample
from lightning_forge.exporter.inputs.capture.recording import MethodPath
from lightning_forge.exporter.model.guard import Guard

every_format = pytest.mark.parametrize("path", ["m.onnx", "m.pt2", "m.pt"])


def mlp(width=8):
    return nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Tanh(), nn.Linear(width, 3))


def module_of(forward, base=nn.Module, **attributes):
    """A module with this `forward`, a linear layer `net`, and further attributes."""
    module = type("Model", (base,), {"forward": forward})()
    for name, value in ({"net": nn.Linear(6, 3)} | attributes).items():
        setattr(module, name, value)
    return module


def rows(count=4):
    return torch.randn(count, 6)


def export_observed(model, path, calls, **settings):
    """Export from real calls, each a tuple of arguments, as the callback does."""
    samples = [Sample("validation_step", Call((each,)), calls=[(MethodPath(""), Call(each))]) for each in calls]
    return run_export(ExportRequest.build(model, path, ExportSettings(**settings), run=Run(samples)))[0]


def checking():
    """The guard as it is for a generated input on a GPU."""
    guard = Guard()
    guard.checks_values = True
    return guard


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run_file(path, *args, **kwargs):
    """Return the outputs of a file as a flat list."""
    if str(path).lower().endswith(".onnx"):
        session = session_of(path)
        feed = zip(session.get_inputs(), tree_leaves((args, kwargs)), strict=True)
        return [torch.from_numpy(np.asarray(y)) for y in session.run(None, {each.name: x.numpy() for each, x in feed})]
    module = torch.export.load(path).module() if str(path).lower().endswith(".pt2") else torch.jit.load(path)
    with torch.no_grad():
        return tree_leaves(module(*args, **kwargs))


def assert_matches(path, model, *args, **kwargs):
    with torch.no_grad():
        expected = [each for each in tree_leaves(model.eval()(*args, **kwargs)) if each is not None]
    torch.testing.assert_close(run_file(path, *args, **kwargs), expected, atol=1e-5, rtol=1e-4)


def files_in(folder):
    """The content of every file under `folder`, hidden ones included."""
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
