"""The files that an export writes: their formats and their names."""

import os
from collections.abc import Iterable

from lightning_forge.common.arguments import as_tuple, suggest
from lightning_forge.common.files import as_path, resolve
from lightning_forge.exporter.settings import ExportSettings

FORMATS = {".onnx": "onnx", ".pt2": "pt2", ".pt": "torchscript", ".ts": "torchscript"}


def format_of(path: str) -> str:
    """Return the format that the extension of `path` stands for, or raise `ValueError`."""
    extension = os.path.splitext(path)[1].lower()
    if extension not in FORMATS:
        raise ValueError(
            f"The extension of {path!r} names no export format.{suggest(extension, FORMATS)} "
            "Use .onnx, .pt2 (torch.export), or .pt or .ts (TorchScript)."
        )
    return FORMATS[extension]


def check_paths(path: object, settings: ExportSettings | None = None) -> tuple[str, ...]:
    """Return one path or a list of them as strings, or raise. With `settings`, refuse those that no path can use."""
    paths = tuple(as_path("path", each) for each in (as_tuple(path) if path is not None else [path]))
    if not paths:
        raise ValueError("`path` is an empty list. Give a path such as 'model.onnx'.")
    formats = set(map(format_of, paths))
    if len({each if "://" in each else resolve(each)[1] for each in paths}) < len(paths):
        raise ValueError(f"`path` lists one file twice: {list(paths)}.")
    if settings is not None and settings.opset is not None and "onnx" not in formats:
        raise ValueError("`opset` applies to ONNX files, but no path ends in .onnx.")
    if settings is not None and settings.script and "torchscript" not in formats:
        raise ValueError("`script` applies to TorchScript files, but no path ends in .pt or .ts.")
    return paths


def path_for(path: str, key: str) -> str:
    """Return where the submodule `key` goes: `encoder-model.onnx` for `model.onnx`."""
    name = os.path.basename(path)
    return f"{path.removesuffix(name)}{key}-{name}" if key else path


def output_paths(paths: Iterable[str], settings: ExportSettings) -> tuple[str, ...]:
    """Return the files that an export to `paths` writes, without their reports."""
    return tuple(path_for(path, key) for path in paths for key in settings.submodules or [""])
