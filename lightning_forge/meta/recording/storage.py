"""Which meta tensors are deferred, and turning them into real ones without changing their identity.

Call these functions with `__torch_function__` turned off, so that tensors answer truthfully.
"""

import itertools
import weakref
from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage
from torch.utils.hooks import unserializable_hook

from lightning_forge.common._torch import EXTRA_STATE
from lightning_forge.common.checkpoints import WeightSource
from lightning_forge.errors import MaterializeError
from lightning_forge.meta import _torch
from lightning_forge.meta.graph import CheckpointNode, ConstantNode, ReadArgument, TensorLayout, Version
from lightning_forge.meta.recording.deferred_tensor import unguard
from lightning_forge.meta.replay.executor import ValueCache, observe

META = torch.device("meta")
_DEFERRED = "_lightning_forge_deferred"
_NEW = "_lightning_forge_new"
_serials = itertools.count()


class DeferredStorage:
    """The state of one meta storage that stands for a real one.

    Attributes:
        version: Its contents.
        data: The real storage, once there is one. A tensor that no mode had seen by then, such as a `Parameter` that
            only a closure holds, is put on it when it turns up.
        writes: A version, and how often each of its tensors had been written by then. None if that says nothing.
        most_writes: The highest of those counts so far.
        left_at: Its version when the recording ended, if `most_writes` holds for that.
        has_lost_write: Whether a write to it went unrecorded.
        last_materialized: Storages with a lower `serial` were made before the latest `materialize` ended.
    """

    last_materialized: ClassVar[int] = -1

    def __init__(self, storage: UntypedStorage, version: Version) -> None:
        self.version = version
        self.device = version.output.device
        self.data: UntypedStorage | None = None
        self.serial = next_serial()
        self.writes: tuple[Version | None, dict[int, int]] | None = None, {}
        self.most_writes, self.has_lost_write = 0, False
        self.left_at: Version | None = None
        self._tracked: dict[int, weakref.ref[Tensor]] = {}
        setattr(storage, _DEFERRED, self)

    def track(self, tensor: Tensor) -> None:
        """Remember a tensor on this storage."""
        if self.writes and ((known := self._tracked.get(id(tensor))) is None or known() is None):
            self.writes[1].pop(id(tensor), None)  # that of a dead tensor
        self._tracked[id(tensor)] = weakref.ref(tensor)

    def untrack(self) -> list[Tensor]:
        """Drop the weak references, which would make `torch.utils.swap_tensors` refuse, and return the tensors."""
        tensors, self._tracked = self.tensors(), {}
        return tensors

    def tensors(self) -> list[Tensor]:
        """The tracked tensors that are still on this storage."""
        alive = (reference() for reference in self._tracked.values())
        tensors = [tensor for tensor in alive if tensor is not None and deferred_storage(tensor) is self]
        self._tracked = {id(tensor): self._tracked[id(tensor)] for tensor in tensors}
        return tensors


def next_serial() -> int:
    """A number above the `serial` of every deferred storage so far."""
    return next(_serials)


def deferred_storage(tensor: Tensor) -> DeferredStorage | None:
    """The storage of a deferred tensor. Real tensors, plain meta tensors and wrappers have none."""
    if not tensor.is_meta or not _torch.has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), _DEFERRED, None)


def deferred_storages(tensor: Tensor) -> list[DeferredStorage]:
    """The storage of a deferred tensor, or those inside a wrapper such as DTensor."""
    if deferred := deferred_storage(tensor):
        return [deferred]
    return (
        [deferred for inner in _torch.inner_tensors(tensor) for deferred in deferred_storages(inner)]
        if tensor.is_meta
        else []
    )


def read_of(tensor: Tensor) -> ReadArgument:
    """The present value of a tensor. A real one is copied, since it may change before the replay."""
    if deferred := deferred_storage(tensor):
        return ReadArgument(deferred.version, TensorLayout.of(tensor))
    copy = tensor.detach().clone()
    return ReadArgument(constant(copy), TensorLayout.of(copy))


