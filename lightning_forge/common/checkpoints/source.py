"""What every checkpoint format is read into."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from lightning_forge.common.checkpoints._torch import Metadata
from lightning_forge.errors import ForgeError, safe_cause

Index = tuple[slice, ...]


class WeightsError(ForgeError):
    """A checkpoint is missing, damaged, not a checkpoint, or not for this model."""


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """One tensor of a checkpoint. `read(index, out)` returns a slice of it, in `out` or else in new CPU memory."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Index, Tensor | None], Tensor]

    @classmethod
    def in_memory(cls, tensor: Tensor) -> Self:
        def read(index: Index, out: Tensor | None) -> Tensor:
            part = (tensor[index] if index else tensor).detach()
            return part.clone() if out is None else out.copy_(part)

        return cls(tensor.shape, tensor.dtype, read)


@dataclasses.dataclass
class Contents:
    """A checkpoint whose tensors have not been read yet. `WeightSource` describes the fields."""

    tensors: dict[str, StoredTensor] = dataclasses.field(default_factory=dict)
    extra: dict[str, object] = dataclasses.field(default_factory=dict)
    metadata: Metadata | None = None
    entries: dict[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)


class WeightSource:
    """An open checkpoint.

    Attributes:
        shapes: The shape of each tensor of the state dict.
        dtypes: The dtype of each tensor.
        extra: The values of the state dict that are not tensors, such as a module's extra state.
        metadata: The module versions that the state dict was saved with.
        entries: A function that reads each entry beside the state dict, such as `epoch` or `optimizer_states`.
            It raises for objects that `weights_only=True` refuses, unless it is given `allow_refused=True`.
    """

    def __init__(self, path: str, contents: Contents, close: Callable[[], None]) -> None:
        self.path = path
        self.shapes = {key: tensor.shape for key, tensor in contents.tensors.items()}
        self.dtypes = {key: tensor.dtype for key, tensor in contents.tensors.items()}
        self.extra, self.metadata, self.entries = contents.extra, contents.metadata, contents.entries
        self.close_files, self._is_closed = close, False
        self._tensors = contents.tensors

    @property
    def is_lightning(self) -> bool:
        """Whether a Trainer wrote it."""
        return "pytorch-lightning_version" in self.entries

    def read(self, key: str, index: Index | None = None, out: Tensor | None = None) -> Tensor:
        """Return a tensor, or a slice of it: in `out`, which may have any dtype and device, or in new CPU memory."""
        tensor = self._tensors[key]
        if self._is_closed:
            raise WeightsError(f"Loading {self.path} was interrupted before `{key}`. Pass `weights=` again.")
        try:
            return tensor.read(index or (), out)
        except (OSError, EOFError) as error:
            raise WeightsError(f"Could not read `{key}` from {self.path}: {error}") from safe_cause(error)

    def close(self) -> None:
        """Close its files."""
        self._is_closed = True
        self.close_files()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
