"""What a recording is made of.

A deferred tensor is a meta tensor whose storage points at a `Version`: the contents of that storage after one
write. Versions never change, and each refers only to what it was computed from. So views, `Parameter(t)` and
`.data = t` need no recording, a value that is wholly overwritten is forgotten at once, and any tensor can be
computed at any time without the others.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, UntypedStorage

from lightning_forge.common.checkpoints import WeightSource

Index = tuple[slice, ...]

_serials = itertools.count()
_MAX_COST = 1 << 20
_PLAIN = frozenset({int, float, bool, type(None), torch.dtype, torch.device, torch.layout, torch.Size})


@dataclasses.dataclass(frozen=True, slots=True)
class TensorLayout:
    """Which elements of a storage a tensor shows."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    @classmethod
    def contiguous(cls, shape: Iterable[int], dtype: torch.dtype) -> Self:
        sizes = tuple(shape)
        return cls(dtype, 0, sizes, tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))))

    def over(self, storage: UntypedStorage) -> Tensor:
        """The tensor with this layout on `storage`."""
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.stride)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return _is_packed(zip(reversed(self.stride), reversed(self.shape), strict=True))

    def covers(self, nbytes: int) -> bool:
        """Whether each byte of a storage of that size is shown exactly once."""
        whole = self.offset == 0 and self.numel * self.dtype.itemsize == nbytes
        return whole and _is_packed(sorted(zip(self.stride, self.shape, strict=True)))

    def sliced(self, index: Index) -> "TensorLayout":
        """The part that `index` selects: one slice per dimension, with explicit bounds and no step."""
        offset = self.offset + sum(part.start * step for part, step in zip(index, self.stride, strict=True))
        return TensorLayout(self.dtype, offset, tuple(part.stop - part.start for part in index), self.stride)


def _is_packed(dimensions: Iterable[tuple[int, int]]) -> bool:
    expected = 1
    for step, size in dimensions:
        if size != 1 and step != expected:
            return False
        expected *= size
    return True


def everything(shape: Iterable[int]) -> Index:
    """The index that selects all of a tensor."""
    return tuple(slice(0, size) for size in shape)


@dataclasses.dataclass(frozen=True, slots=True)
class NodeOutput:
    """One storage that a node writes.

    Attributes:
        nbytes: The size of the storage.
        device: Where eager would have put it.
        layout: The part that is written.
        previous: What it held before, unless none of that matters.
        frame: The layout of the tensor that it was made for.
    """

    nbytes: int
    device: torch.device
    layout: TensorLayout
    previous: "Version | None"
    frame: TensorLayout

    @classmethod
    def whole(cls, layout: TensorLayout, device: torch.device) -> Self:
        """A new storage that holds just one dense tensor."""
        return cls(layout.numel * layout.dtype.itemsize, device, layout, None, layout)

    def allocate(self) -> UntypedStorage:
        """Memory for the storage."""
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.device).untyped_storage()


class Version(NamedTuple):
    """The contents of one storage after `node` has run."""

    node: "Node"
    slot: int = 0

    @property
    def output(self) -> NodeOutput:
        return self.node.outputs[self.slot]


@dataclasses.dataclass(frozen=True, slots=True)
class ReadArgument:
    """In an op's arguments, a tensor that is only read."""

    version: Version
    layout: TensorLayout


@dataclasses.dataclass(frozen=True, slots=True)
class WrittenArgument:
    """In an op's arguments, a tensor that is written. It lies on the storage of the node's output `slot`."""

    slot: int
    layout: TensorLayout


class Node:
    """One step of a recording.

    Attributes:
        needs: The versions that it is computed from, once for each use.
        cost: About how many nodes it takes to compute this one if nothing is shared.
        last_draw: The serial number of the latest random draw that it depends on.
    """

    def __init__(self, outputs: Iterable[NodeOutput], reads: Iterable[Version] = ()) -> None:
        self.outputs = tuple(outputs)
        self.needs = (*reads, *(output.previous for output in self.outputs if output.previous))
        self.serial = next(_serials)
        self.cost: int = min(_MAX_COST, 1 + sum(need.node.cost for need in self.needs))
        self.last_draw: int = max((need.node.last_draw for need in self.needs), default=-1)


class EmptyNode(Node):
    """Memory that was allocated and not written, as by `torch.empty`."""


class UnknownNode(Node):
    """A tensor that was made on the plain meta device, so that its value is unknown."""


class ConstantNode(Node):
    """Data that existed while recording."""

    def __init__(self, storage: UntypedStorage, layout: TensorLayout) -> None:
        super().__init__([NodeOutput(storage.nbytes(), storage.device, layout, None, layout)])
        self.storage = storage


class CheckpointNode(Node):
    """A tensor in a checkpoint."""

    def __init__(self, source: WeightSource, key: str) -> None:
        layout = TensorLayout.contiguous(source.shapes[key], source.dtypes[key])
        super().__init__([NodeOutput.whole(layout, torch.device("cpu"))])
        self.source, self.key = source, key


class OpNode(Node):
    """An op. Its outputs are the storages that it writes in place, then those that it returns.

    Attributes:
        returned: For each returned storage, its place among the tensors that the op returns.
        observed: Whether the constructor saw a value that depends on this op, which fast mode must then keep.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outputs: Iterable[NodeOutput],
        reads: Iterable[Version] = (),
        returned: tuple[int, ...] = (),
    ) -> None:
        super().__init__(outputs, reads)
        self.function, self.args, self.kwargs, self.returned = function, args, kwargs, returned
        self.default_dtype = torch.get_default_dtype()
        self.observed = False


def lineage(versions: Iterable[Version], stop: Callable[[Version], bool] = lambda _: False) -> Iterator[Node]:
    """Yield each node that `versions` are computed from, once, without passing those for which `stop` holds."""
    seen: set[Node] = set()
    pending = list(versions)
    while pending:
        version = pending.pop()
        if version.node not in seen and not stop(version):
            seen.add(version.node)
            pending.extend(version.node.needs)
            yield version.node


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of an op's arguments. This is several times faster than a pytree."""
    if type(value) in (list, tuple):
        return type(value)([map_arguments(function, item) for item in value])
    if type(value) is dict:
        return {key: map_arguments(function, item) for key, item in value.items()}
    return function(value)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an op's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) is dict:
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return []
    found: list[Tensor] = []
    for item in value:
        if type(item) not in _PLAIN:
            found += tensors_in(item)
    return found
