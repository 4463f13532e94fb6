"""Each private API of torch that recording relies on still does what it is used for."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_forge import MaterializeError, meta_init
from lightning_forge.meta import _torch
from lightning_forge.meta.rng import mt19937, tracking
from tests.meta.test_sharding import as_rank

aten = torch.ops.aten


class Seen(_torch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def test_a_mode_sees_ops_unless_torch_is_plain():
    weight = nn.Parameter(torch.ones(2, 2))
    with Seen() as mode, torch.device("meta"), torch.autocast("cpu"):
        torch.zeros(1)
        with _torch.plain_torch():
            product = weight @ torch.ones(2, 2)
    torch.zeros(1)
    assert mode.ops == [aten.zeros.default]
    assert (product.dtype, product.is_cpu, product.requires_grad) == (torch.float32, True, False)


def test_fake_mode_is_noticed():
    with FakeTensorMode():
        assert _torch.is_tracing_with_fakes()
    assert not _torch.is_tracing_with_fakes()


def test_meta_storages_have_an_identity_and_attributes():
    tensor, other = torch.empty(4, device="meta"), torch.empty(4, device="meta")
    view = tensor[1:]
    tensor.untyped_storage().note = 1
    first, second, third = (_torch.storage_id(t.untyped_storage()) for t in (tensor, view, other))
    assert first == second != third
    assert view.untyped_storage().note == 1
    assert _torch.view_base(view) is tensor
    assert _torch.has_storage(tensor)
    assert not _torch.has_storage(torch.ones(2).to_sparse())


def test_generators_have_an_identity():
    ids = [_torch.generator_id(g) for g in (torch.default_generator, torch.manual_seed(0), torch.Generator())]
    assert ids[0] == ids[1] != ids[2]


def test_swapping_contents_keeps_the_object_and_its_hooks():
    parameter, data = nn.Parameter(torch.empty(2, device="meta")), torch.ones(2, requires_grad=True)
    parameter.register_hook(lambda gradient: 3 * gradient)
    assert not _torch.can_set_data(parameter, data)
    _torch.swap_contents(parameter, data)
    _torch.reattach_hooks(parameter)
    parameter.sum().backward()
    assert (type(parameter), parameter.grad.tolist()) == (nn.Parameter, [3, 3])


def test_lazy_signs_are_copied():
    target = torch.tensor([1j])
    _torch.copy_lazy_signs(target.conj(), target)
    assert target.item() == -1j


def test_what_is_known_of_ops():
    assert _torch.argument_names(aten.normal_.default) == ("self", "mean", "std", "generator")
    assert _torch.written_arguments(aten.native_batch_norm.default) == {"running_mean", "running_var"}
    assert [_torch.is_composite(op) for op in (aten.linear.default, aten.mm.default)] == [True, False]
    assert _torch.run_composite(aten.linear.default, (torch.ones(1, 2), torch.ones(1, 2)), {}).item() == 2
    assert [_torch.is_autocast(name, "cpu") for name in ("matmul", "normal_", "shape.get")] == [True, False, False]


def test_a_modules_slots():
    assert [list(slots) for slots in _torch.own_slots(nn.BatchNorm1d(2, affine=False))] == [
        ["weight", "bias"],
        ["running_mean", "running_var", "num_batches_tracked"],
    ]


def test_the_parts_of_a_dtensor():
    with as_rank(1, 2):
        mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("internals",))
        tensor = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)], src_data_rank=None)
        local = _torch.local_part(tensor)
        assert (local.tolist(), _torch.local_index(tensor)) == ([3, 4], (slice(3, 5),))
        assert [_torch.is_dtensor(tensor), _torch.is_dtensor(local)] == [True, False]
        assert _torch.inner_tensors(_torch.rewrap(tensor))[0] is local
        _torch.set_local_part(tensor, wider := _torch.with_local_part(tensor, local.double()))
        assert wider.dtype == tensor.to_local().dtype == torch.float64


def test_a_generator_with_another_layout_is_refused(monkeypatch):
    monkeypatch.setattr(mt19937, "STATE_HEAD", np.dtype([("first", "u8"), *_torch.STATE_HEAD.descr]))
    monkeypatch.setattr(mt19937, "has_known_layout", mt19937.has_known_layout.__wrapped__)
    with pytest.raises(MaterializeError, match="cannot follow the random generator"), meta_init():
        pass


@pytest.mark.parametrize("used", [0, 5, 624])
@pytest.mark.parametrize("count", [0, 1, 623, 624, 100_000, 9_000_001])
def test_jumping_equals_drawing(used, count):
    torch.rand(used)
    jumped = mt19937.advanced(torch.get_rng_state(), count)
    torch.empty(count, dtype=torch.int32).random_(7)
    assert torch.equal(jumped, torch.get_rng_state())


@pytest.mark.parametrize("op", [aten.uniform_.default, aten.normal_.default])
@pytest.mark.parametrize("rest", [0, 5])
def test_the_length_of_common_draws_is_known(op, rest):
    """Without this, exact mode is still right, but draws every value that eager draws and then overwrites."""
    assert tracking.block_rates(op, torch.float32, rest) is not None
