import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_forge import ExportError, export_model
from lightning_forge.exporter.swaps import portable_layers, tf32_layers
from tests.exporter.swaps import stand_ins as fused
from tests.exporter.swaps.checks import assert_same_when_swapped
from tests.exporter.swaps.stand_ins import dense, gelu, ln, rms, stand_in

TE = "transformer_engine.pytorch.module"
APEX_NORMS = ("FusedLayerNorm", "MixedFusedLayerNorm", "FusedRMSNorm", "MixedFusedRMSNorm")
LIGER_MLPS = (
    "SwiGLUMLP",
    "Qwen3MoeSwiGLUMLP",
    "HunyuanV1SwiGLUMLP",
    "Phi3SwiGLUMLP",
    "BlockSparseTop2MLP",
    "FalconH1SwiGLUMLP",
    "GEGLUMLP",
    "TiledSwiGLUMLP",
    "TiledGEGLUMLP",
)


def one_input_layers():
    for name in APEX_NORMS:
        yield fused.apex_norm(name)
        yield fused.apex_norm(name, shape=(4, 8), affine="Mixed" in name)
    yield stand_in(
        "apex.contrib.layer_norm.layer_norm.FastLayerNorm",
        lambda self, x: ln(x, self.weight, self.bias, self.epsilon).float(),
        weight=(8,),
        bias=(8,),
        epsilon=0.1,
    )
    for bias in ((6,), None):
        name = "apex.fused_dense.fused_dense.FusedDense"
        yield stand_in(name, lambda self, input: dense(input, self.weight, self.bias), weight=(6, 8), bias=bias)
    yield stand_in(
        "apex.fused_dense.fused_dense.FusedDenseGeluDense",
        lambda self, input: dense(gelu(dense(input, self.weight1, self.bias1)), self.weight2, self.bias2),
        weight1=(6, 8),
        bias1=(6,),
        weight2=(3, 6),
        bias2=(3,),
    )
    for flag in (False, True):
        yield fused.apex_parallel("ColumnParallelLinear", flag)
        yield fused.apex_parallel("RowParallelLinear", flag)
        yield fused.centred_norm("megatron.core.fusions.fused_layer_norm.FusedLayerNorm", flag)
        yield fused.centred_norm(f"{TE}.layernorm.LayerNorm", flag)
        yield fused.centred_norm(f"{TE}.rmsnorm.RMSNorm", flag)
        yield fused.te_layer("Linear", split=flag, return_bias=flag)
        yield fused.te_layer("LayerNormLinear", norm="LayerNorm", return_norm=flag, return_bias=True)
        yield fused.te_layer("TELinear", return_bias=flag)
        yield fused.te_layer("TELayerNormColumnParallelLinear", norm="RMSNorm", return_bias=flag)
        yield fused.flash_dense(flag)
    yield fused.te_layer("TEColumnParallelLinear", bias=False)
    yield fused.te_layer("TERowParallelLinear")
    yield fused.te_layer("LayerNormMLP", norm="RMSNorm", activation="clamped_swiglu")
    yield stand_in(
        "flash_attn.ops.rms_norm.RMSNorm", lambda self, x: rms(x, self.weight, self.eps).float(), weight=(8,), eps=0.1
    )
    yield fused.liger_rms_norm()
    yield fused.liger_rms_norm(offset=1.0)
    yield fused.liger_rms_norm("LigerRMSNormForGemma4", weight=None)
    yield fused.liger_rms_norm("LigerRMSNormForMuseGlimmer")
    yield stand_in(
        "liger_kernel.transformers.layer_norm.LigerLayerNorm",
        lambda self, hidden_states: ln(hidden_states, self.weight, self.bias, self.variance_epsilon).float(),
        weight=(8,),
        bias=(8,),
        variance_epsilon=0.1,
    )
    name = "liger_kernel.transformers.relu_squared.LigerReLUSquared"
    yield stand_in(name, lambda self, x: fused.TE_PLAIN["srelu"](fused.kernel(x)).float())
    yield from (fused.liger_mlp(f"Liger{name}") for name in LIGER_MLPS)


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    LAYERS = list(one_input_layers())


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
@pytest.mark.heavy
def test_layers_with_one_input(layer):
    assert_same_when_swapped(layer, torch.randn(2, 4, 8), atol=1e-4)


@pytest.mark.parametrize("activation", [*fused.TE_PLAIN, *fused.TE_GATED])
@given(norm=st.sampled_from(["LayerNorm", "RMSNorm"]), flags=st.tuples(st.booleans(), st.booleans(), st.booleans()))
def test_transformer_engine_mlp_in_every_configuration(activation, norm, flags):
    options = dict(zip(("bias", "return_bias", "return_norm"), flags, strict=True))
    layer, x = fused.te_layer("LayerNormMLP", norm=norm, activation=activation, **options).double(), torch.randn(3, 8)
    expected = layer(x.double())
    with portable_layers(layer) as made:
        torch.testing.assert_close(layer(x.double(), is_first_microbatch=True), expected)
    assert len(made) == 1


