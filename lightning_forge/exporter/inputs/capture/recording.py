"""Recording the calls that a step makes to a model and to its children."""

import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from lightning_forge.common.methods import Interceptor
from lightning_forge.common.names import child_name
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.model.targets import Target, has_forward

logger = logging.getLogger(__name__)


class MethodPath(NamedTuple):
    """A method of the submodule at `path`."""

    path: str
    method: str = "forward"

    @classmethod
    def of(cls, target: Target) -> Self:
        """Return the method that `target` is. For a function, which no step calls, that is a name of no method."""
        return cls(target.owner_name, target.method if target.function is None else "")


Calls = dict[MethodPath, Call]


class StopReplay(BaseException):
    """Ends a replayed step. It is no `Exception`, so that the step's own `except` clauses let it through."""


class CallRecorder:
    """From `start` to `stop`, keeps a copy of the first call of some methods, in the order of the calls.

    The methods are the targets and their owners' `forward`, whoever calls them, and the `forward` of the model and of
    its children where the step itself calls them. They are wrapped, because hooks miss `layer.forward(x)`.
    """

    def __init__(self, module: nn.Module, targets: Collection[Target], until: Collection[MethodPath] = ()) -> None:
        """With `until`, the call that completes those methods raises `StopReplay` and is not run."""
        self.calls: Calls = {}
        self._module, self._until = module, set(until)
        self._named = {*map(MethodPath.of, targets), *(MethodPath(target.owner_name) for target in targets)}
        self._depth = 0
        self._wrappers: list[Interceptor] = []

    def start(self) -> None:
        """Wrap the methods."""
        for where in self._named | set(map(MethodPath, _outer_paths(self._module, ""))):
            owner = self._module.get_submodule(where.path)
            if has_forward(owner) if where.method == "forward" else where.method:
                self._wrappers.append(Interceptor(owner, where.method, functools.partial(self._run, where)).install())

    def stop(self) -> None:
        """Unwrap the methods."""
        while self._wrappers:
            self._wrappers.pop().uninstall()

    def _run(self, where: MethodPath, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if where not in self.calls and (where in self._named or not self._depth):
            if (call := copied(Call(args, kwargs))) is not None:
                self.calls[where] = call
            if self._until and self._until <= self.calls.keys():
                raise StopReplay
        self._depth += 1
        try:
            return method(*args, **kwargs)
        finally:
            self._depth -= 1


def copied(call: Call) -> Call | None:
    """Return a copy on the CPU, or None: a training step must not fail for the sake of a copy."""
    try:
        with torch.inference_mode(False):
            return call.snapshot()
    except Exception:
        logger.debug("A batch or the arguments of a call could not be copied.", exc_info=True)
        return None


def _outer_paths(module: nn.Module, path: str) -> Iterator[str]:
    """Yield the model and its children. A container that cannot be called is replaced by what it holds."""
    yield path
    if not path or not has_forward(module):
        for name, child in module.named_children():
            yield from _outer_paths(child, child_name(path, name))
