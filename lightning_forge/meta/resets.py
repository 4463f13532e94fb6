"""Giving a recording to tensors that were made on the plain meta device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.meta import cells, discovery, internals
from lightning_forge.meta.context import meta_init
from lightning_forge.meta.discovery import Held
from lightning_forge.meta.graph import Call, Geometry, Output, Read, Unwritten, Version, lineage, map_arguments
from lightning_forge.meta.ops import OVERWRITES, written_tensors

_METHODS = ("reset_parameters", "_reset_parameters")


def adopt_plain_meta(module: nn.Module) -> list[Held]:
    """Defer the plain meta tensors of `module`, with unknown values. Return them, and any still unknown from before."""
    with internals.plain_torch():
        # A meta tensor inside some object may be a mere description of a shape.
        held = [held for held in discovery.held_tensors(module, deep=False).values() if held.tensor.is_meta]
        for item in held:
            tensor = internals.local_part(item.tensor)
            if not cells.cells_in(tensor) and not internals.inner_tensors(tensor):
                storage, geometry = tensor.untyped_storage(), Geometry.of(tensor)
                output = Output(storage.nbytes(), torch.device("cpu"), geometry, None, geometry)
                cells.Cell(storage, Version(Unwritten([output])))
        found = [item for item in held if any(_is_blank(cell.version) for cell in cells.cells_in(item.tensor))]
    if found:
        with meta_init():
            for item in found:
                item.tensor.dim()  # lets the function mode see it
    return found


def _is_blank(version: Version) -> bool:
    return isinstance(version.node, Unwritten)


def record_resets(module: nn.Module) -> tuple[str, ...]:
    """Record `reset_parameters` for the plain meta tensors of `module`, and return their names.

    Call this before sharding such a model. Tensors that have data or a recording are left as they are.
    """
    blank = adopt_plain_meta(module)
    if not blank:
        return ()
    with meta_init():
        shards = {id(item.tensor): _unshard(item) for item in blank if internals.is_dtensor(item.tensor)}
        with internals.no_torch_function():
            tensors = [shards.get(id(item.tensor), item.tensor) for item in blank]
            protect = _OnlyWrite({cell for tensor in tensors for cell in cells.cells_in(tensor)})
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


def _unshard(item: Held) -> Tensor:
    """Put a full tensor in a DTensor's place, or every rank would draw the same shard."""
    with internals.plain_torch():
        geometry = Geometry.of(torch.empty(item.tensor.shape, dtype=item.tensor.dtype, device=cells.META))
        output = Output(geometry.numel * geometry.dtype.itemsize, torch.device("cpu"), geometry, None, geometry)
        full = nn.Parameter(cells.deferred(Version(Unwritten([output])), geometry), item.tensor.requires_grad)
    for place, key in item.places:
        place[key] = full
    return full


def _reshard(item: Held, full: Tensor) -> None:
    for place, key in item.places:
        place[key] = item.tensor
    with torch.no_grad():
        internals.local_part(item.tensor).copy_(full[internals.local_index(item.tensor)])


class _OnlyWrite(internals.DispatchMode):
    """Drops writes to older tensors other than those on `allowed`: a parent may reset a child that has data."""

    def __init__(self, allowed: set[cells.Cell]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._closed = set(cells.Cell.live) - allowed

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.no_torch_function():
            written = [] if torch.Tag.inplace_view in op.tags else written_tensors(op, args, kwargs)
            if written and all(map(self._is_closed, written)) and args and args[0] is written[0]:
                return args[0]
            return op(*args, **kwargs)

    def _is_closed(self, tensor: Tensor) -> bool:
        local = internals.local_part(tensor)
        return cells.cell_of(local) in self._closed if local.is_meta else not cells.is_new(local)


def is_unwritten(tensor: Tensor) -> bool:
    """Whether some element of a deferred tensor has no known value."""
    local = internals.local_part(tensor)
    cell = cells.cell_of(local)
    if cell is None or not any(isinstance(node, Unwritten) for node in lineage([cell.version])):
        return False
    return _is_unknown(Read(cell.version, Geometry.of(local)))


def _is_unknown(read: Read) -> bool:
    """Follow the writes to one storage backwards, until they have covered all of `read`."""
    version: Version | None = read.version
    if not read.geometry.numel or not any(isinstance(node, Unwritten) for node in lineage([read.version])):
        return False
    output = read.version.output
    unknown = torch.zeros(output.nbytes // read.geometry.dtype.itemsize, dtype=torch.bool, device="cpu")

    def part(geometry: Geometry) -> Tensor:
        return unknown.as_strided(geometry.shape, geometry.stride, geometry.offset)

    part(read.geometry).fill_(True)
    while version and unknown.any():
        node, output = version.node, version.output
        if isinstance(node, Unwritten) or output.geometry.dtype != read.geometry.dtype:
            return True
        if isinstance(node, Call) and part(output.geometry).any():
            reads: list[Any] = []
            map_arguments(reads.append, (node.args, node.kwargs))
            if any(_is_unknown(value) for value in reads if isinstance(value, Read)):
                return True
            if node.function in OVERWRITES or not isinstance(node.function, internals.OpOverload):
                part(output.geometry).fill_(False)
        version = output.previous
    return False
