"""Each private torch API that the strategies use. When one changes, the test here says which."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_forge.strategies import _torch


@pytest.fixture
def second_of_two_ranks():
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield dist.init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_fsdp2s_class(second_of_two_ranks):
    layer = fully_shard(nn.Linear(3, 5), mesh=second_of_two_ranks)
    assert type(layer) is not nn.Linear
    assert _torch.class_before_sharding(layer) is nn.Linear


@pytest.mark.usefixtures("second_of_two_ranks")
def test_fsdp1s_flat_parameter_and_wrappers():
    layers = nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(3, 5, bias=False))
    layers[1].weight = layers[0].weight
    unit = FullyShardedDataParallel(checkpoint_wrapper(layers), device_id=torch.device("cpu"))
    assert _torch.unwrapped(unit) is layers
    assert list(_torch.flattened_parameters(unit)) == [
        (layer, "weight", (5, 3), layers[0], "weight") for layer in layers
    ]


def test_a_gradient_hook_runs_in_backward():
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.register_hook(first := lambda _: seen.append(_torch.is_in_backward()))
    weight.register_post_accumulate_grad_hook(second := lambda _: None)
    weight.sum().backward()
    assert (seen, _torch.is_in_backward()) == ([True], False)
    assert _torch.gradient_hooks(weight) == ([first], [second])


def test_a_modules_own_dictionaries():
    layer, other = nn.Linear(1, 1, bias=False), nn.Linear(1, 1)
    layer.register_forward_hook(kept := lambda module, args, output: output + 1)
    layer.register_forward_hook(lambda module, args, output: output + 10)
    other.__dict__ = _torch.rebuilt_attributes(
        layer, {"weight": nn.Parameter(torch.ones(1, 1))}, lambda hook: hook is kept
    )
    assert other(torch.ones(1)).item() == 2
    assert layer(torch.zeros(1)).item() == 11
