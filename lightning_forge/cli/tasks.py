"""From the options, the run's `Export` callbacks and a file's report to the tasks of `export` and `verify`."""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_forge.callbacks.export.record import folder_key
from lightning_forge.callbacks.export.task import ExportTask, call_in
from lightning_forge.cli.run_config import in_script
from lightning_forge.common.files import name_of, resolve
from lightning_forge.errors import ForgeError, ForgeWarning
from lightning_forge.exporter import ExportReport, check_paths, diagnostics, format_of, is_model_folder, unused_options

Arguments = dict[str, Any]


def chosen(callbacks: Sequence[Arguments], default: str, path: Any) -> list[Arguments]:
    """With `path`, the arguments of the callback that is nearest to it. Without, those of each callback."""
    found = [each | {"path": check_paths(each.get("path") or default)} for each in callbacks or [{}]]
    if path is None:
        return found
    paths = check_paths(path)

    def likeness(other: Arguments) -> list[bool]:
        places = {*(other.get("places") or map(folder_key, other["path"]))}
        alike = [not {*map(part, other["path"])}.isdisjoint(map(part, paths)) for part in (name_of, format_of)]
        return [not places.isdisjoint(map(folder_key, paths)), *alike]

    nearest = max(found, key=likeness)
    if not {*map(format_of, paths)} <= {*map(format_of, nearest["path"])}:
        nearest.pop("format", None)
    return [nearest | {"path": paths}]


def task_of(saved: Arguments, given: Arguments) -> ExportTask:
    """Return the task of a callback, with the options in the place of its arguments. Its weights are chosen apart."""
    left_out = {"weights", "lost", "places", *unused_options(saved["path"])}
    if not any(map(is_model_folder, saved["path"])):
        left_out.add("assets")
    if given.keys() & {"method", "submodules"}:
        left_out |= {"method", "submodules"}
    for name in {*saved.get("lost", ())} - left_out - given.keys():
        problem = f"The run's Export had a `{name}` that its checkpoints cannot hold"
        if name == "method":
            raise ForgeError(f"{problem}. Give the function's import path with --method.")
        warnings.warn(f"{problem}, so it is left out. To give it, use --{name}.", ForgeWarning, stacklevel=1)
    return ExportTask.from_arguments(**{name: value for name, value in saved.items() if name not in left_out} | given)


def report_of(path: str) -> ExportReport | None:
    """Return the report beside a file, if both are there."""
    return ExportReport.beside(path) if exists(path) else None


def with_settings_of(report: ExportReport, saved: Arguments, module: nn.Module, script: str | None) -> Arguments:
    """Return a callback's arguments for verifying one file, with those in its report in their place."""
    found: Arguments = saved | {"path": (report.path,), "submodules": None, "dtype": None, "dynamic": "auto"}
    found |= {"quantize": report.quantization.partition(",")[0] or None}
    stored = in_script(dict(report.settings), script)
    stored.pop("part", None)
    for name, value in stored.items():
        if (
            name in ("outputs", "tolerance", "generate", "validate")
            or value == saved.get(name)
            or _is_safe(value, module)
        ):
            found[name] = value
    found["lost"] = [name for name in saved.get("lost", ()) if name in ("method", "inputs") and name not in stored]
    shown = call_in(report, module)
    if "submodules" in shown:
        return found | shown | {"validate": False}
    if found.get("method") is None and "method" not in shown and report.method and "." not in report.method:
        found["lost"].append("method")
    return found | {name: value for name, value in shown.items() if name == "path" or found.get(name) is None}


def exists(path: str) -> bool:
    """Whether there is a local or remote file or folder."""
    filesystem, inner = resolve(path)
    return bool(filesystem.exists(inner))


def _is_safe(value: object, module: nn.Module) -> bool:
    """A report is data, so it may name a function only in the user's own code or in the model's package."""
    if not isinstance(value, str):
        return value is None or (isinstance(value, list) and all(_is_safe(each, module) for each in value))
    first = value.replace(":", ".").partition(".")[0]
    if value.endswith(".pt") or not first.isidentifier():
        return value.endswith(".pt") and exists(value)
    if first == type(module).__module__.partition(".")[0] or (hasattr(module, first) and ":" not in value):
        return True
    spec = importlib.util.find_spec(first) if first != "__main__" else None
    places = [] if spec is None else [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return bool(places) and all(diagnostics.is_own_code(str(place)) for place in places)
