"""Replacements for NVIDIA Apex."""

from torch import Tensor, nn
from torch.nn import functional

from lightning_forge.exporter.swaps.layers.base import (
    PortableLayer,
    gelu_tanh,
    layer_norm,
    linear_pair,
    refuse_slices,
    rms_norm,
    upcast,
)
from lightning_forge.exporter.swaps.layers.softmax import MaskedSoftmax


class PortableApexLayerNorm(PortableLayer):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self.shape = list(self.normalized_shape)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            return functional.layer_norm(upcast(input), self.shape, eps=self.eps).to(input.dtype)
        return layer_norm(input, self.weight, self.bias, self.eps).to(input.dtype)


class MixedLayerNorm(PortableLayer):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps).to(self.weight.dtype)


class FastLayerNorm(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.epsilon).to(x.dtype)


class PortableApexRMSNorm(PortableLayer):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self.axes = len(self.normalized_shape)

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.weight, self.eps, axes=self.axes).to(input.dtype)


class MixedRMSNorm(PortableApexRMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.weight, self.eps, axes=self.axes).to(self.weight.dtype)


class PortableApexDense(PortableLayer):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class DenseGeluDense(PortableLayer):
    def forward(self, input: Tensor) -> Tensor:
        hidden = gelu_tanh(functional.linear(input, self.weight1, self.bias1))
        return functional.linear(hidden, self.weight2, self.bias2)


class ParallelLinear(PortableLayer):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        whole = getattr(self, "output_size", self.weight.shape[0]) * getattr(self, "input_size", self.weight.shape[1])
        refuse_slices(whole // self.weight.numel())

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        return linear_pair(input_, self.weight, self.bias, self.skip_bias_add)


SWAPS = {
    "apex.normalization.FusedLayerNorm": PortableApexLayerNorm,
    "apex.normalization.MixedFusedLayerNorm": MixedLayerNorm,
    "apex.normalization.FusedRMSNorm": PortableApexRMSNorm,
    "apex.normalization.MixedFusedRMSNorm": MixedRMSNorm,
    "apex.contrib.layer_norm.FastLayerNorm": FastLayerNorm,
    "apex.fused_dense.FusedDense": PortableApexDense,
    "apex.fused_dense.FusedDenseGeluDense": DenseGeluDense,
    "apex.transformer.tensor_parallel.ColumnParallelLinear": ParallelLinear,
    "apex.transformer.tensor_parallel.RowParallelLinear": ParallelLinear,
    "apex.transformer.functional.FusedScaleMaskSoftmax": MaskedSoftmax,
}
