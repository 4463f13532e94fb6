"""Keeping the trained weights on disk while they are exported."""

import contextlib
import io
import os
import tempfile
import uuid
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_forge.callbacks.export_retry import is_plain
from lightning_forge.common.files import atomic_write, resolve


class Rescue:
    """A weights-only checkpoint. It is written before the export, because a process that is killed runs no handler."""

    def __init__(self, trainer: pl.Trainer, log_dir: str) -> None:
        self.path: str | None = None
        self.problem = ""
        self._trainer = trainer
        self._folders = dict.fromkeys([log_dir, os.getcwd(), tempfile.gettempdir()])
        self._name = f"before-export-step{trainer.global_step}-{uuid.uuid4().hex[:6]}.ckpt"

    def save(self, module: nn.Module) -> None:
        """Write the checkpoint to the first folder that takes it. A failure is only noted: the export may succeed."""
        for folder in self._folders:
            path = f"{folder.rstrip('/')}/{self._name}"
            try:
                with atomic_write(path) as file:
                    torch.save(self._checkpoint(module), file)
            except Exception as error:
                self.problem += f" {folder}: {error}."
            else:
                self.path = path
                return

    def discard(self) -> None:
        """Delete the checkpoint."""
        if self.path is not None:
            filesystem, inner = resolve(self.path)
            with contextlib.suppress(OSError):
                filesystem.rm_file(inner)

    def save_examples(self, examples: list[Any]) -> str | None:
        """Write example calls beside the checkpoint, if they load as weights only, and return the local path."""
        if self.path is None or "://" in self.path:
            return None
        path, buffer = f"{self.path.removesuffix('.ckpt')}-inputs.pt", io.BytesIO()
        try:
            torch.save(examples, buffer)
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
            with atomic_write(path) as file:
                file.write(buffer.getbuffer())
        except Exception:  # the retry call then asks for inputs
            return None
        return path

    def _checkpoint(self, module: nn.Module) -> dict[str, Any]:
        """What `load_from_checkpoint` needs. `Trainer.save_checkpoint` would run hooks, and hang if one rank failed."""
        checkpoint = {
            "state_dict": module.state_dict(),
            "epoch": self._trainer.current_epoch,
            "global_step": self._trainer.global_step,
            "pytorch-lightning_version": pl.__version__,  # type: ignore[attr-defined]
        }
        if plain := {name: value for name, value in getattr(module, "hparams", {}).items() if is_plain(value)}:
            checkpoint |= {"hyper_parameters": plain, "hparams_name": getattr(module, "_hparams_name", None)}
        return checkpoint
