"""Sending an export's numbers to the Trainer's loggers, and its files to MLflow and W&B if `log_model` allows."""

import importlib
import logging
import os
import posixpath
import re
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning

from lightning_forge.callbacks._lightning import uploads_models
from lightning_forge.common.files import is_local, located
from lightning_forge.exporter import ExportReport, diagnostics
from lightning_forge.exporter.report import REPORT_SUFFIX

logger = logging.getLogger(__name__)


def log_reports(trainer: Any, reports: Sequence[ExportReport]) -> list[str]:
    """Log each report on this rank, and return what went wrong. The files are published, so nothing is raised."""
    problems = []
    for tracker in trainer.loggers:
        for report in reports:
            try:
                tracker.log_metrics(_scalars(report), step=trainer.global_step)
                if is_local(report.path) and uploads_models(tracker):
                    _upload(tracker, report)
            except Exception as error:
                logger.debug("An export could not be logged.", exc_info=True)
                name = type(tracker).__name__
                problems.append(f"{report.path} was written, but {name} raised {diagnostics.summary(error)}.")
    return problems


def _name(report: ExportReport) -> str:
    """Return the file's name in the characters that every tracker accepts."""
    return re.sub(r"[^\w.-]", "_", os.path.basename(report.path), flags=re.ASCII)


def _scalars(report: ExportReport) -> dict[str, float]:
    values = {
        "size_mb": report.size_bytes / 1e6,
        "max_error": max(report.errors.values(), default=None),
        "latency_ms": report.latency_ms,
        "eager_latency_ms": report.eager_latency_ms,
    }
    for metric, (of_model, of_file) in report.metrics.items():
        values |= {f"model/{metric}": of_model, f"file/{metric}": of_file}
    return {f"export/{_name(report)}/{key}": value for key, value in values.items() if value is not None}


def _upload(tracker: Any, report: ExportReport) -> None:
    path = located(report.path)[1]
    folder, own = os.path.split(path)
    names = (own, own + REPORT_SUFFIX, *report.external_data, *report.side_files)
    files = {name: os.path.join(folder, name) for name in names}
    if isinstance(tracker, pl.loggers.MLFlowLogger | pytorch_lightning.loggers.MLFlowLogger):
        for name, file in files.items():
            tracker.experiment.log_artifact(tracker.run_id, file, posixpath.dirname(f"export/{name}"))
    elif isinstance(tracker, pl.loggers.WandbLogger | pytorch_lightning.loggers.WandbLogger):
        wandb = importlib.import_module("wandb")
        artifact = wandb.Artifact(f"export-{tracker.experiment.id}-{_name(report)}", "model", metadata=report.metadata)
        for name, file in files.items():
            artifact.add_file(file, name)
        tracker.experiment.log_artifact(artifact)
