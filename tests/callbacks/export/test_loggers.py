"""What an export sends to the Trainer's loggers. MLflow and W&B run in their local modes, where they are installed."""

import csv
import functools
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, WandbLogger

from lightning_forge import Export, ExportError, ForgeWarning
from tests.callbacks.export.test_validation import Validated
from tests.callbacks.export_models import Branching, Classifier, assert_file_matches, loader
from tests.helpers import make_trainer


@pytest.mark.heavy
def test_the_scalars_are_logged_at_the_last_step_and_the_report_names_that_step():
    logger, export = CSVLogger("logs"), Export("out/m.pt", validate=True, metadata={"team": "vision"}, preflight=False)
    trainer = make_trainer(export, logger=logger, log_every_n_steps=1)
    trainer.fit(Validated(), loader())
    with open(f"{logger.log_dir}/metrics.csv") as file:
        *_, row = csv.DictReader(file)
    (report,) = export.reports
    assert (row["step"], float(row["export/m.pt/size_mb"])) == ("4", report.size_bytes / 1e6)
    assert float(row["export/m.pt/file/val_loss"]) == pytest.approx(trainer.callback_metrics["val_loss"].item())
    assert not any(name.startswith("export") for name in trainer.callback_metrics)
    assert report.metadata == {"global_step": "4", "epoch": "1", "team": "vision"}


def test_a_logger_that_raises_costs_no_file():
    class Unreachable(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any(name.startswith("export") for name in metrics):
                raise ConnectionError("the tracker is down")

    export = Export("m.pt", preflight=False)
    with pytest.warns(ForgeWarning, match="m.pt was written, but Unreachable raised ConnectionError"):
        make_trainer(export, logger=Unreachable("logs"), log_every_n_steps=1).fit(Classifier(), loader())
    assert export.reports[0].passed


def tracked_fit(logger):
    """Fit without a path, and return the model and its file, which is beside the run's checkpoints."""
    trainer = make_trainer(
        export := Export(preflight=False), logger=logger, enable_checkpointing=True, log_every_n_steps=1
    )
    trainer.fit(model := Classifier(), loader())
    file = Path(export.reports[0].path)
    assert file.parent.samefile(Path(trainer.checkpoint_callback.dirpath).parent)
    return model.eval(), file


class Tracker(Logger):
    save_dir, name, version = ".", "project", None
    log_metrics = log_hyperparams = staticmethod(lambda *args, **kwargs: None)

    def __init__(self, version):
        self.version, self.statuses = version, []

    def finalize(self, status):
        self.statuses.append(status)


@pytest.mark.heavy
def test_runs_that_share_a_save_dir_keep_their_own_files():
    for model, file in [tracked_fit(Tracker(version)) for version in ("first", 2)]:
        assert_file_matches(file, model)


def test_after_failed_exports_everyone_tears_down_and_the_loggers_finish_well():
    ended, logger = [], Tracker("run")

    class Model(Branching):
        def teardown(self, stage):
            ended.append("module")

    later = LambdaCallback(teardown=lambda *args, **kwargs: ended.append("callback"))
    exports = [Export(name, preflight=False) for name in ("a.pt", "b.pt")]
    trainer = make_trainer(*exports, later, logger=logger, log_every_n_steps=1)
    with pytest.raises(ExportError, match=r"Nothing was written to a.pt") as raised:
        trainer.fit(Model(), loader())
    assert "b.pt" in raised.value.__notes__[0]
    assert (ended, logger.statuses) == (["callback", "module"], ["success"])
    assert "finalize" not in vars(logger)
    assert "describe" not in vars(trainer.profiler)


@pytest.fixture
def mlflow_logger(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    return functools.partial(MLFlowLogger, tracking_uri=f"file:{tmp_path / 'mlruns'}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::Warning:mlflow")
def test_mlflow_keeps_runs_apart_and_gets_the_files_if_log_model_allows(mlflow_logger):
    loggers = [mlflow_logger(log_model=True), mlflow_logger()]
    for model, file in [tracked_fit(logger) for logger in loggers]:
        assert_file_matches(file, model)
    client, (first, second) = loggers[0].experiment, (logger.run_id for logger in loggers)
    assert {file.path for file in client.list_artifacts(first, "export")} == {
        "export/model.onnx",
        "export/model.onnx.json",
    }
    assert client.list_artifacts(second) == []
    assert client.get_run(second).data.metrics["export/model.onnx/max_error"] < 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::Warning:mlflow")
def test_a_failed_export_does_not_fail_the_mlflow_run(mlflow_logger):
    trainer = make_trainer(Export("m.pt", preflight=False), logger=(logger := mlflow_logger()), log_every_n_steps=1)
    with pytest.raises(ExportError):
        trainer.fit(Branching(), loader())
    assert logger.experiment.get_run(logger.run_id).info.status == "FINISHED"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::Warning:wandb")
def test_wandb_keeps_runs_apart_and_gets_the_files_if_log_model_allows(tmp_path, monkeypatch):
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb, runs = pytest.importorskip("wandb"), []
    try:
        for log_model in (True, False):
            runs.append(tracked_fit(WandbLogger(save_dir=tmp_path, log_model=log_model)))
            wandb.finish()
    finally:
        wandb.teardown()
    staged = {file.read_bytes() for file in (tmp_path / "DATA").rglob("*") if file.is_file()}
    for (model, file), is_sent in zip(runs, (True, False), strict=True):
        assert_file_matches(file, model)
        assert [each.read_bytes() in staged for each in file.parent.glob("model.onnx*")] == [is_sent] * 2
    assert all(b"export/model.onnx/size_mb" in log.read_bytes() for log in tmp_path.glob("wandb/offline-*/*.wandb"))
