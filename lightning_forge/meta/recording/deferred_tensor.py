"""Noticing every use of a deferred tensor outside `meta_init()`, by moving it to a subclass of its class."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

_ORIGINAL = "_lightning_forge_original"


class UseGuard:
    """Sends every use of a guarded tensor to `handle(function, args, kwargs)`.

    `reduce` pickles one for `multiprocessing`.
    """

    def __init__(
        self,
        handle: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any],
        reduce: Callable[[Tensor], Any],
    ) -> None:
        self._handle, self._reduce = handle, reduce
        self._subclass_of = functools.cache(self._make_subclass)

    def put_on(self, tensor: Tensor) -> None:
        """Guard a tensor."""
        if not is_guarded(tensor):
            tensor.__class__ = self._subclass_of(type(tensor))

    def _make_subclass(self, cls: Any) -> Any:
        handle = self._handle

        def torch_function(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(function, args, kwargs or {})

        def forward(name: str) -> Callable[..., Any]:
            return lambda *args, **kwargs: handle(getattr(cls, name), args, kwargs)

        # `Parameter` defines these without consulting `__torch_function__`.
        methods = {name: forward(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")}
        namespace = {"__slots__": (), "__module__": cls.__module__, _ORIGINAL: cls, **methods}
        subclass = type(cls)(cls.__name__, (cls,), namespace | {"__torch_function__": classmethod(torch_function)})
        ForkingPickler.register(subclass, self._reduce)
        return subclass


def is_guarded(tensor: Tensor) -> bool:
    """Whether a `UseGuard` is on a tensor."""
    return _ORIGINAL in vars(type(tensor))


def unguard(tensor: Tensor) -> None:
    """Give a tensor its own class back."""
    if original := vars(type(tensor)).get(_ORIGINAL):
        tensor.__class__ = original
