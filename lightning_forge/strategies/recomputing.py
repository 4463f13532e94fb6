"""Activation checkpointing that changes neither a module's class nor its parameters' names."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Recomputed:
    """An instance-level `forward` whose activations are computed again in the backward pass."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.instance_forward = vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._run(*args, **kwargs)
        return checkpoint(self._run, *args, use_reentrant=False, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self.instance_forward is not None:
            return self.instance_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


def recompute(module: nn.Module) -> None:
    """Checkpoint the module's activations, once."""
    if not isinstance(vars(module).get("forward"), Recomputed):
        module.forward = Recomputed(module)
