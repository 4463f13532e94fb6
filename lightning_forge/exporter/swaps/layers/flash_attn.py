"""Replacements for the layers of flash-attn."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from lightning_forge.exporter.swaps.layers.base import PortableLayer, refuse_slices, rms_norm, upcast


class PortableFlashRMSNorm(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps).to(x.dtype)


class _AddNorm(PortableLayer):
    def add_and_norm(self, x: Tensor, residual: Tensor | None, prenorm: bool, in_fp32: bool) -> Any:
        total = upcast(x) if residual is None else upcast(x) + upcast(residual)
        offset = float(getattr(self, "zero_centered_weight", False))
        normed = rms_norm(total, self.weight, self.eps, offset).to(x.dtype)
        if not prenorm:
            return normed
        if residual is not None:
            return normed, total.to(residual.dtype)
        return normed, total if in_fp32 else x


class DropoutAddRMSNorm(_AddNorm):
    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        x = functional.dropout(x0, self.p) if self.training else x0
        return self.add_and_norm(x, residual, self.prenorm, self.residual_in_fp32)


class TritonRMSNorm(_AddNorm):
    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        if self.training and self.drop is not None:
            x = functional.dropout(x, self.drop.p)
        return self.add_and_norm(x, residual, prenorm, residual_in_fp32)


class PortableFlashDense(PortableLayer):
    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        if process_group is not None:
            refuse_slices(process_group.size())
        output = functional.linear(x, self.weight, self.bias)
        return (output, x) if self.return_residual else output


SWAPS = {
    "flash_attn.ops.rms_norm.RMSNorm": PortableFlashRMSNorm,
    "flash_attn.ops.rms_norm.DropoutAddRMSNorm": DropoutAddRMSNorm,
    "flash_attn.ops.triton.layer_norm.RMSNorm": TritonRMSNorm,
    "flash_attn.ops.fused_dense.FusedDense": PortableFlashDense,
}
