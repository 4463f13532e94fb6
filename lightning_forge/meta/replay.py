"""Computing the storages that a recording describes, by running its ops."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_forge.common.memory import allocate
from lightning_forge.errors import MaterializeError
from lightning_forge.meta import internals, slicing, streams
from lightning_forge.meta.draws import Draws
from lightning_forge.meta.graph import (
    Call,
    Constant,
    Node,
    Output,
    Read,
    Stored,
    Unwritten,
    Version,
    Written,
    everything,
    lineage,
    map_arguments,
    tensors_in,
)

_CACHE_BYTES = 16 << 20


class Cache(collections.OrderedDict[Version, UntypedStorage]):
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

    Use it under `internals.plain_torch()`.
    """

    def __init__(self, targets: Iterable[Version], draws: Draws, cache: Cache | None = None) -> None:
        self._draws, self._cache = draws, cache
        self._uses = collections.Counter(targets)
        self._live: dict[Version, UntypedStorage] = {}
        known = cache or Cache()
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
                self._put(version, slicing.compute(version, self._draws))
            elif missing := [need for need in version.node.needs if need not in self._live]:
                pending.extend(sorted(missing, key=lambda need: -need.node.serial))
            else:
                for slot, storage in enumerate(self._run(version.node)):
                    self._put(Version(version.node, slot), storage)
        return self._take(target, own)

    def _is_sliced(self, version: Version) -> bool:
        # What a constructor looks at is replayed op by op, so that the steps in between can be cached.
        return self._cache is None and slicing.is_worthwhile(version, self._draws)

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
        if isinstance(node, Call):
            return self._call(node)
        if isinstance(node, Constant):
            return [node.storage.clone()]
        if isinstance(node, Stored):
            return [_laid_out(node.read(everything(output.geometry.shape)), output)]
        if isinstance(node, Unwritten):
            raise MaterializeError("The value of a tensor that was made on the plain meta device is needed.")
        return [allocate(output.nbytes, output.device)]

    def _call(self, call: Call) -> list[UntypedStorage]:
        def real(value: Any) -> Any:
            if isinstance(value, Read):
                return value.geometry.over(self._take(value.version, own=False))
            return value.geometry.over(storages[value.slot]) if isinstance(value, Written) else value

        # What is written is taken first, so that it is copied if the call also reads that version, through a clone.
        in_place = len(call.outputs) - len(call.returned)
        storages = [
            self._take(output.previous, own=True) if output.previous else allocate(output.nbytes, output.device)
            for output in call.outputs[:in_place]
        ]
        args, kwargs = map_arguments(real, (call.args, call.kwargs))
        with _as_recorded(call, self._draws):
            result = self._draws.run(call, args, kwargs) if call.start else call.function(*args, **kwargs)
        results = tensors_in(result)
        taken = {internals.storage_id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for place, output in zip(call.returned, call.outputs[in_place:], strict=True):
            # A real kernel may leave out a by-product that the meta kernel made up.
            value = results[place] if place < len(results) else torch.empty(0)
            storages.append(_laid_out(value, output, taken))
        return storages


def _laid_out(value: Tensor, output: Output, taken: set[int] | frozenset[int] = frozenset()) -> UntypedStorage:
    """The storage of `value` if it has the recorded layout and belongs to nothing else, or a copy that does."""
    storage, geometry = value.untyped_storage(), output.geometry
    fits = (value.dtype, value.storage_offset(), value.stride()) == (geometry.dtype, geometry.offset, geometry.stride)
    is_free = storage.resizable() and internals.storage_id(storage) not in taken
    if fits and is_free and (storage.nbytes(), storage.device) == (output.nbytes, output.device):
        return storage
    storage = allocate(output.nbytes, output.device)
    if value.numel() and geometry.numel:
        geometry.over(storage).copy_(value.reshape(geometry.shape))
    return storage


@contextlib.contextmanager
def _as_recorded(call: Call, draws: Draws) -> Iterator[None]:
    """Restore the default dtype of the recording. In fast mode, keep sums from depending on the thread count."""
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    divisible = draws.can_draw_part(call) if call.start else slicing.is_exact_in_parallel(call)
    alone = draws.fast and threads > 1 and not call.observed and not divisible
    try:
        if call.default_dtype != dtype:
            torch.set_default_dtype(call.default_dtype)
        if alone:
            torch.set_num_threads(1)
        yield
    finally:
        if call.default_dtype != dtype:
            torch.set_default_dtype(dtype)
        if alone:
            torch.set_num_threads(threads)


def state_at(position: streams.Position) -> Tensor:
    """The state that eager's generator has at `position`. Earlier draws of unknown length are replayed."""
    for call in reversed(list(position.unknown_draws())):
        if call.end_state is None:
            Replay([Version(call)], exact_draws()).compute(Version(call))
    return position.anchor.state_at(position.offset)


def exact_draws() -> Draws:
    """Draws as eager makes them."""
    return Draws(state_at, fast=False)


def observe(versions: list[Version], cache: Cache, *, own: bool) -> list[UntypedStorage]:
    """Compute values for a constructor to look at. What it does next may depend on them, so they become final."""
    for node in lineage(versions, lambda version: isinstance(version.node, Call) and version.node.observed):
        if isinstance(node, Call):
            node.observed = True
    replay = Replay(versions, exact_draws(), cache)
    return [replay.compute(version, own=own) for version in versions]
