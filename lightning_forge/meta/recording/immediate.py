"""Running an op while recording, because it cannot be deferred."""

from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import ConstantNode, TensorLayout, Version, map_arguments, tensors_in
from lightning_forge.meta.recording.op_tables import generator_of, is_random, written_tensors
from lightning_forge.meta.recording.storage import DeferredStorage, deferred_storage, mark_new, value_on
from lightning_forge.meta.replay.executor import ValueCache, observe, state_at
from lightning_forge.meta.rng import tracking


def run_now(
    op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device, cache: ValueCache
) -> Any:
    """Run `op` on the values of its arguments. Deferred ones stay deferred, and keep what it writes to them."""
    tensors = tensors_in((args, kwargs))
    written = {
        deferred: tensor for tensor in written_tensors(op, args, kwargs) if (deferred := deferred_storage(tensor))
    }
    read = list(
        {deferred: None for tensor in tensors if (deferred := deferred_storage(tensor)) and deferred not in written}
    )
    data: dict[DeferredStorage, torch.UntypedStorage] = {}
    with _torch.plain_torch():
        for group, own in ((read, False), (list(written), True)):
            if group:
                data |= dict(zip(group, observe([deferred.version for deferred in group], cache, own=own), strict=True))
        values = {
            id(tensor): value_on(tensor, data[deferred]) for tensor in tensors if (deferred := deferred_storage(tensor))
        }
        if is_random(op) and (generator := generator_of(args, kwargs) or tracking.default_generator(device)):
            tracking.settle(generator, state_at)
    args, kwargs = map_arguments(lambda value: values.get(id(value), value), (args, kwargs))
    result = op(*args, **kwargs)
    if written and op.namespace == "c10d":
        _torch.wait_for_collective(result)
    for deferred, tensor in written.items():
        layout = TensorLayout.of(values[id(tensor)])
        if layout != TensorLayout.of(tensor):  # an `out=` tensor that was resized
            tensor.set_(tensor.untyped_storage(), layout.offset, layout.shape, layout.stride)
        deferred.version = Version(ConstantNode(data[deferred], layout))
    originals = {id(values[id(tensor)]): tensor for tensor in tensors if id(tensor) in values}
    return map_arguments(lambda value: originals.get(id(value), _as_result(value, tensors, data)), result)


def _as_result(value: Any, inputs: list[Tensor], data: dict[DeferredStorage, torch.UntypedStorage]) -> Any:
    if not isinstance(value, Tensor) or value.layout != torch.strided or any(value is given for given in inputs):
        return value
    if any(value.untyped_storage() is storage for storage in data.values()):
        value = value.clone()  # never hand out memory that the recording still uses
    mark_new(value)
    return value
