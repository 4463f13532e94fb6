"""`export` and `verify`: from the options and the run's files to requests for the exporter."""

import contextlib
import dataclasses
import inspect
import logging
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lightning_forge.callbacks.export import Export
from lightning_forge.cli import run_folder
from lightning_forge.cli.load_model import SavedRun
from lightning_forge.cli.outcome import Outcome
from lightning_forge.cli.run_config import RunConfig
from lightning_forge.common.arguments import as_tuple
from lightning_forge.common.files import resolve
from lightning_forge.errors import ExportError, ForgeError
from lightning_forge.exporter import (
    ExportReport,
    ExportRequest,
    ExportSettings,
    Run,
    check_destination,
    check_example,
    check_packages,
    check_paths,
    format_of,
    needs_batches,
    output_paths,
    provenance,
    run_export,
    run_verify,
    unused_options,
)

_LOG = logging.getLogger(__name__)

_DEFAULT_FILE = "model.onnx"
_SETTINGS = {"inputs", *(field.name for field in dataclasses.fields(ExportSettings))} - {"weights"}
_NEED_A_TRAINER = inspect.signature(Export).parameters.keys() - _SETTINGS


@dataclasses.dataclass(frozen=True)
class _Task:
    """What one `Export` callback would do. For `verify`, `report` is the one beside the file."""

    paths: tuple[str, ...]
    settings: ExportSettings
    inputs: Any
    weights: str
    report: ExportReport | None


def run(
    command: str,
    *,
    locations: list[str],
    checkpoint: str | None,
    config: str | None,
    model: str | None,
    data: str | None,
    path: str | list[str] | None,
    **given: Any,
) -> Outcome:
    """Export, or verify. `locations` are the positional arguments, and `given` the settings among the options."""
    is_export = command == "export"
    with _as_forge_error():
        files = [] if is_export else list(filter(_is_exported_file, locations))
        path = [*files, *as_tuple(path)] if files else path
        folder, named_checkpoint = _run_folder([item for item in locations if item not in files])
        checkpoint = checkpoint or named_checkpoint
        if folder is None and files and config is None:
            folder = run_folder.run_of(files[0])
        config = config or (folder and run_folder.config_in(folder))
        run_config = RunConfig.read(config) if config else RunConfig({})
        tasks = _tasks(run_config, folder, config, path, given, is_export=is_export)
    folder = folder or (config and run_folder.run_of(config))
    for task in tasks:  # before the model is built, which may take minutes
        if is_export:
            check_packages(task.paths, task.settings)
            check_destination(task.paths, task.settings)
        else:
            _check_exists(task)
    checkpoints = [_checkpoint(checkpoint, task, folder, run_config) for task in tasks]

    reports: list[ExportReport] = []
    saved = None
    for task, weights in zip(tasks, checkpoints, strict=True):
        if saved is None or saved.checkpoint != weights:
            saved = SavedRun(run_config, weights, {"model": model, "data": data})
            module = saved.load_model()
        request = _request(task, saved, module)
        reports += run_export(request) if is_export else run_verify(request)
    passed = all(report.passed for report in reports)
    return Outcome(passed, "\n".join(map(str, reports)), {"reports": [report.to_dict() for report in reports]})


def _is_exported_file(location: str) -> bool:
    return not location.endswith((".ckpt", ".yaml", ".yml")) and not run_folder.is_folder(location)


def _run_folder(locations: list[str]) -> tuple[str | None, str | None]:
    """Return the log folder that the positional argument stands for, and the checkpoint if it is one."""
    if not locations:
        return None, None
    if len(locations) > 1:
        raise ForgeError(f"Name one run, not {' and '.join(locations)}. The file to write goes after --path.")
    (location,) = locations
    if not _exists(location):
        raise ForgeError(f"There is no log folder or checkpoint {location}.")
    if location.endswith((".yaml", ".yml")):
        raise ForgeError(f"Give the config as `--config {location}`, or name its folder.")
    if run_folder.is_checkpoint(location):
        return run_folder.run_of(location), location
    return run_folder.single_run(location), None


