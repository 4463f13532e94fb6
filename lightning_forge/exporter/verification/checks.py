"""Checks that a caller adds to an export, such as the module's own validation loop."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.runtimes.base import Runtime


@dataclasses.dataclass(frozen=True)
class LoadedFile:
    """A file that has passed its test suite and is not published yet. `dtype` is that of its float inputs."""

    interface: Interface
    runtime: Runtime
    dtype: torch.dtype
    report: ExportReport

    def run(self, tensors: Tensors) -> Tensors:
        """Return the outputs on the CPU, for inputs by the names in `interface`."""
        return self.runtime.run(self.interface, tensors, self.dtype)

    @property
    def outputs(self) -> list[tuple[str, str]]:
        """The name of each output, after the target's key."""
        return [(self.interface.target.key, spec.name) for spec in self.report.outputs]


@dataclasses.dataclass(frozen=True)
class CheckResult:
    """What a check found.

    Attributes:
        failures: Why the files may not be published, in whole sentences.
        metrics: Each metric's value for the model and for the files.
        decided: The outputs of which the check decides how much accuracy they may lose, each after its target's key.
        by_default: Failures of a default limit, which count only if no check has `decided` on an output.
    """

    failures: tuple[str, ...] = ()
    metrics: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    decided: frozenset[tuple[str, str]] = frozenset()
    by_default: tuple[str, ...] = ()

    def __or__(self, other: "CheckResult") -> "CheckResult":
        return CheckResult(
            self.failures + other.failures,
            {**self.metrics, **other.metrics},
            self.decided | other.decided,
            self.by_default + other.by_default,
        )


# Called with a replica of the finished model and the files of one path, one for each target.
# Quantization may call it many times.
Check = Callable[[nn.Module, Sequence[LoadedFile]], CheckResult]
