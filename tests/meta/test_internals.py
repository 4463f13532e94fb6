"""Each private API of torch that recording relies on still does what it is used for."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_forge.meta import internals, mersenne, streams
from tests.meta.test_sharding import as_rank

aten = torch.ops.aten


class Seen(internals.DispatchMode):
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
        with internals.plain_torch():
            product = weight @ torch.ones(2, 2)
    torch.zeros(1)
    assert mode.ops == [aten.zeros.default]
    assert (product.dtype, product.is_cpu, product.requires_grad) == (torch.float32, True, False)


def test_fake_mode_is_noticed():
    with FakeTensorMode():
        assert internals.is_tracing_with_fakes()
    assert not internals.is_tracing_with_fakes()


def test_meta_storages_have_an_identity_a_count_and_attributes():
    tensor, other = torch.empty(4, device="meta"), torch.empty(4, device="meta")
    view = tensor[1:]
    tensor.untyped_storage().note = 1
    first, second, third = (internals.storage_id(t.untyped_storage()) for t in (tensor, view, other))
    assert first == second != third
    assert [internals.tensors_on(t.untyped_storage()) for t in (tensor, other)] == [2, 1]
    assert view.untyped_storage().note == 1
    assert internals.view_base(view) is tensor
    assert internals.has_storage(tensor)
    assert not internals.has_storage(torch.ones(2).to_sparse())


def test_generators_have_an_identity():
    ids = [internals.generator_id(g) for g in (torch.default_generator, torch.manual_seed(0), torch.Generator())]
    assert ids[0] == ids[1] != ids[2]


def test_swapping_contents_keeps_the_object_and_its_hooks():
    parameter, data = nn.Parameter(torch.empty(2, device="meta")), torch.ones(2, requires_grad=True)
    parameter.register_hook(lambda gradient: 3 * gradient)
    assert not internals.can_set_data(parameter, data)
    internals.swap_contents(parameter, data)
    internals.reattach_hooks(parameter)
    parameter.sum().backward()
    assert (type(parameter), parameter.grad.tolist()) == (nn.Parameter, [3, 3])


def test_lazy_signs_are_copied():
    target = torch.tensor([1j])
    internals.copy_lazy_signs(target.conj(), target)
    assert target.item() == -1j


def test_what_is_known_of_ops():
    assert internals.argument_names(aten.normal_.default) == ("self", "mean", "std", "generator")
    assert internals.written_arguments(aten.native_batch_norm.default) == {"running_mean", "running_var"}
    assert [internals.is_composite(op) for op in (aten.linear.default, aten.mm.default)] == [True, False]
    assert internals.run_composite(aten.linear.default, (torch.ones(1, 2), torch.ones(1, 2)), {}).item() == 2
    assert [internals.is_autocast(name, "cpu") for name in ("matmul", "normal_", "shape.get")] == [True, False, False]


def test_a_modules_slots():
    assert [list(slots) for slots in internals.own_slots(nn.BatchNorm1d(2, affine=False))] == [
        ["weight", "bias"],
        ["running_mean", "running_var", "num_batches_tracked"],
    ]


def test_the_parts_of_a_dtensor():
    with as_rank(1, 2):
        mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("internals",))
        tensor = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)], src_data_rank=None)
        local = internals.local_part(tensor)
        assert (local.tolist(), internals.local_index(tensor)) == ([3, 4], (slice(3, 5),))
        assert [internals.is_dtensor(tensor), internals.is_dtensor(local)] == [True, False]
        assert internals.inner_tensors(internals.rewrap(tensor))[0] is local
        internals.set_local_part(tensor, wider := internals.with_local_part(tensor, local.double()))
        assert wider.dtype == tensor.to_local().dtype == torch.float64


@pytest.mark.parametrize("used", [0, 5, 624])
@pytest.mark.parametrize("count", [0, 1, 623, 624, 100_000, 9_000_001])
def test_jumping_equals_drawing(used, count):
    torch.rand(used)
    jumped = mersenne.advanced(torch.get_rng_state(), count)
    torch.empty(count, dtype=torch.int32).random_(7)
    assert torch.equal(jumped, torch.get_rng_state())


@pytest.mark.parametrize("op", [aten.uniform_.default, aten.normal_.default])
@pytest.mark.parametrize("rest", [0, 5])
def test_the_length_of_common_draws_is_known(op, rest):
    """Without this, exact mode is still right, but draws every value that eager draws and then overwrites."""
    assert streams.block_rates(op, torch.float32, rest) is not None
