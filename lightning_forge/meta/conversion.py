"""Changing a model's tensors as they are materialized: their device and dtype, or for a replacement."""

import dataclasses

import torch
from torch import Tensor, nn

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import NodeOutput, OpNode, ReadArgument, TensorLayout, Version, WrittenArgument
from lightning_forge.meta.recording.discovery import TensorRef
from lightning_forge.meta.recording.dispatch_mode import indexed
from lightning_forge.meta.recording.storage import (
    DeferredStorage,
    deferred_storage,
    deferred_storages,
    mark_new,
    new_deferred,
    rebind,
)


def as_device(value: torch.device | str | int | None) -> torch.device | None:
    """Return the device that `value` names, or raise `ValueError` if no tensor can be put there."""
    if value is None:
        return None
    try:
        device = indexed(torch.device(value))
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"`device={value!r}` cannot be used: {error}") from error
    if device.type == "meta":
        raise ValueError("`device` must be a device that holds data, not 'meta'.")
    return device


def convert(item: TensorRef, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """Do to a parameter or buffer what `Module.to` would. For a deferred one, that is only recorded."""
    tensor, local = item.tensor, _torch.local_part(item.tensor)
    deferred = deferred_storage(local)
    if _torch.inner_tensors(local) or (deferred is None and local is not tensor):
        return  # other wrappers lay out their data in their own way
    here = deferred.device if deferred else tensor.device
    if local is not tensor:  # a shard stays on its mesh, or where FSDP2 has offloaded it
        device = None
    device, dtype = device or here, dtype if dtype and tensor.is_floating_point() else tensor.dtype
    if (device, dtype) == (here, tensor.dtype):
        return
    if deferred is None:
        mark_new(tensor, False)
        replace(item, tensor.to(device, dtype))
        return
    if local is tensor:
        layout = TensorLayout.of(torch.empty_like(tensor, dtype=dtype))
        _move(tensor, _converted(deferred, TensorLayout.of(tensor), layout, device))
        return
    # FSDP2 keeps a padded tensor around the shard, which would otherwise be materialized too, in the old dtype.
    frame = deferred.version.output.frame
    whole = _converted(deferred, frame, dataclasses.replace(frame, dtype=dtype), device)
    for view in deferred.tensors():
        _move(view, dataclasses.replace(TensorLayout.of(view), dtype=dtype).over(whole.untyped_storage()))
    wrapper = _torch.with_local_part(tensor, local)
    _torch.set_local_part(tensor, wrapper)
    rebind(tensor, wrapper)


def _converted(deferred: DeferredStorage, old: TensorLayout, new: TensorLayout, device: torch.device) -> Tensor:
    output = NodeOutput.whole(new, device)
    node = OpNode(
        torch.ops.aten.copy_.default,
        (WrittenArgument(0, new), ReadArgument(deferred.version, old)),
        {},
        [output],
        [deferred.version],
    )
    return new_deferred(Version(node), new)


def _move(tensor: Tensor, data: Tensor) -> None:
    rebind(tensor, data)
    deferred_storages(tensor)[0].track(tensor)


def replace(item: TensorRef, replacement: object) -> None:
    """Put a tensor in the place of another. A parameter keeps its identity if a plain tensor replaces it."""
    tensor = item.tensor
    if replacement is None or replacement is tensor:
        return
    if not isinstance(replacement, Tensor):
        raise TypeError(f"`on_tensor` must return a tensor or None, but for `{item.name}` gave {replacement!r}.")
    if isinstance(tensor, nn.Parameter) and not isinstance(replacement, nn.Parameter):
        trainable = tensor.requires_grad and (replacement.is_floating_point() or replacement.is_complex())
        if type(replacement) is Tensor and _torch.can_set_data(tensor, replacement):
            tensor.requires_grad_(trainable).data = replacement
            return
        replacement = nn.Parameter(replacement, trainable)
    for place, key in item.places:
        place[key] = replacement
    item.tensor = replacement
