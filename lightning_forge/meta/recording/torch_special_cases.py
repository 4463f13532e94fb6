"""Functions of torch that are recorded as one step.

Each begins by asking whether a tensor `is_meta`, and returns at once if it is. That question is the only hook they
offer, so the asking frame tells which function it is. These are shortcuts only: a function that is not recognized,
because torch has changed or it is someone's copy, is told that the tensor is real, and gives the same result by
computing values while recording.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import (
    CheckpointNode,
    ConstantNode,
    OpNode,
    ReadArgument,
    Version,
    lineage,
    map_arguments,
)
from lightning_forge.meta.recording.dispatch_mode import OpRecorder
from lightning_forge.meta.recording.storage import deferred_storage
from lightning_forge.meta.rng import tiles
from lightning_forge.meta.rng.tracking import RandomNode

_SMALL_CONSTANT = 1 << 16


def record(recorder: OpRecorder) -> bool:
    """If the function that is asking `is_meta` is a special case, record its work and return True."""
    if (frame := _torch.asking_frame()) is None or frame.f_code.co_name not in _SPECIAL_CASES:
        return False
    handle, names = _SPECIAL_CASES[frame.f_code.co_name]
    return set(names) <= frame.f_locals.keys() and handle(recorder, *(frame.f_locals[name] for name in names))


def _truncated_normal(recorder: OpRecorder, tensor: Tensor, generator: torch.Generator | None, *values: Any) -> bool:
    """Rejection sampling looks at its values, which would draw the whole model while recording."""
    if not all(isinstance(value, int | float) for value in values):
        return False
    _, std, low, high = values
    with _torch.plain_torch():
        if not (deferred_storage(tensor) and tensor.is_floating_point() and std > 0 and low < high):
            return False
        recorder.write(tensor, tiles.truncated_normal_, values, generator=generator, random=True)
    return True


def _scatter(recorder: OpRecorder, output: Tensor, pieces: list[Tensor], mesh: Any, mesh_dim: int) -> bool:
    """A rank whose recording equals the source rank's can make its own piece."""
    if not _same_on_all_ranks(pieces, mesh, mesh_dim):
        return False
    with torch.no_grad():
        output.copy_(pieces[mesh.get_coordinate()[mesh_dim]])
    return True


def _broadcast(recorder: OpRecorder, tensor: Tensor, mesh: Any, mesh_dim: int) -> bool:
    return _same_on_all_ranks([tensor], mesh, mesh_dim)


def _same_on_all_ranks(tensors: list[Tensor], mesh: Any, mesh_dim: int) -> bool:
    with _torch.plain_torch():
        found = [deferred_storage(tensor) for tensor in tensors]
        digest = _fingerprint([deferred.version for deferred in found if deferred]) if all(found) else 0
        extremes = torch.tensor([digest, -digest], device=mesh.device_type)
        torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, mesh.get_group(mesh_dim))
        return digest != 0 and extremes.tolist() == [digest, -digest]


def _fingerprint(versions: list[Version]) -> int:
    """A hash of how values are computed, or 0 if that involves more data than is worth hashing."""
    digest = hashlib.blake2b(digest_size=7)
    for node in lineage(versions):
        if isinstance(node, OpNode):
            arguments = map_arguments(_same_on_any_rank, (node.args, node.kwargs))
            made = node.default_dtype, [output.layout for output in node.outputs]
            draw = isinstance(node, RandomNode) and node.start.key
            digest.update(repr((node.function.__name__, arguments, made, draw)).encode())
        elif isinstance(node, CheckpointNode):
            digest.update(repr((node.source.path, node.key)).encode())
        elif isinstance(node, ConstantNode):
            if node.storage.nbytes() > _SMALL_CONSTANT:
                return 0
            digest.update(bytes(node.storage.cpu().tolist()))
    return int.from_bytes(digest.digest(), "little")


def _same_on_any_rank(argument: Any) -> Any:
    if isinstance(argument, ReadArgument):
        return argument.layout
    return argument.type if isinstance(argument, torch.device) else argument


_SPECIAL_CASES: dict[str, tuple[Callable[..., bool], tuple[str, ...]]] = {
    "_no_grad_trunc_normal_": (_truncated_normal, ("tensor", "generator", "mean", "std", "a", "b")),
    "mesh_scatter": (_scatter, ("output", "scatter_list", "mesh", "mesh_dim")),
    "mesh_broadcast": (_broadcast, ("tensor", "mesh", "mesh_dim")),
    # FSDP2 compares addresses to see whether a shard has moved. It does so again before the first step.
    "reset_sharded_param": (lambda recorder: True, ()),
}
