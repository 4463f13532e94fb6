import math
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_forge import materialize, meta_init
from lightning_forge.meta.replay import sliced
from lightning_forge.meta.rng import tiles
from lightning_forge.meta.rng.tiles import Tile
from tests.meta import idioms
from tests.meta.oracle import Holder, assert_same, deferred, eager

DRAWS = {
    "normal": lambda t: t.normal_(1.5, 0.02),
    "uniform": lambda t: t.uniform_(-3, 1),
    "kaiming": nn.init.kaiming_uniform_,
    "truncated": lambda t: nn.init.trunc_normal_(t, 0.1, 0.5, -0.3, 1.0),
    "truncated far out": lambda t: nn.init.trunc_normal_(t, std=0.02),
    "truncated tail": lambda t: nn.init.trunc_normal_(t, a=1.5, b=3),
    "exponential": lambda t: t.exponential_(),
    "by inversion": lambda t: t.uniform_(-0.9, 0.9).erfinv_(),
}


def fast(build, value=0, **options):
    return materialize(deferred(build, value), init="fast", **options)


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_large_draw_is_shared_among_the_threads(threads, dtype, monkeypatch):
    workers, draw = set(), Tile.draw
    monkeypatch.setattr(Tile, "draw", lambda tile: (workers.add(threading.get_ident()), draw(tile)))
    threads(2)
    materialize(meta_init()(nn.Linear)(1024, 1024), init="fast", dtype=dtype)
    assert len(workers) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", DRAWS)
def test_the_distribution_is_eagers(name, dtype):
    def build():
        return Holder(value=DRAWS[name](torch.empty(101, 1501, dtype=dtype)))

    ours, theirs = (model.value.flatten().sort().values for model in (fast(build), eager(build)))
    assert not torch.equal(ours, theirs)
    # The Kolmogorov-Smirnov distance, at a significance of 1 in 10,000.
    distance = (torch.searchsorted(theirs, ours) - torch.arange(len(ours))).abs().max() / len(ours)
    assert distance < 2.23 * math.sqrt(2 / len(ours))


@pytest.mark.heavy
def test_the_normal_distribution_has_its_shape_and_its_tails():
    values = fast(lambda: Holder(value=torch.randn(1 << 22))).value
    # Pairs, taken in and out of step, fill a 64 x 64 grid of equally likely cells evenly.
    cells = (torch.special.ndtr(values.double()) * 64).long()
    for pairs in (cells.view(-1, 2), cells[1:-1].view(-1, 2)):
        counts = torch.bincount(pairs[:, 0] * 64 + pairs[:, 1]).double()
        assert abs(counts.var() / counts.mean() - 1) < 4.5 * math.sqrt(2 / 4095)
    for bound in (3, 4):
        expected = len(values) * math.erfc(bound / math.sqrt(2)) / 2
        for count in ((values > bound).sum(), (values < -bound).sum()):
            assert abs(count - expected) < 4.5 * math.sqrt(expected)


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.heavy
def test_chunks_tensors_and_seeds_are_uncorrelated(draw):
    def build():
        return Holder(a=draw(256, 4096), b=draw(256, 4096))

    model = fast(build, 2)
    a = model.a - model.a.mean()
    bound = 5 / math.sqrt(a.numel())
    others = [model.b, fast(build, 1).a, *(a.flatten().roll(1 << power) for power in range(19))]
    for other in others:
        assert correlation(a, other) < bound
        assert correlation(a.square(), (other - other.mean()).square()) < bound
    for chunks in (a.view(-1, 1024), a.T[::4], a.view(-1, 1 << 16)):
        between = torch.corrcoef(chunks).fill_diagonal_(0)
        assert between.abs().max() < 6 / math.sqrt(chunks.shape[1])