def value_on(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """What a deferred tensor shows, given the real contents of its storage."""
    value = TensorLayout.of(tensor).over(storage)
    _torch.copy_lazy_signs(tensor, value)
    return value


def constant(tensor: Tensor) -> Version:
    """A version that takes over the storage of a real tensor."""
    return Version(ConstantNode(tensor.untyped_storage(), TensorLayout.of(tensor)))


def new_deferred(version: Version, layout: TensorLayout) -> Tensor:
    """A new deferred tensor."""
    storage = UntypedStorage(version.output.nbytes, device=META)
    tensor = layout.over(storage)
    DeferredStorage(storage, version).track(tensor)
    return tensor


def checkpoint_tensor(source: WeightSource, key: str) -> Tensor:
    """A deferred tensor that is read from a checkpoint. Extra state goes to a module's code, so it is read now."""
    if key.endswith(EXTRA_STATE) or not source.shapes[key].numel():
        return source.read(key)
    version = Version(CheckpointNode(source, key))
    return new_deferred(version, version.output.layout)


def tracked(tensors: Iterable[Tensor]) -> list[DeferredStorage]:
    """Track these tensors, or those inside them, and return their deferred storages."""
    found = []
    for tensor in tensors:
        if deferred := deferred_storage(tensor):
            deferred.track(tensor)
            found.append(deferred)
        elif tensor.is_meta:
            found += tracked(_torch.inner_tensors(tensor))
    return list(dict.fromkeys(found))


def mark_new(tensor: Tensor, new: bool = True) -> None:
    """Note that a real tensor was made while recording, and so belongs to what `materialize` converts and moves."""
    if _torch.has_storage(tensor) and not tensor.is_meta and not _torch.inner_tensors(tensor):
        setattr(tensor.untyped_storage(), _NEW, new)


def is_new(tensor: Tensor) -> bool:
    """Whether `mark_new` holds for a tensor."""
    return _torch.has_storage(tensor) and getattr(tensor.untyped_storage(), _NEW, False)


def rebind(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, also between the meta device and a real one. `data` is used up."""
    grad, loses_graph = tensor.grad if tensor.is_leaf else None, data.is_leaf and not tensor.is_leaf
    if data.is_leaf and (data.is_floating_point() or data.is_complex()):
        data.requires_grad_(tensor.requires_grad)
    if grad is not None and not data.is_meta:
        materialize_now([grad], ValueCache())
    _torch.swap_contents(tensor, data)
    _torch.reattach_hooks(tensor)
    if loses_graph and tensor.requires_grad:
        tensor.register_hook(_refuse_gradient)
    if grad is not None and grad.is_meta == tensor.is_meta:
        tensor.grad = grad.to(tensor)


@unserializable_hook  # type: ignore[untyped-decorator]
def _refuse_gradient(gradient: Tensor) -> None:
    raise MaterializeError(
        f"The loss uses a tensor of shape {tuple(gradient.shape)} that was computed from a parameter while the model "
        "was built. Its gradient would reach that parameter in eager, and cannot under deferred initialization. If it "
        "is meant as a constant, `detach()` it there. Otherwise compute it in `forward`."
    )


def install(deferred: DeferredStorage, storage: UntypedStorage) -> None:
    """Put each tensor of `deferred` on the real `storage`."""
    tensors = deferred.tensors()
    bases = [_torch.view_base(tensor) if tensor.grad_fn is not None else None for tensor in tensors]
    for tensor, base in sorted(zip(tensors, bases, strict=True), key=lambda pair: pair[1] is not None):
        layout = TensorLayout.of(tensor)
        if base is not None and not base.is_meta and base.dtype == layout.dtype:
            with torch.enable_grad():  # gradients keep flowing through a view of a parameter
                data = base.as_strided(layout.shape, layout.stride, layout.offset)
        else:
            data = layout.over(storage)
        unguard(tensor)
        _torch.copy_lazy_signs(tensor, data)
        rebind(tensor, data)
    deferred.data, deferred.version = storage, Version(ConstantNode(storage, deferred.version.output.frame))


def materialize_now(tensors: Iterable[Tensor], cache: ValueCache) -> None:
    """Give tensors their data now, because the constructor needs their memory."""
    with _torch.plain_torch():
        storages = tracked(tensors)
        waiting = [deferred for deferred in storages if deferred.data is None]
        computed = dict(zip(waiting, observe([deferred.version for deferred in waiting], cache, own=True), strict=True))
        for storage in computed.values():
            setattr(storage, _NEW, True)
        for deferred in storages:
            install(deferred, computed[deferred] if deferred.data is None else deferred.data)


def refresh(tensor: Tensor) -> None:
    """Drop the guard of a tensor that has data. A wrapper is moved off `meta` once its inner tensors have data."""
    if deferred_storages(tensor):
        return
    unguard(tensor)
    inner = _torch.inner_tensors(tensor)
    for part in inner:
        refresh(part)
    if inner and tensor.is_meta and not any(part.is_meta for part in inner):
        rebind(tensor, _torch.rewrap(tensor))
