"""The object that stands in for a compiled method."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from lightning_forge.common.compiled import StandIn
from lightning_forge.compiler import internals
from lightning_forge.compiler.regions import Target
from lightning_forge.compiler.runner import Runner

if TYPE_CHECKING:
    from lightning_forge.compiler.session import Session


class CompiledMethod(StandIn):
    """A method that runs compiled.

    It is an object that holds its module, and not a closure, so that a pickled or copied module gets one of its own.
    """

    def __init__(self, target: Target, session: "Session") -> None:
        super().__init__(target.module, target.method)
        self.path, self.session = target.path, session

    @internals.inline_only
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._choose()(*args, **kwargs)
        if self.covered is not None:  # part of a larger graph
            return self.covered(*args, **kwargs)
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runner"}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method whose signature this one has. Lightning looks through only one wrapper for it."""
        plain = self.plain()
        if isinstance(plain, types.MethodType) and hasattr(plain, "__wrapped__"):
            return types.MethodType(plain.__wrapped__, plain.__self__)
        return plain

    @property
    def __name__(self) -> str:
        return self.name

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _choose(self) -> Callable[..., Any]:
        if self.session.closed or internals.is_observed():
            return self.plain()
        return self._runner.choose()
