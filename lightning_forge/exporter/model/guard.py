"""The mode in which a replica runs, so that no operator can harm the run.

It stops three things: a write to memory that the replica shares with the model, a collective that no other rank would
join, and a device-side assert, which ends the process's use of the GPU. On the CPU, the same input raises an ordinary
exception.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from lightning_forge.common._torch import tree_leaves, tree_map_only
from lightning_forge.exporter import _torch

aten = torch.ops.aten

# Kernels that accept any values, and that would be slow to repeat on the CPU.
_ACCEPT_ANY_VALUES = re.compile(
    r"(add|baddb|b)?mm|matmul|linear|convolution|(native_|cudnn_|fused_)?(batch|layer|group|rms)_norm.*|"
    r"(log_|safe_)?softmax|scaled_dot_product.*|(flash|efficient)_attention.*|transformer_encoder.*|native_multi_head.*|"
    r"cudnn_rnn.*|lstm|gru|.*_pool\dd(_with_indices)?|upsample.*|(to_)?copy|to|clone|cat|stack|unsafe_view|.*_like|"
    r"new_.*|constant_pad_nd|local_scalar_dense"
)
_BAGS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)


class CollectiveError(RuntimeError):
    """The model needs other ranks."""


class Guard(_torch.TorchDispatchMode):
    """Copies shared memory before the first write to it, and raises on a collective.

    Attributes:
        checks_values: Whether the arguments of GPU kernels are first checked on the host, as generated inputs need.
        written: The memory that operators have written to.
    """

    supports_higher_order_operators = True

    def __init__(self, originals: Collection[int] = ()) -> None:
        """`originals` has the `id` of each tensor of the user's own model."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._originals, self.checks_values = originals, False
        self.written: set[int | None] = set()
        self._tensors: list[Tensor] = []
        self._shared: dict[int | None, list[Tensor]] = {}
        self._moved: dict[int | None, tuple[Any, Any]] = {}  # the shared memory, kept for its key, and its copy

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let `torch.cond` and flex attention run, which call Dynamo themselves."""
        return True

    @property
    def has_copied(self) -> bool:
        """Whether the replica has written to one of its tensors."""
        return bool(self._moved)

    def share(self, tensor: Tensor) -> None:
        """Take a tensor of the replica whose memory is not its own."""
        if (key := _torch.storage_of(tensor)) is not None:
            self._tensors.append(tensor)
            self._shared.setdefault(key, []).append(tensor)

    def share_with(self, other: Self) -> None:
        """Stop writing to the memory that a later replica of this one has."""
        own, self._tensors, self._shared = self._tensors, [], {key: [] for key in (*self._shared, *other._shared)}
        for tensor in own:
            self.share(tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _torch.is_collective(func):
            raise CollectiveError(f"it calls the collective {func.name()}, and an export runs on one rank")
        if self._moved:  # a view may have been made before its memory was copied
            for tensor in _tensors((args, kwargs)):
                self._follow(tensor)
        for index, name in _torch.written_arguments(func):
            if not name.startswith("running_") or _updates_statistics(args):
                for tensor in _tensors(args[index] if index < len(args) else kwargs.get(name)):
                    self._make_private(tensor)
        if func in _BAGS and not _torch.is_fake(args[2]):
            _check_offsets(*args)
        if self.checks_values and hasattr(func, "overloadpacket"):
            _check_on_host(func, args, kwargs)
        return func(*args, **kwargs)

    def _make_private(self, tensor: Tensor) -> None:
        if id(tensor) in self._originals:
            raise RuntimeError("it reaches the live model through a global, and would write to it. Use `self` there")
        self.written.add(key := _torch.storage_of(tensor))
        if key in self._shared:
            memory: Any = tensor.untyped_storage()
            self._moved[key] = (memory, memory.clone())
            for each in (tensor, *self._shared.pop(key)):
                self._follow(each)

    def _follow(self, tensor: Tensor) -> None:
        while (moved := self._moved.get(_torch.storage_of(tensor))) is not None:
            with torch.no_grad():
                tensor.set_(moved[1], tensor.storage_offset(), tensor.shape, tensor.stride())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _updates_statistics(args: Sequence[Any]) -> bool:
    """The first flag of a normalization says whether it uses the batch's statistics."""
    return next((argument for argument in args if isinstance(argument, bool)), True)


def _check_offsets(table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> None:
    """Even the CPU's kernel reads outside its memory for offsets that are out of order."""
    ends = torch.cat([offsets, offsets.new_tensor([len(indices)])]).diff()
    if (ends < 0).any() or (options[4:5] == (True,) and ends[-1]):
        raise IndexError("The offsets of the bags must rise, and end at the number of indices")


def _check_on_host(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    name = func.overloadpacket.__name__.strip("_")
    if indices := list(_indices(name, args)):  # cheaper than copying a whole table to the host
        for index, low, size in indices:
            if index.numel() and not low <= int(index.min()) <= int(index.max()) < size:
                raise IndexError(f"{func} was given an index outside an axis of size {size}")
    elif not _accepts_any_values(func, name):
        host_args, host_kwargs = tree_map_only((Tensor, torch.device), _on_host, (args, kwargs))
        with contextlib.suppress(NotImplementedError):  # no CPU kernel, so there is nothing to learn
            func(*host_args, **host_kwargs)


def _accepts_any_values(func: Any, name: str) -> bool:
    if func.namespace not in ("aten", "torchvision"):  # an extension's operator may launch its kernel on any tensor
        return True
    return func.is_view or torch.Tag.pointwise in func.tags or bool(_ACCEPT_ANY_VALUES.fullmatch(name))


def _on_host(value: Tensor | torch.device) -> Tensor | torch.device:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else torch.device("cpu")


def _indices(op: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each index argument of an op, with the lowest value that it may have and the size that it indexes."""
    if op == "embedding":
        yield args[1], 0, args[0].shape[0]
    elif op in ("gather", "index_select"):
        yield args[2], 0, args[0].shape[args[1]] if args[0].ndim else 1
    elif op.startswith("nll_loss") and op.endswith("forward"):
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(1, args[0].ndim - 1)]
    elif op == "index":
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype == torch.bool
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1
