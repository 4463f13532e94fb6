"""Where the callbacks lean on Lightning's internals. `tests/callbacks/test_meta_init.py` fails if those change.

Paths in the docstrings are under lightning/pytorch.
"""

import contextlib
import inspect
import logging
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from lightning_utilities.core.overrides import is_overridden

from lightning_forge.common._torch import IS_SCRIPTING
from lightning_forge.common.edits import require
from lightning_forge.common.methods import Interceptor

TRAINER, CURRENT_HOOK = "_trainer", "_current_fx_name"  # attributes of a LightningModule
HYPERPARAMETERS = ("_hparams", "_hparams_initial")
# What LightningCLI adds to the saved hyperparameters.
CLASS_PATH, INSTANTIATOR = "_class_path", "_instantiator"

_NAMESPACES: tuple[Any, ...] = (pl, pytorch_lightning)
_NEED_LAYERS = tuple(
    getattr(namespace.callbacks, name)
    for namespace in _NAMESPACES
    for name in ("BaseFinetuning", "ModelPruning", "StochasticWeightAveraging")
)
_AVERAGING = tuple(namespace.callbacks.WeightAveraging for namespace in _NAMESPACES)
_STOCK_READERS = tuple(namespace.plugins.TorchCheckpointIO for namespace in _NAMESPACES)


def overrides(owner: object, name: str) -> bool:
    """Whether `owner` is a module or data module of either Lightning namespace, and overrides a hook."""
    bases = (cls for cls in reversed(type(owner).__mro__) if cls.__name__ in ("LightningModule", "LightningDataModule"))
    return (base := next(bases, None)) is not None and bool(is_overridden(name, owner, base))


def must_wait(callback: object, hook: str) -> bool:
    """Whether a callback's `setup` needs the layers, which are there only after the module's `hook`."""
    return isinstance(callback, _NEED_LAYERS) or (hook != "configure_model" and builds_in_setup(callback))


def freezes(callback: object) -> bool:
    """Whether a callback's `setup` freezes layers (callbacks/finetuning.py)."""
    return isinstance(callback, tuple(namespace.callbacks.BaseFinetuning for namespace in _NAMESPACES))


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


def data_holders(trainer: Any) -> list[Any]:
    """Return the data module, and the loaders that `fit` was given."""
    loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop)
    return [trainer.datamodule, *(loop._data_source.instance for loop in loops if not loop._data_source.is_module())]


def hyperparameters_name(owner: object) -> str | None:
    """Return the name of the one argument that holds the saved hyperparameters, if one does."""
    return getattr(owner, "_hparams_name", None)


def uploads_models(logger: object) -> bool:
    """Whether a logger has `log_model` set."""
    return bool(getattr(logger, "_log_model", False))


def let_log_again(module: object) -> None:
    """Give a replica its own `log` back, and have it search for its metrics again."""
    for name in ("log", "log_dict", IS_SCRIPTING):
        vars(module).pop(name, None)
    vars(module)["_metric_attributes"] = None


def namespace_of(owner: object) -> Any:
    """Return the Lightning package of a module or data module, or None for anything else."""
    return next((x for x in _NAMESPACES if isinstance(owner, x.LightningModule | x.LightningDataModule)), None)


def idle_trainer(lightning: Any, device: torch.device, **arguments: Any) -> Any:
    """Return a Trainer that is not meant to run. It has a class of its own, on which its epoch and step can be set."""
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    place = {"accelerator": device.type, "devices": [device.index or 0] if device.type == "cuda" else 1}
    with quiet():
        return type("Trainer", (lightning.Trainer,), {})(**arguments | off | place)


def attach_data(trainer: Any, module: Any, datamodule: Any, validation_loaders: Any = None) -> None:
    """Give a Trainer the model and the loaders of a fit that it does not run. No loader is made yet."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, val_dataloaders=validation_loaders, datamodule=datamodule)


def folder_of_run(trainer: Any) -> str:
    """Return the folder that is this run's alone, which has its `checkpoints` by default. Collective.

    `trainer.log_dir` is that only for TensorBoard and CSV. For other loggers, it is the `save_dir` that all runs share,
    and only a private method of callbacks/model_checkpoint.py goes on to add their name and version.
    """
    folder = trainer.log_dir
    if trainer.is_global_zero and (logger := trainer.logger) is not None and folder == logger.save_dir:
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        folder = os.path.join(folder or trainer.default_root_dir, str(logger.name), version)
    return str(trainer.strategy.broadcast(folder))


@contextlib.contextmanager
def handling_signals(trainer: Any) -> Iterator[None]:
    """Put back the handlers for SIGTERM and SLURM's requeue signal, which are gone by `on_fit_end`.

    After an interrupt the Trainer removes them itself, and in doing so ends its own deafness to Ctrl-C.
    """
    trainer._signal_connector.register_signal_handlers()
    try:
        yield
    except Exception:
        trainer._signal_connector.teardown()
        raise
    trainer._signal_connector.teardown()


def sigterm_exception(trainer: Any) -> BaseException:
    """Return what the Trainer raises to end a fit on SIGTERM."""
    lightning: Any = pytorch_lightning if isinstance(trainer, pytorch_lightning.Trainer) else pl
    return lightning.utilities.exceptions.SIGTERMException()  # type: ignore[no-any-return]


def raise_after_teardown(trainer: Any, take_error: Callable[[], Exception]) -> Interceptor:
    """Have `fit` raise once every `teardown` has run, and the loggers have finished as those of a run that succeeded.

    No hook is that late. `_call_teardown_hook` in trainer/call.py ends with the profiler's summary, and after an
    exception `_interrupt` finalizes each logger once more, as "failed".
    """

    def keep_status(logger: Any) -> None:
        def finalize(stock: Callable[[str], None], status: str) -> None:
            once.uninstall()
            if status != "failed":
                stock(status)

        once = Interceptor(logger, "finalize", finalize).install()

    def describe(stock: Callable[[], None]) -> None:
        last.uninstall()
        stock()
        for logger in trainer.loggers:
            keep_status(logger)
        raise take_error()

    last = Interceptor(trainer.profiler, "describe", describe).install()
    return last


def run_alone(trainer: Any) -> None:
    """Prepare a Trainer to run on one rank inside another Trainer's run. No argument does either of these.

    It must not take over SIGTERM and SLURM's requeue signal. Nor may it prepare data, which waits for all ranks
    whatever the strategy (`_InfiniteBarrier` in lightning/pytorch/trainer/connectors/data_connector.py).
    """
    signals, data = trainer._signal_connector, trainer._data_connector
    require(signals, "register_signal_handlers", "_original_handlers")
    require(data, "prepare_data")
    signals.register_signal_handlers = data.prepare_data = lambda: None
    # Its teardown puts this back, after Ctrl-C has made it ignore the signal.
    signals._original_handlers = {signal.SIGINT: signal.getsignal(signal.SIGINT)}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the greeting and advice of a Trainer that does not train."""
    with contextlib.ExitStack() as stack:
        for package in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")):
            stack.callback(package.setLevel, package.level)
            package.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield
