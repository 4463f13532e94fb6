"""The files that an export writes: their names, and the settings that apply to them."""

import os
from collections.abc import Iterable

from lightning_forge.common.arguments import as_tuple, choice
from lightning_forge.common.files import absolute, as_path, is_model_folder, name_of, resolve
from lightning_forge.errors import without_secrets
from lightning_forge.exporter.formats.registry import FORMATS, FormatEntry, format_of
from lightning_forge.exporter.report import DEFAULT_FILE
from lightning_forge.exporter.settings import ExportSettings


def check_paths(path: object, settings: ExportSettings | None = None) -> tuple[str, ...]:
    """Return one path or a list of them as strings, or raise. With `settings`, refuse those that no path can use."""
    paths = tuple(as_path("path", each) for each in (as_tuple(path) if path is not None else [path]))
    if not paths:
        raise ValueError("`path` is an empty list. Give a path such as 'model.onnx'.")
    unused = unused_options(paths)
    if len({absolute(path_for(path, "")) for path in paths}) < len(paths):
        raise ValueError(f"`path` lists one file twice: {list(map(without_secrets, paths))}.")
    for option, entry in unused.items() if settings is not None else ():
        if getattr(settings, option):
            extensions = " or ".join(entry.extensions)
            raise ValueError(f"`{option}` applies to {entry.title} files, but no path ends in {extensions}.")
    if settings is not None and settings.assets and not any(map(is_model_folder, paths)):
        raise ValueError("`assets` go into a model folder. Give a path that ends in `/`, as a string.")
    if settings is not None and settings.format is not None:
        name = choice("format", settings.format, FORMATS)
        if all(format_of(path, name) != name for path in paths):
            raise ValueError(f"`format={name!r}` needs a path that ends in {' or '.join(FORMATS[name].extensions)}.")
    return paths


def unused_options(paths: Iterable[str]) -> dict[str, FormatEntry]:
    """Return the settings that apply to none of `paths`, each with the format that it is for."""
    used = set(map(format_of, paths))
    return {option: entry for name, entry in FORMATS.items() if name not in used for option in entry.options}


def path_for(path: str, key: str) -> str:
    """Return where the submodule `key` goes: `encoder-model.onnx` for `model.onnx`, or for its folder."""
    path += DEFAULT_FILE * is_model_folder(path)
    name = os.path.basename(path)
    return f"{path.removesuffix(name)}{key}-{name}" if key else path


def existing_file(path: str) -> str:
    """Return the model in `path` if that is a folder, and else `path`."""
    filesystem, inner = resolve(path)
    return path_for(f"{path.rstrip('/')}/", "") if is_model_folder(path) or filesystem.isdir(inner) else path


def short_name(path: str) -> str:
    """Return the last part of a path, with the slash of a model folder."""
    return name_of(path) + "/" * is_model_folder(path)


def output_paths(paths: Iterable[str], settings: ExportSettings) -> tuple[str, ...]:
    """Return the files that an export to `paths` writes, without their reports."""
    return tuple(path_for(path, key) for path in paths for key in settings.submodules or [""])
