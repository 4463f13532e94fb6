"""Changing a model's tensors as they are filled: their device and dtype, or for a replacement."""

import dataclasses

import torch
from torch import Tensor, nn

from lightning_forge.meta import cells, internals
from lightning_forge.meta.discovery import Held
from lightning_forge.meta.graph import Call, Geometry, Output, Read, Version, Written
from lightning_forge.meta.recorder import indexed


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


def convert(item: Held, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """Do to a parameter or buffer what `Module.to` would. For a deferred one, that is only recorded."""
    tensor, local = item.tensor, internals.local_part(item.tensor)
    cell = cells.cell_of(local)
    if internals.inner_tensors(local) or (cell is None and local is not tensor):
        return  # other wrappers lay out their data in their own way
    here = cell.device if cell else tensor.device
    if local is not tensor:  # a shard stays on its mesh, or where FSDP2 has offloaded it
        device = None
    device, dtype = device or here, dtype if dtype and tensor.is_floating_point() else tensor.dtype
    if (device, dtype) == (here, tensor.dtype):
        return
    if cell is None:
        cells.mark_new(tensor, False)
        replace(item, tensor.to(device, dtype))
        return
    if local is tensor:
        geometry = Geometry.of(torch.empty_like(tensor, dtype=dtype))
        _move(tensor, _converted(cell, Geometry.of(tensor), geometry, device))
        return
    # FSDP2 keeps a padded tensor around the shard, which would otherwise be filled too, in the old dtype.
    frame = cell.version.output.frame
    whole = _converted(cell, frame, dataclasses.replace(frame, dtype=dtype), device)
    for view in cell.tensors():
        _move(view, dataclasses.replace(Geometry.of(view), dtype=dtype).over(whole.untyped_storage()))
    wrapper = internals.with_local_part(tensor, local)
    internals.set_local_part(tensor, wrapper)
    cells.rebind(tensor, wrapper)


def _converted(cell: cells.Cell, old: Geometry, new: Geometry, device: torch.device) -> Tensor:
    output = Output(new.numel * new.dtype.itemsize, device, new, None, new)
    call = Call(torch.ops.aten.copy_.default, (Written(0, new), Read(cell.version, old)), {}, [output], [cell.version])
    return cells.deferred(Version(call), new)


def _move(tensor: Tensor, data: Tensor) -> None:
    cells.rebind(tensor, data)
    cells.cells_in(tensor)[0].track(tensor)


def replace(item: Held, replacement: object) -> None:
    """Put a tensor in the place of another. A parameter keeps its identity if a plain tensor replaces it."""
    tensor = item.tensor
    if replacement is None or replacement is tensor:
        return
    if not isinstance(replacement, Tensor):
        raise TypeError(f"`on_tensor` must return a tensor or None, but for `{item.name}` gave {replacement!r}.")
    if isinstance(tensor, nn.Parameter) and not isinstance(replacement, nn.Parameter):
        trainable = tensor.requires_grad and (replacement.is_floating_point() or replacement.is_complex())
        if type(replacement) is Tensor and internals.can_set_data(tensor, replacement):
            tensor.requires_grad_(trainable).data = replacement
            return
        replacement = nn.Parameter(replacement, trainable)
    for place, key in item.places:
        place[key] = replacement
    item.tensor = replacement
