"""Keeping the trained weights on disk while they are exported."""

import logging
import os
import posixpath
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_forge.callbacks._lightning import hyperparameters_name, overrides
from lightning_forge.common.files import atomic_write, remove_if_possible, resolve
from lightning_forge.exporter.model.replica import Replica

PREFIX = "before-export-step"

logger = logging.getLogger(__name__)


class RecoveryCheckpoint:
    """A weights-only checkpoint. It is written before the export, because a process that is killed runs no handler.

    `Trainer.save_checkpoint` would not do: it runs every callback's hooks, and hangs if one rank has failed.

    Attributes:
        path: Where it is, once it has been saved.
        folders: Where it may go, in order.
        problems: Why each folder that was tried did not take it.
    """

    def __init__(self, trainer: Any, run_folder: str, record: Callable[[dict[str, Any]], None]) -> None:
        """`record` adds the run's record to a checkpoint."""
        self.path: str | None = None
        self.problems: list[str] = []
        self.folders = list(dict.fromkeys([run_folder, os.getcwd(), tempfile.gettempdir()]))
        self._trainer, self._record = trainer, record

    def save(self, module: Any) -> None:
        """Write the checkpoint to the first folder that takes it. A failure is only noted: the export may succeed."""
        if self.path is not None:
            return
        for folder in self.folders:
            path = posixpath.join(folder, f"{PREFIX}{self._trainer.global_step}-{uuid.uuid4().hex[:6]}.ckpt")
            try:
                with atomic_write(path) as file:
                    torch.save(self._content(module), file)
            except Exception as error:
                logger.debug("The weights could not be saved in %s.", folder, exc_info=True)
                self.problems.append(f"{folder}: {error}.")
            else:
                self.path = path
                return

    def advice(self, module: Any) -> str:
        """Say where the weights are after a failed export, and how to try again."""
        if self.path is None:
            return f"The trained weights could not be saved either, and are only in memory. {' '.join(self.problems)}"
        self._complete(module)
        return (
            f"The trained weights are saved in {self.path}. To export without training again, give that file to "
            "`lightning-forge export` as `--checkpoint`, or to `export_model` as `weights=`."
        )

    def _complete(self, module: Any) -> None:
        """Add what the module's `on_save_checkpoint` saves, which its `on_load_checkpoint` may need.

        The hook may have effects of its own, so this waits until the export has failed.
        """
        if self.path is None or not overrides(module, "on_save_checkpoint"):
            return
        try:
            content = self._content(module)
            replica: Any = Replica(module)
            with replica.guard:
                replica.module.on_save_checkpoint(content)
            with atomic_write(self.path) as file:
                torch.save(content, file)
        except Exception:
            logger.debug("The checkpoint was left without what `on_save_checkpoint` adds.", exc_info=True)

    def discard(self) -> None:
        """Delete the checkpoint."""
        if self.path is not None:
            remove_if_possible(*resolve(self.path))
            self.path = None

    def _content(self, module: Any) -> dict[str, Any]:
        """Return what `load_from_checkpoint` needs, of the module and of the data module."""
        content = {
            "state_dict": module.state_dict(),
            "epoch": self._trainer.current_epoch,
            "global_step": self._trainer.global_step,
            "pytorch-lightning_version": pl.__version__,  # type: ignore[attr-defined]
        }
        for prefix, owner in (("", module), ("datamodule_", self._trainer.datamodule)):
            if values := _plain_hyperparameters(owner):
                content[f"{prefix}hyper_parameters"] = values
                content[f"{prefix}hparams_name"] = hyperparameters_name(owner)
        self._record(content)
        return content


def _plain_hyperparameters(owner: object) -> dict[str, Any]:
    """Return the hyperparameters of a module or data module that load with `weights_only=True`."""
    return {name: value for name, value in getattr(owner, "hparams", {}).items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None))
