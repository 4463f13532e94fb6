"""What a replica of a LightningModule has in the place of the run: a Trainer that can be read, and does nothing."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger

from lightning_forge.callbacks._lightning import TRAINER

_MUTED = ("log", "log_dict", "print", "manual_backward", "toggle_optimizer", "untoggle_optimizer", "clip_gradients")


# On a replica: copies of the optimizers, for a hook that has one swap the weights.
OPTIMIZERS = "_forge_optimizers"


def stand_ins(trainer: Any, **replaced: object) -> list[tuple[Any, Any]]:
    """Return the Trainer, its loggers, optimizers and schedulers, each with its stand-in. The Trainer comes first."""
    optimizers = [_Inert(optimizer) for optimizer in trainer.optimizers]
    configs = [_Inert(config, scheduler=_Inert(config.scheduler)) for config in trainer.lr_scheduler_configs]
    parts = {"optimizers": optimizers, "lr_scheduler_configs": configs, "logger": DummyLogger(), "loggers": []}
    return [
        (trainer, _Inert(trainer, **parts, callback_metrics=dict(trainer.callback_metrics), **replaced)),
        *zip(trainer.optimizers, optimizers, strict=True),
        *(
            (real.scheduler, config.scheduler)
            for real, config in zip(trainer.lr_scheduler_configs, configs, strict=True)
        ),
        *((logger, DummyLogger()) for logger in trainer.loggers),
    ]


def attach(module: Any, step: str) -> Any:
    """Make a replica ready to run `step` or its hooks, with logging and optimizing off, and return its Trainer."""
    stages = {"training": "train", "validating": "valid", "predicting": "predict", "evaluating": "valid"}
    flags = {name: step.startswith(start) for name, start in stages.items()}
    optimizers = getattr(module, OPTIMIZERS, module.trainer.optimizers)
    replaced = {"lightning_module": module, "model": module, "optimizers": optimizers, "sanity_checking": False}
    trainer = _Inert(module.trainer, **replaced, **flags)
    vars(module).update(dict.fromkeys(_MUTED, ignore) | optimizer_methods(trainer))
    vars(module).update({TRAINER: trainer}, all_gather=lambda data, *args, **kwargs: data)
    return trainer


def run_step(step: str, module: Any, batch: Any, index: tuple[int, int]) -> object:
    """Call a step of a replica."""
    attach(module, step)
    method = getattr(module, step)
    return method(batch, *index[: max(len(inspect.signature(method).parameters) - 1, 0)])


def optimizer_methods(inert: Any) -> dict[str, Callable[..., Any]]:
    """Return a module's methods `optimizers` and `lr_schedulers` for a Trainer's stand-in."""
    optimizers, schedulers = inert.optimizers, [config.scheduler for config in inert.lr_scheduler_configs]
    return {
        "optimizers": lambda *args, **kwargs: optimizers[0] if len(optimizers) == 1 else optimizers,
        "lr_schedulers": lambda: schedulers[0] if len(schedulers) == 1 else schedulers or None,
    }


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that must have no effect."""


class _Inert:
    """A Trainer, optimizer or scheduler that can be read, but whose methods do nothing."""

    def __init__(self, real: object, **replaced: object) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_real":
            raise AttributeError(name)
        value = getattr(self._real, name)
        if name == "step":
            return _run_closure
        return ignore if inspect.ismethod(value) and not name.startswith("get_") else value


def _run_closure(closure: Callable[[], object] | float | None = None, *args: Any, **kwargs: Any) -> object:
    return closure() if callable(closure) else None
