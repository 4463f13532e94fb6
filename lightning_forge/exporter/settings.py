"""The export settings that need no Trainer, checked when they are given."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import Any, Self

import torch

from lightning_forge.common.arguments import as_tuple, check_keywords, choice, flag, float_dtype, number
from lightning_forge.common.export_options import ExportOptions
from lightning_forge.common.files import as_path
from lightning_forge.exporter.calls import check_example
from lightning_forge.exporter.swaps import check_swaps

_OLDEST_OPSET = 7  # ONNX Runtime loads nothing older
_QUANTIZE = ("int8", "int4", "auto")

# For each input, its free axes, each with a name or None.
NamedAxes = dict[str, dict[int, str | None]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(ExportOptions):
    """What to export and how to verify it. The docstring of `export_model` describes each setting.

    Values are accepted as people type them, and stored in one form.
    """

    def __post_init__(self) -> None:
        checked = {
            "submodules": _names("submodules", self.submodules),
            "outputs": _outputs(self.outputs),
            "weights": _weights(self.weights),
            "dynamic": _dynamic(self.dynamic),
            "dtype": None if self.dtype is None else float_dtype("dtype", self.dtype),
            "opset": _opset(self.opset),
            "tolerance": _tolerance(self.tolerance),
            "device": _device(self.device),
            "script": _names("script", self.script),
            "metadata": _metadata(self.metadata),
            "format": None if self.format is None else str(self.format).strip().lower(),
            "quantize": None if self.quantize is None else choice("quantize", self.quantize, _QUANTIZE),
            "optimize": flag("optimize", self.optimize),
            "assets": _assets(self.assets),
            "generate": flag("generate", self.generate),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.method is not None and not (callable(self.method) or (isinstance(self.method, str) and self.method)):
            raise TypeError(f"`method` must be the name of a method or submodule, or a function, not {self.method!r}.")
        if self.method is not None and self.submodules:
            raise ValueError(
                'Give `method` or `submodules`, not both. For a submodule\'s method, write "encoder.encode".'
            )
        if self.quantize and self.file_dtype != torch.float32:
            raise ValueError("`quantize` starts from a float32 file. Leave `dtype` out.")
        if self.generate and (self.submodules or self.outputs or self.script or self.dynamic != "auto"):
            raise ValueError(
                "`generate=True` decides the files, their outputs and their axes. Leave out `submodules`, `outputs`, "
                "`dynamic` and `script`. To choose one of several models, name it with `method`."
            )
        check_swaps(self.swaps)
        for example in self.check_inputs if isinstance(self.check_inputs, list) else [self.check_inputs]:
            check_example("check_inputs", example)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown keyword names the nearest setting."""
        check_keywords(keywords, cls)
        return cls(**keywords)

    @property
    def file_dtype(self) -> torch.dtype:
        """The dtype of the file's weights and float inputs."""
        return self.dtype or torch.float32


def _names(argument: str, value: object) -> tuple[str, ...]:
    names = as_tuple(value)
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f"`{argument}` takes the names of submodules, not {name!r}.")
    return tuple(dict.fromkeys(name.strip() for name in names))


def _outputs(value: object) -> dict[str, str] | None:
    """Return the name in the file for each output to keep."""
    if value is None:
        return None
    pairs = list(value.items()) if isinstance(value, Mapping) else [(name, name) for name in as_tuple(value)]
    if not pairs or not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise TypeError(
            f'`outputs` must be names such as ["logits"], or a dict such as {{"output_0": "logits"}}, not {value!r}.'
        )
    if len(set(dict(pairs).values())) < len(dict(pairs)):
        raise ValueError(f"`outputs` gives two outputs one name: {value!r}.")
    return dict(pairs)


def _assets(value: object) -> tuple[Any, ...]:
    assets = value if isinstance(value, list | tuple) else [] if value is None else [value]
    for asset in assets:
        if not isinstance(asset, str | os.PathLike) and not hasattr(asset, "save_pretrained"):
            raise TypeError(f"`assets` takes paths, and objects with `save_pretrained`, not {asset!r:.200}.")
    return tuple(asset if hasattr(asset, "save_pretrained") else as_path("assets", asset) for asset in assets)


def _metadata(value: object) -> dict[str, str]:
    """YAML reads `version: 3` as a number, so numbers and flags are taken as their text."""
    value = {} if value is None else value
    if not isinstance(value, Mapping) or not all(isinstance(item, str | int | float) for item in value.values()):
        raise TypeError(f'`metadata` must be a dict of strings, such as {{"version": "3"}}, not {value!r:.200}.')
    return {str(key): str(item) for key, item in value.items()}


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
