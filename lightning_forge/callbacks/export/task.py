"""What one `Export` is asked to do. The callback and the command line both turn it into a request."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch import nn

from lightning_forge.callbacks.export.validation import Validation, checked_limits
from lightning_forge.common.names import suggest
from lightning_forge.exporter import ExportRequest, ExportSettings, Run, check_example, check_paths

DEFAULT_FILE = "model.onnx"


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
        if settings.generate and limits is not None:
            raise ValueError(
                "`validate` needs a file that can stand in for a method that the steps call, and `generate=True` "
                "writes none. Give each an Export callback of its own."
            )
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
