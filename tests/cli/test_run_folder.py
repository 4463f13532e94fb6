"""Exporting and verifying with nothing but the folder of a plain `LightningCLI(Model, Data)` run."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.callbacks.export_models import Classifier, assert_file_matches

pytestmark = pytest.mark.heavy

RUN = "lightning_logs/version_0"
SCRIPT = """
from lightning.pytorch.cli import LightningCLI
from tests.callbacks.export_models import Classifier
from tests.cli import project

class Model(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("score", [3.0, 1.0, 2.0][self.current_epoch])
        return super().training_step((batch["x"], batch["y"]), batch_idx)

if __name__ == "__main__":
    LightningCLI(Model, project.Data)
"""
TRAINER = """
trainer:
  max_epochs: 3
  accelerator: cpu
  enable_progress_bar: false
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  callbacks:
    - {class_path: ModelCheckpoint, init_args: {monitor: score, save_top_k: -1, filename: "{epoch}"}}
    - {class_path: lightning_forge.Export, init_args: {path: %s/model.pt2, weights: best, preflight: false}}
"""


@pytest.fixture(scope="module")
def project_folder(tmp_path_factory):
    pytest.importorskip("jsonargparse")
    folder = tmp_path_factory.mktemp("project")
    (folder / "train_for_cli.py").write_text(SCRIPT)
    (folder / "given.yaml").write_text(TRAINER % RUN)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("sys.argv", ["train_for_cli.py", "fit", "--config=given.yaml", "--seed_everything=0"])
        runpy.run_path("train_for_cli.py", run_name="__main__")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy_of_the_project(isolated, project_folder):
    shutil.copytree(project_folder, ".", dirs_exist_ok=True)
    yield
    sys.modules.pop("train_for_cli", None)


def model_of(epoch):
    model = Classifier()
    model.load_state_dict(torch.load(f"{RUN}/checkpoints/epoch={epoch}.ckpt", weights_only=True)["state_dict"])
    return model.eval()


@pytest.mark.parametrize(
    ("arguments", "epoch"),
    [
        ([RUN], 1),
        (["lightning_logs", "--checkpoint=last"], 2),
        ([f"--config={RUN}/config.yaml", "--checkpoint=best"], 1),
        ([f"--config={RUN}/config.yaml", f"--checkpoint={RUN}/checkpoints/epoch=0.ckpt"], 0),
        ([f"{RUN}/checkpoints/epoch=0.ckpt"], 0),
    ],
)
def test_the_run_tells_the_classes_and_the_checkpoint(command, arguments, epoch):
    Path(RUN, "model.pt2").unlink()
    assert command("export", *arguments)["passed"]
    assert_file_matches(f"{RUN}/model.pt2", model_of(epoch))


def test_verify_needs_only_the_file(command):
    assert command("verify", f"{RUN}/model.pt2")["passed"]
    assert not command("verify", f"{RUN}/model.pt2", "--checkpoint=last")["passed"]


def test_verify_takes_the_checkpoint_and_the_method_from_the_report(command):
    assert command("export", RUN, "--checkpoint=last", "--method=net.0", "-o=out/part.pt2")["passed"]
    assert command("verify", "out/part.pt2", RUN)["passed"]
    Path(RUN, "checkpoints/epoch=2.ckpt").unlink()
    assert "epoch=2.ckpt, which the run no longer has" in command("verify", "out/part.pt2", RUN)["error"]


def test_a_script_that_is_not_at_hand_is_named(command):
    Path("train_for_cli.py").rename("elsewhere.py")
    assert "Run from the folder of the training script" in command("export", RUN)["error"]


@pytest.mark.parametrize("lack", ["callback", "guard"])
def test_classes_that_no_run_recorded_are_asked_for(command, monkeypatch, lack):
    """Importing a script without a guard would train again."""
    Path("second.py").write_text(SCRIPT.replace('__name__ == "__main__"', "True") if lack == "guard" else SCRIPT)
    Path("given.yaml").write_text(TRAINER % "." if lack == "guard" else TRAINER.rpartition("    - ")[0])
    monkeypatch.setattr("sys.argv", ["second.py", "fit", "--config=given.yaml", "--seed_everything=0"])
    runpy.run_path("second.py", run_name="__main__")
    assert "--model my_package.MyModel" in command("export", "lightning_logs/version_1")["error"]
    classes = ["--model=train_for_cli.Model", "--data=tests.cli.project.Data"]
    assert command("export", "lightning_logs/version_1", *classes, "-o=m.pt2")["passed"]
    assert not Path("lightning_logs/version_2").exists()


def test_what_cannot_be_found_is_named(command):
    assert "no log folder or checkpoint nowhere" in command("export", "nowhere")["error"]
    assert "Name the run's log folder" in command("export", "--checkpoint=best")["error"]
    Path(RUN, "checkpoints/epoch=1.ckpt").unlink()
    assert "best checkpoint, epoch=1.ckpt, is gone" in command("export", RUN)["error"]
    shutil.rmtree(f"{RUN}/checkpoints")
    assert "There is no checkpoint in" in command("export", RUN)["error"]
    Path("lightning_logs/version_1").mkdir()
    assert "several runs (version_0, version_1)" in command("export", "lightning_logs")["error"]
