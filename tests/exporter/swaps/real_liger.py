"""Checks against real Liger kernels, run by `test_liger.py` on a GPU or with TRITON_INTERPRET=1."""

import os
import sys
import types

import torch
import triton
import triton.language as tl
from liger_kernel import ops
from liger_kernel.transformers import (
    apply_liger_kernel_to_llama,
    fused_add_rms_norm,
    geglu,
    layer_norm,
    qwen2vl_mrope,
    relu_squared,
    rms_norm,
    rope,
    swiglu,
    tiled_mlp,
)
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_forge.exporter import export_model
from lightning_forge.exporter.swaps.layers import liger
from tests.exporter.swaps.checks import assert_same_when_swapped


class Scalar(float):
    """The interpreter hands kernels Python floats, where the compiler hands them values that can be cast."""

    def to(self, dtype):
        return float(self)


def suit_the_interpreter():
    for file in (ops.rms_norm, ops.layer_norm, ops.fused_add_rms_norm):
        file.rsqrt = lambda x: tl.rsqrt(x)
    ops.geglu.tanh = lambda x: 1 - 2 / (tl.exp(2 * x) + 1)
    ops.swiglu.float = Scalar


def skip_autotuning():
    for kernel in vars(ops.fused_moe).values():
        if isinstance(kernel, triton.runtime.Autotuner):  # choosing among several needs a GPU, and minutes
            kernel.configs = kernel.configs[:1]


def randomized(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer


def layers():
    x = torch.randn(2, 3, 8)

    def config(name):
        activation = "gelu_pytorch_tanh" if "GEGLU" in name else "silu"
        return types.SimpleNamespace(
            hidden_size=8, intermediate_size=16, hidden_act=activation, mlp_multipliers=(0.5, 3)
        )

    norms = [cls(8) for name, cls in vars(rms_norm).items() if name.startswith("LigerRMSNorm") and "Func" not in name]
    members = vars(swiglu) | vars(geglu) | vars(tiled_mlp)
    mlps = [cls(config(name)) for name, cls in members.items() if name.startswith("Liger") and "MLP" in name]
    unscaled = [rms_norm.LigerRMSNormForGemma4(8, with_scale=False), rms_norm.LigerRMSNorm(8, elementwise_affine=False)]
    assert len(norms) >= 10
    assert len(mlps) >= 7
    for layer in (*norms, *mlps, *unscaled, layer_norm.LigerLayerNorm(8), relu_squared.LigerReLUSquared()):
        assert_same_when_swapped(randomized(layer), x)
    assert_same_when_swapped(randomized(fused_add_rms_norm.LigerFusedAddRMSNorm(8, offset=1.0)), x, x.flip(0))


def experts():
    config = types.SimpleNamespace(num_experts=4, hidden_size=32, intermediate_size=32, hidden_act="silu")
    weights, chosen = torch.randn(6, 4).softmax(-1).topk(2)
    assert_same_when_swapped(randomized(swiglu.LigerExperts(config)), torch.randn(6, 32), chosen, weights, atol=1e-4)


def rotary():
    def tables(*shape, repeats=2):
        angles = torch.cat([torch.randn(shape)] * repeats, -1)
        return angles.cos(), angles.sin()

    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8)
    cases = [
        (rope.liger_rotary_pos_emb, q, k, *tables(1, 5, 4)),
        (rope.liger_rotary_pos_emb, q, k, *tables(2, 5, 2)),
        (rope.liger_rotary_pos_emb_gpt_oss, q, k, *tables(1, 5, 4, repeats=1)),
        (rope.liger_rotary_pos_emb_vision, torch.randn(5, 2, 8), torch.randn(5, 2, 8), *tables(5, 4)),
        (qwen2vl_mrope.liger_multimodal_rotary_pos_emb, q, k, *tables(3, 2, 5, 4), [1, 2, 1]),
    ]
    for function, *args in cases:
        portable = liger.FUNCTIONS[function.__name__](*args)  # first, because the kernels work in place
        torch.testing.assert_close(portable, tuple(function(*args)))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))


def assert_exports(model):
    report = export_model(model, "llama.onnx", torch.randint(32, (2, 5)))
    assert report.passed
    assert "apply_rotary_pos_emb" in str(report.swaps)
    assert len(report.swaps) >= 5


def patched_instance():
    model = llama()
    apply_liger_kernel_to_llama(model=model)
    assert_exports(model)


def patched_classes():
    apply_liger_kernel_to_llama()
    assert_exports(llama())


if __name__ == "__main__":
    torch.manual_seed(0)
    skip_autotuning()
    if os.environ["TRITON_INTERPRET"] == "1":
        suit_the_interpreter()
    else:
        os.environ["TRITON_F32_DEFAULT"] = "ieee"
        torch.set_default_device("cuda")
    for check in sys.argv[1:]:
        globals()[check]()
