"""bitsandbytes' quantized layers as torch's own, with the weights that they stand for. Its functions unpack those."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.exporter.swaps.layers.base import recast


def weight_count(tensor: Tensor) -> int | None:
    """Return how many floats a quantized parameter stands for, or None for any other tensor."""
    if (state := getattr(tensor, "quant_state", None)) is not None:
        return int(state.shape.numel())
    return tensor.numel() if isinstance(tensor, nn.Parameter) and tensor.dtype == torch.int8 else None


def _from_4_bits(layer: Any) -> Tensor:
    functional, packed = sys.modules["bitsandbytes"].functional, layer.weight.data
    if (state := getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)) is None:
        return packed  # type: ignore[no-any-return]  # it is quantized when it first moves to a device
    if getattr(state, "packing_format_for_cpu", False):  # as evaluating on some CPUs leaves it
        packed, state = functional._convert_weight_packed_for_cpu_inverse(packed, copy.deepcopy(state))
    return functional.dequantize_4bit(packed.to(state.absmax.device), state)  # type: ignore[no-any-return]


def _from_8_bits(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.data
    if weight.is_floating_point():
        return weight
    peaks: Tensor = layer.state.SCB if getattr(layer.weight, "SCB", None) is None else layer.weight.SCB
    return weight * (peaks.to(weight.device)[:, None] / 127)


def _plain(cls: type[nn.Module], unpack: Callable[[Any], Tensor]) -> Callable[[Any], nn.Module]:
    def swap(layer: Any) -> nn.Module:
        names = ("out_features", "in_features") if cls is nn.Linear else ("num_embeddings", "embedding_dim")
        shape = [getattr(layer, name) for name in names]
        if layer.weight.untyped_storage().device.type == "meta":  # in the preflight of a large model
            weight = layer.weight.new_empty(shape, dtype=torch.float32)
        else:  # the GPU of a run that needs 4 bits has no room for floats
            weight = unpack(layer).reshape(shape).cpu()
        return recast(layer, cls, weight=nn.Parameter(weight, requires_grad=False))

    return swap


def _plain_lora(layer: nn.Module) -> nn.Module:
    """PEFT's own class for such a layer would quantize the weights again when it merges an adapter."""
    return recast(layer, sys.modules["peft.tuners.lora.layer"].Linear)


SWAPS = {
    "bitsandbytes.Linear4bit": _plain(nn.Linear, _from_4_bits),
    "bitsandbytes.Linear8bitLt": _plain(nn.Linear, _from_8_bits),
    "bitsandbytes.Embedding4bit": _plain(nn.Embedding, _from_4_bits),
    "bitsandbytes.Embedding8bit": _plain(nn.Embedding, _from_8_bits),
    "peft.tuners.lora.bnb.Linear4bit": _plain_lora,
    "peft.tuners.lora.bnb.Linear8bitLt": _plain_lora,
}
