import abc
import collections
import copy
import functools
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_forge.exporter.model.guard import CollectiveError
from lightning_forge.exporter.model.inference import watch_state
from lightning_forge.exporter.model.replica import COPIED_AT_ONCE, Replica

Pair = collections.namedtuple("Pair", "first second")


class Stateful(nn.Module):
    """Each call changes every kind of state that a module can hold."""

    def __init__(self, size=2):
        super().__init__()
        self.net, self.idle = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), nn.Linear(3, 3)
        self.calls, self.history, self.seen, self.window = 0, [], set(), collections.deque(maxlen=2)
        self.cache = types.SimpleNamespace(by_name={"totals": [torch.zeros(3)]})
        self.pair, self.counts = Pair(torch.zeros(1), 1), np.zeros(size)
        self.table, self.memory, self.ticks = dict.fromkeys(range(size), 0), torch.zeros(size), iter(range(99))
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
        self.added = next(self.ticks)
        self.table[0] += 1
        self.memory.data[1:].add_(1)
        noise = torch.rand(1, generator=self.generators[0]) + sum(source.random() for source in self.generators[1:])
        return (self.net(x) + noise + self.added + self.table[0] + self.memory[1] + self.counts[0]).square().sum()


X = torch.arange(6.0).view(2, 3)


def run(replica, *arguments):
    with torch.no_grad(), replica.guard:
        return replica.module(*arguments)


@pytest.mark.parametrize("size", [2, COPIED_AT_ONCE, COPIED_AT_ONCE + 1, 300_000])
def test_a_replica_computes_as_a_deep_copy_does_and_the_model_never_notices(size):
    model = Stateful(size)
    untouched, second, replica = copy.deepcopy(model), copy.deepcopy(model), Replica(Replica(model).module)
    assert [run(replica, X), run(replica, X)] == [second(X), second(X)]
    assert not hasattr(model, "added")
    assert model(X) == untouched(X)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert (model.seen, list(model.window), model.pair.first, model.memory[1]) == ({1}, [1], 1, 1)
    assert model.cache.by_name["totals"][0].tolist() == X.sum(0).tolist()


def test_a_large_attribute_is_not_copied_until_it_is_read():
    model = nn.Linear(1, 1)
    model.small, model.large = list(range(COPIED_AT_ONCE)), list(range(COPIED_AT_ONCE + 1))
    twin = Replica(model).module
    assert ("small" in vars(twin), "large" in vars(twin), isinstance(twin, nn.Linear)) == (True, False, True)
    assert twin.large == model.large
    assert twin.large is not model.large


def test_every_change_of_a_replica_s_state_is_named():
    replica = Replica(Stateful())
    changed = watch_state(replica.module)
    assert changed() == []
    run(replica, X)
    assert set(changed()) >= {
        *("calls", "history", "seen", "window", "counts", "added", "pair[0]", "table[0]", "memory"),
        "cache.by_name['totals'][0]",
        *(f"generators[{index}]" for index in range(4)),
        *(f"net.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")),
    }
    assert "net.0.weight" not in changed()


def test_weights_share_their_memory_and_their_ties_until_they_are_written_to():
    class Tagged(nn.Parameter):
        pass

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight = weight = Tagged(torch.ones(2, 2))
    replica = Replica(model)
    first, second = (layer.weight for layer in replica.module)
    assert (first is second, type(first), first.data_ptr()) == (True, Tagged, weight.data_ptr())
    with torch.no_grad(), replica.guard:
        row = first[0]
        second.mul_(3)
        assert row.sum() == 6
    assert (weight.sum(), weight._version, first.sum()) == (4, 0, 12)


def test_closures_methods_and_weak_references_follow_the_replica():
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 1)
            self.ways = [lambda x: self.net(x), self.net.forward, functools.partial(nn.Linear.forward, self.net)]
            self.weak, self.proxy = weakref.ref(self.net), weakref.proxy(self.net)

        def forward(self, x):
            return torch.cat([way(x) for way in (*self.ways, self.weak(), self.proxy)])

    assert not run(Replica(Indirect(), lambda tensor, _: tensor * 0), X).any()


def test_a_collective_raises_at_once():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Identity()
        model.group, model.forward = dist.group.WORLD, lambda x: dist.all_reduce(x, group=model.group)
        with pytest.raises(CollectiveError, match="c10d::allreduce"):
            run(Replica(model), X.clone())
    finally:
        dist.destroy_process_group()


def test_a_large_attribute_of_a_class_whose_first_base_is_no_module():
    class Layer(abc.ABC, nn.Module):
        table: list[int]

    (layer := Layer()).table = list(range(10**5))
    twin = Replica(layer).module
    assert (isinstance(twin, Layer), twin.table == layer.table, twin.table is layer.table) == (True, True, False)
