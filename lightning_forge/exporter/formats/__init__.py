"""What the formats have in common. Each is imported only when a path asks for it."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, cast

import torch
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnosis, precision, state
from lightning_forge.exporter.axes import Axes, Group
from lightning_forge.exporter.interface import Interface, Tensors
from lightning_forge.exporter.limits import Limit
from lightning_forge.exporter.paths import format_of
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.swaps import Swap, portable_layers

# Given the limits that a trace assumed, returns those that the file is to check.
Choose = Callable[[list[Limit]], list[Limit]]


@dataclasses.dataclass
class Job:
    """What to trace, and what tracing found.

    Attributes:
        tensors: The inputs to trace with.
        device: Where the file will be verified.
        swaps: The swaps that were made.
        frozen: The model's lines that turned a size into a constant.
        skipped: The lines whose assertions on values are not in the file.
        size_advice: What to do about code that holds for some sizes only.
    """

    module: nn.Module
    interface: Interface
    axes: Axes
    tensors: Tensors
    settings: ExportSettings
    device: torch.device
    swaps: tuple[Swap, ...] = ()
    frozen: tuple[diagnosis.Place, ...] = ()
    skipped: set[str] = dataclasses.field(default_factory=set)
    size_advice: str = "Write that line with tensor operations that work for any size, or fix the axis with `dynamic=`."

    @contextlib.contextmanager
    def portable(self, device: torch.device) -> Iterator[None]:
        """Have the model as the file is to hold it: swapped, in the file's dtype, and on `device`."""
        with contextlib.ExitStack() as stack:
            self.swaps = stack.enter_context(portable_layers(self.module, self.settings.swaps))
            stack.enter_context(precision.placed(self.module, device, self.settings.file_dtype))
            stack.enter_context(state.default_dtype(self.settings.file_dtype))
            stack.enter_context(state.scratch(self.module))
            stack.enter_context(diagnosis.quiet())
            yield


@dataclasses.dataclass(frozen=True)
class Written:
    """Facts about a file that was just written. `data` has the checksum of each data file beside it."""

    limits: tuple[str, ...]
    opset: int | None = None
    sha256: str | None = None
    data: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Declared:
    """What an existing file says about itself. `free` lists its free axes, and `data` the names of its data files."""

    dtype: torch.dtype
    free: Group = ()
    opset: int | None = None
    data: tuple[str, ...] = ()


class Runtime(Protocol):
    """A loaded file."""

    device: torch.device
    provider: str
    versions: dict[str, str]
    notes: list[str]

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Return the outputs on the CPU, for inputs whose floats are cast to `dtype`."""


class Format(Protocol):
    """The module of a format."""

    TIED_TO_DEVICE: bool

    def write(self, job: Job, file: str, choose: Choose) -> Written:
        """Trace the model, and write it to a local file."""

    def rehearse(self, job: Job) -> list[str]:
        """Go as far as fake weights allow, and return what could not be tried."""

    def inspect(self, file: str) -> Declared:
        """Read what a local file declares."""

    def load(self, file: str, device: torch.device) -> Runtime:
        """Load a local file. Raises `DeviceError` if it would not run on `device`."""

    def device_problem(self, device: torch.device) -> str | None:
        """Return why files of this format cannot run on `device`, with the fix, or None if they can."""


def load(name: str) -> Format:
    """Import a format, or raise `ExportError` if a package that it needs is missing or broken."""
    try:
        return cast(Format, importlib.import_module(f"{__name__}.{name}"))
    except (
        ImportError,
        AttributeError,
    ) as error:  # uninstalling one of two ONNX Runtime wheels leaves an empty package
        raise ExportError(
            f"The {name} format needs a package that cannot be imported: {error}. Reinstall it; ONNX needs onnx, "
            "onnxscript, and one of onnxruntime-gpu and onnxruntime."
        ) from error


def opened(path: str, file: str, device: torch.device, dtype: torch.dtype) -> Runtime:
    """Load the local `file` that stands for `path`, or raise `ExportError`."""
    try:
        with diagnosis.quiet():
            return load(format_of(path)).load(file, device)
    except Exception as error:
        if device.type != "cpu" and devices.is_unusable(error):
            raise
        advice = ""
        if "NOT_IMPLEMENTED" in str(error) or "INVALID_GRAPH" in str(error):
            fix = "Leave `dtype` out" if dtype != torch.float32 else "Compute that operator in float32"
            advice = f" ONNX Runtime lacks that operator for that type or opset on {device}. {fix}, or export to .pt2."
        raise ExportError(f"{path} does not load: {diagnosis.summary(error).replace(file, path)}.{advice}") from error
