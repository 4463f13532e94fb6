import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_forge.errors import ExportError, ForgeWarning
from lightning_forge.exporter import export_model
from lightning_forge.exporter.swaps import Swap, check_swaps, find_wrong_swaps, portable_layers, register_swap, registry
from tests.exporter.swaps import stand_ins as fused

X = torch.linspace(-2, 2, 16).reshape(2, 8)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalized_shape, self.eps = (8,), 0.1
        self.weight, self.bias = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return fused.ln(x, self.weight, self.bias, self.eps).float()


class Doubled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return 2 * self.layer(x)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})


def test_layers_are_restored_after_an_error():
    model = nn.Sequential(fused.apex_norm("FusedLayerNorm"), nn.Sequential(fused.liger_rms_norm()))
    before = list(model.named_modules())
    with pytest.raises(KeyError), portable_layers(model) as made:
        raise KeyError
    assert list(model.named_modules()) == before
    assert [swap.path for swap in made] == ["0", "1.0"]
    assert pickle.loads(pickle.dumps(made)) == made


def test_a_layer_in_two_places_gets_one_replacement():
    model = nn.Sequential(*[fused.liger_rms_norm()] * 2)
    with portable_layers(model) as made:
        assert model[0] is model[1]
        assert len(made) == 1


def test_fused_layers_inside_a_fused_layer_are_swapped():
    mlp = fused.liger_mlp("LigerSwiGLUMLP")
    mlp.down_proj = nn.Sequential(nn.Linear(6, 8), fused.apex_norm("FusedRMSNorm"))
    expected = mlp(X)
    with portable_layers(mlp):
        torch.testing.assert_close(torch.export.export(mlp, (X,)).module()(X), expected)


def test_a_subclass_is_swapped_unless_it_has_its_own_forward():
    base = fused.apex_norm("FusedLayerNorm")
    heir, other, patched = (copy.deepcopy(base) for _ in range(3))
    heir.__class__ = type("Heir", (type(base),), {})
    other.__class__ = type("Other", (type(base),), {"forward": lambda self, x: x})
    patched.forward = lambda x: x
    namesake = fused.stand_in("apexes.normalization.FusedLayerNorm", lambda self, x: x)
    with portable_layers(nn.Sequential(heir, other, patched, namesake)) as made:
        assert [swap.path for swap in made] == ["0"]


@pytest.mark.parametrize("change", [lambda m: prune.l1_unstructured(m, "weight", 0.5), parametrizations.weight_norm])
def test_hooks_parametrizations_and_attributes_carry_over(change):
    layer = fused.flash_dense(False)
    change(layer)
    layer.register_forward_hook(lambda module, args, output: output + 1)
    layer.config = {"width": 6}
    model = nn.Sequential(layer)
    expected, keys = model(X), list(model.state_dict())
    with portable_layers(model) as made:
        torch.testing.assert_close(model(X), expected)
        assert (len(made), list(model.state_dict()), model[0].config) == (1, keys, {"width": 6})


def test_a_fused_root_runs_its_hooks_once_and_may_be_wrapped():
    layer = Kernel()
    expected, attributes = layer(X), set(vars(layer))
    layer.register_forward_hook(lambda module, args, output: output + 1)
    with portable_layers(layer, {Kernel: Doubled}) as made:
        torch.testing.assert_close(layer(X), 2 * expected + 1)
    assert made == (Swap("", f"{__name__}.Kernel", f"{__name__}.Doubled"),)
    assert (set(vars(layer)), list(layer.children())) == (attributes, [])


@pytest.mark.parametrize("key", [Kernel, "Kernel", f"{__name__}.Kernel", f"{__name__}:Kernel", "tests.Kernel", "0"])
@pytest.mark.parametrize("replacement", [nn.LayerNorm, "torch.nn.LayerNorm"])
def test_a_class_is_built_from_the_layers_attributes_and_shares_its_weights(key, replacement):
    layer = Kernel()
    model = nn.Sequential(layer).eval()
    with portable_layers(model, {key: replacement}):
        assert (type(model[0]), model[0].training) == (nn.LayerNorm, False)
        assert model[0].weight is layer.weight
        torch.testing.assert_close(model(X), layer(X))


