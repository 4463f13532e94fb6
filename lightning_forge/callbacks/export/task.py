"""What one `Export` is asked to do. The callback and the command line both turn it into a request."""

import dataclasses
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch import nn

from lightning_forge.callbacks.export.validation import Validation, checked_limits
from lightning_forge.common.names import suggest
from lightning_forge.exporter import (
    DEFAULT_FILE,
    ExportReport,
    ExportRequest,
    ExportSettings,
    Run,
    check_example,
    check_paths,
)


@dataclasses.dataclass(frozen=True)
class ExportTask:
    """The arguments of `Export` that decide the files, checked.

    Attributes:
        paths: Empty for `model.onnx` in the run's folder.
        best: Whether the weights are those of the best checkpoint.
        limits: The largest change in each metric, or None not to validate.
    """

    paths: tuple[str, ...]
    settings: ExportSettings
    inputs: Any
    best: bool
    limits: Mapping[str, float] | None

    @classmethod
    def from_arguments(
        cls, path: Any = None, inputs: Any = None, weights: Any = "last", validate: Any = False, **keywords: Any
    ) -> Self:
        """Raise `TypeError` or `ValueError` for a wrong argument."""
        weights = _checked_weights(weights)
        settings = ExportSettings.from_keywords(keywords | {"weights": None if weights == "best" else weights})
        limits = checked_limits(validate)
        paths = check_paths(DEFAULT_FILE if path is None else path, settings)
        check_example("inputs", inputs)
        return cls(() if path is None else paths, settings, inputs, weights == "best", limits)

    @property
    def arguments(self) -> dict[str, Any]:
        """What `from_arguments` takes to give this task."""
        weights = "best" if self.best else self.settings.weights or "last"
        own = {"path": list(self.paths) or None, "inputs": self.inputs, "weights": weights}
        return vars(self.settings) | own | {"validate": self.limits is not None and (dict(self.limits) or True)}

    def request(
        self, module: nn.Module, paths: Sequence[str], run: Run, trainer: Any, progress: Mapping[str, int]
    ) -> ExportRequest:
        """`progress` has the `current_epoch` and `global_step` of the weights, if those are not the Trainer's."""
        checks = [] if self.limits is None else [Validation(trainer, self.limits, self.settings.swaps, progress)]
        request = ExportRequest.build(module, paths, self.settings, self.inputs, run, checks)
        return dataclasses.replace(request, stored={**request.stored, "validate": self.arguments["validate"]})


def call_in(report: ExportReport, module: nn.Module) -> dict[str, Any]:
    """Return the arguments of `Export` that say which method a file stands for, as far as its report shows them."""
    stored, (folder, name) = report.settings, posixpath.split(report.path)
    found: dict[str, Any] = {key: stored[key] for key in ("outputs", "tolerance", "generate") if key in stored}
    if (part := stored.get("part")) and name.startswith(f"{part}-"):  # whose inputs come from a call of the whole model
        found["path"] = (posixpath.join(folder, name.removeprefix(f"{part}-")),)
        if not found.get("generate"):
            return found | {"submodules": [part]}
    owner, _, method = report.method.rpartition(".")
    if owner and owner in dict(module.named_modules(remove_duplicate=False)):
        found["method"] = owner if method == "forward" or found.get("generate") else report.method
    elif method != "forward" and hasattr(module, method) and not found.get("generate"):
        found["method"] = method
    if "outputs" not in stored and report.outputs and not found.get("generate"):
        found["outputs"] = [output.name for output in report.outputs]
    return found


def progress_in(provenance: Mapping[str, str]) -> dict[str, int]:
    """Return the Trainer's counters at the time that a checkpoint was saved, if it tells them."""
    if "epoch" not in provenance:
        return {}
    return {"global_step": int(provenance.get("global_step", 0)), "current_epoch": int(provenance["epoch"])}


def _checked_weights(weights: str | Path) -> str | Path:
    """A bare word that names no file is a slip for "last" or "best"."""
    word = weights.strip().lower() if isinstance(weights, str) else ""
    if word in ("last", "best"):
        return word
    if word.isalpha() and not Path(weights).exists():
        hint = suggest(word, ["last", "best"])
        raise ValueError(f'`weights={weights!r}` is not "last", "best" or the path of a checkpoint.{hint}')
    return weights
