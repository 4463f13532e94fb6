"""Replacements for NVIDIA Transformer Engine. They follow its kernels, outside FP8 autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_forge.errors import ExportError
from lightning_forge.exporter.swaps.layers.base import PortableLayer, gelu_tanh, layer_norm, refuse_slices, rms_norm

Activation = Callable[[Tensor], Tensor]

_PLAIN: dict[str, Activation] = {
    "gelu": gelu_tanh,
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x).pow(2),
    "silu": functional.silu,
}
_GATES: dict[str, Activation] = {
    "geglu": _PLAIN["gelu"],
    "qgeglu": _PLAIN["qgelu"],
    "reglu": _PLAIN["relu"],
    "sreglu": _PLAIN["srelu"],
    "swiglu": _PLAIN["silu"],
    "glu": torch.sigmoid,
}


class PortableEngineLayerNorm(PortableLayer):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps, float(self.zero_centered_gamma)).to(input.dtype)


class PortableEngineRMSNorm(PortableLayer):
    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.weight, self.eps, float(self.zero_centered_gamma)).to(input.dtype)


class _Projection(PortableLayer):
    """What the layers that end in a matrix product share."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        refuse_slices(getattr(self, "tp_size", 1))

    def normalized(self, x: Tensor) -> Tensor:
        offset = float(self.zero_centered_gamma)
        if self.normalization == "RMSNorm":
            return rms_norm(x, self.layer_norm_weight, self.eps, offset).to(x.dtype)
        return layer_norm(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, offset).to(x.dtype)

    def joined(self, names: list[str]) -> Tensor:
        """A weight or bias, which `parameters_split` stores in parts."""
        parts: list[Tensor] = [getattr(self, name) for name in names]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def outputs(self, x: Tensor, weight: Tensor, bias: Tensor, normed: Tensor | None = None) -> Any:
        """The product, then the bias and the norm's output if the layer returns them. An absent bias is empty."""
        results = [functional.linear(x, weight, bias if self.use_bias and not self.return_bias else None)]
        if self.return_bias:
            results.append(bias.to(x.dtype))
        if normed is not None and self.return_layernorm_output:
            results.append(normed)
        return results[0] if len(results) == 1 else tuple(results)


class Linear(_Projection):
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        return self.outputs(inp, self.joined(self.weight_names), self.joined(self.bias_names))


class LayerNormLinear(_Projection):
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        normed = self.normalized(inp)
        return self.outputs(normed, self.joined(self.weight_names), self.joined(self.bias_names), normed)


class LayerNormMLP(_Projection):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        if self.activation not in (*_PLAIN, *_GATES, "clamped_swiglu"):
            raise ExportError(f"its activation {self.activation!r} has no portable form. Give one with `swaps=`.")

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        normed = self.normalized(inp)
        hidden = functional.linear(normed, self.fc1_weight, self.fc1_bias if self.use_bias else None)
        return self.outputs(self._activate(hidden), self.fc2_weight, self.fc2_bias, normed)

    def _activate(self, x: Tensor) -> Tensor:
        if self.activation in _PLAIN:
            return _PLAIN[self.activation](x)
        gate, value = x.chunk(2, dim=-1)
        if self.activation in _GATES:
            return _GATES[self.activation](gate) * value
        given = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0} | (self.activation_params or {})
        gate, value = gate.clamp(max=given["limit"]), value.clamp(-given["limit"], given["limit"])
        return gate * torch.sigmoid(given["alpha"] * gate) * (value + given["glu_linear_offset"])


def computes_in_tf32(layer: nn.Module) -> bool:
    """Whether `layer` multiplies matrices with Transformer Engine, which uses TF32 for float32 whatever torch says."""
    return any(
        "transformer_engine" in cls.__module__.split(".") and cls.__name__.endswith(("Linear", "MLP"))
        for cls in type(layer).__mro__
    )


SWAPS = {
    "transformer_engine.pytorch.module.Linear": Linear,
    "transformer_engine.pytorch.module.LayerNorm": PortableEngineLayerNorm,
    "transformer_engine.pytorch.module.RMSNorm": PortableEngineRMSNorm,
    "transformer_engine.pytorch.module.LayerNormLinear": LayerNormLinear,
    "transformer_engine.pytorch.module.LayerNormMLP": LayerNormMLP,
}
