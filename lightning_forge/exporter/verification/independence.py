"""Checking that quantizing has not let one row of a batch, or masked padding, affect the rest."""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_forge.exporter import compare
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.report import TensorSpec
from lightning_forge.exporter.verification.agreement import as_rows
from lightning_forge.exporter.verification.checks import LoadedFile

_OUTLIER, _TOLERANCE = 100, 1e-3


@dataclasses.dataclass(frozen=True)
class Independence:
    """A batch, and for each dynamic axis a copy with an outlier at its end and the rows that ignored it in float."""

    batch: Tensors
    probes: dict[str, tuple[Tensors, list[Tensor]]]

    @classmethod
    def of(cls, file: LoadedFile, axes: DynamicAxes, batch: Tensors) -> "Independence":
        """Run the float file."""
        probes, before = {}, _rows(file.run(batch), file.report.outputs)
        for label, group in axes.groups.items():
            changed = batch | {name: _with_outlier(batch[name], axis) for name, axis in group}
            with contextlib.suppress(RuntimeError):  # such values may be invalid
                pairs = list(zip(before, _rows(file.run(changed), file.report.outputs), strict=True))
                if all(old.shape == new.shape for old, new in pairs):
                    probes[label] = changed, [(old == new).all(1) & (old != old.round()).any(1) for old, new in pairs]
        return cls(batch, probes)

    def failures(self, file: LoadedFile) -> list[str]:
        """Describe where the quantized file does not ignore the outlier."""
        before = _rows(file.run(self.batch), file.report.outputs) if self.probes else []
        return [
            f"An outlier at the end of the axis `{label}` changes results that do not depend on it."
            for label, (changed, kept) in self.probes.items()
            if not all(
                old.shape != new.shape or len(rows) != len(old) or compare.error_of(old[rows], new[rows]) <= _TOLERANCE
                for old, new, rows in zip(before, _rows(file.run(changed), file.report.outputs), kept, strict=True)
            )
        ]


def _rows(outputs: Tensors, specs: Sequence[TensorSpec]) -> list[Tensor]:
    free = [[axis for axis, size in enumerate(spec.shape) if isinstance(size, str)] or [0] for spec in specs]
    rows = [as_rows(output, axes) for output, axes in zip(outputs.values(), free, strict=True)]
    return [each.float()[..., None].flatten(1) for each in rows]


def _with_outlier(tensor: Tensor, axis: int) -> Tensor:
    """A mask is left as it is. Other integers get a value that occurs, and so is valid."""
    if not tensor.numel() or tensor.is_complex() or bool(((tensor == 0) | (tensor == 1)).all()):
        return tensor
    last = torch.tensor([tensor.shape[axis] - 1])
    return tensor.index_fill(axis, last, _OUTLIER * tensor.abs().max() if tensor.is_floating_point() else tensor.max())
