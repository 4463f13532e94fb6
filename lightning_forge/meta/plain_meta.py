"""Giving a recording to tensors that were made on the plain meta device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.meta import _torch
from lightning_forge.meta.graph import (
    NodeOutput,
    OpNode,
    ReadArgument,
    TensorLayout,
    UnknownNode,
    Version,
    lineage,
    map_arguments,
)
from lightning_forge.meta.recording import discovery
from lightning_forge.meta.recording.context import deferring
from lightning_forge.meta.recording.discovery import TensorRef
from lightning_forge.meta.recording.op_tables import OVERWRITES, written_tensors
from lightning_forge.meta.recording.storage import (
    DeferredStorage,
    deferred_storage,
    deferred_storages,
    is_new,
    new_deferred,
    next_serial,
)

_METHODS = ("reset_parameters", _torch.PRIVATE_RESET)


def adopt_plain_meta(module: nn.Module) -> list[TensorRef]:
    """Defer the plain meta tensors of `module`, with unknown values. Return them, and any still unknown from before."""
    with _torch.plain_torch():
        # A meta tensor inside some object may be a mere description of a shape.
        held = [held for held in discovery.held_tensors(module, deep=False).values() if held.tensor.is_meta]
        for item in held:
            tensor = _torch.local_part(item.tensor)
            if not deferred_storages(tensor) and not _torch.inner_tensors(tensor):
                storage, layout = tensor.untyped_storage(), TensorLayout.of(tensor)
                output = NodeOutput(storage.nbytes(), torch.device("cpu"), layout, None, layout)
                DeferredStorage(storage, Version(UnknownNode([output])))
        found = [
            item for item in held if any(is_blank(deferred.version) for deferred in deferred_storages(item.tensor))
        ]
    if found:
        with deferring():
            for item in found:
                item.tensor.dim()  # lets the function mode see it
    return found


def is_blank(version: Version) -> bool:
    """Whether a storage was made on the plain meta device, and has at most been converted since."""
    node = version.node
    is_conversion = isinstance(node, OpNode) and node.function is torch.ops.aten.copy_.default and len(node.needs) == 1
    return isinstance(node, UnknownNode) or (is_conversion and is_blank(node.needs[0]))


def record_resets(module: nn.Module) -> tuple[str, ...]:
    """Record `reset_parameters` for the plain meta tensors of `module`, and return their names.

    Call this before sharding such a model. Tensors that have data or a recording are left as they are.
    """
    blank = adopt_plain_meta(module)
    if not blank:
        return ()
    with deferring():
        shards = {id(item.tensor): _unshard(item) for item in blank if _torch.is_dtensor(item.tensor)}
        with _torch.no_torch_function():
            tensors = [shards.get(id(item.tensor), item.tensor) for item in blank]
            protect = _OnlyWrite({deferred for tensor in tensors for deferred in deferred_storages(tensor)})
        try:
            with protect, torch.no_grad():
                for child in _children_first(module, {id(owner) for item in blank for owner in item.modules}, {}):
                    method = next((getattr(child, name) for name in _METHODS if hasattr(child, name)), None)
                    if callable(method):
                        method()
        finally:
            for item in blank:
                if id(item.tensor) in shards:
                    _reshard(item, shards[id(item.tensor)])
    return tuple(item.name for item in blank)


def _children_first(module: nn.Module, owners: set[int], seen: dict[int, bool]) -> Iterator[nn.Module]:
    """The modules with a blank tensor at or below them, in the order in which constructors end."""
    for child in module.children():
        if id(child) not in seen:
            yield from _children_first(child, owners, seen)
    seen[id(module)] = id(module) in owners or any(seen[id(child)] for child in module.children())
    if seen[id(module)]:
        yield module


def _unshard(item: TensorRef) -> Tensor:
    """Put a full tensor in a DTensor's place, or every rank would draw the same shard."""
    with _torch.plain_torch():
        layout = TensorLayout.contiguous(item.tensor.shape, item.tensor.dtype)
        output = NodeOutput.whole(layout, torch.device("cpu"))
        full = nn.Parameter(new_deferred(Version(UnknownNode([output])), layout), item.tensor.requires_grad)
    for place, key in item.places:
        place[key] = full
    return full


def _reshard(item: TensorRef, full: Tensor) -> None:
    for place, key in item.places:
        place[key] = item.tensor
    with torch.no_grad():
        _torch.local_part(item.tensor).copy_(full[_torch.local_index(item.tensor)])


class _OnlyWrite(_torch.DispatchMode):
    """Drops writes to older tensors other than those on `allowed`: a parent may reset a child that has data."""

    def __init__(self, allowed: set[DeferredStorage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allowed, self._first_new = allowed, next_serial()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.no_torch_function():
            written = [] if torch.Tag.inplace_view in op.tags else written_tensors(op, args, kwargs)
            if written and all(map(self._is_closed, written)) and args and args[0] is written[0]:
                return args[0]
            return op(*args, **kwargs)

    def _is_closed(self, tensor: Tensor) -> bool:
        local = _torch.local_part(tensor)
        if deferred := deferred_storage(local):
            return deferred.serial < self._first_new and deferred not in self._allowed
        return not local.is_meta and not is_new(local)


def is_unwritten(tensor: Tensor) -> bool:
    """Whether some element of a deferred tensor has no known value."""
    local = _torch.local_part(tensor)
    deferred = deferred_storage(local)
    if deferred is None or not any(isinstance(node, UnknownNode) for node in lineage([deferred.version])):
        return False
    return _is_unknown(ReadArgument(deferred.version, TensorLayout.of(local)))


def _is_unknown(read: ReadArgument) -> bool:
    """Follow the writes to one storage backwards, until they have covered all of `read`."""
    version: Version | None = read.version
    if not read.layout.numel or not any(isinstance(node, UnknownNode) for node in lineage([read.version])):
        return False
    output = read.version.output
    unknown = torch.zeros(output.nbytes // read.layout.dtype.itemsize, dtype=torch.bool, device="cpu")

    def part(layout: TensorLayout) -> Tensor:
        return unknown.as_strided(layout.shape, layout.stride, layout.offset)

    part(read.layout).fill_(True)
    while version and unknown.any():
        node, output = version.node, version.output
        if isinstance(node, UnknownNode) or output.layout.dtype != read.layout.dtype:
            return True
        if isinstance(node, OpNode) and part(output.layout).any():
            reads: list[Any] = []
            map_arguments(reads.append, (node.args, node.kwargs))
            if any(_is_unknown(value) for value in reads if isinstance(value, ReadArgument)):
                return True
            if node.function in OVERWRITES or not isinstance(node.function, _torch.OpOverload):
                part(output.layout).fill_(False)
        version = output.previous
    return False