def _tasks(
    run_config: RunConfig, folder: str | None, config: str | None, path: Any, given: dict[str, Any], *, is_export: bool
) -> list[_Task]:
    """With `path`, one task, like that of the callback that is nearest to it. Without, one for each callback."""
    # An `Export` without a path writes to the log folder, where LightningCLI saves its config.
    in_log_folder = posixpath.join(folder or posixpath.dirname(config or ""), _DEFAULT_FILE)
    callbacks = [(check_paths(saved.get("path") or in_log_folder), saved) for saved in run_config.export_arguments()]
    callbacks = callbacks or [((in_log_folder if folder else _DEFAULT_FILE,), {})]
    if path is not None:
        paths = check_paths(path)

        def likeness(others: tuple[str, ...]) -> list[bool]:
            return [not {*map(part, others)}.isdisjoint(map(part, paths)) for part in (posixpath.basename, format_of)]

        others, saved = max(callbacks, key=lambda callback: likeness(callback[0]))
        if not {*map(format_of, paths)} <= {*map(format_of, others)}:
            saved.pop("format", None)
        callbacks = [(paths, saved)]
    return [_task(paths, saved, given, None if is_export else _report(paths)) for paths, saved in callbacks]


def _task(paths: tuple[str, ...], saved: dict[str, Any], given: dict[str, Any], report: ExportReport | None) -> _Task:
    left_out = {*_NEED_A_TRAINER, *unused_options(paths)}
    if given.keys() & {"method", "submodules"}:
        left_out |= {"method", "submodules"}
    elif report is not None:
        left_out |= {"submodules"}  # the path is that of one submodule's file, which the report names
    keywords = {name: value for name, value in saved.items() if name not in left_out} | given
    inputs = keywords.pop("inputs", None)
    check_example("inputs", inputs)
    settings = ExportSettings.from_keywords(keywords)
    return _Task(check_paths(paths, settings), settings, inputs, str(saved.get("weights") or "last"), report)


def _report(paths: tuple[str, ...]) -> ExportReport | None:
    try:
        return ExportReport.load(paths[0]) if _exists(paths[0]) else None
    except ExportError:
        _LOG.debug("The file has no report to take settings from.", exc_info=True)
        return None


def _checkpoint(given: str | None, task: _Task, folder: str | None, run_config: RunConfig) -> str:
    """Return the checkpoint that was asked for, or else the one that the file's report or the run's `Export` names."""
    metadata = task.report.metadata if task.report else {}
    source: Mapping[str, str] = {key: metadata[key] for key in ("checkpoint", "global_step") if key in metadata}
    wanted: str | Mapping[str, str] = given or source or task.weights
    if isinstance(wanted, str) and (wanted.lower() not in ("best", "last") or _exists(wanted)):
        return wanted
    if folder is None:
        raise ForgeError("Name the run's log folder, or give the path of a checkpoint with --checkpoint.")
    wanted = wanted.lower() if isinstance(wanted, str) else wanted
    found = run_folder.find_checkpoint(folder, run_config.checkpoint_folders(), wanted)
    print(f"Taking the weights from {found}.")
    return found


def _request(task: _Task, saved: SavedRun, module: nn.Module) -> ExportRequest:
    with _as_forge_error():
        changes = _settings_in(task.report, task.settings, module) if task.report else {}
        settings = dataclasses.replace(task.settings, **changes)
        is_sampled = needs_batches(module, settings, task.inputs)
    run = saved.sampled(module, settings, task.inputs) if is_sampled else Run()
    run = dataclasses.replace(run, provenance=provenance(saved.checkpoint))
    return ExportRequest.build(module, task.paths, settings, task.inputs, run)


def _settings_in(report: ExportReport, settings: ExportSettings, module: nn.Module) -> dict[str, Any]:
    """Return the method and the outputs that a file was exported with, where nothing else names them."""
    found: dict[str, Any] = {}
    owner, _, method = report.method.rpartition(".")
    if settings.method is None and not settings.submodules:
        if owner in dict(module.named_modules(remove_duplicate=False)) and owner:
            found["method"] = owner if method == "forward" else report.method
        elif method != "forward" and hasattr(module, method):
            found["method"] = method
    if settings.outputs is None and report.outputs:
        found["outputs"] = [output.name for output in report.outputs]
    return {} if settings.generate else found


def _exists(path: str) -> bool:
    filesystem, inner = resolve(path)
    return bool(filesystem.exists(inner))


def _check_exists(task: _Task) -> None:
    for path in output_paths(task.paths, task.settings):
        if not _exists(path):
            raise ForgeError(f"There is no file {path}. Give the path of the exported file.")


@contextlib.contextmanager
def _as_forge_error() -> Iterator[None]:
    """A wrong setting needs its message, and no traceback."""
    try:
        yield
    except (TypeError, ValueError, ImportError) as error:
        raise ForgeError(str(error)[:1000]) from error
