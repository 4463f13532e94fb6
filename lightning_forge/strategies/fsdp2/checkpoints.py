"""Lightning checkpoints of a model with DTensors: a folder of shards, or one file.

They are read into the dictionary that a run on one device would get, so that Lightning restores the module, the
callbacks and the optimizers in its usual order, and their hooks see what they saved.
"""

import copy
import os
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_forge.strategies.fsdp2 import _torch, tensor

_REST = "meta.pt"  # where Lightning puts all but the weights and the optimizers


def named_state(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return an optimizer's state with the names of the parameters in place of their numbers."""
    saved, names = optimizer.state_dict(), {id(parameter): name for name, parameter in module.named_parameters()}
    keys = {key: names.get(id(parameter), str(key)) for key, parameter in _parameters(optimizer, saved).items()}
    groups = [group | {"params": [keys[key] for key in group["params"]]} for group in saved["param_groups"]]
    return saved | {"state": {keys.get(key, key): each for key, each in saved["state"].items()}, "param_groups": groups}


def for_saving(checkpoint: dict[str, Any], *, distributed: bool, is_first: bool) -> dict[str, Any]:
    """Return what this rank saves. Collective.

    Only the weights and optimizers of a distributed checkpoint are saved by all ranks, so any other sharded tensor,
    such as a callback's average of the weights, is gathered.
    """

    def whole(value: Tensor) -> Tensor | None:
        if not isinstance(value, DTensor):
            return value
        gathered = cast(DTensor, value.detach()).full_tensor()
        return gathered.cpu() if is_first else None

    def shard(value: Tensor) -> Tensor:
        return tensor.plain(value) if isinstance(value, DTensor) else value

    sharded = ("state_dict", "optimizer_states") if distributed else ()
    saved = {key: _mapped(shard if key in sharded else whole, value) for key, value in checkpoint.items()}
    if distributed and not is_first:  # a buffer may differ between the ranks, and DDP saves the first one's
        saved["state_dict"] = {key: each for key, each in saved["state_dict"].items() if isinstance(each, DTensor)}
    return saved


def read(module: nn.Module, path: Any, weights_only: bool | None, *, optimizers: bool) -> dict[str, Any]:
    """Read a checkpoint, of whose tensors a rank touches only its own part. Collective."""
    current = module.state_dict(keep_vars=True) | dict(module.named_parameters())
    if os.path.isfile(path):
        checkpoint: dict[str, Any] = torch.load(path, mmap=True, map_location="cpu", weights_only=weights_only)
        weights = checkpoint["state_dict"]
        for key, value in weights.items():
            if not tensor.is_sharded(like := current.get(key)) and _fits(value, like):
                weights[key] = tensor.sharded_like(like, tensor.own_part(value, like))
        return checkpoint
    if not os.path.isfile(os.path.join(path, _REST)):
        raise FileNotFoundError(f"{path} is neither a local file nor the folder of a distributed checkpoint.")
    return _read_folder(path, current, weights_only, optimizers=optimizers)


def _read_folder(path: Any, current: dict[str, Any], weights_only: bool | None, *, optimizers: bool) -> dict[str, Any]:
    metadata = FileSystemReader(path).read_metadata()
    flat: dict[str, Any] = {}
    likes = {}
    for name, item in metadata.state_dict_metadata.items():
        section, *keys = metadata.planner_data[name]
        if section != "state_dict" and not optimizers:
            continue
        flat[name] = None
        if isinstance(item, TensorStorageMetadata):
            like = current.get(keys[0] if section == "state_dict" else keys[min(1, len(keys) - 1)])
            if isinstance(like, DTensor) and like.shape == item.size:
                device = "cpu" if section == "state_dict" else like.device
                shard = torch.empty_like(_torch.shard_of(like), dtype=item.properties.dtype, device=device)
                likes[name] = tensor.sharded_like(like, shard)
                flat[name] = tensor.plain(likes[name])
            else:
                flat[name] = torch.empty(item.size, dtype=item.properties.dtype, device="cpu")
    dcp.load(flat, checkpoint_id=path)  # type: ignore[attr-defined]
    sections = _nested({metadata.planner_data[name]: value for name, value in (flat | likes).items()})
    rest: dict[str, Any] = torch.load(os.path.join(path, _REST), map_location="cpu", weights_only=weights_only)
    rest["state_dict"] = sections.pop("state_dict", {})
    if sections:
        rest["optimizer_states"] = [{"state": {}} | sections[f"optimizer_{n}"] for n in range(len(sections))]
    return rest


def own_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's saved state, sharded as its parameters are. None of it refers to a mapped file."""

    def own(value: Tensor, like: Tensor | None) -> Tensor:
        if _fits(value, like):
            assert like is not None
            return tensor.sharded_like(like, tensor.own_part(value, like).to(like.device, copy=True))
        return value if isinstance(value, DTensor) else value.clone()

    parameters = _parameters(optimizer, saved)
    state = {
        key: _mapped(lambda value: own(value, parameters.get(key)), each)  # noqa: B023
        for key, each in saved["state"].items()
    }
    return saved | {"state": state}


def _fits(value: Any, like: Any) -> bool:
    return isinstance(like, DTensor) and type(value) is Tensor and value.shape == like.shape


def _parameters(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, Tensor]:
    """`load_state_dict` pairs them up in this way too, and reports another count."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    return dict(zip(keys, (each for group in optimizer.param_groups for each in group["params"]), strict=False))


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors. A container is copied only if one of them changes."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, dict | list | tuple):
        return value
    items = dict(value if isinstance(value, dict) else enumerate(value))
    changed = {key: new for key, each in items.items() if (new := _mapped(function, each)) is not each}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)((items | changed).values())
    result = copy.copy(value)
    for key, each in changed.items():
        result[key] = each
    return result


def _nested(flat: dict[tuple[Any, ...], Any]) -> Any:
    """Undo the flattening of a distributed checkpoint, in whose paths a number is an index into a list."""
    if () in flat:
        return flat[()]
    children: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for (key, *rest), value in flat.items():
        children.setdefault(key, {})[tuple(rest)] = value
    nested = {key: _nested(inner) for key, inner in children.items()}
    is_list = nested and all(type(key) is int for key in nested)
    return [nested.get(index) for index in range(max(nested) + 1)] if is_list else nested
