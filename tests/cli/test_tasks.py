"""The command line gives the file that the run's callback gives, from the run's own checkpoint."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from lightning_forge import Compile, Export, ExportError, ForgeWarning, export_model
from lightning_forge.callbacks.export.record import RunRecord
from lightning_forge.cli import commands
from tests.callbacks.export_models import assert_file_matches
from tests.cli import project
from tests.helpers import ROOT, make_trainer

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*not faster in int8")]

PROJECT, RUN = project.__name__, "lightning_logs/version_0"
SETTINGS = [
    {},
    {"path": "m.pt2", "inputs": f"{PROJECT}.example", "check_inputs": f"{PROJECT}.example", "tolerance": 1e-3},
    {"path": "m.pt", "method": f"{PROJECT}.doubled", "outputs": {"twice": "logits"}, "metadata": {"team": "a/b"}},
    {"path": "m.pt", "submodules": ["net.0", "net.3"], "weights": "best"},
    {"path": "m.pt2", "dynamic": False, "dtype": "bfloat16", "device": "cpu", "format": "pt2"},
    {"path": "m.pt", "script": "net.0", "swaps": {"torch.nn.Dropout": f"{PROJECT}.identity"}, "validate": True},
    {"opset": 18, "quantize": "int8", "validate": {"val_loss": 0.02}, "dynamic": {"x": [0]}},
    {"generate": True},
    {"path": "served/", "optimize": True, "assets": ["LICENSE"]},
]


def fit_from_config(model="Scored", callbacks=(), seed=0, **trainer):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}
    trainer = {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False, "logger": logger} | trainer
    trainer["callbacks"] = [{"class_path": name, "init_args": arguments} for name, arguments in callbacks]
    config = {"seed_everything": seed, "model": {"class_path": f"{PROJECT}.{model}"}, "trainer": trainer}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["train.py"])
        return LightningCLI(args={"fit": config | {"trainer": trainer | {"log_every_n_steps": 1}}}).model.eval()


def fit_in_python(model, *callbacks, data=None, **arguments):
    defaults = {"max_epochs": 2, "logger": CSVLogger("."), "enable_checkpointing": True, "log_every_n_steps": 1}
    make_trainer(*callbacks, **defaults | arguments).fit(model, datamodule=data)
    return model.eval()


def comparable(report):
    """Without timings, and without what depends on the batches that were kept, or on where the weights came from."""
    left_out = ("latency_ms", "eager_latency_ms", "errors", "checks", "sha256", "size_bytes", "path", "forms")
    metadata = {key: x for key, x in report["metadata"].items() if key not in ("checkpoint", "epoch")}
    metrics = {name: [round(value, 4) for value in pair] for name, pair in report["metrics"].items()}
    if report["quantization"]:  # which is calibrated on other batches
        metrics = {name: pair[0] for name, pair in metrics.items()}
    notes = [re.sub(r"\d[\d.e+-]*", "N", note) for note in report["notes"] if "not faster" not in note]
    report["side_checksums"].pop("README.md", None)
    kept = {key: x for key, x in report.items() if key not in left_out}
    return kept | {"metadata": metadata, "metrics": metrics, "notes": notes}


def test_each_setting_is_compared():
    assert set().union(*SETTINGS) == inspect.signature(Export).parameters.keys() - {"preflight", "on_failure"}


@pytest.mark.parametrize("how", ["config", pytest.param("python", marks=pytest.mark.slow)])
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(settings))
def test_a_run_is_exported_both_ways(command, settings, how):
    settings = settings | {"preflight": False} | ({"path": f"{RUN}/{settings['path']}"} if "path" in settings else {})
    Path("LICENSE").write_text("Free.")
    name, keeper = "Speaking" if "generate" in settings else "Scored", {"monitor": "order", "save_top_k": -1}
    if how == "config":
        fit_from_config(name, [("ModelCheckpoint", keeper), ("lightning_forge.Export", settings)])
    else:
        fit_in_python(getattr(project, name)(), ModelCheckpoint(**keeper), Export(**settings))
    of_callback = {str(file): json.loads(file.read_text()) for file in Path(RUN).rglob("*.*.json")}
    assert command("verify", *(name.removesuffix(".json") for name in of_callback), RUN)["passed"]
    reports = command("export", RUN)["reports"]
    assert len(reports) == len(of_callback) > 0
    for report in reports:
        assert comparable(report) == comparable(of_callback[f"{report['path']}.json"])


def test_a_limit_that_the_callback_missed_stops_the_command_too(command):
    export = Export(f"{RUN}/m.pt", dtype="bfloat16", validate={"val_loss": 0}, preflight=False)
    with pytest.raises(ExportError, match="allows a change of 0") as raised:
        fit_in_python(project.Scored(), export, ModelCheckpoint(monitor="order"))
    (recovery,) = Path(RUN).glob("before-export-*")
    assert recovery.name in str(raised.value)
    for arguments in ([RUN], ["--checkpoint", str(recovery)], [RUN, "--checkpoint=best"]):
        assert "allows a change of 0" in command("export", *arguments)["error"]
    assert not list(Path().rglob("m.pt"))
    (report,) = command("export", RUN, "--checkpoint=best", "--validate=false")["reports"]
    assert report["metadata"]["epoch"] == "0"


def test_limits_are_not_dropped_when_the_data_is_missing(command):
    trainer = make_trainer(Export("m.pt", validate=True, preflight=False))
    trainer.fit(project.Scored(), project.loader(), project.loader())
    trainer.save_checkpoint("last.ckpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(project, "loader", lambda **_: Path("data.csv").read_text())
        assert "`validate` needs its validation data" in command("export", "last.ckpt")["error"]
        with pytest.warns(ForgeWarning, match="data was not at hand"):
            assert command("export", "last.ckpt", "--validate=false", f"--inputs={PROJECT}.example")["passed"]


@pytest.mark.parametrize("build", [lambda: project.Unsaved(scale=2.0), lambda: project.Tempered(3.0, lr=0.5)])
def test_arguments_that_were_not_saved_are_recovered(command, build):
    export = Export("m.pt2", validate=True, preflight=False)
    model = fit_in_python(build(), export, Compile(backend="eager"), data=project.UnsavedData(size=40))
    (report,) = command("export", RUN)["reports"]
    assert_file_matches(f"{RUN}/m.pt2", model)
    assert report["metrics"]["val_loss"] == pytest.approx(export.reports[0].metrics["val_loss"])


@pytest.mark.parametrize(
    ("arguments", "named"), [({"slope": 0.5}, "last"), ({"mode": "a-secret"}, "mode"), ({"gain": 1.5}, "gains")]
)
def test_a_model_that_the_defaults_do_not_give_is_refused(command, arguments, named):
    model = fit_in_python(project.Unsaved(**arguments), Export("m.pt2", preflight=False))
    assert b"a-secret" not in next(Path(RUN).rglob("*.ckpt")).read_bytes()
    assert re.search(f"differs from the run's in .*`{named}`", command("export", RUN)["error"])
    assert not Path(RUN, "m.pt2").exists()
    Path("given.yaml").write_text(json.dumps({"model": arguments}))
    assert command("export", RUN, "--config=given.yaml")["passed"]
    assert_file_matches(f"{RUN}/m.pt2", model)


def test_other_data_than_the_run_s_is_not_validated_on(command):
    fit_in_python(project.Scored(), Export("m.pt", validate=True, preflight=False), data=project.UnsavedData(split="b"))
    assert "`split`" in command("export", RUN)["error"]


def test_two_exports_of_one_file_name_are_kept_apart(command):
    exports = [Export(f"{weights}/m.pt", weights=weights, preflight=False) for weights in ("best", "last")]
    fit_in_python(project.Scored(), ModelCheckpoint(monitor="order", save_top_k=-1), *exports)
    assert "one at a time" in command("export", RUN)["error"]
    for export in exports:
        (report,) = command("export", RUN, "--path", export.reports[0].path)["reports"]
        assert report["metadata"]["global_step"] == export.reports[0].metadata["global_step"]


def test_a_function_that_cannot_be_recorded_is_asked_for(command):
    fit_in_python(project.Scored(), Export(f"{RUN}/m.pt", method=lambda module, x: module(x) * 2, preflight=False))
    assert "--method" in command("export", RUN)["error"]
    assert "--method" in command("verify", f"{RUN}/m.pt")["error"]


@pytest.mark.parametrize("cause", ["hook", "older"])
def test_the_only_copy_of_the_finished_model_is_not_replaced(command, cause):
    keeper = ModelCheckpoint(monitor="order" if cause == "older" else None, save_weights_only=True)
    model = project.Rounded() if cause == "hook" else project.Scored()
    fit_in_python(model, keeper, Export(f"{RUN}/m.pt2", preflight=False))
    assert "does not give that model" in command("export", RUN)["error"]
    assert_file_matches(f"{RUN}/m.pt2", model)
    (report,) = command("export", RUN, "--checkpoint=last")["reports"]
    assert any("on_fit_end" in note for note in report["notes"]) == (cause == "hook")


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("has_record", [True, False])
def test_runs_that_share_a_dirpath_are_told_apart_or_refused(command, has_record):
    callbacks = [("ModelCheckpoint", {"dirpath": "shared"})]
    callbacks += [("lightning_forge.Export", {"path": "other.pt", "preflight": False})] * has_record
    first = fit_from_config(callbacks=callbacks, max_epochs=1)
    assert command("export", RUN, "-o=m.pt2")["passed"]
    second = fit_from_config(callbacks=callbacks, seed=1)
    for run, model in ((RUN, first), ("lightning_logs/version_1", second)):
        result = command("export", run, "-o=m.pt2")
        if has_record:
            assert_file_matches("m.pt2", model)
        else:
            assert "Several runs" in result["error"]
    shutil.rmtree("lightning_logs/version_1")
    assert command("export", RUN, "-o=m.pt2")["passed"] == has_record
    if has_record:
        Path("shared/epoch=0-step=4.ckpt").unlink()
        assert "are of other runs" in command("export", RUN, "-o=m.pt2")["error"]


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_runs_without_a_logger_are_not_mixed_and_a_resumed_one_is_one_run(command):
    def fit(epochs, **arguments):
        callbacks = [ModelCheckpoint(save_top_k=-1), Export("m.pt2", preflight=False)]
        make_trainer(*callbacks, max_epochs=epochs, enable_checkpointing=True).fit(project.Scored(), **arguments)

    fit(1), fit(2, ckpt_path="checkpoints/epoch=0-step=4.ckpt")
    assert command("export", ".")["reports"][0]["metadata"]["global_step"] == "8"
    fit(1)
    assert "Several runs" in command("export", ".")["error"]


@pytest.mark.parametrize("text", ["epochs: 3", "model: {name: resnet}", "# lightning.pytorch==2.6.0\nmodel: {a: 1}"])
def test_verify_takes_its_settings_from_the_report_and_reads_no_other_config(command, text):
    torch.save((model := project.Plain()).state_dict(), "weights.ckpt")
    settings = {"method": project.doubled, "outputs": {"twice": "logits"}, "tolerance": 3e-3}
    export_model(model, "m.pt", project.example, **settings)
    Path("config.yaml").write_text(text)
    (report,) = command("verify", "m.pt", f"--model={PROJECT}.Plain", "--checkpoint=weights.ckpt")["reports"]
    assert (report["passed"], report["tolerance"], report["method"]) == (True, 3e-3, "doubled")


def test_a_report_cannot_have_a_function_of_another_package_called(command):
    torch.save((model := project.Plain()).state_dict(), "weights.ckpt")
    export_model(model, "m.pt", project.example)
    Path("m.pt.json").write_text(Path("m.pt.json").read_text().replace(f"{PROJECT}.example", "os.getcwd"))
    error = command("verify", "m.pt", f"--model={PROJECT}.Plain", "--checkpoint=weights.ckpt")["error"]
    assert "has no example call" in error


def test_the_export_gets_the_gpu_if_there_is_one(command, monkeypatch):
    torch.save(project.Plain().state_dict(), "weights.ckpt")
    devices = []
    monkeypatch.setattr(commands, "run_export", lambda request: devices.append(request.device.device.type) or [])
    for is_available in (False, True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda answer=is_available: answer)
        command("export", "weights.ckpt", f"--model={PROJECT}.Plain", f"--inputs={PROJECT}.example", "-o=m.pt")
    assert devices == ["cpu", "cuda"]


def test_a_stored_record_is_followed(command):
    """Never edit the fixture."""
    text, model = (ROOT / "tests/fixtures/run-record-1.json").read_text(), project.Scored().eval()
    assert RunRecord.parse(text).trainer["max_epochs"] == 2
    torch.save({"state_dict": model.state_dict(), "lightning_forge": text}, "last.ckpt")
    (report,) = command("export", "last.ckpt")["reports"]
    assert (report["tolerance"], list(report["metrics"])) == (1e-3, ["val_loss"])
    assert_file_matches("m.pt2", model)
