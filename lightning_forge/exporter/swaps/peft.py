"""Merging the LoRA adapters of PEFT into their layers' weights for the length of a trace. PEFT is never imported."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.common.edits import Edit, applied
from lightning_forge.common.names import qualified_name
from lightning_forge.exporter.swaps import registry
from lightning_forge.exporter.swaps.apply import Swap
from lightning_forge.exporter.swaps.layers.base import recast

_LORA_FORWARDS = {f"peft.tuners.lora.layer.{name}.forward" for name in ("Linear", "Embedding", "_ConvNd")}
# The layers that are linear in their weight. A quantized or otherwise modified one has another `forward`.
_BASE_FORWARDS = {
    *(qualified_name(cls.forward) for cls in (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)),
    "transformers.pytorch_utils.Conv1D.forward",
}


@contextlib.contextmanager
def merged_adapters(module: nn.Module, swaps: registry.Swaps | None, within: str = "") -> Iterator[tuple[Swap, ...]]:
    """Have each LoRA layer under the submodule `within` run one merged layer, and give a record of each.

    No weight of the model is written to. A layer that `swaps` or `register_swap` names is left to that swap.
    """
    named = registry.check_swaps(swaps) | registry.REGISTERED
    uses = collections.Counter(id(weight) for layer in module.modules() for weight in layer.parameters(recurse=False))
    # PEFT's attention layer merges and unmerges its projection itself, in each call.
    wrapped = {id(part) for layer in module.modules() if hasattr(layer, "base_layer") for part in _inner(layer)}
    edits: list[Edit] = []
    made = []
    for path, layer in module.get_submodule(within).named_modules(prefix=within):
        is_ours = id(layer) not in wrapped and path not in named and registry.key_for(layer, named) is None
        # Merging into a tied weight, such as that of an output layer, would store it twice.
        if is_ours and _can_merge(layer) and uses[id(layer.get_submodule("base_layer").weight)] == 1:
            merged = _merged_layer(layer)
            edits += _redirect(layer, merged)
            made.append(Swap(path, qualified_name(layer), qualified_name(merged)))
    with applied(edits):
        yield tuple(made)


def _inner(layer: nn.Module) -> list[nn.Module]:
    return list(layer.modules())[1:]


def _can_merge(layer: Any) -> bool:
    if qualified_name(type(layer).forward) not in _LORA_FORWARDS or layer.merged or layer.disable_adapters:
        return False
    base = layer.base_layer
    weight = base._parameters.get("weight")
    return (
        qualified_name(type(base).forward) in _BASE_FORWARDS
        and not any("forward" in vars(part) for part in (layer, base))
        and not any(part._forward_hooks or part._forward_pre_hooks for part in _inner(layer))
        and weight is not None
        and weight.is_floating_point()
        and getattr(base, "max_norm", None) is None
        and (base._parameters.get("bias") is not None or not any(getattr(layer, "lora_bias", {}).values()))
        and all(type(variant).__name__.startswith("Dora") for variant in getattr(layer, "lora_variant", {}).values())
    )


def _merged_layer(layer: Any) -> nn.Module:
    """Let PEFT merge into a copy of the base layer, in at least float32."""
    twin: Any = recast(layer)
    base: Any = recast(layer.base_layer)
    twin.base_layer, dtype = base, base.weight.dtype
    for name, weight in list(base.named_parameters(recurse=False)):
        wide = weight.detach().to(torch.promote_types(dtype, torch.float32), copy=True)
        setattr(base, name, nn.Parameter(wide, requires_grad=False))
    with torch.no_grad():
        twin.merge()
    for name, weight in list(base.named_parameters(recurse=False)):
        setattr(base, name, nn.Parameter(weight.detach().to(dtype), requires_grad=False))
    return base  # type: ignore[no-any-return]


def _redirect(layer: Any, merged: nn.Module) -> list[Edit]:
    """Make `merged` the layer's one child. Its own stay as plain attributes, so that no file holds them unused.

    A model may still switch adapters inside its `forward`, or read the unmerged weight, and gets what it always got.
    """
    active = list(layer.active_adapters)

    def forward(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or layer.disable_adapters or layer.active_adapters != active:
            return type(layer).forward(layer, x, *args, **kwargs)
        return layer.merged_layer(x)

    attributes = {**layer._modules, "_modules": {"merged_layer": merged}, "forward": forward}
    return [(vars(layer), name, value) for name, value in attributes.items()]
