"""Writing a model to a file that has been reloaded and has matched it. Nothing here needs a Trainer."""

from lightning_forge.common.files import is_model_folder
from lightning_forge.exporter.api import export_model, verify_export
from lightning_forge.exporter.calls import check_example
from lightning_forge.exporter.formats.registry import format_of, import_format
from lightning_forge.exporter.inputs.capture import Run, has_example, needs_batches
from lightning_forge.exporter.model.checkpoint import provenance
from lightning_forge.exporter.model.targets import resolve_targets
from lightning_forge.exporter.paths import check_paths, existing_file, output_paths, short_name, unused_options
from lightning_forge.exporter.pipeline.export import check_nothing_is_lost, run_export
from lightning_forge.exporter.pipeline.folders import check_folders
from lightning_forge.exporter.pipeline.load import ExportedModel, load_export
from lightning_forge.exporter.pipeline.preflight import Preflight, check_destination, check_packages, run_preflight
from lightning_forge.exporter.pipeline.request import ExportRequest
from lightning_forge.exporter.pipeline.verify import run_verify
from lightning_forge.exporter.report import DEFAULT_FILE, ExportReport, FormReport, TensorSpec
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.swaps import Swap, portable_layers, register_swap
from lightning_forge.exporter.verification.checks import Check, CheckResult, LoadedFile

__all__ = [
    "DEFAULT_FILE",
    "Check",
    "CheckResult",
    "ExportReport",
    "ExportRequest",
    "ExportSettings",
    "ExportedModel",
    "FormReport",
    "LoadedFile",
    "Preflight",
    "Run",
    "Swap",
    "TensorSpec",
    "check_destination",
    "check_example",
    "check_folders",
    "check_nothing_is_lost",
    "check_packages",
    "check_paths",
    "existing_file",
    "export_model",
    "format_of",
    "has_example",
    "import_format",
    "is_model_folder",
    "load_export",
    "needs_batches",
    "output_paths",
    "portable_layers",
    "provenance",
    "register_swap",
    "resolve_targets",
    "run_export",
    "run_preflight",
    "run_verify",
    "short_name",
    "unused_options",
    "verify_export",
]
