"""Loading the scales of bitsandbytes' quantized layers, which save more than they load. It is not imported."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_forge.common.names import child_name


def unstart(module: nn.Module) -> None:
    """Make each 8-bit layer as it was before its first call, after which it refuses to load."""
    layer: Any
    for layer in module.modules():
        weight = layer._parameters.get("weight")
        if hasattr(weight, "SCB") and hasattr(layer, "state") and not weight.is_floating_point():
            weight.CB, weight.SCB = weight.data, layer.state.SCB if weight.SCB is None else weight.SCB
            layer.state.CB = layer.state.SCB = None


def load_scales(module: nn.Module, entries: Mapping[str, Any]) -> set[str]:
    """Give each 4-bit layer its scales from the entries that `load_state_dict` left, and return the keys used."""
    used = set[str]()
    layer: Any
    for path, layer in module.named_modules() if entries else ():
        if (old := getattr(layer._parameters.get("weight"), "quant_state", None)) is not None:
            prefix = child_name(path, "weight.")
            if own := {key: value for key, value in entries.items() if key.startswith(prefix)}:
                used |= own.keys()
                layer.weight.quant_state = layer.quant_state = type(old).from_dict(own, layer.weight.device)
    return used
