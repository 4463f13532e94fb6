"""torchao's float8 training, which keeps the weights in full precision and rounds both sides of each product."""

from typing import Any

from torch import nn

from lightning_forge.exporter.swaps.layers.base import recast


def _plain_linear(layer: Any) -> nn.Module:
    if (wrapped := getattr(layer.weight, "_tensor", None)) is None:
        return recast(layer, nn.Linear)
    return recast(layer, nn.Linear, weight=nn.Parameter(wrapped, requires_grad=False))  # for FSDP's float8 all-gather


SWAPS = {"torchao.float8.Float8Linear": _plain_linear}
