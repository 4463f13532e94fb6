"""What PyTorch's own two formats share."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import IO, Any

import torch
from torch import Tensor

from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics
from lightning_forge.exporter.tracing.base import TraceRequest


def dtype_of(tensors: Iterable[Tensor]) -> torch.dtype:
    """Return the narrowest float dtype among `tensors`, which is the file's: its norms may be wider."""
    floats = (tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.dtype.itemsize > 1)
    return min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)


@contextlib.contextmanager
def opened_for_writing(request: TraceRequest, file: str) -> Iterator[IO[bytes]]:
    """Open `file` for one of torch's savers. A full disk raises `OSError`, and any other failure `ExportError`."""
    with _Writer(file, "wb") as writer:
        try:
            yield writer
        except Exception as error:
            raise ExportError(
                f"{request.interface.target} was traced, but cannot be saved: {diagnostics.summary(error)}."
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
