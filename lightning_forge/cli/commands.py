"""`export` and `verify`: the files and settings that the options and the run's config ask for."""

import contextlib
import dataclasses
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

from lightning_forge.cli.outcome import Outcome
from lightning_forge.cli.rebuilding import Rebuilt
from lightning_forge.cli.saved_run import SavedRun
from lightning_forge.common.files import resolve
from lightning_forge.errors import ForgeError
from lightning_forge.exporter import (
    ExportReport,
    ExportSettings,
    check_destination,
    check_example,
    check_paths,
    export_all,
    output_paths,
    verify_all,
)
from lightning_forge.exporter.capture import needs_batches
from lightning_forge.exporter.paths import format_of

_DEFAULT_PATH = "model.onnx"
_NEED_A_TRAINER = ("path", "weights", "preflight", "on_failure")
_ONE_FORMAT = {"opset": "onnx", "script": "torchscript"}


@dataclasses.dataclass(frozen=True)
class _Job:
    """What one `Export` callback would do."""

    paths: tuple[str, ...]
    settings: ExportSettings
    inputs: Any


def export(**options: Any) -> Outcome:
    """Write and verify the files."""
    return _run(lambda job: check_destination(job.paths, job.settings), export_all, **options)


def verify(**options: Any) -> Outcome:
    """Compare existing files with the checkpoint."""
    return _run(_check_exists, verify_all, **options)


def _run(
    check: Callable[[_Job], object],
    work: Callable[..., list[ExportReport]],
    *,
    checkpoint: str,
    config: str | None,
    model: str | None,
    data: str | None,
    path: str | list[str] | None,
    **given: Any,
) -> Outcome:
    run = SavedRun(config, checkpoint)
    with _as_wrong_setting():
        jobs = _jobs(run, config, path, given)
    for job in jobs:  # before the model is built, which may take minutes
        check(job)
    rebuilt, reports = Rebuilt(run, model, data), []
    for job in jobs:
        with _as_wrong_setting():
            replays_steps = needs_batches(rebuilt.module, job.settings, job.inputs)
        settings, observed = job.settings, {}
        if replays_steps:
            captured = rebuilt.observe(job.settings, job.inputs)
            settings, observed = captured.settings, captured.observed
        reports += work(rebuilt.module, job.paths, settings, inputs=job.inputs, observed=observed)
    passed = all(report.passed for report in reports)
    return Outcome(passed, "\n".join(map(str, reports)), {"reports": [report.to_dict() for report in reports]})


def _jobs(run: SavedRun, config: str | None, path: str | list[str] | None, given: dict[str, Any]) -> list[_Job]:
    """With `path`, one job, like that of the callback that is nearest to it. Without, one for each callback."""
    # LightningCLI saves its config in the log folder, where an `Export` without a path writes.
    beside_config = posixpath.join(posixpath.dirname(config or ""), _DEFAULT_PATH)
    callbacks = [(check_paths(each.get("path") or beside_config), each) for each in run.export_arguments()]
    callbacks = callbacks or [((_DEFAULT_PATH,), {})]
    if path is None:
        return [_job(paths, saved, given) for paths, saved in callbacks]
    paths = check_paths(path)

    def likeness(others: tuple[str, ...]) -> list[bool]:
        return [not {*map(part, others)}.isdisjoint(map(part, paths)) for part in (posixpath.basename, format_of)]

    return [_job(paths, max(callbacks, key=lambda callback: likeness(callback[0]))[1], given)]


def _job(paths: tuple[str, ...], saved: dict[str, Any], given: dict[str, Any]) -> _Job:
    formats = set(map(format_of, paths))
    left_out = [*_NEED_A_TRAINER, *(name for name, needed in _ONE_FORMAT.items() if needed not in formats)]
    if given.keys() & {"method", "submodules"}:
        left_out += ["method", "submodules"]
    keywords = {name: value for name, value in saved.items() if name not in left_out} | given
    inputs = keywords.pop("inputs", None)
    check_example("inputs", inputs)
    settings = ExportSettings.from_keywords(keywords)
    return _Job(check_paths(paths, settings), settings, inputs)


def _check_exists(job: _Job) -> None:
    for path in output_paths(job.paths, job.settings):
        filesystem, inner = resolve(path)
        if not filesystem.isfile(inner):
            raise ForgeError(f"There is no file {path}. Name the exported file with --path.")


@contextlib.contextmanager
def _as_wrong_setting() -> Iterator[None]:
    """A wrong setting needs its message, and no traceback."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ForgeError(str(error)) from error
