"""The real classes of megatron-core, which run on a CPU."""

import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import export_model
from lightning_forge.exporter.swaps import portable_layers
from tests.exporter.swaps.checks import assert_same_when_swapped
from tests.exporter.swaps.stand_ins import fill


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings(action="ignore"):  # about kernels that are not installed, and its own defaults
        core = pytest.importorskip("megatron.core")
        from megatron.core.fusions import fused_softmax
        from megatron.core.transformer.enums import AttnMaskType
        from megatron.core.transformer.transformer_config import TransformerConfig

        config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2, use_cpu_initialization=True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def layer(name, *sizes, **options):
        built = getattr(core.tensor_parallel, name)(
            *sizes, config=config, init_method=nn.init.normal_, tp_group=dist.group.WORLD, **options
        )
        if getattr(built, "bias", None) is not None:
            nn.init.normal_(built.bias)
        return built

    def softmax(mask_type, window=None):
        return fused_softmax.FusedScaleMaskSoftmax(False, False, AttnMaskType[mask_type], False, fill, True, 2, window)

    yield types.SimpleNamespace(layer=layer, softmax=softmax)
    dist.destroy_process_group()


@pytest.mark.parametrize(("bias", "skip_bias_add"), [(True, False), (True, True), (False, True)])
def test_linears(megatron, bias, skip_bias_add):
    x, options = torch.randn(3, 2, 8), {"bias": bias, "skip_bias_add": skip_bias_add}
    assert_same_when_swapped(megatron.layer("ColumnParallelLinear", 8, 6, **options), x)
    assert_same_when_swapped(megatron.layer("RowParallelLinear", 8, 6, input_is_parallel=True, **options), x)


def test_an_output_layer_that_is_handed_its_weight(megatron):
    layer = megatron.layer("ColumnParallelLinear", 8, 6, skip_weight_param_allocation=True)
    assert_same_when_swapped(layer, torch.randn(3, 2, 8), weight=torch.randn(6, 8), runtime_gather_output=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_embedding(megatron, transposed):
    layer = megatron.layer("VocabParallelEmbedding", 10, 8, reduce_scatter_embeddings=transposed)
    assert_same_when_swapped(layer, torch.randint(10, (2, 3)))


def test_a_slice_of_a_weight_is_refused(megatron):
    layer = megatron.layer("VocabParallelEmbedding", 10, 8)
    layer.num_embeddings = 40
    with pytest.raises(ExportError, match="tensor-parallel size is 4"), portable_layers(layer):
        pass


@pytest.mark.parametrize("mask_type", ["padding", "causal"])
@pytest.mark.parametrize("offset", [None, torch.tensor([0.5, 2.0])])
def test_softmax_with_a_mask(megatron, mask_type, offset):
    mask = torch.rand(2, 1, 4, 4) < 0.3
    mask[0, 0, 1] = True
    assert_same_when_swapped(megatron.softmax(mask_type), torch.randn(2, 2, 4, 4), mask, offset)


@pytest.mark.parametrize(("window", "queries"), [(None, 5), (None, 1), ((2, 0), 5), ((1, 1), 3)])
def test_softmax_that_builds_its_own_mask(megatron, monkeypatch, window, queries):
    ones = torch.ones  # the original builds its mask on "cuda"
    monkeypatch.setattr(torch, "ones", lambda *sizes, device=None, **options: ones(*sizes, **options))
    assert_same_when_swapped(megatron.softmax("causal", window), torch.randn(2, 2, queries, 5), None)


@pytest.mark.parametrize("path", ["model.onnx", "model.pt2", "model.pt"])
@pytest.mark.heavy
def test_a_model_with_tied_embeddings_exports(megatron, path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = megatron.layer("VocabParallelEmbedding", 10, 8)
            self.row = megatron.layer("RowParallelLinear", 8, 8, bias=True, input_is_parallel=True, skip_bias_add=True)
            self.head = megatron.layer("ColumnParallelLinear", 8, 10, bias=False, skip_weight_param_allocation=True)

        def forward(self, tokens):
            hidden, bias = self.row(self.embedding(tokens))
            return self.head(hidden + bias, weight=self.embedding.weight)[0]

    report = export_model(Model(), path, torch.randint(10, (2, 3)))
    assert report.passed
    assert len(report.swaps) == 3
