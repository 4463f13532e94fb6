"""Keeping `self.log` out of the graph of a whole step.

Lightning's own `log` and `log_dict` return nothing, so a traced call is queued, and made when the step returns. Only
numbers and tensors are queued, and only where no `except` clause waits for the call. Anything else goes to Lightning's
method, where the trace ends.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common.edits import applied
from lightning_forge.compiler import _torch
from lightning_forge.compiler.regions import own_member

_LOG_METHODS = ("log", "log_dict")


class _DeferredLog:
    def __init__(self, function: Callable[..., None], calls: list[Any]) -> None:
        self.function, self.calls = function, calls

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        is_plain = _is_plain(args) and _is_plain(kwargs) and not kwargs.get("enable_graph")
        if torch.compiler.is_dynamo_compiling() and is_plain and not _torch.has_exception_handler():
            # The step may go on to change a tensor in place.
            self.calls.append((self, _detached_copy(args), _detached_copy(kwargs)))
        else:
            self.function(*args, **kwargs)


@contextlib.contextmanager
def logging_deferred(module: nn.Module) -> Iterator[None]:
    """Queue the logging calls that a graph makes inside the block, and make them after it."""
    calls: list[Any] = []
    is_lightnings = not any(name in vars(module) or own_member(type(module), name) for name in _LOG_METHODS)
    stubs = [(vars(module), name, _DeferredLog(getattr(module, name), calls)) for name in _LOG_METHODS]
    with applied(stubs if is_lightnings else []):
        yield
    for stub, args, kwargs in calls:
        stub.function(*args, **kwargs)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | tuple):
        return all([_is_plain(item) for item in (value.values() if isinstance(value, dict) else value)])  # noqa: C419
    return value is None or isinstance(value, Tensor | int | float | str)


def _detached_copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _detached_copy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple([_detached_copy(item) for item in value])
    return value.detach().clone() if isinstance(value, Tensor) else value
