"""Running an op while recording, because it cannot be deferred."""

from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import cells, internals, streams
from lightning_forge.meta.graph import Constant, Geometry, Version, map_arguments, tensors_in
from lightning_forge.meta.ops import generator_of, is_random, written_tensors
from lightning_forge.meta.replay import Cache, observe, state_at


def run_now(
    op: internals.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device, cache: Cache
) -> Any:
    """Run `op` on the values of its arguments. Deferred ones stay deferred, and keep what it writes to them."""
    tensors = tensors_in((args, kwargs))
    written = {cell: tensor for tensor in written_tensors(op, args, kwargs) if (cell := cells.cell_of(tensor))}
    read = list({cell: None for tensor in tensors if (cell := cells.cell_of(tensor)) and cell not in written})
    storages: dict[cells.Cell, torch.UntypedStorage] = {}
    with internals.plain_torch():
        for group, own in ((read, False), (list(written), True)):
            if group:
                storages |= dict(zip(group, observe([cell.version for cell in group], cache, own=own), strict=True))
        values = {
            id(tensor): cells.value_on(tensor, storages[cell]) for tensor in tensors if (cell := cells.cell_of(tensor))
        }
        if is_random(op) and (generator := generator_of(args, kwargs) or streams.default_generator(device)):
            streams.settle(generator, state_at)
    args, kwargs = map_arguments(lambda value: values.get(id(value), value), (args, kwargs))
    result = op(*args, **kwargs)
    if written and op.namespace == "c10d":
        internals.wait_for_collective(result)
    for cell, tensor in written.items():
        geometry = Geometry.of(values[id(tensor)])
        if geometry != Geometry.of(tensor):  # an `out=` tensor that was resized
            tensor.set_(tensor.untyped_storage(), geometry.offset, geometry.shape, geometry.stride)
        cell.version = Version(Constant(storages[cell], geometry))
    originals = {id(values[id(tensor)]): tensor for tensor in tensors if id(tensor) in values}
    return map_arguments(lambda value: originals.get(id(value), _as_result(value, tensors, storages)), result)


def _as_result(value: Any, inputs: list[Tensor], storages: dict[cells.Cell, torch.UntypedStorage]) -> Any:
    if not isinstance(value, Tensor) or value.layout != torch.strided or any(value is given for given in inputs):
        return value
    if any(value.untyped_storage() is storage for storage in storages.values()):
        value = value.clone()  # never hand out memory that the recording still uses
    cells.mark_new(value)
    return value
