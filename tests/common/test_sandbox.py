import collections
import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from lightning_forge.common.sandbox import copy_arguments, differences, sandbox, scratch, snapshot

Pair = collections.namedtuple("Pair", "first second")


class Stateful(nn.Module):
    """Each call changes every kind of state that a module can hold."""

    def __init__(self):
        super().__init__()
        self.net, self.idle = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), nn.Linear(3, 3)
        self.calls, self.history, self.seen, self.window = 0, [], set(), collections.deque(maxlen=2)
        self.cache = types.SimpleNamespace(by_name={"totals": [torch.zeros(3)]})
        self.pair, self.counts = Pair(torch.zeros(1), 1), np.zeros(2)
        self.generators = [
            torch.Generator().manual_seed(1),
            random.Random(1),
            np.random.default_rng(1),
            np.random.RandomState(1),
        ]

    def forward(self, x):
        self.calls += 1
        self.history.append(x)
        self.seen.add(self.calls)
        self.window.append(self.calls)
        self.cache.by_name["totals"][0] += x.sum(0)
        self.pair.first.add_(1)
        self.counts += 1
        self.added = True
        noise = torch.rand(1, generator=self.generators[0]) + sum(source.random() for source in self.generators[1:])
        shared_noise = torch.rand(1) + random.random() + np.random.rand()
        return (self.net(x) + noise + shared_noise).square().sum()


X = torch.arange(6.0).view(2, 3)


def seed():
    torch.manual_seed(2), random.seed(2), np.random.seed(2)


def test_a_module_runs_after_a_sandbox_as_one_that_was_never_in_it():
    model = Stateful()
    untouched, history, weight = copy.deepcopy(model), model.history, model.net[0].weight
    weight.register_hook(lambda gradient: pytest.fail("a hook on the real parameter fired"))
    seed()
    expected = untouched(X)
    seed()
    with sandbox(model):
        model(X).backward()
        model.net[0].weight.data.zero_()
        model.register_forward_hook(lambda *args: 0)
    assert (model.history is history, history, model.net[0].weight is weight, weight.grad) == (True, [], True, None)
    assert not hasattr(model, "added")
    assert model(X) == expected
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert (model.seen, list(model.window), model.counts.tolist(), model.pair.first) == ({1}, [1], [1, 1], 1)
    assert model.cache.by_name["totals"][0].tolist() == X.sum(0).tolist()


def test_snapshots_name_everything_that_a_call_changed():
    model = Stateful()
    with sandbox(model):
        before = snapshot(model)
        assert differences(before, snapshot(model)) == []
        model(X).backward()
        changed = differences(before, snapshot(model))
    assert set(changed) == {
        *("calls", "history", "history[0]", "seen", "window", "window[0]", "counts", "added", "pair[0]"),
        "cache.by_name['totals'][0]",
        *(f"generators[{index}]" for index in range(4)),
        *(f"net.{index}.{name}.grad" for index in range(2) for name in ("weight", "bias")),
        *(f"net.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")),
    }


def test_a_zero_gradient_differs_from_none_whatever_the_comparison():
    layer = nn.Linear(1, 1)
    layer.loss = float("nan")
    before = snapshot(layer)
    layer.bias.grad = torch.zeros(1)
    layer.weight.data += 1e-3
    assert differences(before, snapshot(layer)) == ["weight", "bias.grad"]
    assert differences(before, snapshot(layer), lambda first, second: True) == ["bias.grad"]


def test_tied_weights_stay_tied_and_services_are_shared():
    class Rows(torch.utils.data.TensorDataset):
        pass

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    model.data, model.optimizer = Rows(X), torch.optim.SGD(model.parameters())
    with sandbox(model):
        assert model[0].weight is model[1].weight is not weight
        assert model.data.tensors[0] is X
        assert model.optimizer.param_groups[0]["params"][0] is weight


def test_scratch_shares_a_large_weight_and_survives_its_being_repointed():
    """cuDNN flattens an RNN's weights by pointing each at a new buffer, with `set_`."""
    rnn = nn.RNN(256, 256)
    addresses = [parameter.data_ptr() for parameter in rnn.parameters()]
    with torch.no_grad(), scratch(rnn):
        assert rnn.weight_hh_l0.data_ptr() == addresses[1]
        for weight in rnn._flat_weights:
            weight.set_(weight.clone())
    assert [parameter.data_ptr() for parameter in rnn.parameters()] == addresses


def test_scratch_keeps_a_large_parameter_s_subclass_and_undoes_its_repointing():
    class Tagged(nn.Parameter):
        pass

    layer = nn.Linear(256, 256)
    layer.weight = Tagged(torch.ones(256, 256))
    with scratch(layer):
        assert type(layer.weight) is Tagged
        layer.weight.data = layer.weight.data * 2
    assert layer.weight.max() == 1


@pytest.mark.gpu
def test_the_generator_of_the_module_s_own_device_is_rewound():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with sandbox(nn.Linear(1, 1, device=device)):
        inside = torch.randn(3, device=device)
    assert torch.equal(torch.randn(3, device=device), inside)


def test_copied_arguments_are_new_leaves():
    model, source = nn.Linear(3, 3), X.clone().requires_grad_()
    copied = copy_arguments({"x": source * 2, "model": model}, model)
    copied["x"].sum().backward()
    assert (copied["model"] is model, copied["x"].grad.sum(), source.grad) == (True, 6, None)
