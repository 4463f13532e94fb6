"""Files that are right on ordinary inputs and wrong on edge values are caught."""

import pytest
import torch
from torch import nn

from lightning_forge import ExportError, ForgeWarning, export_model, verify_export
from tests.exporter.models import module_of, rows

ids, mask = torch.arange(24).view(4, 6) % 6, torch.ones(4, 6)


def masked_mean(epsilon):
    return lambda self, x, mask: (x * mask).sum(1) / (mask.sum(1) + epsilon)


def scatter(reduce):
    return lambda self, x, index: (x * 0).scatter_reduce(1, index, x, reduce, include_self=False)


# The case that must find it, the model, a near miss as an exporter might write it, and the other inputs.
NEAR_MISSES = [
    (
        "a row of zeros",
        lambda self, x: x / (x.norm(dim=1, keepdim=True) + 1e-8),
        lambda self, x: x / x.norm(dim=1, keepdim=True),
        (),
    ),
    ("a fully padded row", masked_mean(1e-9), masked_mean(0), (mask,)),
    ("large values", lambda self, x: nn.functional.logsigmoid(x), lambda self, x: x.sigmoid().log(), ()),
    (
        "tiny values",
        lambda self, x: nn.functional.normalize(x, eps=1e-12),
        lambda self, x: nn.functional.normalize(x, eps=1e-4),
        (),
    ),
    ("duplicate indices", scatter("mean"), scatter("sum"), (ids,)),
    (
        "large integers",
        lambda self, x, t: torch.div(t, 1000, rounding_mode="trunc") % 60,
        lambda self, x, t: (t / 1000).long() % 60,
        (torch.arange(24).view(4, 6) * 500,),
    ),
]


@pytest.mark.parametrize(("label", "right", "wrong", "more"), NEAR_MISSES, ids=[case[0] for case in NEAR_MISSES])
def test_a_near_miss_is_caught_by_its_edge_case_alone(label, right, wrong, more):
    example = (rows(), *more)
    torch.jit.save(torch.jit.trace(module_of(wrong), example), "wrong.pt")
    report = verify_export(module_of(right), "wrong.pt", example)
    assert [failure.partition(",")[0] for failure in report.failures] == [f"On {label}"]
    assert label in export_model(module_of(right), "right.pt", example).checks


def test_a_wrong_edge_case_keeps_the_file_from_being_published():
    model = nn.Sequential(nn.LogSigmoid())
    with pytest.raises(ExportError, match=r"(?s)On large values.*LogSigmoid"):
        export_model(model, "m.pt2", rows(), swaps={nn.LogSigmoid: lambda _: module_of(NEAR_MISSES[2][2])})


def test_where_the_model_itself_is_undefined_the_file_may_give_anything():
    torch.jit.save(torch.jit.trace(module_of(NEAR_MISSES[0][1]), rows()), "m.pt")
    report = verify_export(module_of(lambda self, x: x / x.norm(dim=1, keepdim=True)), "m.pt", rows())
    assert not any("zeros" in failure for failure in report.failures)
    assert "a row of zeros" in report.checks


def test_another_finite_value_on_a_fully_padded_row_is_a_warning():
    def attends(fill):
        return module_of(lambda self, x, mask: ((x + (1 - mask) * fill).softmax(1) * x).sum(1))

    torch.jit.save(torch.jit.trace(attends(-1e5), (rows(), mask)), "m.pt")
    with pytest.warns(ForgeWarning, match="On a fully padded row"):
        assert verify_export(attends(-1e30), "m.pt", (rows(), mask)).passed


@pytest.mark.parametrize("forward", [lambda self, t: (t * 0.37).sin(), lambda self, t: t + sum(range(t.max()))])
def test_large_integers_are_not_tried_where_they_would_be_rounded_or_size_a_loop(forward):
    torch.jit.save(torch.jit.trace(nn.Identity(), ids), "m.pt")
    model = module_of(lambda self, t: t + 0 * forward(self, t).long())
    report = verify_export(model, "m.pt", ids)
    assert (report.passed, "duplicate indices" in report.checks, "large integers" in report.checks) == (
        True,
        True,
        False,
    )


def test_another_choice_among_the_equal_values_of_an_edge_case_is_a_warning():
    first = module_of(lambda self, x: x.topk(2).indices)
    last = module_of(lambda self, x: 5 - x.flip(1).sort(dim=1, descending=True, stable=True).indices[:, :2])
    torch.jit.save(torch.jit.trace(last, rows()), "m.pt")
    with pytest.warns(ForgeWarning, match="On a row of zeros.*ranks equal values"):
        assert verify_export(first, "m.pt", rows()).passed
