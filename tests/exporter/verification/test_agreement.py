"""The default limits on a quantized file."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_forge import TensorSpec
from lightning_forge.exporter.verification import agreement


def misses(want, got):
    spec = TensorSpec("y", "float32", ("batch", *want.shape[1:]))
    return " ".join(agreement.misses(agreement.agreement([{"y": want}], [{"y": got}], [spec])))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-3, 4), st.sampled_from([0, 300, -2e4])), min_size=2, max_size=5), st.data())
def test_each_quantity_is_held_on_its_own_scale(columns, data):
    random = torch.Generator().manual_seed(0)
    scales, offsets = torch.tensor([(10.0**power, offset * 10.0**power) for power, offset in columns]).double().T
    want = torch.randn(400, len(columns), generator=random).double() * scales + offsets
    noise = torch.randn(400, len(columns), generator=random) * scales
    noise *= torch.arange(len(columns)) == data.draw(st.integers(0, len(columns) - 1))
    assert "is off by" in misses(want, want + 0.2 * noise)
    assert "is off by" not in misses(want, want + 0.1 * noise)


def test_scores_count_beside_boxes():
    want = torch.rand(16, 20, 5) * torch.tensor([640, 640, 640, 640, 1])
    assert "is off by" in misses(want, want * torch.tensor([1, 1, 1, 1, 0]))
    assert not misses(want, want * 1.0001)


def test_changed_classes_are_bounded_where_the_error_is_small():
    want = torch.randn(2000, 10)
    assert "of its decisions" in (said := misses(want, want + 0.1 * torch.randn_like(want)))
    assert "is off by" not in said
    assert not misses(want, want + 0.01 * torch.randn_like(want))


@pytest.mark.parametrize(("changed", "passes"), [(2, True), (3, False)])
def test_two_in_a_hundred_integers_may_differ(changed, passes):
    want = torch.arange(100)
    assert (not misses(want, want + (want < changed))) == passes


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
def test_a_masks_fill_hides_no_error(fill):
    want = torch.randn(200, 6).masked_fill(torch.rand(200, 6) < 0.3, fill)
    assert "is off by" in misses(want, want + torch.randn_like(want))
    assert not misses(want, want + 1e-3)


@pytest.mark.parametrize("count", [1, agreement.FEWEST_VALUES - 1, agreement.FEWEST_VALUES])
def test_few_rows_are_compared_too(count):
    want = torch.randn(count, 200)
    assert misses(want, torch.zeros_like(want))
    assert misses(want, want * torch.nan)
    assert not misses(want, want + 1e-4)
