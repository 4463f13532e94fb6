"""How `MetaInit` gets into a Trainer's run, where Lightning has no hook for it.

This leans on Lightning's internals. `tests/callbacks/test_meta_init.py` fails if they change.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
from lightning_utilities.core.overrides import is_overridden
from torch import nn

_NAMESPACES: tuple[Any, ...] = (pl, pytorch_lightning)
_NEED_LAYERS = tuple(
    getattr(namespace.callbacks, name)
    for namespace in _NAMESPACES
    for name in ("BaseFinetuning", "ModelPruning", "StochasticWeightAveraging")
)
_AVERAGING = tuple(namespace.callbacks.WeightAveraging for namespace in _NAMESPACES)
_STOCK_READERS = tuple(namespace.plugins.TorchCheckpointIO for namespace in _NAMESPACES)


class Hook:
    """Stands in for a method of one object, and hands each call to `around` as a function without arguments."""

    def __init__(self, owner: object, name: str, around: Callable[[Callable[[], None]], None]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._shadowed = vars(owner).get(name)
        self.__wrapped__ = getattr(owner, name)  # Lightning looks here to see whether the method is overridden
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._around(functools.partial(self.__wrapped__, *args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the object gets its own plain method.
        return functools.partial, (getattr(type(self._owner), self._name), self._owner)

    def remove(self) -> None:
        """Put back what was there."""
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._shadowed is not None:
                setattr(self._owner, self._name, self._shadowed)


def overrides(module: nn.Module, name: str) -> bool:
    """Whether a module of either Lightning namespace overrides a hook."""
    base = next(cls for cls in reversed(type(module).__mro__) if cls.__name__ == "LightningModule")
    return bool(is_overridden(name, module, base))


def must_wait(callback: object, hook: str) -> bool:
    """Whether a callback's `setup` needs the layers, which are there only after the module's `hook`."""
    # `WeightAveraging` calls `configure_model` itself.
    return isinstance(callback, _NEED_LAYERS) or (hook != "configure_model" and isinstance(callback, _AVERAGING))


def move_to_front(callback: object, log: object) -> None:
    """Make a callback the first, given the module's `log`.

    Handing that out is the only thing that Lightning does with the callbacks before it calls their `setup`.
    """
    if trainer := getattr(getattr(log, "__self__", None), "_trainer", None):
        trainer.callbacks.sort(key=lambda other: other is not callback)


def checkpoint_of_run(trainer: pl.Trainer) -> str | None:
    """The checkpoint that the run is about to load. Until it has, `trainer.ckpt_path` is that of the run before."""
    path = _arguments_of_run(trainer).get("ckpt_path")
    return os.fspath(path) if path else None


def may_read_more(trainer: pl.Trainer) -> bool:
    """Whether the run can load checkpoints that `torch.load(weights_only=True)` cannot."""
    has_own_reader = type(trainer.strategy.checkpoint_io) not in _STOCK_READERS
    return has_own_reader or _arguments_of_run(trainer).get("weights_only") is False


def _arguments_of_run(trainer: pl.Trainer) -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "_run" and frame.f_locals.get("self") is trainer):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
