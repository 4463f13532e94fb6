"""Turning a sharded model back into plain PyTorch on one rank, for as long as an export takes."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lightning_forge.common import trees
from lightning_forge.common._torch import DEVICE
from lightning_forge.common.compiled import uncompiled
from lightning_forge.strategies import _torch, head_counts

_Parameters = defaultdict[int, dict[str, nn.Parameter]]  # by the `id` of their module

# Hooks and instance-level forwards from these packages belong to the sharding, not to the model.
_ENGINES = ("torch.distributed.", "deepspeed.", "lightning_forge.strategies.")


@contextlib.contextmanager
def gathered(
    module: nn.Module,
    *,
    wrapper: nn.Module,
    keep: bool,
    weights: bool,
    alone: Callable[[dict[int, nn.Parameter]], Any] = contextlib.nullcontext,
) -> Iterator[nn.Module]:
    """Gather the weights one tensor or unit at a time, and where `keep` is set make `module` plain with them.

    Collective. `wrapper` is `module` as the strategy wrapped it. The module is changed in place, so that the
    references it holds to its own parts stay right, and is restored on exit. Meanwhile the context `alone` is entered,
    with the gathered parameters by the ids of the sharded ones.
    """
    for part in wrapper.modules():
        if isinstance(part, FSDPModule):
            part.reshard()
    full: _Parameters = defaultdict(dict)
    with torch.no_grad():
        for unit in FullyShardedDataParallel.fsdp_modules(wrapper):
            _gather_unit(unit, full, keep=keep, weights=weights)
        by_id = _gather_parameters(module, full, keep=keep, weights=weights)
    if not keep:
        yield module
        return
    with uncompiled(module), alone(by_id), contextlib.ExitStack() as changes:
        whole: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for attribute in head_counts.divided_attributes(module):
            whole[id(attribute.layer)][attribute.name] = attribute.whole
        for part in [part for part in module.modules() if _torch.unwrapped(part) is part]:
            changes.enter_context(_plain(part, full[id(part)], _with_gathered(part, by_id) | whole[id(part)]))
        yield module


def _gather_unit(unit: FullyShardedDataParallel, full: _Parameters, *, keep: bool, weights: bool) -> None:
    summon = functools.partial(FullyShardedDataParallel.summon_full_params, recurse=False, writeback=False)
    with summon(unit) if weights else contextlib.nullcontext():
        for owner, name, shape, primary, primary_name in _torch.flattened_parameters(unit):
            if primary_name in full[id(primary)]:
                full[id(owner)][name] = full[id(primary)][primary_name]
                continue
            value = getattr(owner, name)
            full[id(owner)][name] = _on_cpu(value, value) if keep and weights else _without_data(shape, value)


def _gather_parameters(module: nn.Module, full: _Parameters, *, keep: bool, weights: bool) -> dict[int, nn.Parameter]:
    done: dict[int, nn.Parameter] = {}
    for owner in module.modules():
        if isinstance(owner, FullyShardedDataParallel):
            continue
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            if name in full[id(owner)]:
                continue
            if id(parameter) not in done:
                done[id(parameter)] = _without_data(getattr(parameter, "ds_shape", parameter.shape), parameter)
                if weights:
                    with _whole(parameter) as value:
                        if keep:
                            done[id(parameter)] = _on_cpu(value, parameter)
            full[id(owner)][name] = done[id(parameter)]
        for name, buffer in owner.named_buffers(recurse=False):
            if isinstance(buffer, DTensor):  # it stands in as a frozen parameter
                with _whole(buffer) as value:
                    full[id(owner)][name] = _on_cpu(value, buffer)
    return done


@contextlib.contextmanager
def _whole(parameter: torch.Tensor) -> Iterator[torch.Tensor]:
    if isinstance(parameter, DTensor):
        yield cast(DTensor, parameter.to(parameter.device_mesh.device_type)).full_tensor()
    elif hasattr(parameter, "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([parameter]):
            yield parameter
    else:
        yield parameter


def _on_cpu(value: torch.Tensor, like: torch.Tensor) -> nn.Parameter:
    """`requires_grad` is kept, because a module may save only the weights that it trains."""
    return nn.Parameter(value.detach().to("cpu", copy=True), requires_grad=like.requires_grad)


def _without_data(shape: torch.Size, like: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=like.dtype, device="meta"), requires_grad=False)


@contextlib.contextmanager
def _plain(module: nn.Module, parameters: dict[str, nn.Parameter], changed: dict[str, Any]) -> Iterator[None]:
    cls, attributes = type(module), vars(module)
    plain = _torch.rebuilt_attributes(module, parameters, keep_hook=lambda hook: not _from_engine(hook)) | changed
    if _from_engine(plain.get("forward")):
        inner = getattr(plain.pop("forward"), "shadowed", None)
        plain.update({} if inner is None else {"forward": inner})
    plain = {name: value for name, value in plain.items() if not type(value).__module__.startswith(__package__)}
    object.__setattr__(module, "__class__", _torch.class_before_sharding(module))
    object.__setattr__(module, "__dict__", plain)
    try:
        # As under `module.cpu()`, other tensors stay where they are. That tells the exporter which belong on the GPU.
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if not buffer.is_meta:
                setattr(module, name, buffer.cpu())
        if isinstance(plain.get(DEVICE), torch.device):  # what `LightningModule.device` returns
            plain[DEVICE] = torch.device("cpu")
        yield
    finally:
        object.__setattr__(module, "__dict__", attributes)
        object.__setattr__(module, "__class__", cls)


def _with_gathered(module: nn.Module, gathered: dict[int, nn.Parameter]) -> dict[str, Any]:
    """The lists and dicts in which a module keeps parameters besides its own table, with the gathered ones."""
    kept = {name: x for name, x in vars(module).items() if name != "_parameters" and type(x) in (list, tuple, dict)}
    return {
        name: trees.map_tensors(lambda each: gathered.get(id(each), each), value)
        for name, value in kept.items()
        if any(id(each) in gathered for _, each in trees.leaves(value))
    }


def _from_engine(function: Any) -> bool:
    function = getattr(function, "hook", function)  # load_state_dict hooks are stored in a wrapper
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).startswith(_ENGINES)
