"""What PyTorch's own two formats share."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import IO, Any

import torch
from torch import Tensor

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnosis
from lightning_forge.exporter.formats import Job
from lightning_forge.exporter.interface import Interface, Tensors


class TorchRuntime:
    """A file that PyTorch runs."""

    def __init__(self, provider: str, device: torch.device) -> None:
        if problem := devices.torch_problem(device):
            raise devices.DeviceError(problem)
        self.provider, self.device = provider, device
        self.versions: dict[str, str] = {}
        self.notes: list[str] = []

    def outputs(self, interface: Interface, result: Any) -> Tensors:
        """Return the tensors of a result by name, on the CPU."""
        return {name: each.detach().cpu() for name, each in interface.outputs(result).items()}


def dtype_of(tensors: Iterable[Tensor]) -> torch.dtype:
    """Return the narrowest float dtype among `tensors`, which is the file's: its norms may be wider."""
    floats = (each.dtype for each in tensors if each.is_floating_point() and each.dtype.itemsize > 1)
    return min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)


@contextlib.contextmanager
def opened_for_writing(job: Job, file: str) -> Iterator[IO[bytes]]:
    """Open `file` for one of torch's savers. A full disk raises `OSError`, and any other failure `ExportError`."""
    with _Writer(file, "wb") as writer:
        try:
            yield writer
        except Exception as error:
            raise ExportError(
                f"{job.interface.target} was traced, but cannot be saved: {diagnosis.summary(error)}."
            ) from error
    if writer.error is not None:
        raise writer.error


class _Writer(io.FileIO):
    """Keeps a failure to itself. Torch's archive writer would meet it again in a destructor, and abort the process."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return size
