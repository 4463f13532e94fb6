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
        notes: For the report.
    """

    device: torch.device
    provider: str
    versions: dict[str, str]
    notes: list[str]

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Return the outputs on the CPU, for inputs whose floats are cast to `dtype`."""
