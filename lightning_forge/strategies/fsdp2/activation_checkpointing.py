"""Activation checkpointing that changes neither a module's class nor its parameters' names."""

import contextlib
import sys
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_forge.common.edits import applied
from lightning_forge.common.methods import MethodWrapper
from lightning_forge.strategies.fsdp2 import _torch


class CheckpointedForward(MethodWrapper):
    """An instance-level `forward` whose activations are computed again in the backward pass."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the compiler leaves writes to buffers out of what it repeats
            if not torch.is_grad_enabled():
                return self.call_original(*args, **kwargs)
            return checkpoint(self.call_original, *args, use_reentrant=False, **kwargs)
        twin = self.twin_behind(sys._getframe(1))
        if not torch.is_grad_enabled():
            return self.original(twin)(*args, **kwargs)
        contexts = contextlib.nullcontext(), _EarlierBuffers(self.owner if twin is None else twin)
        return checkpoint(self.original(twin), *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


class _EarlierBuffers(contextlib.ExitStack):
    """Gives the second run copies of the buffers as the first found them, so that statistics are updated once."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        slots = [_torch.buffers_of(part) for part in module.modules()]
        self._saved = [(slot, name, each.clone()) for slot in slots for name, each in slot.items() if each is not None]

    def __enter__(self) -> "_EarlierBuffers":
        self.enter_context(applied((slot, name, each.clone()) for slot, name, each in self._saved))
        return self


def apply_activation_checkpointing(module: nn.Module) -> None:
    """Checkpoint the module's activations, once."""
    if not isinstance(vars(module).get("forward"), CheckpointedForward):
        CheckpointedForward(module, "forward").install()
