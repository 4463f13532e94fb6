"""An export replaces an earlier export, and nothing else."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_forge import Export, ExportError, ForgeWarning, export_model
from tests.callbacks.export_models import Classifier, loader
from tests.exporter.models import assert_matches, files_in, mlp, rows
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy


def assert_refused(match, *arguments, **settings):
    before = files_in(Path())
    with pytest.raises(ExportError, match=match):
        export_model(*arguments, **settings)
    assert files_in(Path()) == before


def test_a_file_that_the_export_reads_is_kept():
    torch.save(mlp().state_dict(), "weights.pt"), torch.save(rows(), "inputs.pt")
    assert_refused("weights.pt, which has no export report", mlp(), "weights.pt", rows(), weights="weights.pt")
    assert_refused("inputs.pt, which has no export report", mlp(), ["m.pt2", "inputs.pt"], "inputs.pt")
    Path("link.pt").symlink_to("weights.pt")
    assert_refused("link.pt, which has no export report", mlp(), "link.pt", rows())


@pytest.mark.parametrize("text", ['{"noise_scale": 0.5}', "[]", "not JSON"])
def test_another_tools_file_in_the_place_of_the_report_is_kept(text):
    Path("voice.pt.json").write_text(text)
    assert_refused("voice.pt.json, which is not an export report", mlp(), "voice.pt", rows())


def test_an_export_that_was_changed_is_kept_and_an_empty_file_is_not():
    Path("m.pt").touch()
    export_model(mlp(), "m.pt", rows())
    export_model(model := mlp(), "m.pt", rows())
    assert_matches("m.pt", model, rows())
    torch.jit.freeze(torch.jit.load("m.pt").eval()).save("m.pt")
    assert_refused("changed or replaced since", mlp(), "m.pt", rows())


@pytest.mark.parametrize("preflight", [True, False])
@pytest.mark.parametrize("victim", ["existing", "best", "last"])
def test_a_run_that_would_replace_a_checkpoint_is_refused_before_its_first_step(victim, preflight):
    keeper = ModelCheckpoint(".", filename="best", monitor="loss", save_last=True)
    keeper.FILE_EXTENSION = ".pt"
    torch.save({}, "existing.pt")
    trainer = make_trainer(keeper, Export(f"{victim}.pt", preflight=preflight), enable_checkpointing=True)
    with pytest.raises(ExportError, match="would replace"), pytest.warns(UserWarning, match="not empty"):
        trainer.fit(Classifier(), loader())
    assert trainer.global_step == 0


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_weights():
    class Saving(Classifier):
        def on_train_end(self):
            torch.save(self.state_dict(), "m.pt")

    with pytest.raises(ExportError, match=r"(?s)would replace m.pt.*weights are saved in"):
        make_trainer(Export("m.pt", preflight=False)).fit(model := Saving(), loader())
    torch.testing.assert_close(torch.load("m.pt", weights_only=True), model.state_dict())


def decoder(positions=32):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_positions": positions, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2))


@pytest.mark.slow
def test_side_files_are_replaced_or_removed_only_as_they_were_written():
    config = Path("genai_config.json")
    export_model(decoder(), "a.onnx", generate=True)
    with pytest.warns(ForgeWarning, match="replaces the genai_config.json of a.onnx"):
        export_model(model := decoder(48), "b.onnx", generate=True)
    written = config.read_text()
    export_model(mlp(), "a.onnx", rows())
    assert config.read_text() == written

    config.write_text(written + "\n")
    assert_refused("genai_config.json, which has been edited", model, "b.onnx", generate=True)
    report = json.loads(Path("b.onnx.json").read_text())
    Path("b.onnx.json").write_text(json.dumps({key: x for key, x in report.items() if key != "side_checksums"}))
    assert_refused("genai_config.json, which has been edited", model, "b.onnx", generate=True)
    config.write_text(written)
    export_model(model, "b.onnx", generate=True)

    export_model(mlp(), "b.onnx", rows())
    assert not config.exists()
