"""The attention that is written for decoding equals PyTorch's."""

import math

import pytest
import torch
from torch import nn

from lightning_forge.exporter.formats.onnx import decoding

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize("mask_shape", [None, (3, 5), (2, 1, 1, 5), (2, 1, 3, 5), (1, 6, 3, 5)])
@pytest.mark.parametrize("is_additive", [False, True])
def test_attention(key_heads, mask_shape, is_additive):
    query, key, value = torch.randn(2, 6, 3, 4), torch.randn(2, key_heads, 5, 4), torch.randn(2, key_heads, 5, 7)
    mask = None
    if mask_shape:
        mask = torch.rand(mask_shape) > 0.3
        mask.view(-1, 5)[0] = False  # a query that sees nothing
        mask = torch.randn(mask_shape).masked_fill(~mask, -math.inf) if is_additive else mask
    ours, options = decoding.decomposition_table({}, [])[ATTENTION], {"enable_gqa": True, "scale": 0.3}
    expected = nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)
    torch.testing.assert_close(ours(query, key, value, mask, **options), expected)


@pytest.mark.parametrize(("axis", "is_shared"), [(2, True), (1, False)])
def test_only_heads_that_repeat_in_place_are_shared(axis, is_shared):
    class Repeating(nn.Module):
        def forward(self, query, key):
            key = key.unsqueeze(axis).expand(1, 2, 2, 5, 4).reshape(1, 4, 5, 4)
            return nn.functional.scaled_dot_product_attention(query, key, key)

    inputs = torch.randn(1, 4, 3, 4), torch.randn(1, 2, 5, 4)
    module = torch.export.export(Repeating(), inputs).graph_module
    decoding.share_heads(module)
    assert ("enable_gqa" in module.code) == is_shared
    torch.testing.assert_close(module(*inputs)[0], Repeating()(*inputs))
