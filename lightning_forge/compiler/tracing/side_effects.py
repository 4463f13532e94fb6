"""Keeping logging and metrics out of a step's graph.

Lightning's own `log` and `log_dict` return nothing, so a traced call is queued, and made when the step returns. The
queue is flushed before anything that could see the difference: a metric, an overridden `log`, or a look at the
Trainer's metrics. Those run eagerly, at a graph break.
"""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.common.edits import Edit, applied
from lightning_forge.common.pytree import tree_map_only
from lightning_forge.compiler import _torch
from lightning_forge.compiler.regions import is_lightning_module, is_metric, own_member

EAGER_CALL = "metrics and custom logging run eagerly"
_LOG_METHODS = ("log", "log_dict")
_METRIC_METHODS = ("forward", "update", "compute", "reset")


class LogQueue:
    """The logging calls that a running method has deferred."""

    def __init__(self) -> None:
        # A linked list with one link for each graph. Dynamo would recompile for each length of a plain list.
        self.last: Any = None
        self.newest_calls: list[Any] = []

    def add(self, stub: "_EagerCall", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _torch.is_first_in_trace():
            self.newest_calls = []
            self.last = (self.last, self.newest_calls)
        self.newest_calls.append((stub, args, kwargs))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def flush(self) -> None:
        """Make the calls, in order."""
        calls: list[Any] = []
        while self.last is not None:
            self.last, later = self.last
            calls[:0] = later
        for stub, args, kwargs in calls:
            stub.function(*args, **kwargs)


class _EagerCall:
    """Calls `function` outside the graph, after everything that was deferred before it."""

    def __init__(self, queue: LogQueue, function: Callable[..., Any]) -> None:
        self.queue, self.function = queue, function

    @torch.compiler.disable(reason=EAGER_CALL)  # type: ignore[untyped-decorator]
    def now(self, *args: Any, **kwargs: Any) -> Any:
        self.queue.flush()
        return self.function(*args, **kwargs)

    @_torch.inline_only
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.now(*args, **kwargs)


class _DeferredCall(_EagerCall):
    """Queues the call. Its tensors are copied, because the method may go on to change them in place."""

    @_torch.inline_only
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() or kwargs.get("enable_graph"):
            return self.now(*args, **kwargs)
        return self.queue.add(self, tuple([_detached_copy(value) for value in args]), _detached_copy(kwargs))


class _FlushingConnector:
    """Takes the place of the object behind `trainer.callback_metrics`, `logged_metrics` and `progress_bar_metrics`."""

    def __init__(self, queue: LogQueue, connector: Any) -> None:
        vars(self).update(_read=_EagerCall(queue, lambda name: getattr(connector, name)), _connector=connector)

    @_torch.inline_only
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._connector, name, value)


class SideEffects:
    """The stubs that take the place of logging and metric methods while a method of `module` runs."""

    def __init__(self, module: nn.Module) -> None:
        self._loggers = [submodule for submodule in module.modules() if is_lightning_module(submodule)]
        self._metrics = [child for child in module.modules() if is_metric(child) and child is not module]
        # Stubs are set on the module, so threads that share it take turns.
        self._lock = threading.RLock() if self._loggers or self._metrics else contextlib.nullcontext()

    @contextlib.contextmanager
    def stubbed(self, log: Callable[..., None] | None = None) -> Iterator[LogQueue]:
        """Set the stubs for the block, and flush the queue after it. `log` takes the place of Lightning's logging."""
        queue = LogQueue()
        try:
            with self._lock, applied(self._stubs(queue, log)):
                yield queue
        finally:
            queue.flush()

    def _stubs(self, queue: LogQueue, log: Callable[..., None] | None) -> Iterator[Edit]:
        for module in self._loggers:
            stub = _DeferredCall if all(_is_lightnings_own(module, name) for name in _LOG_METHODS) else _EagerCall
            for name in _LOG_METHODS:
                yield vars(module), name, stub(queue, log or getattr(module, name))
            # Lightning has no hook for a read of its metrics.
            attributes = getattr(vars(module).get("_trainer"), "__dict__", {})
            if "_logger_connector" in attributes:
                yield attributes, "_logger_connector", _FlushingConnector(queue, attributes["_logger_connector"])
        for metric in self._metrics:
            for name in _METRIC_METHODS:
                yield vars(metric), name, _as_method(_EagerCall(queue, getattr(metric, name)), metric, name)


def _is_lightnings_own(module: nn.Module, name: str) -> bool:
    return own_member(type(module), name) is None and isinstance(vars(module).get(name), _DeferredCall | None)


def _as_method(stub: _EagerCall, metric: nn.Module, name: str) -> Callable[..., Any]:
    """Dynamo recompiles when a `forward` is another object, but not when it is a method with the same code."""

    @_torch.inline_only
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self is metric:
            return stub(*args, **kwargs)
        return getattr(type(self), name)(self, *args, **kwargs)  # a copy that the step has made

    return types.MethodType(method, metric)


def _detached_copy(tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return tree.detach().clone()
    return tree_map_only(torch.Tensor, _detached_copy, tree) if isinstance(tree, dict) else tree
