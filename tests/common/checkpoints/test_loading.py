import pytest
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver

from lightning_forge.common.checkpoints import WeightsError, load_weights, open_weights
from tests.meta.oracle import Holder, assert_same


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), MinMaxObserver(eps=2**-12))


def load(module, saved, **options):
    torch.save(saved, "w.pt")
    with open_weights("w.pt") as source:
        return load_weights(module, source, **options)


@pytest.mark.parametrize("in_file", [lambda net: net, lambda net: Holder(module=Holder(_orig_mod=net))])
@pytest.mark.parametrize("in_model", [lambda net: net, lambda net: Holder(net=net)])
def test_hooks_see_the_saved_versions_under_any_prefix(in_file, in_model):
    """An observer that is told no version takes the checkpoint for an old one, and resets its `eps`."""
    trained, ours = network(), network()
    result = load(in_model(ours), in_file(trained).state_dict())
    assert_same(ours, trained)
    assert (result.loaded, result.missing, result.unexpected) == (10, (), ())


def test_a_renaming_is_reported():
    assert load(Holder(net=network()), Holder(module=network()).state_dict()).renamed == "`module.*` as `net.*`"


class SavesCopies(nn.Sequential):
    def state_dict(self):
        return {name: value.detach().clone() for name, value in self.named_parameters() if name.startswith("1.")}


class Delegates(Holder):
    def state_dict(self):
        return self.net.state_dict()

    def load_state_dict(self, state, strict=True):
        self.net.load_state_dict(state, strict)


def test_a_state_dict_of_copies_of_the_trainable_weights():
    trained, ours = (SavesCopies(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    result = load(ours, {f"module.{key}": value for key, value in trained.state_dict().items()})
    assert_same(ours[1], trained[1])
    assert result.missing == ("0.weight", "0.bias")


def test_a_module_that_saves_and_loads_one_child():
    trained, ours = Delegates(net=network()), Delegates(net=network())
    load(ours, trained.state_dict())
    assert_same(ours, trained)


def test_on_load_checkpoint_gets_the_entries_and_may_change_the_state_dict():
    def hook(checkpoint):
        checkpoint["state_dict"] = {"weight": checkpoint["state_dict"]["old"], "bias": checkpoint.get("averages")[0]}

    saved = {"state_dict": {"old": torch.ones(2, 2)}, "averages": [torch.zeros(2)], "pytorch-lightning_version": "2.6"}
    load(layer := nn.Linear(2, 2), saved, on_load_checkpoint=hook)
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([[1, 1], [1, 1]], [0, 0])


def test_a_tied_key_is_not_missing():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))
    model[1].weight, model[2].weight.data = model[0].weight, model[0].weight.data
    result = load(model, {"0.weight": torch.ones(2, 2), "old": torch.ones(1)})
    assert (result.missing, result.unexpected) == (("3.weight",), ("old",))


@pytest.mark.parametrize(
    ("state", "message"), [({"bias": torch.ones(5)}, "size mismatch for bias"), ({"x": torch.ones(1)}, "model: x")]
)
def test_a_file_for_another_model_raises(state, message):
    with pytest.raises(WeightsError, match=message):
        load(nn.Linear(2, 2), state)
