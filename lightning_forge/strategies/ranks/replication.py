"""Keeping what is not sharded the same on every rank: the random state, weights, and scalar parameters."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_forge.common.randomness import RandomState
from lightning_forge.strategies.ranks.store import on_rank_zero


@contextlib.contextmanager
def random_state_of_rank_zero(device: torch.device) -> Iterator[None]:
    """Sample rank zero's random numbers on every rank. A rank that had another state gets it back afterwards."""
    own = RandomState.now([device])
    shared = on_rank_zero(lambda: own)
    if shared == own:
        yield
        return
    shared.restore([device])
    try:
        yield
    finally:
        own.restore([device])


def copy_from_rank_zero(module: nn.Module, device: torch.device) -> None:
    """Give every rank rank zero's values of the tensors that have data and are not sharded yet, as DDP does."""
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            if not isinstance(tensor, DTensor) and not tensor.is_meta:
                value = tensor.detach().to(device).contiguous()
                dist.broadcast(value.view(-1).view(torch.uint8), src=0)
                tensor.copy_(value)


def scalar_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters with no axes, such as a learned temperature. FSDP cannot shard them."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.ndim == 0}


def average_scalar_gradients(module: nn.Module, group: Any, until: contextlib.ExitStack) -> None:
    """Average the gradients of scalar parameters over `group` in each backward pass, until the stack is closed."""

    def average(parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        dist.all_reduce(parameter.grad.div_(group.size()), group=group)

    for parameter in scalar_parameters(module).values():
        if parameter.is_floating_point():
            trains = parameter.requires_grad  # a frozen one takes no hook, and may be unfrozen later
            until.enter_context(parameter.requires_grad_().register_post_accumulate_grad_hook(average))
            parameter.requires_grad_(trains)
