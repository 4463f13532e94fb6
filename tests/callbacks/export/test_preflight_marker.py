"""A resumed run skips the preflight, unless something that the export depends on has changed."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_forge import Export, ExportError, ForgeWarning
from lightning_forge.callbacks.export.preflight_marker import fingerprint
from lightning_forge.exporter.formats import registry
from tests.callbacks.export_models import Branching, Classifier, assert_file_matches, loader
from tests.helpers import make_trainer, run_python

CHECKPOINT = "checkpoints/run.ckpt"


def fit(model, *others, path="model.pt2", resume=False, **settings):
    callbacks = Export(path, **settings), ModelCheckpoint("checkpoints", "run", enable_version_counter=False)
    trainer = make_trainer(*callbacks, *others, enable_checkpointing=True, max_epochs=1 + resume)
    trainer.fit(model, loader(), ckpt_path=CHECKPOINT if resume else None)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_only_a_resumed_run_of_the_same_model_skips_it(caplog):
    caplog.set_level("INFO")
    fit(Classifier())
    assert not [key for key in torch.load(CHECKPOINT, weights_only=True)["callbacks"] if "Export" in key]
    fit(Classifier())
    assert caplog.text.count("the preflight passed") == 2

    with pytest.raises(ExportError, match="before the first optimizer step"):
        fit(Branching(), resume=True)
    caplog.clear()
    fit(model := Classifier(), resume=True)
    printed = caplog.text
    assert ("the preflight is skipped" in printed, "running the preflight" in printed) == (True, False)
    assert_file_matches("model.pt2", model.eval())


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_run_that_skips_it_imports_the_format_only_after_training(monkeypatch):
    fit(Classifier(), path="model.onnx")
    module, imported = f"{registry.__package__}.onnx", []
    monkeypatch.setattr(sys.modules[registry.__package__], "onnx", sys.modules[module])
    monkeypatch.delitem(sys.modules, module)
    watch = LambdaCallback(on_train_end=lambda *_: imported.append(module in sys.modules))
    fit(model := Classifier(), watch, path="model.onnx", resume=True)
    assert imported == [False]
    assert_file_matches("model.onnx", model.eval())


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("resume", [False, True])
def test_a_missing_package_is_found_before_the_first_step(monkeypatch, resume):
    if resume:
        trainer = make_trainer(max_epochs=1)
        trainer.fit(Classifier(), loader())
        trainer.save_checkpoint(CHECKPOINT)
    monkeypatch.setitem(sys.modules, f"{registry.__package__}.onnx", None)
    steps = []
    with pytest.raises(ExportError, match=r"(?s)needs a package that cannot be imported.*first optimizer step"):
        fit(Classifier(), LambdaCallback(on_train_batch_end=lambda *_: steps.append(1)), path="m.onnx", resume=resume)
    assert not steps


@pytest.mark.heavy
def test_a_failed_preflight_or_a_run_without_checkpoints_leaves_no_marker():
    make_trainer(Export("model.pt2")).fit(Classifier(), loader())
    with pytest.warns(ForgeWarning):
        fit(Branching(), on_failure="warn")
    assert not Path(".lightning_forge").exists()


def test_the_fingerprint_follows_the_model_but_not_its_weights():
    def of(width=3, slope=0.1, rows=2, dtype=torch.float32, setting="auto"):
        model = nn.Sequential(nn.Linear(2, width), nn.LeakyReLU(slope))
        return fingerprint(model, {"x": torch.randn(rows, 2, dtype=dtype)}, {"dynamic": setting})

    assert of() == of() == of(rows=5)
    assert len({of(), of(width=4), of(slope=0.2), of(dtype=torch.float64), of(setting=False)}) == 5


@pytest.mark.heavy
def test_a_hugging_face_model_has_the_same_fingerprint_in_another_process():
    pytest.importorskip("transformers")
    script = """
from transformers import GPT2Config, GPT2LMHeadModel
from lightning_forge.callbacks.export.preflight_marker import fingerprint
print(fingerprint(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1)), ()))
"""
    first, second = (run_python("-c", script, PYTHONHASHSEED=seed).stdout.split()[-1] for seed in "12")
    assert first == second


def test_the_fingerprint_follows_the_source_file(tmp_path, monkeypatch):
    source = "import torch\nclass Layer(torch.nn.Module):\n    def forward(self, x): return x + 1\n"
    Path("edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    layer = importlib.import_module("edited").Layer()
    before = fingerprint(layer, ())
    Path("edited.py").write_text(source.replace("+", "-"))
    after = fingerprint(layer, ())
    del sys.modules["edited"]
    assert after != before
