"""Replacements for Liger Kernel's layers, and for the functions that it patches into other libraries."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from lightning_forge.exporter.swaps.layers.base import PortableLayer, gelu_tanh, layer_norm, rms_norm, upcast
from lightning_forge.exporter.swaps.layers.experts import RoutedExperts

PACKAGE = "liger_kernel"


class PortableLigerRMSNorm(PortableLayer):
    """Liger's casting modes differ only in where they round. This rounds once, at the end."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight if hasattr(self, "weight") else None
        return rms_norm(hidden_states, weight, self.variance_epsilon, float(self.offset)).to(hidden_states.dtype)


class AddRMSNorm(PortableLayer):
    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = hidden_states + residual
        return rms_norm(total, self.weight, self.variance_epsilon, float(self.offset)).to(hidden_states.dtype), total


class PortableLigerLayerNorm(PortableLayer):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon).to(hidden_states.dtype)


class SwiGLU(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class JoinedSwiGLU(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        output: Tensor = self.down_proj(functional.silu(gate) * up)
        return output


class ExpertSwiGLU(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.w2(functional.silu(self.w1(x)) * self.w3(x))
        return output


class ScaledSwiGLU(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.silu(self.gate_proj(x) * self.gate_multiplier) * self.up_proj(x)
        output: Tensor = self.down_proj(hidden * self.down_multiplier)
        return output


class GEGLU(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(gelu_tanh(self.gate_proj(x)) * self.up_proj(x))
        return output


class ReLUSquared(PortableLayer):
    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x).pow(2)


class Experts(RoutedExperts):
    """With SwiGLU."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.mix(hidden_states, top_k_index, top_k_weights, _swiglu)


def _swiglu(joined: Tensor) -> Tensor:
    gate, up = joined.chunk(2, dim=-1)
    return functional.silu(gate) * up


def rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate the first `rotary_dim` entries of each head, by default as many as `cos` has."""
    half = (cos.shape[-1] if rotary_dim is None else rotary_dim) // 2
    if cos.dim() == q.dim() - 1:
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    cos, sin = cos[..., :half], sin[..., :half]

    def rotate(x: Tensor) -> Tensor:
        first, second = x[..., :half], x[..., half : 2 * half]
        parts = [(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)]
        return torch.cat(parts if 2 * half == x.shape[-1] else [*parts, x[..., 2 * half :]], dim=-1)

    return rotate(q), rotate(k)


def whole_head_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For tables that hold each angle once."""
    return rotary(q, k, cos, sin, rotary_dim=q.shape[-1])


def vision_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For `[positions, heads, width]` inputs."""
    return rotary(q, k, upcast(cos), upcast(sin))


def multimodal_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: list[int], unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """For tables of time, height and width, each of which rotates its own section of a head."""
    half = sum(mrope_section)
    cos, sin = (
        torch.cat([part[axis] for axis, part in enumerate(table[..., :half].split(mrope_section, dim=-1))], dim=-1)
        for table in (cos, sin)
    )
    return rotary(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim, rotary_dim=2 * half)


SWAPS = {
    f"{PACKAGE}.LigerRMSNorm": PortableLigerRMSNorm,
    f"{PACKAGE}.LigerRMSNormForGemma4": PortableLigerRMSNorm,
    f"{PACKAGE}.LigerRMSNormForMuseGlimmer": PortableLigerRMSNorm,
    f"{PACKAGE}.LigerFusedAddRMSNorm": AddRMSNorm,
    f"{PACKAGE}.LigerLayerNorm": PortableLigerLayerNorm,
    f"{PACKAGE}.LigerSwiGLUMLP": SwiGLU,
    f"{PACKAGE}.LigerQwen3MoeSwiGLUMLP": SwiGLU,
    f"{PACKAGE}.LigerHunyuanV1SwiGLUMLP": SwiGLU,
    f"{PACKAGE}.LigerPhi3SwiGLUMLP": JoinedSwiGLU,
    f"{PACKAGE}.LigerBlockSparseTop2MLP": ExpertSwiGLU,
    f"{PACKAGE}.LigerFalconH1SwiGLUMLP": ScaledSwiGLU,
    f"{PACKAGE}.LigerGEGLUMLP": GEGLU,
    f"{PACKAGE}.LigerTiledSwiGLUMLP": SwiGLU,
    f"{PACKAGE}.LigerTiledGEGLUMLP": GEGLU,
    f"{PACKAGE}.LigerReLUSquared": ReLUSquared,
    f"{PACKAGE}.LigerExperts": Experts,
}

FUNCTIONS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "liger_rotary_pos_emb": rotary,
    "liger_rotary_pos_emb_gpt_oss": whole_head_rotary,
    "liger_rotary_pos_emb_vision": vision_rotary,
    "liger_multimodal_rotary_pos_emb": multimodal_rotary,
}
