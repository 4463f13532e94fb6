"""Comparing the reference with the model as it trained, where swaps had to come before it.

Quantized layers and attention kernels round too coarsely for a file to be held to them. So the file is held strictly to
the model with those swapped, and that model to the trained one, within the kernels' precision.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import compare, notes
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.swaps import Swap
from lightning_forge.exporter.verification.suite import TestSuite

# Of the root mean square error, as a share of the output's own. A kernel may round inputs that come in float32.
LIMIT_IN_FLOAT32, LIMIT_IN_HALF, LIMIT_IF_QUANTIZED = 0.02, 0.1, 0.25


def check(trained: ReferenceModel, suite: TestSuite, swaps: Sequence[Swap]) -> None:
    """Note how far the suite's example is from `trained`, inside its `ready()`, and raise if that is too far."""
    case, replica, masks = suite.cases[0], trained.replica(), list[Tensor]()

    def collect(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2 and not masks:
            masks.append(mask.cpu() != 0)

    for layer in replica.module.modules():
        layer.register_forward_pre_hook(collect, with_kwargs=True)
    expected = trained.require(suite.interface, case.tensors, case.label, replica)
    is_quantized = any("." in swap.replacement for swap in swaps)  # a class, and not the name of an attention
    limit = LIMIT_IF_QUANTIZED if is_quantized else LIMIT_IN_HALF if trained.accuracy.itemsize < 4 else LIMIT_IN_FLOAT32
    errors = _errors(expected, case.expected, masks)
    worst = max(errors, key=errors.__getitem__)
    text = f"`{worst}` differs by {errors[worst]:.2g} of its size from the model with its own kernels"
    if not errors[worst] <= limit:
        raise ExportError(
            f"With {listing(swaps, 1)} swapped, {text}, and their precision allows {limit:g}. Give those layers "
            "replacements of your own with `swaps=`."
        )
    notes.note(f"The file was compared with the model after its swaps. On the example, {text}.")
    if max(_errors(expected, case.expected, []).values()) > limit:
        notes.warn("At padded positions, the file has the values of plain attention, and not those of the kernel.")


def _errors(expected: Tensors, actual: Tensors, masks: list[Tensor]) -> dict[str, float]:
    """Flash attention skips padding, so what it leaves there is not compared."""
    errors = {}
    for (name, want), got in zip(expected.items(), actual.values(), strict=True):
        if want.shape != got.shape or not want.is_floating_point():
            errors[name] = compare.error_of(want, got) if want.shape == got.shape else math.inf
            continue
        kept = want.abs() < compare.MASK_FILL * want.abs().nanmedian().clamp(min=1)
        for mask in masks:
            for axis in (axis for axis in range(1, want.ndim) if (len(want), want.shape[axis]) == mask.shape):
                kept &= mask.reshape([size if n in (0, axis) else 1 for n, size in enumerate(want.shape)])
        want, got = want[kept].double(), got[kept].double()
        errors[name] = float(torch.nan_to_num((want - got).norm() / want.norm().clamp(min=1e-30), math.inf))
    return errors
