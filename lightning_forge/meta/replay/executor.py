"""Computing the storages that a recording describes, by running its ops."""

import collections
import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_forge.errors import MaterializeError
from lightning_forge.meta import _torch
from lightning_forge.meta.graph import (
    CheckpointNode,
    ConstantNode,
    Node,
    NodeOutput,
    OpNode,
    ReadArgument,
    UnknownNode,
    Version,
    WrittenArgument,
    lineage,
    map_arguments,
    tensors_in,
)
from lightning_forge.meta.replay import sliced
from lightning_forge.meta.rng import tracking
from lightning_forge.meta.rng.sampler import RandomSampler, single_threaded
from lightning_forge.meta.rng.tracking import GeneratorPosition, RandomNode

_CACHE_BYTES = 16 << 20


class ValueCache(collections.OrderedDict[Version, UntypedStorage]):
    """The latest values that a constructor looked at, so that a loop which keeps looking is not quadratic."""

    def trim(self) -> None:
        """Keep the newest entries: the largest of them, and `_CACHE_BYTES` besides."""
        total = largest = 0
        for count, (version, storage) in enumerate(reversed(list(self.items()))):
            total, largest = total + storage.nbytes(), max(largest, storage.nbytes())
            if count >= 64 or total > largest + _CACHE_BYTES:
                del self[version]


class Replay:
    """Computes each of `targets` when asked, running no op twice and freeing each value after its last use.

    Use it under `_torch.plain_torch()`.
    """

    def __init__(self, targets: Iterable[Version], sampler: RandomSampler, cache: ValueCache | None = None) -> None:
        self._sampler, self._cache = sampler, cache
        self._uses = collections.Counter(targets)
        self._live: dict[Version, UntypedStorage] = {}
        known = cache or ValueCache()
        for node in lineage(list(self._uses), lambda version: version in known or self._is_sliced(version)):
            self._uses.update(node.needs)
        self._live.update({version: storage for version, storage in known.items() if version in self._uses})

    def compute(self, target: Version, *, own: bool = True) -> UntypedStorage:
        """Return the contents of `target`. Without `own` the caller must not change or keep them."""
        pending = [target]
        while pending:
            version = pending[-1]
            if version in self._live:
                pending.pop()
            elif self._is_sliced(version):
                self._put(version, sliced.compute(version, self._sampler))
            elif missing := [need for need in version.node.needs if need not in self._live]:
                pending.extend(sorted(missing, key=lambda need: -need.node.serial))
            else:
                for slot, storage in enumerate(self._run(version.node)):
                    self._put(Version(version.node, slot), storage)
        return self._take(target, own)

    def _is_sliced(self, version: Version) -> bool:
        # What a constructor looks at is replayed op by op, so that the steps in between can be cached.
        return self._cache is None and sliced.is_worthwhile(version, self._sampler)

    def _put(self, version: Version, storage: UntypedStorage) -> None:
        if self._uses[version]:
            self._live[version] = storage

    def _take(self, version: Version, own: bool) -> UntypedStorage:
        self._uses[version] -= 1
        if self._uses[version]:
            return self._live[version].clone() if own else self._live[version]
        del self._uses[version]
        storage = self._live.pop(version)
        if self._cache is not None:
            self._cache.pop(version, None)
            if not own:
                self._cache[version] = storage
                self._cache.trim()
        return storage

    def _run(self, node: Node) -> list[UntypedStorage]:
        output = node.outputs[0]
        if isinstance(node, OpNode):
            return self._call(node)
        if isinstance(node, ConstantNode):
            return [node.storage.clone()]
        if isinstance(node, CheckpointNode):
            return [node.source.read(node.key, out=output.layout.over(output.allocate())).untyped_storage()]
        if isinstance(node, UnknownNode):
            raise MaterializeError("The value of a tensor that was made on the plain meta device is needed.")
        return [output.allocate()]

    def _call(self, node: OpNode) -> list[UntypedStorage]:
        def real(value: Any) -> Any:
            if isinstance(value, ReadArgument):
                return value.layout.over(self._take(value.version, own=False))
            return value.layout.over(storages[value.slot]) if isinstance(value, WrittenArgument) else value

        # What is written is taken first, so that it is copied if the op also reads that version, through a clone.
        in_place = len(node.outputs) - len(node.returned)
        storages = [
            self._take(output.previous, own=True) if output.previous else output.allocate()
            for output in node.outputs[:in_place]
        ]
        args, kwargs = map_arguments(real, (node.args, node.kwargs))
        with _as_recorded(node, self._sampler):
            if isinstance(node, RandomNode):
                result = self._sampler.run(node, args, kwargs)
            else:
                result = node.function(*args, **kwargs)
        results = tensors_in(result)
        taken = {_torch.storage_id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for place, output in zip(node.returned, node.outputs[in_place:], strict=True):
            # A real kernel may leave out a by-product that the meta kernel made up.
            value = results[place] if place < len(results) else torch.empty(0)
            storages.append(_laid_out(value, output, taken))
        return storages


def _laid_out(value: Tensor, output: NodeOutput, taken: set[int]) -> UntypedStorage:
    """The storage of `value` if it has the recorded layout and belongs to nothing else, or a copy that does."""
    storage, layout = value.untyped_storage(), output.layout
    fits = (value.dtype, value.storage_offset(), value.stride()) == (layout.dtype, layout.offset, layout.stride)
    is_free = storage.resizable() and _torch.storage_id(storage) not in taken
    if fits and is_free and (storage.nbytes(), storage.device) == (output.nbytes, output.device):
        return storage
    storage = output.allocate()
    if value.numel() and layout.numel:
        layout.over(storage).copy_(value.reshape(layout.shape))
    return storage


def _as_recorded(node: OpNode, sampler: RandomSampler) -> contextlib.ExitStack:
    """Restore the default dtype of the recording. In fast mode, keep sums from depending on the thread count."""
    stack, dtype = contextlib.ExitStack(), torch.get_default_dtype()
    if sampler.fast and torch.get_num_threads() > 1 and not node.observed and not sliced.is_divisible(node, sampler):
        stack.enter_context(single_threaded())
    if node.default_dtype != dtype:
        torch.set_default_dtype(node.default_dtype)
        stack.callback(torch.set_default_dtype, dtype)
    return stack


def state_at(position: GeneratorPosition) -> Tensor:
    """The state that eager's generator has at `position`. Earlier draws of unknown length are replayed."""
    for node in reversed(list(position.unknown_draws())):
        if node.end_state is None:
            Replay([Version(node)], exact_sampler()).compute(Version(node))
    return position.anchor.state_at(position.offset)


def settle_generators() -> None:
    """Let the draws that follow a `meta_init()` block be eager's, unless that means drawing a large model."""
    with _torch.plain_torch():
        tracking.settle_cheap_generators(state_at)


def exact_sampler() -> RandomSampler:
    """Draws as eager makes them."""
    return RandomSampler(state_at, fast=False)


def observe(versions: list[Version], cache: ValueCache, *, own: bool) -> list[UntypedStorage]:
    """Compute values for a constructor to look at. What it does next may depend on them, so they become final."""
    for node in lineage(versions, lambda version: isinstance(version.node, OpNode) and version.node.observed):
        if isinstance(node, OpNode):
            node.observed = True
    replay = Replay(versions, exact_sampler(), cache)
    return [replay.compute(version, own=own) for version in versions]
