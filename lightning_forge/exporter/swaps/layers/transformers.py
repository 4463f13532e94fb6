"""What transformers runs in kernels: attention, mixtures of experts, and layers with a `forward` from the Hub."""

import re
import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lightning_forge.exporter.swaps.layers.base import Patch
from lightning_forge.exporter.swaps.layers.experts import RoutedExperts

_KERNEL = re.compile(r"flash|flex|/")  # one from the Hub is named after its repository


class TransformersExperts(RoutedExperts):
    """For any class with `use_experts_implementation`, whose own methods give the gate and any norm."""

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        chosen, shares = sorted((*routing, *named.values()), key=Tensor.is_floating_point)
        gate = MethodType(type(self.stacked())._apply_gate, self) if getattr(self, "has_gate", True) else self.act_fn
        return self.mix(hidden_states, chosen, shares, gate)

    def normalize(self, outputs: Tensor, experts: Tensor) -> Tensor:
        is_normalized = getattr(self, "has_post_expert_norm", False)
        return type(self.stacked())._apply_post_expert_norm(self, outputs, experts) if is_normalized else outputs


def is_experts(layer: nn.Module) -> bool:
    """Whether `layer` runs the implementation of experts that its configuration names, on float weights."""
    source = getattr(type(layer).forward, "__globals__", {}).get("__name__")
    weight = layer._parameters.get("down_proj")
    return source == "transformers.integrations.moe" and weight is not None and weight.itemsize > 1


def attention_kernels(module: nn.Module) -> Iterator[Patch]:
    """Yield each configuration that names a kernel, with SDPA in its place where that computes the same."""
    owners: dict[int, tuple[str, Any]] = {}
    for path, layer in module.named_modules():
        config = getattr(layer, "config", None)
        is_first = id(config) not in owners or _is_model(layer) > _is_model(owners[id(config)][1])
        if is_first and "_attn_implementation_internal" in getattr(config, "__dict__", ()):
            owners[id(config)] = path, layer
    for path, layer in owners.values():
        if _is_kernel(layer.config._attn_implementation or ""):
            has_sdpa = _is_model(layer) <= getattr(layer, "_supports_sdpa", False)
            is_plain = has_sdpa and getattr(layer.config, "attn_logit_softcapping", None) is None
            yield Patch(path, vars(layer.config), "_attn_implementation_internal", "sdpa" if is_plain else "eager")


def hub_kernels(module: nn.Module) -> Iterator[Patch]:
    """Yield each layer, or function of a layer, to which the `kernels` package has bound another `forward`."""
    for path, layer in module.named_modules():
        for part in (layer, *vars(layer).get("_kernel_funcs", {}).values()):
            bound = getattr(vars(part).get("forward"), "__func__", type(part).forward)
            if hasattr(type(part), "kernel_layer_name") and bound is not type(part).forward:
                yield Patch(path, vars(part), "forward", MethodType(type(part).forward, part))


def _is_model(layer: nn.Module) -> bool:
    return hasattr(type(layer), "_supports_sdpa")


def _is_kernel(name: str) -> bool:
    """A kernel of the user's own is known by the mask that it asks for."""
    masks = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS if name else {}
    return bool(_KERNEL.search(name) or _KERNEL.search(getattr(masks.get(name), "__name__", "")))
