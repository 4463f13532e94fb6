"""Wrapping a method of one object, through an instance attribute, without touching its class."""

import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, Self

import torch

from lightning_forge.common._torch import CALLERS_OF_FORWARD

# The functions of torch and of `copy` that call a method on behalf of an object, with their name for that object.
_CALLERS = {"copy": "x", "deepcopy": "x"} | dict.fromkeys(CALLERS_OF_FORWARD, "self")


class MethodWrapper:
    """Base of the callables that take the place of the method `name` of `owner`.

    A wrapper holds its owner and is no closure, so a pickled or copied owner gets a wrapper of its own.

    Attributes:
        shadowed: The instance attribute that was there before, or None if the method came from the class.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.shadowed = vars(owner).get(name)

    def install(self) -> Self:
        """Put the wrapper on its owner."""
        vars(self.owner)[self.name] = self
        return self

    def uninstall(self) -> bool:
        """Put back what was there, and return True, unless other code has replaced or wrapped this wrapper since."""
        if vars(self.owner).get(self.name) is not self:
            return False
        if self.shadowed is None:
            del vars(self.owner)[self.name]
        else:
            vars(self.owner)[self.name] = self.shadowed
        return True

    def original(self, twin: Any = None) -> Callable[..., Any]:
        """Return the method as the owner, or a shallow copy of it, would have it without this wrapper."""
        if self.shadowed is not None:
            return self.shadowed  # type: ignore[no-any-return]
        owner = self.owner if twin is None else twin
        member = inspect.getattr_static(type(owner), self.name, None)
        if member is None:
            return owner.__getattr__(self.name)  # type: ignore[no-any-return]
        return member.__get__(owner) if hasattr(member, "__get__") else member  # type: ignore[no-any-return]

    def twin_behind(self, caller: types.FrameType) -> Any:
        """Return the object that `caller` calls the wrapper for, if that only has a copy of the owner's `__dict__`."""
        name = _CALLERS.get(caller.f_code.co_qualname)
        found = name and caller.f_locals.get(name)
        is_other = found is not self.owner and type(found) is type(self.owner)
        return found if is_other and vars(found).get(self.name) is self else None

    def call_original(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call `original()`, in a way that Dynamo can trace."""
        if self.shadowed is None and torch.compiler.is_dynamo_compiling():
            return getattr(type(self.owner), self.name)(self.owner, *args, **kwargs)
        return (self.original() if self.shadowed is None else self.shadowed)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Pass for the method, as TorchScript needs. A wrapper that is being unpickled has no attributes yet."""
        if name in ("owner", "name", "shadowed", "__deepcopy__"):
            raise AttributeError(name)
        return getattr(self.original(), name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Where `inspect.signature` and Lightning's `is_overridden` look. Lightning unwraps only one level."""
        original = self.original()
        if isinstance(original, types.MethodType) and hasattr(original, "__wrapped__"):
            return types.MethodType(original.__wrapped__, original.__self__)
        return original

    @property
    def __name__(self) -> str:
        return self.name


class Interceptor(MethodWrapper):
    """A temporary wrapper that hands each call to `around(method, *args, **kwargs)`.

    A pickled or copied owner gets the plain method. Once uninstalled, an interceptor that other code has kept only
    forwards its calls, as it does while Dynamo traces it.
    """

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        super().__init__(owner, name)
        self._around: Callable[..., Any] | None = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._around is None:
            return self.call_original(*args, **kwargs)
        return self._around(self.original(), *args, **kwargs)

    def uninstall(self) -> bool:
        self._around = None
        return super().uninstall()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if self.shadowed is None:  # the owner's copy has no attributes yet, so this finds the class's method
            return getattr, (self.owner, self.name)
        return operator.getitem, ((self.shadowed,), 0)
