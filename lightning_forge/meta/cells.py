"""Which meta tensors are deferred, and turning them into real ones without changing their identity.

Call these functions with `__torch_function__` turned off, so that tensors answer truthfully.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, UntypedStorage

from lightning_forge.meta import internals
from lightning_forge.meta.graph import Constant, Geometry, Read, Version
from lightning_forge.meta.guard import unguard
from lightning_forge.meta.replay import Cache, observe

T = TypeVar("T")

META = torch.device("meta")
_CELL = "_lightning_forge_cell"
_NEW = "_lightning_forge_new"


class Cell:
    """The state of one deferred storage: its latest version, and the tensors on it."""

    live: ClassVar[weakref.WeakSet["Cell"]] = weakref.WeakSet()
    materializations = 0

    def __init__(self, storage: UntypedStorage, version: Version) -> None:
        self.version = version
        self.device = version.output.device
        self.made_after = Cell.materializations
        self._storage = weakref.ref(storage)
        self._tracked: dict[int, weakref.ref[Tensor]] = {}
        self._untraceable = 0
        setattr(storage, _CELL, self)
        Cell.live.add(self)

    def track(self, tensor: Tensor) -> None:
        """Remember a tensor on this storage."""
        self._tracked[id(tensor)] = weakref.ref(tensor)

    def forget_tensors(self) -> None:
        """Drop the weak references, which would make `torch.utils.swap_tensors` refuse."""
        self._tracked.clear()
        self._untraceable = 0

    def tensors(self) -> list[Tensor]:
        """The tracked tensors that are still on this storage."""
        alive = (reference() for reference in self._tracked.values())
        tensors = [tensor for tensor in alive if tensor is not None and cell_of(tensor) is self]
        self._tracked = {id(tensor): self._tracked[id(tensor)] for tensor in tensors}
        return tensors

    def _untracked(self) -> int:
        storage = self._storage()
        return 0 if storage is None else internals.tensors_on(storage) - len(self.tensors())

    def release(self) -> None:
        """Drop the recording of a storage that has been filled."""
        if (storage := self._storage()) is not None:
            delattr(storage, _CELL)
        Cell.live.discard(self)


def cell_of(tensor: Tensor) -> Cell | None:
    """The cell of a deferred tensor. Real tensors, plain meta tensors and wrappers have none."""
    if not tensor.is_meta or not internals.has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), _CELL, None)


def cells_in(tensor: Tensor) -> list[Cell]:
    """The cell of a deferred tensor, or those inside a wrapper such as DTensor."""
    if cell := cell_of(tensor):
        return [cell]
    return [cell for inner in internals.inner_tensors(tensor) for cell in cells_in(inner)] if tensor.is_meta else []


def read_of(tensor: Tensor) -> Read:
    """The present value of a tensor. A real one is copied, since it may change before the replay."""
    if cell := cell_of(tensor):
        return Read(cell.version, Geometry.of(tensor))
    copy = tensor.detach().clone()
    return Read(constant(copy), Geometry.of(copy))


def value_on(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """What a deferred tensor shows, given the real contents of its storage."""
    value = Geometry.of(tensor).over(storage)
    internals.copy_lazy_signs(tensor, value)
    return value


def constant(tensor: Tensor) -> Version:
    """A version that takes over the storage of a real tensor."""
    return Version(Constant(tensor.untyped_storage(), Geometry.of(tensor)))


def deferred(version: Version, geometry: Geometry) -> Tensor:
    """A new deferred tensor."""
    storage = UntypedStorage(version.output.nbytes, device=META)
    tensor = geometry.over(storage)
    Cell(storage, version).track(tensor)
    return tensor


def track_all(cells: Iterable[Cell]) -> None:
    """Find the tensors on these cells that no mode has seen, such as a `Parameter` that only a closure holds."""
    listed = list(cells)
    if all(cell._untracked() <= cell._untraceable for cell in listed):
        return
    wanted = set(listed)
    for tensor in instances_of(Tensor):
        if (cell := cell_of(tensor)) in wanted:
            cell.track(tensor)
    for cell in listed:
        cell._untraceable = cell._untracked()  # held by autograd alone


def instances_of(cls: type[T]) -> list[T]:
    """Every live object of a class. `isinstance` is avoided, as it runs the code of lazy proxies."""
    classes: set[type] = set()
    pending = [cls]
    while pending:
        classes.add(pending[-1])
        pending.extend(type.__subclasses__(pending.pop()))
    return [found for found in gc.get_objects() if type(found) in classes]


def mark_new(tensor: Tensor, new: bool = True) -> None:
    """Note that a real tensor was made while recording, and so belongs to what `materialize` converts and moves."""
    if internals.has_storage(tensor) and not tensor.is_meta and not internals.inner_tensors(tensor):
        setattr(tensor.untyped_storage(), _NEW, new)


def is_new(tensor: Tensor) -> bool:
    """Whether `mark_new` holds for a tensor."""
    return internals.has_storage(tensor) and getattr(tensor.untyped_storage(), _NEW, False)


def rebind(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, also between the meta device and a real one. `data` is used up."""
    grad = tensor.grad if tensor.is_leaf else None
    if data.is_leaf and (data.is_floating_point() or data.is_complex()):
        data.requires_grad_(tensor.requires_grad)
    if grad is not None and not data.is_meta:
        realize(cells_in(grad), Cache())
    internals.swap_contents(tensor, data)
    internals.reattach_hooks(tensor)
    if grad is not None and grad.is_meta == tensor.is_meta:
        tensor.grad = grad.to(tensor)


def install(cell: Cell, storage: UntypedStorage) -> None:
    """Put each tensor of `cell` on the real `storage`."""
    tensors = cell.tensors()
    bases = [internals.view_base(tensor) if tensor.grad_fn is not None else None for tensor in tensors]
    for tensor, base in sorted(zip(tensors, bases, strict=True), key=lambda pair: pair[1] is not None):
        geometry = Geometry.of(tensor)
        if base is not None and not base.is_meta and base.dtype == geometry.dtype:
            with torch.enable_grad():  # gradients keep flowing through a view of a parameter
                data = base.as_strided(geometry.shape, geometry.stride, geometry.offset)
        else:
            data = geometry.over(storage)
        unguard(tensor)
        internals.copy_lazy_signs(tensor, data)
        rebind(tensor, data)
    cell.release()


def realize(cells: Iterable[Cell], cache: Cache) -> None:
    """Give tensors their data now, because the constructor needs their memory."""
    listed = list(dict.fromkeys(cells))
    with internals.plain_torch():
        track_all(listed)
        for cell, storage in zip(listed, observe([cell.version for cell in listed], cache, own=True), strict=True):
            setattr(storage, _NEW, True)
            install(cell, storage)
