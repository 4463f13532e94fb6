"""Activation checkpointing that changes neither a module's class nor its parameters' names."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_forge.common.methods import MethodWrapper


class CheckpointedForward(MethodWrapper):
    """An instance-level `forward` whose activations are computed again in the backward pass."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.call_original(*args, **kwargs)
        return checkpoint(self.call_original, *args, use_reentrant=False, **kwargs)


def apply_activation_checkpointing(module: nn.Module) -> None:
    """Checkpoint the module's activations, once."""
    if not isinstance(vars(module).get("forward"), CheckpointedForward):
        CheckpointedForward(module, "forward").install()