@pytest.mark.heavy
def test_a_thousand_tensors_of_one_shape_all_differ():
    values = fast(lambda: Holder(values=[torch.rand(4) for _ in range(1000)])).values
    assert len(torch.stack(values).unique(dim=0)) == 1000


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.heavy
def test_the_thread_count_does_not_matter(threads, dtype):
    def build():
        values = [draw(torch.empty(531, 1051)) for draw in DRAWS.values()]
        return nn.ParameterList(
            [*values, values[0] / values[0].norm(), torch.randn(300_001), torch.rand(7, 50, 30, 31)]
        )

    threads(1)
    expected = fast(build, dtype=dtype)
    for count in (2, 3):
        threads(count)
        assert_same(fast(build, dtype=dtype), expected)
        assert torch.get_num_threads() == count


def test_the_memory_can_be_freed_in_place_as_sharding_libraries_do():
    assert all(weight.untyped_storage().resizable() for weight in fast(idioms.stock_layers).parameters())


def test_a_lower_precision_is_the_same_model_rounded():
    assert_same(fast(idioms.stock_layers, dtype=torch.bfloat16), fast(idioms.stock_layers).to(torch.bfloat16))


def test_structure_survives():
    assert fast(idioms.stock_layers)[4].weight[3].count_nonzero() == 0
    orthogonal = fast(idioms.every_initializer)[4]
    torch.testing.assert_close(orthogonal @ orthogonal.T, torch.eye(6))
    student, teacher = fast(idioms.copies_a_sibling)
    assert torch.equal(student.weight, 2 * teacher.weight)
    first, second, third = fast(idioms.reseeds)
    assert torch.equal(second.weight, third.weight)
    assert not torch.equal(first.weight, second.weight)


def test_a_value_that_the_constructor_saw_is_kept():
    def build():
        weight = torch.randn(80, 80)
        return Holder(weight=weight, largest=weight.max().item())

    model = fast(build)
    assert model.weight.max() == model.largest
    assert fast(idioms.rejection_sampling).weight.abs().max() <= 1


@pytest.mark.parametrize("init", ["exact", "fast"])
def test_a_slice_of_a_tensor_too_large_for_memory(init):
    def build(rows):
        return lambda: Holder(part=torch.empty(1 << 20, 1 << 20).uniform_().normal_()[rows, -2000:].clone())

    both = materialize(deferred(build(slice(-2, None))), init=init).part
    assert torch.equal(both[1:], materialize(deferred(build(slice(-1, None))), init=init).part)
    assert 0.9 < both.std() < 1.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(shape=st.lists(st.integers(1, 9), min_size=1, max_size=3), data=st.data())
@pytest.mark.heavy
def test_any_part_equals_that_part_of_the_whole(device, shape, data):
    bounds = (sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))) for size in shape)
    index = tuple(slice(*pair) for pair in bounds)

    def build():
        whole = torch.randn(shape)
        return nn.ParameterList([whole, whole[index].clone()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiles._LIMITS, device, (4, 12))
        patch.setattr(sliced, "_SMALL", 0)
        whole, part = fast(build, device=device)
    assert torch.equal(part, whole[index])
    assert len(whole.unique()) == whole.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("recorded_on", ["cpu", "cuda"])
def test_a_model_for_the_gpu_is_drawn_there(recorded_on, monkeypatch):
    def build():
        model = Holder(**{name: nn.Parameter(draw(torch.empty(90, 70))) for name, draw in DRAWS.items()})
        model.small, model.initial = nn.Parameter(torch.randn(3)), model.normal.detach().clone()
        return model

    devices, draw = set(), Tile.draw
    monkeypatch.setattr(Tile, "draw", lambda tile: (devices.add(tile.device.type), draw(tile)))
    with torch.device(recorded_on):
        model = deferred(build)
    materialize(model, init="fast", device="cuda")
    assert devices == {"cuda"}
    assert torch.equal(model.initial.cpu(), model.normal.cpu())  # a copy that stays behind has the same values
    for name, expected in eager(build).named_parameters():
        ours = getattr(model, name).cpu()
        assert name == "small" or abs(ours.mean() - expected.mean()) < 0.1 * expected.std(), name
