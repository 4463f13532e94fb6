"""What Python reads from a tensor during a TorchScript trace is refused, or checked by the file."""

import math

import pytest
import torch

from lightning_forge import ExportError, export_model
from tests.exporter.models import assert_matches, module_of, rows


@pytest.mark.parametrize(
    "read",
    [
        lambda x: 99 in x,
        lambda x: torch.equal(x, x * 0),
        lambda x: x.allclose(x * 0),
        lambda x: torch.is_nonzero(x.sum() > 1e9),
        lambda x: math.isnan(x.sum()),
        lambda x: 7 in torch.arange(x.shape[0]) * 0,
    ],
)
def test_a_read_of_values_is_refused_with_its_line(read):
    with pytest.raises(ExportError, match=r"test_watcher.py:\d+.*depends on a tensor's values"):
        export_model(module_of(lambda self, x: x + 1 if read(x) else x), "m.pt", rows())


@pytest.mark.parametrize("read", [lambda x: math.ceil(x.shape[0] / 100), lambda x: torch.numel(x) // 600 + 1])
def test_a_number_from_a_dynamic_size_is_refused(read):
    with pytest.raises(ExportError, match=r"constant at .*test_watcher.py"):
        export_model(module_of(lambda self, x: x * read(x)), "m.pt", rows())


def test_a_number_that_no_check_changes_is_still_checked():
    model = module_of(lambda self, x: x * int(x.shape[0] / 100 + 1) / math.sqrt(x.shape[1]))
    export_model(model, "m.pt", rows())
    assert_matches("m.pt", model, rows(99))
    with pytest.raises(torch.jit.Error, match=r"a number at test_watcher.py:\d+ is 1"):
        torch.jit.load("m.pt")(rows(100))


def test_sizes_that_stay_tensors_are_not_constants():
    def forward(self, x):
        first = x[: len(x) // 2 + 1].reshape(-1, x.shape[1])
        return first + torch.arange(first.shape[0])[:, None] + torch.zeros(first.size(0), 1) + x.numel()

    export_model(model := module_of(forward), "m.pt", rows())
    assert_matches("m.pt", model, rows(9))


def test_a_python_float_does_not_widen_an_integer():
    model = module_of(lambda self, x: (x / ((x > 0).sum(1, keepdim=True) + 1e-9), 0.5 * (x > 0), x.sum() * 0.5))
    export_model(model, "m.pt", rows().abs())
    assert_matches("m.pt", model, rows(3).abs())


def test_a_size_in_a_message_constrains_nothing():
    def forward(self, x):
        torch._assert(x.ndim == 2, f"expected a matrix, not {x.shape}")
        return x * 2

    export_model(model := module_of(forward), "m.pt", rows())
    assert_matches("m.pt", model, rows(50))
