"""`export` and `verify`: finding the run, its checkpoint and its callbacks, and doing what those would."""

import contextlib
import dataclasses
import functools
import logging
import posixpath
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_forge.callbacks.export.record import RunRecord
from lightning_forge.cli import run_folder, tasks
from lightning_forge.cli.load_model import SavedRun, run_device
from lightning_forge.cli.outcome import Outcome
from lightning_forge.cli.run_config import RunConfig, in_script
from lightning_forge.cli.run_folder import Checkpoint, RunFolder
from lightning_forge.cli.tasks import Arguments, exists
from lightning_forge.common.arguments import as_tuple
from lightning_forge.common.files import absolute, name_of
from lightning_forge.errors import ForgeError
from lightning_forge.exporter import (
    DEFAULT_FILE,
    ExportReport,
    check_destination,
    check_nothing_is_lost,
    check_packages,
    check_paths,
    existing_file,
    format_of,
    output_paths,
    run_export,
    run_verify,
    short_name,
)

_LOG = logging.getLogger(__name__)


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
    with _as_forge_error():
        files = [] if command == "export" else list(filter(_is_exported_file, locations))
        path = [*map(existing_file, files), *as_tuple(path)] if files else path
        folder, named_checkpoint = _run_folder([item for item in locations if item not in files])
        checkpoint = checkpoint or named_checkpoint
        if config is None and folder is not None and named_checkpoint is None:
            config = run_folder.config_in(folder)
        elif config is None and (files or named_checkpoint):
            folder = folder or run_folder.run_of(existing_file(files[0]))
            config = _related_config(folder, checkpoint if model else None)
        work = _Command(folder, config, checkpoint, {"model": model, "data": data}, given)
        callbacks = work.callbacks(path)
    reports = work.export(callbacks) if command == "export" else work.verify(callbacks)
    passed = all(report.passed for report in reports)
    return Outcome(
        passed, "\n".join(report.summary() for report in reports), {"reports": [report.to_dict() for report in reports]}
    )


class _Command:
    """One run, and the options that were given for it."""

    def __init__(
        self, folder: str | None, config: str | None, checkpoint: str | None, classes: Arguments, given: Arguments
    ) -> None:
        self._checkpoint, self._classes, self._given = checkpoint, classes, given
        self._default = posixpath.join(folder or posixpath.dirname(config or ""), DEFAULT_FILE)
        self._has_folder = folder is not None
        values = RunConfig.read(config) if config else RunConfig({})
        folder = folder or (config and run_folder.run_of(config))
        self._folder = RunFolder(folder, values) if folder else None
        record = Checkpoint.read(str(checkpoint)).record if _is_path(checkpoint) else RunRecord()
        if self._folder is not None and not _is_path(checkpoint):
            with contextlib.suppress(ForgeError):  # which `find` raises again, if a checkpoint is looked for there
                record = self._folder.record()
        self._script = record.script or (classes["model"] or "").rpartition(".")[0] or None
        self._record = dataclasses.replace(record, script=self._script)
        self._config = RunConfig(in_script(values.values, self._script))
        self._loaded = functools.lru_cache(maxsize=1)(self._load)

    def callbacks(self, path: Any) -> list[Arguments]:
        """Return the arguments of the run's `Export` callbacks, from its config or else from its record."""
        folder = posixpath.dirname(self._default)
        recorded = [
            each | {"path": [posixpath.join(folder, short_name(name)) for name in each["path"] or ()]}
            for each in in_script(self._record.exports, self._script)
        ]
        if path is not None:  # a file in a format that the run never wrote is an export of its own
            formats = set(map(format_of, check_paths(path)))
            recorded = [each for each in recorded if formats & set(map(format_of, each["path"] or [DEFAULT_FILE]))]
        found = self._config.export_arguments() or recorded
        if self._record.exports and not found:
            print("No Export of the run writes that format, so only the options apply.")
        return tasks.chosen(found, self._default if found or self._has_folder else DEFAULT_FILE, path)

    def export(self, callbacks: list[Arguments]) -> list[ExportReport]:
        """Write each callback's files."""
        with _as_forge_error():
            planned = [tasks.task_of(each, self._given) for each in callbacks]
        files = [absolute(path) for task in planned for path in output_paths(task.paths, task.settings)]
        if shared := [name_of(file) for file in files if files.count(file) > 1]:
            raise ForgeError(
                f"Several of the run's Export callbacks write a {shared[0]}, and its checkpoints do not hold their "
                "folders. Export one at a time, with that callback's path as --path."
            )
        for task in planned:  # before the model is built, which may take minutes
            check_packages(task.paths, task.settings)
            check_destination(task.paths, task.settings, run_device())
            check_nothing_is_lost(task.paths, task.settings)
        reports = []
        for each, task, found in zip(callbacks, planned, list(map(self._weights, callbacks)), strict=True):
            if self._checkpoint is None:
                for path in output_paths(task.paths, task.settings):
                    self._check_reproduces(tasks.report_of(path), each, found)
            saved, module = self._loaded(found.path)
            is_last = (self._checkpoint or each.get("weights") or "last") == "last" and not found.is_recovery
            with _as_forge_error():
                request = saved.request(task, module, is_last=is_last)
            reports += run_export(request)
        return reports

    def verify(self, callbacks: list[Arguments]) -> list[ExportReport]:
        """Check each callback's files, each with the settings in its report."""
        files = []
        for each in callbacks:
            for path in each["path"]:
                with _as_forge_error():
                    settings = tasks.task_of(each | {"path": (path,), "lost": ()}, self._given).settings
                whole = existing_file(path)
                for file in (whole,) if tasks.report_of(whole) else output_paths([path], settings):
                    if not exists(file):
                        raise ForgeError(f"There is no file {file}. Give the path of the exported file.")
                    if (report := tasks.report_of(file)) or (each | {"path": (path,)}, None) not in files:
                        files.append((each | {"path": (path,)}, report))
        return [
            x for each, report in files for x in self._verify(report, each, self._weights(each, report), self._given)
        ]

    def _verify(
        self, report: ExportReport | None, callback: Arguments, found: Checkpoint, given: Arguments
    ) -> list[ExportReport]:
        saved, module = self._loaded(found.path)
        with _as_forge_error():
            if report is not None:
                callback = tasks.with_settings_of(report, callback, module, self._script)
                callback |= {"path": (report.path,)} if "method" in given and not callback.get("generate") else {}
            is_last = report is not None and "checkpoint" not in report.metadata and not found.is_recovery
            request = saved.request(tasks.task_of(callback, given), module, is_last=is_last)
        return run_verify(request)

    def _check_reproduces(self, earlier: ExportReport | None, callback: Arguments, found: Checkpoint) -> None:
        """A callback exports the live model, which may be in no checkpoint. Then its file is the only copy."""
        if earlier is None or "checkpoint" in earlier.metadata or not earlier.metadata.get("global_step", "").isdigit():
            return
        if (step := int(earlier.metadata["global_step"])) == found.step:
            given = {name: value for name, value in self._given.items() if name == "inputs"}
            given |= {} if earlier.quantization else {"validate": False}
            with contextlib.suppress(ForgeError):
                if all(each.passed for each in self._verify(earlier, callback, found, given)):
                    return
        if step >= found.step:
            raise ForgeError(
                f"{earlier.path} holds the model that the run ended with at step {step}, and {found.path} does not "
                "give that model. To replace the file all the same, name the checkpoint with --checkpoint. To keep "
                "it, give another --path."
            )

    def _weights(self, callback: Arguments, report: ExportReport | None = None) -> Checkpoint:
        """Return the checkpoint that was asked for, or else the one that the file's report or the callback names."""
        source = {
            key: x for key, x in (report.metadata if report else {}).items() if key in ("checkpoint", "global_step")
        }
        wanted = self._checkpoint or str(callback.get("weights") or "last")
        follows_report = bool(source) and self._checkpoint is None
        is_name = self._checkpoint is None and "lost" in callback  # a record has no folders
        if not follows_report and _is_path(wanted) and not is_name:
            return Checkpoint.read(wanted)
        if self._folder is None:
            raise ForgeError("Name the run's log folder, or give the path of a checkpoint with --checkpoint.")
        wanted = wanted.lower() if wanted.lower() in ("best", "last") else wanted
        found = self._folder.source_of(source) if follows_report else self._folder.find(wanted)
        print(f"Taking the weights from {found.path}.")
        return found

    def _load(self, checkpoint: str) -> tuple[SavedRun, nn.Module]:
        record = self._record if self._record.run else Checkpoint.read(checkpoint).record
        saved = SavedRun(self._config, checkpoint, dataclasses.replace(record, script=self._script), self._classes)
        return saved, saved.load_model()