@pytest.mark.parametrize("name", APEX_NORMS)
def test_apex_norms_keep_their_output_dtype_and_do_not_overflow(name):
    assert_same_when_swapped(fused.apex_norm(name), torch.randn(2, 8).half() * 1000, atol=2e-3)


@pytest.mark.parametrize("mask_type", ["causal", "padding"])
@pytest.mark.parametrize("kind", [{}, {"nemo": True}, {"fused": True}], ids=["fallback", "nemo", "kernel"])
def test_softmax_follows_the_path_that_the_layer_takes(mask_type, kind):
    layer = fused.apex_softmax(mask_type, **kind)
    scores = torch.randn(2, 2, 4, 4, dtype=torch.float16 if "fused" in kind else torch.float32)
    mask = torch.ones(2, 1, 4, 4, dtype=torch.bool).triu(1)
    mask[0, 0, 1] |= mask_type == "padding"  # a row with every key hidden
    assert_same_when_swapped(layer, scores, mask, atol=1e-3)
    assert_same_when_swapped(layer, scores, None, atol=1e-3)


def test_masked_instance_norm_does_not_overflow_in_float16():
    mask = torch.arange(6).lt(torch.tensor([[[4]], [[6]]])).half()
    assert_same_when_swapped(fused.masked_instance_norm().half(), torch.randn(2, 4, 6).half() * 999, mask, atol=2e-3)


@pytest.mark.parametrize("prenorm", [False, True])
@pytest.mark.parametrize("residual", [None, torch.float32, torch.float16])
def test_flash_attention_norms_with_a_residual(prenorm, residual):
    x, skip = torch.randn(2, 8).half(), residual and torch.randn(2, 8, dtype=residual)
    assert_same_when_swapped(fused.flash_add_norm(prenorm), x, skip, atol=4e-3)
    assert_same_when_swapped(fused.flash_add_norm(), x, skip, prenorm=prenorm, residual_in_fp32=True, atol=4e-3)


def test_liger_norm_with_a_residual():
    def forward(self, hidden_states, residual):
        total = hidden_states + residual
        return rms(total, self.weight + self.offset, self.variance_epsilon).float(), total

    name = "liger_kernel.transformers.fused_add_rms_norm.LigerFusedAddRMSNorm"
    layer = stand_in(name, forward, weight=(8,), offset=1.0, variance_epsilon=0.1)
    assert_same_when_swapped(layer, torch.randn(2, 8), torch.randn(2, 8))


def test_liger_experts():
    def forward(self, hidden_states, top_k_index, top_k_weights):
        def expert(x, index):
            gate, up = dense(x, self.gate_up_proj[index]).chunk(2)
            return dense(fused.silu(gate) * up, self.down_proj[index])

        rows = zip(hidden_states, top_k_index, top_k_weights, strict=True)
        return torch.stack([shares @ torch.stack([expert(x, index) for index in chosen]) for x, chosen, shares in rows])

    weights = {"gate_up_proj": nn.Parameter(torch.randn(4, 12, 8)), "down_proj": nn.Parameter(torch.randn(4, 8, 6))}
    layer = stand_in("liger_kernel.transformers.swiglu.LigerExperts", forward, **weights)
    shares, chosen = torch.randn(5, 4).softmax(-1).topk(2)
    assert_same_when_swapped(layer, torch.randn(5, 8), chosen, shares, atol=1e-4)


@pytest.mark.parametrize(
    "layer", [fused.apex_parallel("ColumnParallelLinear", False, output_size=12), fused.te_layer("Linear", tp=2)]
)
def test_a_slice_of_a_tensor_parallel_weight_is_refused(layer):
    norm = fused.apex_norm("FusedLayerNorm")
    model = nn.Sequential(norm, layer)
    with pytest.raises(ExportError, match=r"`1` .* tensor-parallel size is 2"), portable_layers(model):
        pass
    assert model[0] is norm


def test_an_unknown_activation_is_refused():
    layer = fused.te_layer("LayerNormMLP", norm="RMSNorm", activation="novel")
    with pytest.raises(ExportError, match="'novel' has no portable form"), portable_layers(layer):
        pass


def test_only_transformer_engine_s_matrix_products_count_as_tf32():
    layers = {name: fused.te_layer(name, norm="LayerNorm") for name in ("Linear", "LayerNormLinear", "TELinear")}
    others = {"norm": fused.centred_norm(f"{TE}.layernorm.LayerNorm", False), "plain": nn.Linear(2, 2)}
    assert tf32_layers(nn.ModuleDict(layers | others)) == list(layers)


@pytest.mark.gpu
def test_a_layer_that_multiplies_in_tf32_passes_with_a_tolerance_for_that():
    def in_tf32(tensor):
        return tensor.half().float()  # which has as many digits

    layer, x = fused.te_layer("Linear").cuda(), torch.randn(4, 8)
    type(layer).forward = lambda self, inp: dense(in_tf32(inp), in_tf32(self.weight), self.bias)
    report = export_model(layer, "m.pt2", x)
    assert 1e-4 < max(report.errors.values()) < report.tolerance
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x), layer(x.cuda()).cpu(), atol=1e-2, rtol=1e-2)
