"""Parameters with no axes, such as a learned temperature. FSDP cannot shard them, so every rank keeps its own."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def parameters_in(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return them by name."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.ndim == 0}


def average_gradients(module: nn.Module, group: Any, until: contextlib.ExitStack) -> None:
    """Average their gradients over `group` in each backward pass, until the stack is closed."""

    def average(parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        dist.all_reduce(parameter.grad.div_(group.size()), group=group)

    for parameter in parameters_in(module).values():
        if parameter.is_floating_point():
            trains = parameter.requires_grad  # a frozen one takes no hook, and may be unfrozen later
            until.enter_context(parameter.requires_grad_().register_post_accumulate_grad_hook(average))
            parameter.requires_grad_(trains)
