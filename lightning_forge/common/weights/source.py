"""What every checkpoint format is read into."""

import dataclasses
from collections.abc import Callable
from typing import Self

import torch

from lightning_forge.errors import ForgeError

Index = tuple[slice, ...]


class WeightsError(ForgeError):
    """A checkpoint is missing, damaged or not a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One stored tensor. `read` returns a slice of it as a new CPU tensor."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Index], torch.Tensor]

    @classmethod
    def in_memory(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.shape, tensor.dtype, lambda index: (tensor[index] if index else tensor).detach().clone())


@dataclasses.dataclass
class Contents:
    """A state dict: its tensors, not yet read, and its other values."""

    tensors: dict[str, Entry] = dataclasses.field(default_factory=dict)
    extra: dict[str, object] = dataclasses.field(default_factory=dict)


class WeightSource:
    """An open checkpoint.

    Attributes:
        shapes: The shape of each tensor.
        dtypes: The dtype of each tensor.
        extra: The entries that are not tensors, such as a module's extra state.
    """

    def __init__(self, path: str, contents: Contents, close: Callable[[], None]) -> None:
        self.path = path
        self.shapes = {key: entry.shape for key, entry in contents.tensors.items()}
        self.dtypes = {key: entry.dtype for key, entry in contents.tensors.items()}
        self.extra = contents.extra
        self.close = close
        self._tensors = contents.tensors

    def read(self, key: str, index: Index | None = None) -> torch.Tensor:
        """Return a tensor, or a slice of it, on the CPU and in memory of its own."""
        entry = self._tensors[key]
        try:
            return entry.read(index or ())
        except (OSError, EOFError) as error:
            raise WeightsError(f"Could not read `{key}` from {self.path}: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
