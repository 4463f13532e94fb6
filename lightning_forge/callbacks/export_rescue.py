"""Keeping the trained weights on disk while they are exported, and writing the call that retries from them."""

import contextlib
import io
import os
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_forge.common.arguments import qualified_name
from lightning_forge.common.files import atomic_write, resolve
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.capture import Captured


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
        if plain := {name: value for name, value in getattr(module, "hparams", {}).items() if _is_plain(value)}:
            checkpoint |= {"hyper_parameters": plain, "hparams_name": getattr(module, "_hparams_name", None)}
        return checkpoint


def captured_examples(captured: Captured) -> list[Any]:
    """Return the captured calls as values for `inputs=`."""

    def example(calls: Sequence[Call]) -> Any:
        written = [(*call.args, dict(call.kwargs)) for call in calls]
        return dict(zip(captured.observed, written, strict=True)) if captured.settings.submodules else written[0]

    return [example(calls) for calls in zip(*(each.calls for each in captured.observed.values()), strict=False)]


def retry_call(paths: Sequence[str], arguments: Mapping[str, Any], examples: str | None) -> str:
    """Return Python that repeats an export. `examples` is a file whose first example call is to be traced."""
    written = {name: _source(value) for name, value in arguments.items()}
    if examples is not None:
        written["inputs"] = f"torch.load({examples!r})[0]"
        written.setdefault("check_inputs", f"torch.load({examples!r})[1:]")
    listed = "".join(f", {name}={value}" for name, value in written.items())
    return f"lightning_forge.export_model(model, {paths[0] if len(paths) == 1 else list(paths)!r}{listed})"


def _source(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return repr(str(value).removeprefix("torch."))
    if isinstance(value, Mapping) and not _is_plain(value):
        return "{" + ", ".join(f"{_source(key)}: {_source(item)}" for key, item in value.items()) + "}"
    if hasattr(value, "__qualname__") and "<" not in value.__qualname__:
        return repr(qualified_name(value))
    return repr(value) if _is_plain(value) else "..."


def _is_plain(value: Any) -> bool:
    """Whether `value` loads with `weights_only=True`, and its `repr` is Python that needs no import."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None))
