"""Keeping what is not sharded the same on every rank: the random state, weights, buffers and gradients."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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


def broadcast(tensors: Sequence[torch.Tensor], group: Any) -> None:
    """Give these tensors the values that they have on the first rank of `group`."""
    for alike in _by_type(tensors):
        _together(alike, lambda flat: dist.broadcast(flat.view(torch.uint8), group=group, group_src=0))


def gradient_kind(parameter: torch.Tensor) -> int:
    """Return 0 if a parameter has no gradient, 1 for a dense one and 2 for a sparse one."""
    return 0 if parameter.grad is None else 1 + parameter.grad.is_sparse


@torch.no_grad()
def average_gradients(parameters: Sequence[torch.Tensor], kinds: Sequence[int], group: Any) -> None:
    """Average as DDP does with unused parameters allowed. `kinds` has the highest `gradient_kind` of any rank."""
    dense = []
    for parameter, kind in zip(parameters, kinds, strict=True):
        if not kind:
            continue
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if kind == 2 else zeros
        if kind == 2:
            dist.all_reduce(parameter.grad.div_(group.size()), group=group)
        else:
            dense.append(parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad)
    for alike in _by_type(dense):
        _together(alike, lambda flat: dist.all_reduce(flat.div_(group.size()), group=group))


def _by_type(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            groups[tensor.dtype, tensor.device].append(tensor)
    return list(groups.values())


def _together(tensors: list[torch.Tensor], collective: Callable[[torch.Tensor], object]) -> None:
    """Run one collective on all of `tensors`. Autograd does not learn of the write, since it may have saved them."""
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    collective(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data.copy_(part.view(tensor.shape))
