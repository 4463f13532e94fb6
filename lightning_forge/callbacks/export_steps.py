"""Calling a LightningModule's steps outside the Trainer's loops."""

import inspect
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers.logger import DummyLogger

_MUTED = (
    "log",
    "log_dict",
    "print",
    "manual_backward",
    "toggle_optimizer",
    "untoggle_optimizer",
    "clip_gradients",
)


def run_step(trainer: pl.Trainer, step: str, batch_idx: int, dataloader_idx: int, module: Any, batch: Any) -> object:
    """Call a step with its logging and optimizing switched off. The caller restores the module's attributes."""
    optimizers = [_Inert(each) for each in trainer.optimizers]
    schedulers = [_Inert(config.scheduler) for config in trainer.lr_scheduler_configs]
    vars(module).update(
        dict.fromkeys(_MUTED, _ignore),
        _trainer=_Inert(trainer, optimizers=optimizers, logger=DummyLogger(), loggers=[DummyLogger()]),
        optimizers=lambda *args, **kwargs: optimizers[0] if len(optimizers) == 1 else optimizers,
        lr_schedulers=lambda: schedulers[0] if len(schedulers) == 1 else schedulers or None,
        all_gather=lambda data, *args, **kwargs: data,
    )
    method = getattr(module, step)
    indices = (batch_idx, dataloader_idx)
    return method(batch, *indices[: max(len(inspect.signature(method).parameters) - 1, 0)])


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


class _Inert:
    """A Trainer, optimizer or scheduler that can be read, but whose methods do nothing."""

    def __init__(self, real: object, **replaced: object) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if name == "step":
            return _run_closure
        return _ignore if inspect.ismethod(value) and not name.startswith("get_") else value


def _run_closure(closure: Callable[[], object] | float | None = None, *args: Any, **kwargs: Any) -> object:
    return closure() if callable(closure) else None
