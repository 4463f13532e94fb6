"""What a format's module provides."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from lightning_forge.exporter.inputs.axes import Group
from lightning_forge.exporter.runtimes.base import Runtime
from lightning_forge.exporter.tracing.base import Traced, Tracer
from lightning_forge.exporter.tracing.constraints import ShapeConstraint


@dataclasses.dataclass(frozen=True)
class Artifact:
    """A file that was just written.

    Attributes:
        constraints: The shape constraints that it checks.
        sha256: Its checksum, if writing gave it for free.
        data: The checksum of each data file beside it, by name.
    """

    constraints: tuple[str, ...]
    opset: int | None = None
    sha256: str | None = None
    data: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class FileInfo:
    """What an existing file says about itself. `dynamic` lists its dynamic axes, and `data` names its data files."""

    dtype: torch.dtype
    dynamic: Group = ()
    opset: int | None = None
    data: tuple[str, ...] = ()


class Format(Protocol):
    """The module of a format. Its `TRACERS` are tried in order, until one gives a file that passes verification."""

    TRACERS: Sequence[Tracer]

    def convert(self, traced: Traced) -> Traced:
        """Return the trace in the form that `write` takes, with any constraints that converting it adds."""

    def write(self, converted: Traced, constraints: list[ShapeConstraint], file: str) -> Artifact:
        """Write a local file that raises on inputs outside `constraints`. It may use `converted` up."""

    def inspect(self, file: str) -> FileInfo:
        """Read what a local file declares."""

    def load(self, file: str, device: torch.device, *, in_child: bool = True) -> Runtime:
        """Load a local file, and native code `in_child`. Raises `DeviceError` if it would not run on `device`."""

    def device_problem(self, device: torch.device) -> str | None:
        """Return why files of this format cannot run on `device`, with the fix, or None if they can."""
