"""What an export sends to the Trainer's loggers. MLflow and W&B run in their local modes, where they are installed."""

import csv

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from lightning_forge import Export, ForgeWarning
from tests.callbacks.export.test_validation import Validated
from tests.callbacks.export_models import Classifier, loader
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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::Warning:mlflow")
def test_mlflow_gets_the_file_and_its_report(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    logger, model = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri()), Classifier()
    make_trainer(Export("m.pt", preflight=False), logger=logger, log_every_n_steps=1).fit(model, loader())
    client, run = logger.experiment, logger.run_id
    assert {file.path for file in client.list_artifacts(run, "export")} == {"export/m.pt", "export/m.pt.json"}
    assert client.get_run(run).data.metrics["export/m.pt/max_error"] < 1e-4
    x = torch.randn(3, 6)
    torch.testing.assert_close(torch.jit.load(client.download_artifacts(run, "export/m.pt"))(x), model.eval()(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::Warning:wandb")
def test_wandb_gets_the_file_and_its_report(tmp_path, monkeypatch):
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    logger = WandbLogger(offline=True, save_dir=tmp_path)
    try:
        make_trainer(Export("m.pt", preflight=False), logger=logger, log_every_n_steps=1).fit(Classifier(), loader())
    finally:
        wandb.teardown()
    staged = {file.read_bytes() for file in (tmp_path / "DATA").rglob("*") if file.is_file()}
    assert staged == {(tmp_path / name).read_bytes() for name in ("m.pt", "m.pt.json")}
    assert b"export/m.pt/size_mb" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()
