"""Keeping a step's bookkeeping out of its graph.

While a compiled method runs, stubs take the place of `self.log`, of torchmetrics' methods and of lists that the
method only appends to. Traced, a stub notes its call in a queue, which is replayed in order when the method returns.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.common.edits import ABSENT, Edit, applied, apply
from lightning_forge.common.pytree import tree_leaves, tree_map, tree_map_only
from lightning_forge.compiler import internals
from lightning_forge.compiler.kinds import is_lightning_module, is_metric
from lightning_forge.compiler.pending import Pending, replace_everywhere

_METRIC_METHODS = ("forward", "update", "compute", "reset")
_METRIC_STATE = ("_update_count", "_forward_cache", "_computed")


class Queue:
    """The calls that a running method has put off."""

    def __init__(self, copy: Callable[[Any], Any]) -> None:
        # A linked list, because Dynamo would recompile for each length of a real one.
        self.last: Any = None
        self.hidden: list[Edit] = []
        self.answers: list[tuple[weakref.ref[Pending], Any]] = []
        self._copy = copy

    def add(self, stub: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Pending | None = None) -> None:
        self.last = (self.last, stub, args, kwargs, result)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def flush(self) -> None:
        """Give metrics their state back, and make the calls."""
        self.unhide()
        calls = []
        while self.last is not None:
            self.last, *call = self.last
            calls.append(call)
        for stub, args, kwargs, result in reversed(calls):
            args, kwargs = self.settle((args, kwargs))
            value = stub.function(*args, **kwargs)
            if result is not None:
                self.answers.append((weakref.ref(result), value))

    def unhide(self) -> None:
        """Give metrics their state back."""
        hidden, self.hidden = self.hidden, []
        apply(hidden)

    def settle(self, tree: Any) -> Any:
        """Return `tree` with real values for pending ones, and with tensors that outlive the graph's next run."""
        tree = self._copy(tree)
        if not self.answers or not any(isinstance(leaf, Pending) for leaf in tree_leaves(tree)):
            return tree
        values = {id(reference()): value for reference, value in self.answers}
        return tree_map(lambda leaf: values[id(leaf)] if isinstance(leaf, Pending) else leaf, tree)

    def settle_strays(self) -> bool:
        """Replace the pending values that the method stored somewhere, and return whether there were any."""
        found = False
        for reference, value in self.answers:
            if (pending := reference()) is not None:
                found |= replace_everywhere(pending, value)
        return found


class _Stub:
    """Calls `function` outside the graph, after everything that was put off before it."""

    def __init__(self, queue: Queue, function: Callable[..., Any]) -> None:
        self.queue, self.function = queue, function

    @torch.compiler.disable(reason="a metric runs eagerly in a step that uses its value, or has other graph breaks")  # type: ignore[untyped-decorator]
    def now(self, *args: Any, **kwargs: Any) -> Any:
        self.queue.flush()
        return self.function(*args, **kwargs)

    @internals.inline_only
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.now(*args, **kwargs)


class _Later(_Stub):
    """Puts the call off. Its tensors are copied, because the method may go on to change them in place."""

    def __init__(self, queue: Queue, function: Callable[..., Any], *, returns: bool = False) -> None:
        super().__init__(queue, function)
        self.returns = returns

    @internals.inline_only
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self.now(*args, **kwargs)
        result = Pending() if self.returns else None
        self.queue.add(self, tuple([_snapshot(each) for each in args]), _snapshot(kwargs), result)
        return result


class _Collector:
    """Stands in for a list that the method appends to, or for a container of such lists `depth` levels up."""

    def __init__(self, queue: Queue, target: Any, depth: int, keys: tuple[Any, ...] = ()) -> None:
        self.queue, self.target, self.depth, self.keys = queue, target, depth, keys

    def function(self, items: list[Any]) -> None:
        self._resolve().extend(items)

    def _resolve(self) -> Any:
        return functools.reduce(lambda container, key: container[key], self.keys, self.target)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _real(self) -> Any:
        self.queue.flush()
        return self._resolve()

    @internals.inline_only
    def append(self, item: Any) -> None:
        self.extend([item])

    @internals.inline_only
    def extend(self, items: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            self.queue.add(self, (list(items),), {})
        else:
            self._real().extend(items)

    @internals.inline_only
    def __getitem__(self, key: Any) -> Any:
        if self.depth and torch.compiler.is_dynamo_compiling():
            return _Collector(self.queue, self.target, self.depth - 1, (*self.keys, key))
        return self._real()[key]

    # Code that reads the list after all, from a function outside the module's class, gets the real one.
    def __len__(self) -> int:
        return len(self._real())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real())  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real(), name)


class Deferral:
    """The stubs for one method of one module."""

    def __init__(self, module: nn.Module, appended: dict[str, int], copy: Callable[[Any], Any]) -> None:
        self._module, self._appended, self._copy = module, appended, copy
        self._loggers = [inner for inner in module.modules() if is_lightning_module(inner)]
        self.metrics = [inner for inner in module.modules() if is_metric(inner) and inner is not module]
        # Stubs are set on the module, so threads that share it take turns.
        self._lock = threading.RLock() if self._loggers or self.metrics or appended else contextlib.nullcontext()

    @contextlib.contextmanager
    def active(self, *, metrics: str, mute: bool = False) -> Iterator[Queue]:
        """Set the stubs for the block. The caller flushes the queue after it.

        Args:
            metrics: "later" puts their calls off, "outside" makes each a graph break, and "traced" leaves them be.
            mute: Drop what is logged.
        """
        queue = Queue(self._copy)
        with self._lock, applied(self._stubs(queue, metrics, mute)):
            try:
                if metrics == "later":
                    queue.hidden = apply(self._without_metric_state())
                yield queue
            finally:
                queue.unhide()

    def _stubs(self, queue: Queue, metrics: str, mute: bool) -> Iterator[Edit]:
        for module in self._loggers:
            for name in ("log", "log_dict"):
                yield vars(module), name, _Later(queue, _ignore if mute else getattr(module, name))
        for name, depth in self._appended.items():
            if isinstance(target := vars(self._module).get(name), list | dict | collections.deque):
                yield vars(self._module), name, _Collector(queue, target, depth)
        for metric in self.metrics if metrics != "traced" else ():
            for name in _METRIC_METHODS:
                method, returns = getattr(metric, name), name in ("forward", "compute")
                stub = _Later(queue, method, returns=returns) if metrics == "later" else _Stub(queue, method)
                yield vars(metric), name, _as_function(stub)

    def _without_metric_state(self) -> Iterator[Edit]:
        """Make tracing fail where a step reads state that lacks the updates that were put off."""
        for attributes in map(vars, self.metrics):
            for name in (*attributes.get("_defaults", ()), *_METRIC_STATE):
                yield attributes, name, ABSENT
            if "_defaults" in attributes:  # a metric hashes the states that are listed there
                yield attributes, "_defaults", {}


def _as_function(stub: _Stub) -> Callable[..., Any]:
    """Dynamo recompiles when a `forward` is another object, but not when it is a function with the same code."""
    return internals.inline_only(lambda *args, **kwargs: stub(*args, **kwargs))


def _snapshot(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
