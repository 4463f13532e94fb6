"""What verification needs from a loaded file."""

from typing import Protocol

import torch

from lightning_forge.exporter.model.interface import Interface, Tensors


class Runtime(Protocol):
    """A loaded file.

    Attributes:
        device: Where it really runs.
        provider: What runs it.
        versions: The packages that run it.
        seconds: How long the last call took where it ran.
    """

    device: torch.device
    provider: str
    versions: dict[str, str]
    seconds: float

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Return the outputs on the CPU, for inputs whose floats are cast to `dtype`."""

    def close(self) -> None:
        """Free what the file holds."""
