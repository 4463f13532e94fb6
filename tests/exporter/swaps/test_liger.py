"""Liger's patches with stand-ins, and under the `liger` marker its real kernels, on a GPU or in an interpreter."""

import os
import sys
import types

import pytest
import torch
from torch import nn

from lightning_forge.exporter.swaps import portable_layers
from tests.exporter.swaps.stand_ins import kernel, liger_rms_norm
from tests.helpers import run_python


def as_liger(function, file):
    function.__module__ = f"liger_kernel.transformers.{file}"
    return function


def test_a_forward_bound_to_an_instance_is_replaced_and_put_back():
    norm, x = nn.RMSNorm(8), torch.randn(2, 8)
    vars(norm).update(offset=1.0, variance_epsilon=0.1, forward=type(liger_rms_norm()).forward.__get__(norm))
    model = nn.Sequential(norm)
    model.forward = types.MethodType(as_liger(lambda self, x: self[0](kernel(x).float()), "model.llama"), model)
    expected, patches = model(x), (model.forward, norm.forward)
    with portable_layers(model) as made:
        torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)
    assert [swap.path for swap in made] == ["", "0"]
    assert (model.forward, model[0].forward) == patches


@pytest.mark.parametrize("width", [8, 4], ids=["whole", "partial"])
def test_the_rotary_function_in_the_models_file_is_replaced_and_put_back(monkeypatch, width):
    def liger_rotary_pos_emb(q, k, cos, sin, position_ids=None, unsqueeze_dim=1):
        turn = torch.complex(kernel(cos), kernel(sin))[:, None, :, : width // 2]
        turned = [torch.complex(*x[..., :width].double().chunk(2, -1)) * turn for x in (q, k)]
        return tuple(
            torch.cat([z.real, z.imag, x[..., width:]], -1).float() for z, x in zip(turned, (q, k), strict=True)
        )

    file = types.ModuleType("modeling_tiny")
    file.apply_rotary_pos_emb = as_liger(liger_rotary_pos_emb, "rope")
    monkeypatch.setitem(sys.modules, file.__name__, file)
    members = {"__module__": file.__name__, "forward": lambda self, *args: file.apply_rotary_pos_emb(*args)}
    model = type("Attention", (nn.Module,), members)()
    angles = torch.randn(1, 5, width // 2).repeat(1, 1, 2)
    args = (torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), angles.cos(), angles.sin())
    expected = model(*args)
    with portable_layers(model) as made:
        torch.testing.assert_close(torch.export.export(model, args).module()(*args), expected)
    assert [swap.path for swap in made] == ["modeling_tiny.apply_rotary_pos_emb"]
    assert file.apply_rotary_pos_emb is liger_rotary_pos_emb


@pytest.mark.liger
@pytest.mark.parametrize("checks", ["layers experts rotary patched_instance", "patched_classes"])
@pytest.mark.parametrize("where", ["interpreter", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_real_liger(checks, where):
    """In a process of its own, because Liger's patches cannot be undone and Triton picks its mode on import."""
    variables = {"TRITON_INTERPRET": str(int(where == "interpreter")), "PYTHONPATH": os.pathsep.join(sys.path)}
    run_python("-m", "tests.exporter.swaps.real_liger", *checks.split(), **variables)
