"""Each rank of a fake group is played in turn. One test uses real gloo processes."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_forge import MaterializeError, materialize, meta_init
from lightning_forge.common.checkpoints import WeightSource
from lightning_forge.meta.graph import NodeOutput
from lightning_forge.meta.plain_meta import record_resets
from lightning_forge.meta.recording import torch_special_cases
from lightning_forge.meta.recording.storage import deferred_storage
from tests.meta.oracle import deferred, eager
from tests.meta.test_materialization import on_meta


def network():
    blocks = [nn.Sequential(nn.Linear(90, 132), nn.ReLU(), nn.Linear(132, 90), nn.LayerNorm(90)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(101, 90, padding_idx=50), *blocks, nn.Linear(90, 2))
    nn.init.trunc_normal_(model[1][0].weight)
    model[2][2].weight.data.normal_().mul_(0.1)
    return model


def shard(model, layout, size):
    # DTensor caches by mesh, and would take one rank's for another's if they had the same names.
    data, inner = (f"{name} of rank {dist.get_rank()} in {size}" for name in ("data", "inner"))
    if layout == "fsdp":
        mesh = dist.init_device_mesh("cpu", (size,), mesh_dim_names=(data,))
    else:
        mesh = dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=(data, inner))
    if layout == "tensor":
        for block in model[1:3]:
            parallelize_module(block, mesh[inner], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh[data]
    for unit in (model[1], model[2], model):
        fully_shard(unit, mesh=mesh)
    return model


@contextlib.contextmanager
def as_rank(rank, size):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def assert_shards_of(model, whole):
    for (name, ours), full in zip(model.named_parameters(), whole.parameters(), strict=True):
        assert type(ours) is DTensor
        expected = distribute_tensor(full.detach(), ours.device_mesh, ours.placements, src_data_rank=None)
        assert (ours.device, ours.dtype, ours.requires_grad) == (full.device, full.dtype, True)
        assert torch.equal(ours.to_local(), expected.to_local()), name


LAYOUTS = [("fsdp", 1), ("fsdp", 3), ("replicas", 4), ("tensor", 4)]


@pytest.mark.parametrize("source", ["exact", "fast", "weights", "bfloat16"])
@pytest.mark.parametrize(("layout", "size"), LAYOUTS)
@pytest.mark.heavy
def test_each_rank_has_its_part_of_the_unsharded_model(layout, size, source):
    torch.save(eager(network, 1).state_dict(), "weights.pt")
    options = {"weights": {"weights": "weights.pt"}, "bfloat16": {"dtype": source}}.get(source, {"init": source})
    whole = eager(network) if source == "exact" else materialize(deferred(network), **options)
    for rank in range(size):
        with as_rank(rank, size):
            model = deferred(network)
            with meta_init():
                shard(model, layout, size)
            assert all(parameter.is_meta for parameter in model.parameters())
            assert_shards_of(materialize(model, **options), whole)


@pytest.mark.parametrize(("layout", "size"), LAYOUTS[1:])
def test_a_rank_reads_only_its_slices(layout, size, monkeypatch):
    read, sizes = WeightSource.read, {}

    def counted(self, key, index=None, out=None):
        result = read(self, key, index, out)
        sizes[key] = sizes.get(key, 0) + result.numel()
        return result

    monkeypatch.setattr(WeightSource, "read", counted)
    torch.save(network().state_dict(), "weights.pt")
    with as_rank(1, size):
        model = materialize(deferred(lambda: shard(network(), layout, size)), weights="weights.pt")
        large = {name: value.to_local().numel() for name, value in model.named_parameters() if value.numel() > 5000}
    assert {name: sizes[name] for name in large} == large


@pytest.mark.parametrize("init", ["exact", "fast"])
@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_rank_allocates_only_its_shards(layout, init, dtype, monkeypatch):
    def build():
        blocks = [nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)) for _ in range(2)]
        return shard(nn.Sequential(nn.Embedding(256, 256), *blocks), layout, 8)

    sizes, allocate = [], NodeOutput.allocate
    monkeypatch.setattr(NodeOutput, "allocate", lambda output: sizes.append(output.nbytes) or allocate(output))
    with as_rank(5, 8):
        model = materialize(deferred(build), init=init, dtype=dtype)
    assert sorted(sizes)[-5:] == sorted(parameter.to_local().nbytes for parameter in model.parameters())[-5:]


def test_sharding_after_the_context_says_where_to_do_it():
    with as_rank(0, 2), pytest.raises(MaterializeError, match="shard it before that, do so inside `meta_init"):
        shard(deferred(network), "fsdp", 2)


@pytest.mark.parametrize("early", [True, False])
def test_a_plain_meta_model_gives_each_rank_another_shard(early):
    def build():
        return nn.Sequential(*(nn.Linear(70, 70) for _ in range(3)))

    whole = eager(build)
    for rank in range(2):
        with as_rank(rank, 2):
            model = on_meta(build)
            torch.manual_seed(0)
            if early:
                record_resets(model)
            with meta_init() if early else contextlib.nullcontext():
                shard(model, "fsdp", 2)
            assert_shards_of(materialize(model), whole)


def test_on_tensor_can_shard():
    with as_rank(1, 2):
        mesh = dist.init_device_mesh("cpu", (2,))
        model = deferred(network)
        materialize(model, on_tensor=lambda _, t: distribute_tensor(t.detach(), mesh, [Shard(0)], src_data_rank=None))
        assert_shards_of(model, eager(network))


def train_on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    tokens = torch.arange(45, 55)
    # With different seeds, tensor parallelism takes the weights from its first rank, as in eager.
    for layout, value, dtype in (("fsdp", 0, torch.float64), ("tensor", 0, None), ("tensor", rank, None)):

        def build(layout=layout):
            return shard(network(), layout, 2)

        models = eager(build, value).to(dtype), materialize(deferred(build, value), dtype=dtype)
        for model in models:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
            model(tokens).square().sum().backward()
            optimizer.step()
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            assert torch.equal(ours.to_local(), theirs.to_local())
    dist.destroy_process_group()


@pytest.mark.distributed
def test_two_real_ranks_train_as_eager_ones_do(tmp_path):
    torch.multiprocessing.spawn(train_on_rank, (tmp_path,), nprocs=2)


@pytest.mark.gpu
def test_fast_mode_on_gpus_gives_one_model_for_any_world_size():
    def build(rank, size):
        return lambda: nn.ParameterList(weight.detach().chunk(size)[rank].clone() for weight in network().parameters())

    whole = materialize(deferred(build(0, 1)), init="fast", device="cuda")
    ranks = [materialize(deferred(build(rank, 2)), init="fast", device="cuda") for rank in range(2)]
    for full, *shards in zip(whole, *ranks, strict=True):
        assert torch.equal(torch.cat(shards), full)


def test_ranks_that_differ_in_a_keyword_argument_do_not_count_as_equal():
    def fingerprint(alpha):
        with meta_init():
            value = torch.add(torch.ones(3), torch.ones(3), alpha=alpha)
        with torch._C.DisableTorchFunction():
            return torch_special_cases._fingerprint([deferred_storage(value).version])

    assert fingerprint(2) == fingerprint(2) != fingerprint(3)
