"""Replacements for megatron-core."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from lightning_forge.exporter.swaps.layers import transformer_engine
from lightning_forge.exporter.swaps.layers.base import PortableLayer, layer_norm, linear_pair, refuse_slices
from lightning_forge.exporter.swaps.layers.softmax import MaskedSoftmax, key_distance


class PortableMegatronLayerNorm(PortableLayer):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps, float(self.zero_centered_gamma)).to(input.dtype)


class ColumnLinear(PortableLayer):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        refuse_slices(self.output_size // self.output_size_per_partition)

    def forward(
        self, input_: Tensor, weight: Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if weight is None:
            weight = self.weight
        if weight is None:
            raise RuntimeError("This layer was built without a weight, so one must be passed to it.")
        return linear_pair(input_, weight, self.bias, self.skip_bias_add)


class RowLinear(PortableLayer):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        refuse_slices(self.input_size // self.weight.shape[1])

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        return linear_pair(input_, self.weight, self.bias, self.skip_bias_add)


class Embedding(PortableLayer):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        refuse_slices(self.num_embeddings // self.num_embeddings_per_partition)

    def forward(self, input_: Tensor) -> Tensor:
        embedded = functional.embedding(input_, self.weight)
        return embedded.transpose(0, 1).contiguous() if self.reduce_scatter_embeddings else embedded


class Softmax(MaskedSoftmax):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self.builds_causal_mask = self.is_causal

    def forward(self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None) -> Tensor:
        if (window := getattr(self, "window_size", None)) is not None:
            distance = key_distance(input)
            mask = (distance < -window[0]) | (distance > window[1])
        return self.probabilities(input, mask, softmax_offset)


class TELinear(transformer_engine.Linear):
    def forward(self, x: Tensor) -> Any:  # type: ignore[override]
        output = super().forward(x)
        return output if self.te_return_bias else (output, None)


class TELayerNormLinear(transformer_engine.LayerNormLinear):
    def forward(self, x: Tensor) -> Any:  # type: ignore[override]
        output = super().forward(x)
        return output if self.te_return_bias else (output, None)


SWAPS = {
    "megatron.core.fusions.FusedLayerNorm": PortableMegatronLayerNorm,
    "megatron.core.fusions.FusedScaleMaskSoftmax": Softmax,
    "megatron.core.tensor_parallel.ColumnParallelLinear": ColumnLinear,
    "megatron.core.tensor_parallel.RowParallelLinear": RowLinear,
    "megatron.core.tensor_parallel.VocabParallelEmbedding": Embedding,
    "megatron.core.extensions.TELinear": TELinear,
    "megatron.core.extensions.TEColumnParallelLinear": TELinear,
    "megatron.core.extensions.TERowParallelLinear": TELinear,
    "megatron.core.extensions.TELayerNormColumnParallelLinear": TELayerNormLinear,
}
