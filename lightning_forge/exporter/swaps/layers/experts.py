"""A mixture of experts in which each expert gets only the tokens that were routed to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.exporter.swaps.layers.base import PortableLayer, recast


class RoutedExperts(PortableLayer):
    """Stands for a layer with the weights of all experts in `gate_up_proj` or `up_proj`, and in `down_proj`.

    Each expert becomes two linear layers on views of those, which a file stores, and quantizes, like any other.
    """

    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        vars(self)["stacked"] = lambda: original  # in a closure, which keeps it out of the module tree
        is_transposed = getattr(original, "is_transposed", False)
        first = "gate_up_proj" if hasattr(original, "gate_up_proj") else "up_proj"
        for name, stack in (("ups", first), ("downs", "down_proj")):
            weights, biases = (self._parameters.pop(each, None) for each in (stack, f"{stack}_bias"))
            assert weights is not None
            layers = nn.ModuleList()
            for index, weight in enumerate(weights.mT if is_transposed else weights):
                layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
                layer.weight = nn.Parameter(weight, requires_grad=False)
                layer.bias = None if biases is None else nn.Parameter(biases[index], requires_grad=False)  # type: ignore[assignment]
                layers.append(layer)
            self.add_module(name, layers)

    def mix(self, states: Tensor, chosen: Tensor, shares: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """Return for each token the output of each of its `chosen` experts, times that one's share."""
        tokens, experts, count = states.flatten(0, -2), chosen.flatten(), chosen.shape[-1]
        inputs = tokens.unsqueeze(1).expand(-1, count, -1).flatten(0, 1)
        slots, parts = [], []
        for index, (up, down) in enumerate(zip(self.ups, self.downs, strict=True)):
            slots.append((experts == index).nonzero().squeeze(1))
            parts.append(down(activation(up(inputs.index_select(0, slots[-1])))))
        outputs = self.normalize(torch.zeros_like(inputs).index_put((torch.cat(slots),), torch.cat(parts)), experts)
        mixed = (outputs.reshape(-1, count, outputs.shape[1]) * shares.reshape(-1, count, 1)).sum(1)
        return mixed.to(states.dtype).reshape(states.shape)

    def normalize(self, outputs: Tensor, experts: Tensor) -> Tensor:
        """Return the experts' outputs as they are mixed."""
        return outputs


def _with_merged_parameter(wrapper: Any) -> nn.Module:
    """PEFT adapts experts by a wrapper around their layer for each stack of weights. Let it merge into a copy."""
    inner, name = wrapper.base_layer, wrapper.parameter_name
    plain: Any = inner.stacked() if isinstance(inner, RoutedExperts) else inner
    merged = _in_float32(plain, name)
    twin: Any = recast(wrapper)
    twin.base_layer = merged
    for part in ("lora_A", "lora_B"):
        setattr(twin, part, nn.ModuleDict({key: _in_float32(x, "weight") for key, x in getattr(wrapper, part).items()}))
    if not wrapper.disable_adapters and not wrapper.merged:
        with torch.no_grad():
            twin.merge()
    return type(inner)(merged) if isinstance(inner, RoutedExperts) else merged


def _in_float32(layer: nn.Module, name: str) -> nn.Module:
    weight = getattr(layer, name).detach().to(torch.float32, copy=True)
    return recast(layer, None, **{name: nn.Parameter(weight, requires_grad=False)})


SWAPS = {"peft.tuners.lora.layer.ParamWrapper": _with_merged_parameter}
