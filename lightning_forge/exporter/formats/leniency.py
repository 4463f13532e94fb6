"""Letting a tracer follow ordinary Python that it would otherwise turn into a constant."""

import builtins
import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor

from lightning_forge.exporter import diagnosis


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    """Make `len(x)` in model code mean `x.shape[0]`. Python's own `len` can return nothing but an int."""
    stock = builtins.len

    def length(value: Any, /) -> Any:
        is_traced = (
            isinstance(value, Tensor) and value.ndim and diagnosis.is_model_code(sys._getframe(1).f_code.co_filename)
        )
        return value.shape[0] if is_traced else stock(value)

    with mock.patch.object(builtins, "len", length):
        yield
