"""The export settings that need no Trainer, checked when they are given."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch

from lightning_forge.common.arguments import as_tuple, choice, float_dtype, number, suggest
from lightning_forge.common.files import as_path, resolve
from lightning_forge.exporter.calls import check_example
from lightning_forge.exporter.swaps import check_swaps

FORMATS = {".onnx": "onnx", ".pt2": "pt2", ".pt": "torchscript", ".ts": "torchscript"}
_OLDEST_OPSET = 7  # ONNX Runtime loads nothing older

# For each input, its free axes, each with a name or None.
NamedAxes = dict[str, dict[int, str | None]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """What to export and how to verify it. `export_model` describes each setting.

    Values are accepted as people type them, and stored in one form.
    """

    method: str | None = None
    submodules: Any = None
    weights: Any = None
    dynamic: Any = "auto"
    dtype: Any = None
    opset: int | None = None
    swaps: Any = None
    tolerance: Any = None
    device: str = "auto"
    script: Any = None
    check_inputs: Any = None

    def __post_init__(self) -> None:
        checked = {
            "submodules": _names("submodules", self.submodules),
            "weights": _weights(self.weights),
            "dynamic": _dynamic(self.dynamic),
            "dtype": None if self.dtype is None else float_dtype("dtype", self.dtype),
            "opset": _opset(self.opset),
            "tolerance": _tolerance(self.tolerance),
            "device": _device(self.device),
            "script": _names("script", self.script),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.method is not None and not (isinstance(self.method, str) and self.method):
            raise TypeError(f"`method` must be the name of a method or submodule, not {self.method!r}.")
        if self.method is not None and self.submodules:
            raise ValueError(
                'Give `method` or `submodules`, not both. For a submodule\'s method, write "encoder.encode".'
            )
        check_swaps(self.swaps)
        for example in self.check_inputs if isinstance(self.check_inputs, list) else [self.check_inputs]:
            check_example("check_inputs", example)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown keyword names the nearest setting."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                raise TypeError(
                    f"`{name}` is not an export setting.{suggest(name, known)} They are {', '.join(known)}."
                )
        return cls(**keywords)

    @property
    def file_dtype(self) -> torch.dtype:
        """The dtype of the file's weights and float inputs."""
        return self.dtype or torch.float32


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


def _names(argument: str, value: object) -> tuple[str, ...]:
    names = as_tuple(value)
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f"`{argument}` takes the names of submodules, not {name!r}.")
    return tuple(dict.fromkeys(name.strip() for name in names))


def _weights(value: object) -> str | None:
    if value == "best":
        raise ValueError(
            '`weights="best"` needs a Trainer. Give the path of the checkpoint, or use the Export callback.'
        )
    return None if value is None or value == "last" else as_path("weights", value)


def _opset(value: object) -> int | None:
    if isinstance(value, str) and value.strip().isdigit():
        value = int(value)
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < _OLDEST_OPSET):
        raise ValueError(f"`opset` must be an ONNX opset version such as 18 or 20, not {value!r}.")
    return value


def _tolerance(value: object) -> float | None:
    tolerance = None if value is None else number("tolerance", value)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"`tolerance` must be a finite number that is not negative, not {value!r}.")
    return tolerance


def _device(value: object) -> str:
    text = str(value).strip().lower()
    if re.fullmatch(r"cuda:\d+", text):
        return text
    return "cuda" if text == "gpu" else choice("device", text, ["auto", "cpu", "cuda"])


def _dynamic(value: object) -> str | NamedAxes:
    """Return "auto", or the free axes by input, of which there may be none."""
    if isinstance(value, str):
        value = choice("dynamic", value, ["auto", "none", "fixed", "true", "false"]) in ("auto", "true")
    if value is None or isinstance(value, bool):
        return "auto" if value else {}
    if not isinstance(value, Mapping):
        raise TypeError(f'`dynamic` must be "auto", False, or a dict such as {{"x": {{0: "batch"}}}}, not {value!r}.')
    return {str(name): _axes(f"dynamic[{name!r}]", axes) for name, axes in value.items()}


def _axes(argument: str, value: object) -> dict[int, str | None]:
    named = value if isinstance(value, Mapping) else dict.fromkeys(as_tuple(value))
    for axis, name in named.items():
        if not re.fullmatch(r"-?\d+", str(axis)) or not (name is None or (isinstance(name, str) and name)):
            raise ValueError(f'`{argument}` must be axes such as [0, 1] or {{0: "batch", 1: "tokens"}}, not {value!r}.')
    return {int(axis): name for axis, name in named.items()}
