"""An assertion on values is left out of a file only if the model would not survive it."""

import contextlib

import pytest
import torch

from lightning_forge import ExportError, export_model
from tests.exporter.models import assert_matches, module_of, rows
from tests.exporter.tracing.layers import asserted


def checked(x):
    if x.abs().max() > 1e9:
        raise OverflowError
    return x


def catches_a_raise(self, x):
    try:
        return checked(x) * 2
    except OverflowError:
        return x * 0


def suppresses_an_assert(self, x):
    with contextlib.suppress(AssertionError):
        return asserted(x) * 2
    return x * 0


def catches_an_assert(self, x):
    try:
        return asserted(x) * 2
    except AssertionError:
        return x * 0


@contextlib.contextmanager
def forgiving(kind):
    with contextlib.suppress(kind):
        yield


def forgives_a_raise(self, x):
    with forgiving(OverflowError):
        return checked(x) * 2
    return x * 0


def forgives_an_assert(self, x):
    with forgiving(AssertionError):
        return asserted(x) * 2
    return x * 0


def raises_again(self, x):
    try:
        with torch.no_grad():
            return checked(x) * 2
    except OverflowError as error:
        raise ValueError("too large") from error


@pytest.mark.parametrize(
    ("forward", "path"),
    [
        (catches_a_raise, "m.pt"),
        (catches_a_raise, "m.pt2"),
        (suppresses_an_assert, "m.pt"),
        (catches_an_assert, "m.onnx"),
        (forgives_a_raise, "m.onnx"),
        (forgives_an_assert, "m.pt"),
    ],
)
def test_a_caught_error_is_a_branch(forward, path):
    with pytest.raises(ExportError, match=r"(test_assertions|layers).py:\d+.*depends on a tensor's values"):
        export_model(module_of(forward), path, rows())


@pytest.mark.parametrize("path", ["m.pt", "m.pt2"])
def test_an_error_that_ends_the_call_is_an_assertion(path):
    model = module_of(raises_again)
    try:  # the caller's own handlers do not count
        report = export_model(model, path, rows())
    except ExportError as error:
        pytest.fail(str(error))
    assert "assertions on values at test_assertions.py" in str(report)
    assert_matches(path, model, rows(3))
