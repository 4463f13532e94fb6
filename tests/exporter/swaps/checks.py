"""What must hold for every swap."""

import inspect

import torch
from torch import nn

from lightning_forge.common._torch import tree_map_only
from lightning_forge.exporter.swaps import portable_layers


def memory_of(model):
    return list(dict.fromkeys(weight.untyped_storage().data_ptr() for weight in model.parameters()))


def assert_same_when_swapped(layer, *args, atol=1e-5, **kwargs):
    """The replacement has the layer's outputs, weights and argument names, and `torch.export` can trace it."""

    def copies():
        return tree_map_only(torch.Tensor, torch.clone, (args, kwargs))

    def call(function):
        positional, named = copies()
        return function(*positional, **named)

    model = nn.ModuleList([layer]).eval()
    expected, weights = call(layer), memory_of(model)
    with portable_layers(model) as made:
        assert [swap.path for swap in made] == ["0"]
        assert model[0] is not layer
        assert memory_of(model) == weights
        assert [*inspect.signature(model[0].forward).parameters] == [*inspect.signature(layer.forward).parameters]
        torch.testing.assert_close(call(model[0]), expected, atol=atol, rtol=atol)
        traced = torch.export.export(model[0], *copies()).module()
        torch.testing.assert_close(call(traced), expected, atol=atol, rtol=atol)
    assert model[0] is layer
