"""Writing a model to a file that has been reloaded and has matched it. Nothing here needs a Trainer."""

from lightning_forge.exporter.api import export_model, verify_export
from lightning_forge.exporter.calls import check_example
from lightning_forge.exporter.existing import verify_all
from lightning_forge.exporter.exporting import export_all
from lightning_forge.exporter.paths import check_paths, output_paths
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.swaps import portable_layers, register_swap
from lightning_forge.exporter.trial import Preflight, check_destination, preflight

__all__ = [
    "ExportReport",
    "ExportSettings",
    "Preflight",
    "check_destination",
    "check_example",
    "check_paths",
    "export_all",
    "export_model",
    "output_paths",
    "portable_layers",
    "preflight",
    "register_swap",
    "verify_all",
    "verify_export",
]
