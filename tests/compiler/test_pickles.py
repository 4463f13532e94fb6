"""Pickles that releases wrote, and the names that new ones hold."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from lightning_forge import compile_model, compile_report, compile_settings, is_compiled, to_uncompiled
from tests.compiler.models import Block, Classifier, attributes, fit

SAMPLES = Path(__file__).parent / "samples"
X = torch.linspace(-1, 1, 12).reshape(3, 4)


def load(name):
    path = SAMPLES / name
    return torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize(
    ("name", "settings", "compiled"),
    [
        ("auto.pkl", {}, ("forward",)),
        ("auto-0.2.0.pkl", {}, ("forward",)),
        ("steps.pt", {"regions": "steps", "dynamic": True}, ("forward",)),
        ("blocks.pkl", {"regions": "blocks"}, ("blocks.0", "blocks.1")),
        ("listed.pt", {"regions": ("head", Block), "exclude": ("blocks.1",)}, ("blocks.0", "head")),
    ],
)
def test_a_released_pickle_runs_compiled_and_uncompiles(name, settings, compiled):
    model, eager = copy.deepcopy(load(name)), Classifier()
    eager.load_state_dict(model.state_dict())
    assert compile_settings(model).changed() == {"backend": "eager", "check": False} | settings
    assert torch.equal(model(X), eager(X))
    assert compile_report(model).compiled == compiled
    assert not is_compiled(to_uncompiled(model))
    assert all(not {"forward", "__getstate__"} & found.keys() for found in attributes(model).values())


def test_a_new_pickle_names_only_stable_paths():
    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    named, model = set(), compile_model(Classifier(), backend="eager")
    model(X)
    Listing(io.BytesIO(pickle.dumps(model))).load()
    assert {name for name in named if name.startswith("lightning_forge")} == {
        f"lightning_forge.compiler.{name}" for name in ("CompiledMethod", "CompileSession", "CompileSettings")
    }


def test_a_released_callback_keeps_its_report_and_trains():
    callback = load("callback.pkl")
    assert (callback.report.compiled, callback.report.graphs) == (("blocks.0", "blocks.1"), 1)
    fit(Classifier(3), callback, max_steps=1)
    assert len(callback.report.compiled) == 3


def test_a_callback_of_0_2_0_that_was_still_measuring_trains():
    callback = load("callback-0.2.0.pkl")
    assert (callback.settings.measure, callback.report.unchecked) == (20, ())
    fit(Classifier(), callback, max_epochs=4)
    assert callback.report.checked == ("blocks.0", "blocks.1")