def _is_path(checkpoint: str | None) -> bool:
    return checkpoint is not None and (checkpoint.lower() not in ("best", "last") or exists(checkpoint))


def _is_exported_file(location: str) -> bool:
    if run_folder.is_folder(location):  # a run's folder may hold a model too, but no README of ours
        return (report := tasks.report_of(existing_file(location))) is not None and "README.md" in report.side_files
    return not location.endswith((".ckpt", ".yaml", ".yml"))


def _run_folder(locations: list[str]) -> tuple[str | None, str | None]:
    """Return the log folder that the positional argument stands for, and the checkpoint if it is one."""
    if not locations:
        return None, None
    if len(locations) > 1:
        raise ForgeError(f"Name one run, not {' and '.join(locations)}. The file to write goes after --path.")
    (location,) = locations
    if not exists(location):
        raise ForgeError(f"There is no log folder or checkpoint {location}.")
    if location.endswith((".yaml", ".yml")):
        raise ForgeError(f"Give the config as `--config {location}`, or name its folder.")
    if run_folder.is_checkpoint(location):
        return run_folder.run_of(location), location
    return run_folder.single_run(location), None


def _related_config(folder: str, with_model: str | None) -> str | None:
    """Return the config in a folder that nobody named as a run, if it is that of the file or checkpoint there.

    `with_model` is the checkpoint, if the options give the class as well and so may need no config.
    """
    if (path := run_folder.config_in(folder)) is None or run_folder.is_version(folder):
        return path
    if _is_path(with_model) and absolute(posixpath.dirname(str(with_model))) != absolute(f"{folder}/checkpoints"):
        return None
    try:
        return path if RunConfig.read(path).is_lightning else None
    except ForgeError:
        _LOG.debug("%s is another tool's.", path, exc_info=True)
        return None


@contextlib.contextmanager
def _as_forge_error() -> Iterator[None]:
    """A wrong setting needs its message, and no traceback."""
    try:
        yield
    except (TypeError, ValueError, ImportError) as error:
        raise ForgeError(str(error)[:1000]) from error
