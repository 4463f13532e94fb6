"""Replacements for NVIDIA NeMo."""

import torch
from torch import Tensor, nn

from lightning_forge.exporter.swaps.layers.base import PortableLayer, upcast
from lightning_forge.exporter.swaps.layers.softmax import MaskedSoftmax


class MatchedSoftmax(MaskedSoftmax):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self.zeroes_hidden_rows = True


class MaskedInstanceNorm(PortableLayer):
    """The original is plain PyTorch, but its sums overflow in float16. In the mask, 1 means valid."""

    def forward(self, input: Tensor, mask: Tensor) -> Tensor:
        x = upcast(input)
        valid = mask.to(x.dtype)
        count = valid.sum(-1, keepdim=True)
        centred = x - (x * valid).sum(-1, keepdim=True) / count
        variance = (centred * valid).pow(2).sum(-1, keepdim=True) / count
        normed = centred * torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            normed = normed * self.weight.to(x.dtype)[:, None] + self.bias.to(x.dtype)[:, None]
        return normed.to(input.dtype)


SWAPS = {
    "nemo.MatchedScaleMaskSoftmax": MatchedSoftmax,  # it has moved between releases
    "nemo.collections.tts.modules.submodules.MaskedInstanceNorm1d": MaskedInstanceNorm,
}
