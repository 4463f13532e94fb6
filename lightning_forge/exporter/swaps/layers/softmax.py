"""The scaled, masked softmax that Apex, NeMo and megatron-core each have a version of.

Each has a kernel, for half inputs of certain sizes, and a fallback, and the two differ. A layer that can use its kernel
is given the kernel's causal mask and its zeros for hidden rows; any other follows its library's fallback.
"""

import torch
from torch import Tensor, nn

from lightning_forge.exporter.swaps.layers.base import PortableLayer, upcast


class MaskedSoftmax(PortableLayer):
    """Apex's version. True in a mask means hidden."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self.is_causal = str(getattr(self.attn_mask_type, "name", self.attn_mask_type)) == "causal"
        has_kernel = bool(self.scaled_masked_softmax_fusion and (self.input_in_fp16 or self.input_in_bf16))
        self.builds_causal_mask = self.is_causal and has_kernel
        self.zeroes_hidden_rows = has_kernel and not self.is_causal

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        return self.probabilities(input, mask, None)

    def probabilities(self, scores: Tensor, mask: Tensor | None, sink: Tensor | None) -> Tensor:
        """The softmax, with `sink`, one value per head, as an extra key whose probability is dropped."""
        dtype = scores.dtype
        if self.softmax_in_fp32 and (self.input_in_fp16 or self.input_in_bf16):
            dtype = torch.float16 if self.input_in_fp16 else torch.bfloat16
        if mask is None and self.builds_causal_mask:
            mask = key_distance(scores) > 0
        # `mask_func` usually works in place, and must not write to the caller's tensor.
        scores = upcast(scores).clone() if self.scale is None else upcast(scores) * self.scale
        if mask is not None:
            scores = self.mask_func(scores, mask)
        if sink is None:
            result = scores.softmax(-1)
        else:
            column = sink.to(scores).reshape(1, -1, 1, 1).expand(scores.shape[0], -1, scores.shape[2], 1)
            result = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
        if mask is not None and self.zeroes_hidden_rows:
            result = result.masked_fill(mask.all(-1, keepdim=True), 0.0)
        return result.to(dtype)


def key_distance(scores: Tensor) -> Tensor:
    """How far each key lies after each query, with the last query and the last key aligned."""
    queries, keys = (torch.arange(-size, 0, device=scores.device) for size in scores.shape[-2:])
    return keys - queries[:, None]
