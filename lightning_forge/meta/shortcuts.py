"""Functions of torch that are recorded as one step.

Each begins by asking whether a tensor `is_meta`, and returns at once if it is. That question is the only hook they
offer, so the asking frame tells which function it is. These are shortcuts only: a function that is not recognized,
because torch has changed or it is someone's copy, is told that the tensor is real, and gives the same result by
computing values while recording.
"""

import hashlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_forge.meta import cells, counter, internals
from lightning_forge.meta.graph import Call, Constant, Read, Version, lineage, map_arguments
from lightning_forge.meta.recorder import Recorder

_SMALL_CONSTANT = 1 << 16


def asker() -> FrameType | None:
    """The frame that is asking `is_meta`, if it is torch's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_globals.get("__package__") == __package__ or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    return frame if frame and str(frame.f_globals.get("__name__")).startswith("torch.") else None


def take(recorder: Recorder) -> bool:
    """If the function that is asking `is_meta` has a shortcut, record its work and return True."""
    if (frame := asker()) is None:
        return False
    shortcut = _SHORTCUTS.get(frame.f_code.co_name)
    code = frame.f_code
    if shortcut is None or not set(shortcut[1]) <= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]):
        return False
    return shortcut[0](recorder, *(frame.f_locals[name] for name in shortcut[1]))


def _truncated_normal(recorder: Recorder, tensor: Tensor, generator: torch.Generator | None, *values: Any) -> bool:
    """Rejection sampling looks at its values, which would draw the whole model while recording."""
    if not all(isinstance(value, int | float) for value in values):
        return False
    _, std, low, high = values
    with internals.plain_torch():
        if not (cells.cell_of(tensor) and tensor.is_floating_point() and std > 0 and low < high):
            return False
        recorder.write(tensor, counter.truncated_normal_, values, generator=generator, random=True)
    return True


def _scatter(recorder: Recorder, output: Tensor, pieces: list[Tensor], mesh: Any, mesh_dim: int) -> bool:
    """A rank whose recording equals the source rank's can make its own piece."""
    if not _same_on_all_ranks(pieces, mesh, mesh_dim):
        return False
    with torch.no_grad():
        output.copy_(pieces[mesh.get_coordinate()[mesh_dim]])
    return True


def _broadcast(recorder: Recorder, tensor: Tensor, mesh: Any, mesh_dim: int) -> bool:
    return _same_on_all_ranks([tensor], mesh, mesh_dim)


def _same_on_all_ranks(tensors: list[Tensor], mesh: Any, mesh_dim: int) -> bool:
    with internals.plain_torch():
        found = [cells.cell_of(tensor) for tensor in tensors]
        digest = _fingerprint([cell.version for cell in found if cell]) if all(found) else 0
        extremes = torch.tensor([digest, -digest], device=mesh.device_type)
        torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, mesh.get_group(mesh_dim))
        return digest != 0 and extremes.tolist() == [digest, -digest]


def _fingerprint(versions: list[Version]) -> int:
    """A hash of how values are computed, or 0 if that involves more data than is worth hashing."""
    digest = hashlib.blake2b(digest_size=7)
    for node in lineage(versions):
        if isinstance(node, Call):
            args = map_arguments(lambda value: value.geometry if isinstance(value, Read) else value, node.args)
            digest.update(repr((node.function.__name__, args, node.start and node.start.key)).encode())
        elif isinstance(node, Constant):
            if node.storage.nbytes() > _SMALL_CONSTANT:
                return 0
            digest.update(bytes(node.storage.cpu().tolist()))
    return int.from_bytes(digest.digest(), "little")


_SHORTCUTS: dict[str, tuple[Callable[..., bool], tuple[str, ...]]] = {
    "_no_grad_trunc_normal_": (_truncated_normal, ("tensor", "generator", "mean", "std", "a", "b")),
    "mesh_scatter": (_scatter, ("output", "scatter_list", "mesh", "mesh_dim")),
    "mesh_broadcast": (_broadcast, ("tensor", "mesh", "mesh_dim")),
    # FSDP2 compares addresses to see whether a shard has moved. It does so again before the first step.
    "reset_sharded_param": (lambda recorder: True, ()),
}
