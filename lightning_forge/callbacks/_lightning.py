"""Where the callbacks lean on Lightning's internals. `tests/callbacks/test_meta_init.py` fails if those change.

Paths in the docstrings are under lightning/pytorch.
"""

import inspect
import os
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


def overrides(module: nn.Module, name: str) -> bool:
    """Whether a module of either Lightning namespace overrides a hook."""
    base = next(cls for cls in reversed(type(module).__mro__) if cls.__name__ == "LightningModule")
    return bool(is_overridden(name, module, base))


def must_wait(callback: object, hook: str) -> bool:
    """Whether a callback's `setup` needs the layers, which are there only after the module's `hook`."""
    return isinstance(callback, _NEED_LAYERS) or (hook != "configure_model" and builds_in_setup(callback))


def builds_in_setup(callback: object) -> bool:
    """Whether a callback's `setup` builds and copies the model (callbacks/weight_averaging.py)."""
    return isinstance(callback, _AVERAGING)


def move_to_front(callback: object, log: object) -> None:
    """Make a callback the first, given the module's `log`.

    Handing that out, in `_attach_model_logging_functions` of trainer/connectors/callback_connector.py, is the only
    thing that Lightning does with the callbacks before it calls their `setup`.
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
    """The arguments of `Trainer._run` in trainer/trainer.py, which no hook receives."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "_run" and frame.f_locals.get("self") is trainer):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def whole_validation_loaders(trainer: Any) -> Any:
    """Return the fit's validation loaders as the user gave them.

    `trainer.val_dataloaders` has only this rank's share, and is not set before the first validation.
    """
    return trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()


def run_alone(trainer: Any) -> None:
    """Prepare a Trainer to run on one rank inside another Trainer's run. No argument does either of these.

    It must not take over SIGTERM and SLURM's requeue signal. Nor may it prepare data, which waits for all ranks
    whatever the strategy (`_InfiniteBarrier` in lightning/pytorch/trainer/connectors/data_connector.py).
    """
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer._data_connector.prepare_data = lambda: None
