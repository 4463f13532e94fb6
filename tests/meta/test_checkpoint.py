import copy
import os
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lightning_forge import ForgeWarning, MaterializeError, materialize
from tests.meta import idioms
from tests.meta.oracle import Holder, assert_same, deferred, draws_made, eager, prepared
from tests.meta.recording.test_context import network
from tests.meta.test_materialization import on_meta


def model_with_tables():
    return Holder(tied=idioms.tied_weights(), body=network(), rotary=idioms.rotary_tables())


def save(state, path="weights.pt"):
    with fsspec.open(path, "wb") as file:
        torch.save(state, file)
    return path


def save_distributed(model):
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"state_dict": model.state_dict()}, checkpoint_id="sharded")
    return "sharded"


def save_safetensors(model):
    state = {key: value.contiguous() for key, value in model.state_dict().items() if key != "tied.head.weight"}
    safetensors.torch.save_file(state, "model.safetensors")
    return Path("model.safetensors")


FORMATS = {
    "state dict": lambda model: save(model.state_dict()),
    "lightning": lambda model: save({"state_dict": model.state_dict(), "epoch": 3}, "last.ckpt"),
    "safetensors without the tied key": save_safetensors,
    "remote": lambda model: save(model.state_dict(), f"memory://{os.getpid()}/weights.bin"),
    "wrapped": lambda model: save({f"module._orig_mod.{key}": value for key, value in model.state_dict().items()}),
    "distributed": save_distributed,
}


def loadable():
    model = model_with_tables()
    model.rotary.positions = model.rotary.positions.contiguous()  # eager cannot load into an expanded buffer
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_loads_and_nothing_is_drawn(name, monkeypatch):
    trained = eager(loadable, 1)
    path, model = FORMATS[name](trained), deferred(loadable)
    sizes = draws_made(monkeypatch)
    materialize(model, weights=path)
    assert max(sizes, default=0) < 16  # such short draws are repeated to find the generator's state
    state = torch.get_rng_state()
    assert_same(model, trained)
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())
    eager(loadable)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("stored", "wanted"), [(torch.float32, torch.bfloat16), (torch.bfloat16, None)])
def test_dtypes_convert_as_in_load_state_dict(stored, wanted):
    state, expected = eager(network, 1).to(stored).state_dict(), network()
    expected.load_state_dict(state)
    assert_same(materialize(deferred(network), weights=save(state), dtype=wanted), expected.to(wanted))


def test_a_wider_dtype_keeps_all_that_the_file_has():
    trained = eager(network, 1).double()
    nn.init.normal_(trained[0].weight)
    assert_same(materialize(deferred(network), weights=save(trained.state_dict()), dtype=torch.float64), trained)


@pytest.mark.parametrize("init", ["exact", "fast"])
def test_what_the_file_lacks_is_initialized(init):
    state = {key: value for key, value in eager(network, 1).state_dict().items() if not key.startswith("2.")}
    expected, model = materialize(deferred(network), init=init), deferred(network)
    expected.load_state_dict(state, strict=False)
    report = prepared(model, init=init, weights=save(state | {"old": torch.ones(1)}), strict=False).finish()
    assert_same(model, expected)
    assert (report.loaded, report.missing, report.unexpected) == (7, ("2.weight", "2.bias"), ("old",))
    assert "so initialized with init=" in str(report)


def test_a_file_for_a_submodule_loads_into_it():
    trained = eager(network, 1)
    assert_same(materialize(deferred(lambda: Holder(net=network())), weights=save(trained.state_dict())).net, trained)


@pytest.mark.parametrize("name", ["state dict", "safetensors without the tied key"])
def test_the_model_does_not_depend_on_the_file_afterwards(name):
    trained = eager(network, 1)
    path = FORMATS[name](trained)
    model = materialize(deferred(network), weights=path)
    with open(path, "r+b") as file:
        file.write(bytes(os.path.getsize(path)))
        file.truncate(0)
    os.remove(path)
    assert_same(model, trained)


def truncated(state):
    os.truncate(save(state), 3000)
    return "weights.pt"


@pytest.mark.parametrize(
    ("write", "strict", "message"),
    [
        (lambda state: "absent.pt", True, "absent.pt: it does not exist"),
        (truncated, True, "truncated"),
        (lambda state: save({k: v for k, v in state.items() if "bias" not in k}), True, "file: 0.bias, 1.bias, 2.bias"),
        (lambda state: save(state | {"extra": torch.ones(1)}), True, "Not in the model: extra\nPass `strict=False`"),
        (
            lambda state: save(state | {"0.bias": torch.ones(3), "2.bias": torch.ones(1)}),
            False,
            r"(?s)0\.bias.*2\.bias",
        ),
        (lambda state: save({"other.name": torch.ones(1)}), False, "Check that the file is for this model"),
    ],
)
def test_a_bad_file_gives_one_error_and_changes_nothing(write, strict, message):
    path = write({key: value + 1 for key, value in eager(network, 1).state_dict().items()})
    model = deferred(network)
    materialize(model[1])
    with pytest.raises(MaterializeError, match=message):
        materialize(model, weights=path, strict=strict)
    assert model[0].weight.is_meta
    assert_same(materialize(model), eager(network))