def test_a_path_beats_swaps_which_beat_the_registry_which_beats_built_in_swaps():
    model = nn.Sequential(*(fused.apex_norm(name) for name in ("FusedRMSNorm", "FusedRMSNorm", "FusedLayerNorm")))
    model.append(fused.liger_rms_norm())
    for name in ("apex.FusedRMSNorm", "apex.FusedLayerNorm"):
        assert register_swap(name)(nn.Tanh) is nn.Tanh
    given_module = nn.ReLU()
    with portable_layers(model.eval(), {"0": given_module, "FusedRMSNorm": nn.GELU, "LigerRMSNorm": lambda m: None}):
        assert [type(layer).__name__ for layer in model] == ["ReLU", "GELU", "Tanh", "LigerRMSNorm"]
        assert not given_module.training
    assert given_module.training


def test_a_replacement_is_not_swapped_again_and_draws_no_random_numbers():
    model = nn.Sequential(nn.Linear(8, 8))
    state = torch.get_rng_state()
    with portable_layers(model, {nn.Linear: lambda layer: nn.Sequential(layer, nn.Linear(8, 8))}) as made:
        assert len(made) == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("swaps", "error", "message"),
    [
        ([Kernel], TypeError, "must map"),
        ({3: nn.ReLU}, TypeError, "by its nn.Module class"),
        ({Kernel: 3}, TypeError, "Give an nn.Module class"),
        ({Kernel: dict}, TypeError, "Give an nn.Module class"),
        ({Kernel: nn.ReLU()}, TypeError, "would share"),
        ({Kernel: "torch.nn.Nothing"}, ValueError, "cannot be imported"),
    ],
)
def test_wrong_arguments(swaps, error, message):
    with pytest.raises(error, match=message):
        check_swaps(swaps)


@pytest.mark.parametrize(
    ("swaps", "error", "message"),
    [
        ({"nrom": nn.ReLU()}, ValueError, "Did you mean 'norm'"),
        ({"Kernal": nn.ReLU}, ValueError, "Did you mean 'Kernel'"),
        ({nn.Conv1d: nn.ReLU}, ForgeWarning, "no layer of the model"),
        ({Kernel: lambda layer: layer.gamma}, ExportError, "failed on `norm` .*gamma"),
        ({Kernel: lambda layer: torch.relu}, ExportError, "must return an nn.Module"),
        ({Kernel: nn.Linear}, ExportError, "needs in_features, out_features"),
        ({Kernel: nn.PReLU}, ExportError, "parameter `weight` of shape"),
    ],
)
def test_swaps_that_do_not_fit_the_model(swaps, error, message):
    with pytest.raises(error, match=message), portable_layers(nn.ModuleDict({"norm": Kernel()}), swaps):
        pass


@given(st.sets(st.integers(0, 7), max_size=4))
@pytest.mark.heavy
def test_exactly_the_wrong_swaps_are_named(wrong):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))

    def swap(layer):
        index = list(model).index(layer)
        return nn.Sequential(layer, nn.Tanh() if index in wrong else nn.Identity())

    named = find_wrong_swaps(model, {nn.Linear: swap}, lambda: model(X * 9), torch.equal)
    assert [int(text.split("`")[1]) for text in named] == sorted(wrong)


def test_no_swap_is_blamed_for_a_random_model():
    model = nn.Sequential(Kernel(), nn.Dropout())
    assert find_wrong_swaps(model, {Kernel: nn.LayerNorm}, lambda: model(X), torch.allclose) == []


@pytest.mark.parametrize("path", ["model.onnx", "model.pt2", "model.pt"])
@pytest.mark.heavy
def test_a_model_of_fused_layers_exports(path):
    mlp = fused.te_layer("LayerNormMLP", norm="RMSNorm", activation="swiglu")
    model = nn.Sequential(fused.apex_norm("FusedLayerNorm"), mlp, fused.liger_rms_norm(), Kernel())
    report = export_model(model, path, X, swaps={Kernel: nn.LayerNorm})
    assert report.passed
    assert len(report.swaps) == 4


@pytest.mark.heavy
def test_a_fused_root_exports():
    assert export_model(fused.apex_norm("FusedRMSNorm"), "model.onnx", X).passed


def test_swapped_norms_can_be_scripted():
    block = nn.Sequential(fused.apex_norm("FusedLayerNorm"), fused.apex_norm("FusedRMSNorm"), fused.liger_rms_norm())
    assert export_model(nn.Sequential(block), "model.pt", X, script="0").passed


@pytest.mark.heavy
def test_a_wrong_swap_fails_the_export_and_is_named(tmp_path):
    model = nn.Sequential(fused.apex_norm("FusedLayerNorm"), Kernel())
    with pytest.raises(ExportError, match=r"`1` \(.*Kernel -> .*RMSNorm"):
        export_model(model, "model.onnx", X, swaps={Kernel: nn.RMSNorm})
    assert not (tmp_path / "model.onnx").exists()
