"""The formats by name. Each is imported only when a path asks for it."""

import dataclasses
import importlib
import os
import zipfile
from typing import cast

from lightning_forge.common.files import is_model_folder
from lightning_forge.common.names import suggest
from lightning_forge.errors import ExportError, without_secrets
from lightning_forge.exporter.formats.base import Format


@dataclasses.dataclass(frozen=True)
class FormatEntry:
    """What is known of a format before it is imported. Its name is that of its module in this folder.

    Attributes:
        title: What messages call it.
        extensions: Those that stand for it. Of two formats with one extension, the first is the default.
        options: The settings that apply to it alone.
        packages: What it needs besides torch.
        member: Part of a name inside its zip archives, which tells them from the default format's.
    """

    title: str
    extensions: tuple[str, ...]
    options: tuple[str, ...] = ()
    packages: str = "torch"
    member: str | None = None


FORMATS = {
    "onnx": FormatEntry(
        "ONNX",
        (".onnx",),
        ("opset", "quantize", "optimize"),
        "onnx, onnxscript, and one of onnxruntime-gpu and onnxruntime",
    ),
    "pt2": FormatEntry("torch.export", (".pt2",)),
    "aoti": FormatEntry("AOTInductor", (".pt2",), member="/aotinductor/"),
    "torchscript": FormatEntry("TorchScript", (".pt", ".ts"), ("script",)),
}


def format_of(path: str, preferred: str | None = None) -> str:
    """Return `preferred` if the extension of `path` fits it, else the extension's default, or raise `ValueError`."""
    extension = ".onnx" if is_model_folder(path) else os.path.splitext(path)[1].lower()
    if fitting := [name for name, entry in FORMATS.items() if extension in entry.extensions]:
        return preferred if preferred in fitting else fitting[0]
    known = [known for entry in FORMATS.values() for known in entry.extensions]
    listed = ", ".join(f"{' or '.join(entry.extensions)} ({entry.title})" for entry in FORMATS.values())
    shown = without_secrets(path)
    raise ValueError(
        f"The extension of {shown!r} names no export format.{suggest(extension, known)} Use {listed}. For a model "
        "folder, give a string that ends in `/`."
    )


def format_of_file(path: str, file: str) -> str:
    """Return the format of the existing local `file` that stands for `path`."""
    if not zipfile.is_zipfile(file):
        return format_of(path)
    with zipfile.ZipFile(file) as archive:
        members = "\n".join(archive.namelist())
    return format_of(
        path, next((name for name, entry in FORMATS.items() if entry.member and entry.member in members), None)
    )


def import_format(name: str) -> Format:
    """Import a format, or raise `ExportError` if a package that it needs is missing or broken."""
    try:
        return cast(Format, importlib.import_module(f"{__package__}.{name}"))
    except (ImportError, AttributeError) as error:  # uninstalling one of two ONNX Runtime wheels empties the other
        raise ExportError(
            f"The {name} format needs a package that cannot be imported: {error}. Reinstall it; "
            f"{FORMATS[name].title} needs {FORMATS[name].packages}."
        ) from error