def test_a_file_that_is_cut_while_it_is_read_can_be_replaced():
    trained, model = eager(network, 1), deferred(network)
    path = save(trained.state_dict())
    with pytest.raises(MaterializeError, match="truncated"):
        materialize(model, weights=path, on_tensor=lambda name, tensor: os.truncate(path, 0))
    with pytest.raises(MaterializeError, match="Pass `weights=` again"):
        materialize(model)
    assert_same(materialize(model, weights=save(trained.state_dict())), trained)


def test_tensors_that_have_data_are_loaded_too():
    trained, model = eager(network, 1), deferred(network)
    materialize(model[0])
    assert_same(materialize(model, weights=save(trained.state_dict())), trained)


class Renamed(nn.Linear):
    """Stores a transposed weight under another name, and some extra state."""

    def __init__(self):
        super().__init__(70, 80)
        self.notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def _load_from_state_dict(self, state, prefix, *args):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T
        super()._load_from_state_dict(state, prefix, *args)


def test_the_models_own_loading_hooks_run():
    state = {"kernel": torch.rand(70, 80), "bias": torch.rand(80), "_extra_state": {"step": 3}}
    expected, model = Renamed(), materialize(deferred(Renamed), weights=save(state))
    expected.load_state_dict(copy.copy(state))
    assert_same(model, expected)
    assert model.notes == {"step": 3}


def test_an_old_key_that_a_hook_renames_loads():
    def build():
        return nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

    state = {"weight_g": torch.rand(4, 1), "weight_v": torch.rand(4, 4), "bias": torch.rand(4)}
    expected = build()
    expected.load_state_dict(state)
    assert_same(materialize(deferred(build), weights=save(state)), expected)


def test_a_lazy_module_takes_its_shape_from_the_file():
    trained = nn.Linear(7, 3)
    model = materialize(deferred(lambda: nn.LazyLinear(3)), weights=save(trained.state_dict()))
    assert torch.equal(model.weight, trained.weight)


def test_a_plain_meta_model_loads_and_resets_the_rest():
    state = {key: value for key, value in eager(network, 1).state_dict().items() if key != "2.bias"}
    model = on_meta(network)
    report = prepared(model, weights=save(state), strict=False).finish()
    assert torch.equal(model[2].weight, state["2.weight"])
    assert 0 < model[2].bias.abs().max() < 70**-0.5
    assert report.reset == ("2.bias",)


def test_a_plain_meta_buffer_that_the_file_lacks_is_an_error():
    path = save(idioms.rotary_tables().state_dict())
    with pytest.raises(MaterializeError, match="value: cos, polar"):
        materialize(on_meta(idioms.rotary_tables), weights=path)


def test_hooks_see_the_versions_that_the_modules_were_saved_with():
    def build():
        return torch.ao.quantization.MinMaxObserver(eps=2**-12)  # resets `eps` when it is told no version

    assert materialize(deferred(build), weights=save(build().state_dict())).eps == 2**-12


def test_an_encoder_does_not_load_into_a_decoder():
    path = save(Holder(encoder=network()).state_dict())
    with pytest.raises(MaterializeError, match=r"(?s)Missing from the file: decoder\.0.*Not in the model: encoder\.0"):
        materialize(deferred(lambda: Holder(decoder=network())), weights=path)


def test_the_report_says_how_keys_were_renamed():
    path = save(Holder(module=network()).state_dict())
    report = prepared(deferred(lambda: Holder(net=network())), weights=path).finish()
    assert "keys were read: `module.*` as `net.*`" in str(report)


def test_frozen_weights_are_not_left_random_in_silence():
    def build():
        return nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))

    path = save({"1.weight": torch.ones(3, 3), "1.bias": torch.ones(3)})
    with pytest.raises(MaterializeError, match="would stay random") as caught:
        materialize(deferred(build), weights=path)
    assert "strict" not in str(caught.value)
    with pytest.warns(ForgeWarning, match=r"would stay random for the whole run: 0\.weight, 0\.bias"):
        assert materialize(deferred(build), weights=path, strict=False)[1].bias.sum() == 3


def test_a_state_dict_that_takes_no_keywords_and_returns_copies():
    class Copies(nn.Linear):
        def state_dict(self):
            return {key: value.double() for key, value in super().state_dict().items()}

    trained = Copies(3, 3)
    path = save({"net": {f"module.{key}": value for key, value in trained.state_dict().items()}})
    assert_same(materialize(deferred(lambda: Copies(3, 3)), weights=path), trained)
