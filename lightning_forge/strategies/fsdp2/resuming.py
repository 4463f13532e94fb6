"""Resuming a DTensor model where Lightning's own loader falls short."""

import contextlib
import os
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_forge.errors import StrategyError
from lightning_forge.meta import local_index


def load_full_checkpoint(strategy: Any, path: Any, weights_only: bool | None = None) -> dict[str, Any] | None:
    """Load the model and optimizers, and return the rest of the checkpoint; None if `path` is not a local file.

    Each rank reads only its own slices. Lightning has rank zero read the whole file and broadcast it.
    """
    if not os.path.isfile(path):
        return None
    checkpoint: dict[str, Any] = torch.load(path, mmap=True, map_location="cpu", weights_only=weights_only)
    module = strategy.lightning_module
    current = module.state_dict()
    state = {key: _slice_like(value, current.get(key)) for key, value in checkpoint.pop("state_dict").items()}
    module.load_state_dict(state, strict=module.strict_loading)
    saved = checkpoint.get("optimizer_states")
    if saved is not None and strategy.optimizers and module.trainer.state.fn == "fit":
        if len(saved) != len(strategy.optimizers):
            raise StrategyError(f"{path} holds {len(saved)} optimizers, and the module has {len(strategy.optimizers)}.")
        for optimizer, optimizer_state in zip(strategy.optimizers, saved, strict=True):
            optimizer.load_state_dict(_own_optimizer_state(optimizer, optimizer_state))
    return checkpoint


def without_unsaved_weights(module: Any, path: Any) -> contextlib.AbstractContextManager[object]:
    """Under `strict_loading=False`, leave what a sharded checkpoint lacks out of the module's state dict.

    Lightning asks the checkpoint for every key of that, and so refuses one that holds only the trainable weights.
    """
    if module.strict_loading or not os.path.isfile(os.path.join(path, ".metadata")):
        return contextlib.nullcontext()
    saved = FileSystemReader(path).read_metadata().state_dict_metadata

    def drop(_: nn.Module, state: dict[str, Any], *args: object) -> None:
        for key in [key for key, value in state.items() if torch.is_tensor(value) and f"state_dict.{key}" not in saved]:
            del state[key]

    handle: contextlib.AbstractContextManager[object] = module.register_state_dict_post_hook(drop)
    return handle


def _own_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters: list[nn.Parameter] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        key: {name: _slice_like(value, parameter, copy=True) for name, value in saved["state"][key].items()}
        for key, parameter in zip(keys, parameters, strict=False)  # `load_state_dict` reports another count
        if key in saved["state"]
    }
    return {**saved, "state": state}


def _slice_like(value: Any, like: Any, *, copy: bool = False) -> Any:
    """Shard a full tensor as `like` is sharded. With `copy`, the result does not refer to the mapped file."""
    if not isinstance(value, torch.Tensor):
        return value
    if not isinstance(like, DTensor) or value.shape != like.shape:
        return value.clone() if copy else value
    local = value[local_index(like)].to(like.device if copy else "cpu", copy=copy)
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
