"""`dynamic="auto"` on axes that have one size in every example."""

import pytest
import torch
from torch import nn

from lightning_forge import export_model
from tests.exporter.models import assert_matches, every_format, module_of


@every_format
@pytest.mark.heavy
def test_a_length_that_the_model_accepts_is_dynamic_with_its_mask(path):
    def forward(self, ids, mask):
        return (self.net(ids) * mask[..., None]).cumsum(1)

    model = module_of(forward, net=nn.Embedding(20, 8))
    report = export_model(model, path, (torch.randint(20, (3, 8)), torch.ones(3, 8)))
    assert report.axes == {"ids": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "length"}}
    assert "accepts other lengths" in str(report)
    assert_matches(path, model, torch.randint(20, (2, 31)), torch.ones(2, 31))


def test_a_length_as_large_as_the_width_is_told_from_it():
    report = export_model(nn.Linear(6, 3), "m.pt2", torch.randn(2, 6, 6))
    assert report.axes == {"input": {0: "batch", 1: "length"}}


@every_format
@pytest.mark.heavy
def test_a_length_that_a_trace_cannot_keep_dynamic_is_fixed_and_listed(path):
    model = module_of(lambda self, x: torch.stack([self.net(step) * n for n, step in enumerate(x.unbind(1))], 1))
    report = export_model(model, path, torch.randn(3, 5, 6))
    assert report.axes == {"x": {0: "batch"}}
    assert "although the model accepts others: axis 1 of `x`" in str(report)
    assert_matches(path, model, torch.randn(2, 5, 6))


def test_the_size_of_an_image_stays_fixed_and_is_listed():
    report = export_model(nn.Conv2d(3, 2, 3), "m.pt", torch.randn(2, 3, 8, 8))
    assert report.axes == {"input": {0: "batch"}}
    assert "accepts others: axis 2 of `input`, axis 3 of `input`" in str(report)


@pytest.mark.heavy
def test_the_number_of_model_runs_grows_far_slower_than_the_number_of_inputs():
    def runs(count):
        calls = []

        def forward(self, features):
            calls.append(None)
            return torch.stack([feature.sum(1) for feature in features.values()], 1)

        def example(extra):
            return {"features": {f"x{n}": torch.randn(3, extra + n) for n in range(count)}}

        model = module_of(forward)
        report = export_model(model, "m.pt", example(2), check_inputs=[example(5)])
        assert all(len(axes) == 2 for axes in report.axes.values())
        return len(calls)

    assert runs(32) < 1.5 * runs(8)
