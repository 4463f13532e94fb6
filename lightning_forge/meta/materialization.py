"""Materializing a deferred model, at once or a few tensors at a time."""

import collections
import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lightning_forge.common.arguments import choice, flag, float_dtype
from lightning_forge.common.checkpoints import WeightsError
from lightning_forge.common.files import PathLike, as_path
from lightning_forge.common.names import listing
from lightning_forge.errors import MaterializeError
from lightning_forge.meta import _torch, conversion, plain_meta
from lightning_forge.meta.checkpoint import record_checkpoints
from lightning_forge.meta.recording import discovery, threads
from lightning_forge.meta.recording.context import not_recording
from lightning_forge.meta.recording.discovery import TensorRef
from lightning_forge.meta.recording.storage import (
    DeferredStorage,
    deferred_storages,
    install,
    is_new,
    mark_new,
    next_serial,
    refresh,
    tracked,
)
from lightning_forge.meta.replay.executor import Replay, state_at
from lightning_forge.meta.report import MetaInitReport
from lightning_forge.meta.rng import tracking
from lightning_forge.meta.rng.sampler import RandomSampler
from lightning_forge.meta.rng.tracking import GeneratorPosition, Origin
from lightning_forge.meta.settings import INITS, InitSettings, OnTensor

M = TypeVar("M", bound=nn.Module)
Device = torch.device | str | int

PROGRESS_DELAY = 3.0


def materialize(
    module: M,
    *,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    init: Literal["exact", "fast"] = "exact",
    weights: PathLike | None = None,
    strict: bool = True,
    on_tensor: OnTensor | None = None,
) -> M:
    """Give the deferred tensors of `module` their data, in place, and return it.

    Args:
        module: A module that was built under `meta_init()` or on the meta device, or any submodule of one.
        device: Where its parameters and buffers go. By default, where eager construction would have put them.
        dtype: The dtype of its floating-point parameters and buffers, as with `module.to(dtype)`.
        init: "exact" gives the weights of eager construction, bit for bit. "fast" gives the same distributions,
            drawn in parallel.
        weights: A checkpoint to read instead of initializing: a Lightning checkpoint, a state dict, safetensors
            (a file, an index or their folder) or a distributed checkpoint, as a path or an fsspec URL.
        strict: Whether the keys of `weights` must be those of the module. If not, what it lacks is initialized.
        on_tensor: Called with the name and the tensor of each parameter, buffer and tensor attribute as it is
            filled. It may return a replacement.

    Raises:
        MaterializeError: If the checkpoint cannot be read or does not fit, or a tensor would have no value.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an nn.Module, not {type(module).__name__}.")
    if on_tensor is not None and not callable(on_tensor):
        raise TypeError(f"`on_tensor` must be a function of a name and a tensor, not {on_tensor!r}.")
    target = conversion.as_device(device)
    settings = InitSettings(
        dtype=None if dtype is None else float_dtype("dtype", dtype),
        init=choice("init", init, INITS),
        weights=None if weights is None else as_path("weights", weights),
        strict=flag("strict", strict),
        on_tensor=on_tensor,
    )
    materialization = prepare(module, settings)
    materialization.fill(device=target)
    materialization.finish()
    return module


def prepare(module: nn.Module, settings: InitSettings) -> "Materialization":
    """Open the checkpoints, and check that every tensor will have a value. No deferred tensor gets data yet."""
    files, start = contextlib.ExitStack(), time.perf_counter()
    with _working(files):
        has_blanks = bool(plain_meta.adopt_plain_meta(module))
        fields = record_checkpoints(module, settings, files)
        if has_blanks:
            fields["reset"] = plain_meta.record_resets(module)
        with _torch.plain_torch():
            held = discovery.held_tensors(module)
            if unknown := [item.name for item in held.values() if plain_meta.is_unwritten(item.tensor)]:
                raise MaterializeError(
                    f"These tensors were made on the plain meta device, and neither `weights` nor a `reset_parameters` "
                    f"method gives them a value: {listing(unknown)}. Build the model under `meta_init()` instead of "
                    f'`torch.device("meta")`.'
                )
            pending = _pending_in(held)
            origins = tracking.origins_of(deferred.version for deferred in _storages(pending.values()))
            parameters = sum(parameter.numel() for parameter in module.parameters())
            tracking.notice_draws(origins)
            lost = [item.name for item in pending.values() if threads.has_lost_write(item.tensor)]
        if lost:
            raise MaterializeError(
                f"A write to {listing(lost)} is lost: it came from another thread, or after `meta_init()` had ended. "
                "Load or initialize the weights inside it, in the thread that builds the model, or after `materialize`."
            )
        if settings.init == "exact" and any(origin.is_disturbed for origin in origins):
            raise MaterializeError(
                "Random numbers were drawn that are not eager's. Another thread drew them while `meta_init()` was "
                "recording, as when a layer is built in a worker thread. Or they were drawn after the block, as by "
                "`random_split`, and this model is too large to tell where it leaves the generator. Build all layers "
                "in one thread, and call `torch.manual_seed` right after the block. Or pass "
                '`init="fast"`, which promises only the weights\' distributions.'
            )
    report = MetaInitReport(settings.init, parameters, 0, 0, time.perf_counter() - start, **fields)
    return Materialization(settings, pending, origins, files, report)


class Materialization:
    """The work that `prepare` has found to do.

    Attributes:
        init: "exact" or "fast".
        parameters: The number of parameters in the whole model.
        draws: Whether any tensor is initialized at random, rather than read from a checkpoint.
        is_empty: Whether nothing was deferred, or built while recording.
        report: What was done, once `finish` has returned.
    """

    def __init__(
        self,
        settings: InitSettings,
        pending: dict[int, TensorRef],
        origins: list[Origin],
        files: contextlib.ExitStack,
        report: MetaInitReport,
    ) -> None:
        self.init, self.parameters = settings.init, report.parameters
        self.draws, self.is_empty = bool(origins), not pending
        self.report: MetaInitReport | None = None
        self._settings, self._pending, self._origins, self._files = settings, pending, origins, files
        self._prepared = report
        self._tensors, self._nbytes, self._seconds = 0, 0, report.seconds
        self._device: torch.device | None = None
        self._sampler = RandomSampler(state_at, fast=settings.init == "fast")
        with _torch.no_torch_function():
            storages = _storages(pending.values())
        self._sampler.gpu = next((deferred.device for deferred in storages if deferred.device.type == "cuda"), None)
        total = sum(deferred.version.output.frame.numel for deferred in storages)
        self._progress = files.enter_context(_progress_bar(total, settings.progress))

    @property
    def random_start(self) -> list[Tensor]:
        """Where the random streams of the recording start. Assign another rank's to get the model that it gets."""
        return [origin.state for origin in self._origins]

    @random_start.setter
    def random_start(self, states: list[Tensor]) -> None:
        if len(states) != len(self._origins):
            raise MaterializeError(
                "The ranks have recorded different models. "
                "Call `seed_everything` with one seed before building the model."
            )
        for origin, state in zip(self._origins, states, strict=True):
            origin.restart(state)

    def fill(self, tensors: Iterable[Tensor] | None = None, *, device: Device | None = None) -> None:
        """Materialize these tensors of the module, or all that are left. Any order of calls gives the same values."""
        keys = list(self._pending) if tensors is None else [id(tensor) for tensor in tensors]
        start = time.perf_counter()
        with _working(self._files):
            self._device = conversion.as_device(device)
            if self._device and self._device.type == "cuda":
                self._sampler.gpu = self._device
            items = [self._pending.pop(key) for key in keys if key in self._pending]
            with _torch.plain_torch():
                for item in items:
                    if item.is_state:
                        conversion.convert(item, self._device, self._settings.dtype)
                queue = collections.deque(sorted(items, key=_draw_order))
                replay = Replay([d.version for d in _storages(items) if d.data is None], self._sampler)
            del items
            while queue:
                self._materialize(queue.popleft(), replay)
        self._seconds += time.perf_counter() - start

    def _materialize(self, item: TensorRef, replay: Replay) -> None:
        with _torch.plain_torch():
            for deferred in tracked([item.tensor]):
                if (storage := deferred.data) is None:
                    storage = replay.compute(deferred.version)
                    self._nbytes += storage.nbytes()
                    self._progress.update(deferred.version.output.frame.numel)
                install(deferred, storage)
            refresh(item.tensor)
            mark_new(item.tensor, False)
        for place, key in item.places:
            if not isinstance(place, dict):  # a TorchScript module keeps its tensors in C++
                place[key] = item.tensor
        self._tensors += 1
        if self._settings.on_tensor is not None and item.places:
            with torch.no_grad():
                conversion.replace(item, self._settings.on_tensor(item.name, item.tensor))

    def finish(self) -> MetaInitReport:
        """Materialize what is left, on the last device used, and leave the generators as eager construction would."""
        if self.report is None:
            self.fill(device=self._device)
            with self._files, _working(self._files), _torch.plain_torch():
                tracking.release_generators(self._final_state)
            DeferredStorage.last_materialized = next_serial()
            self._origins = []
            totals: dict[str, Any] = {"tensors": self._tensors, "nbytes": self._nbytes, "seconds": self._seconds}
            self.report = dataclasses.replace(self._prepared, **totals)
        return self.report

    def _final_state(self, position: GeneratorPosition) -> Tensor | None:
        # Initialization on the CPU is not worth replaying just to learn where it leaves the generator.
        is_wanted = self.draws or not self._prepared.weights or position.is_cheap
        return state_at(position) if self.init == "exact" and is_wanted else None


@contextlib.contextmanager
def _working(files: contextlib.ExitStack) -> Iterator[None]:
    """Run ops for real. After an error the checkpoints are closed."""
    try:
        with not_recording(), torch.inference_mode(False):
            yield
    except BaseException as error:
        files.close()
        if isinstance(error, WeightsError):
            raise MaterializeError(str(error)) from error
        raise


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread that outlives the bar


def _progress_bar(elements: int, enabled: bool) -> _ProgressBar:
    """A bar that appears only if the work turns out to be long, and only on the first rank."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _ProgressBar(
        desc="Materializing",
        total=elements,
        unit=" values",
        unit_scale=True,
        leave=False,
        delay=PROGRESS_DELAY,
        mininterval=0.1 if sys.stderr.isatty() else 10.0,  # a log keeps every update
        disable=not enabled or (distributed and torch.distributed.get_rank() > 0),
    )


def _pending_in(held: dict[int, TensorRef]) -> dict[int, TensorRef]:
    """The deferred tensors, and the state of modules that were built while recording but already have data."""
    fresh = [item for item in held.values() if item.is_state and (item.tensor.is_meta or is_new(item.tensor))]
    new = {id(owner) for item in fresh for owner in item.modules}
    return {
        key: item
        for key, item in held.items()
        if tracked([item.tensor]) or (item.is_state and any(id(owner) in new for owner in item.modules))
    }


def _storages(items: Iterable[TensorRef]) -> list[DeferredStorage]:
    return list(dict.fromkeys(deferred for item in items for deferred in deferred_storages(item.tensor)))


def _draw_order(item: TensorRef) -> int:
    """Going in the order of the draws spares the generator jumps, and puts copies of one draw side by side."""
    return max((deferred.version.node.last_draw for deferred in deferred_storages(item.tensor)), default=-1)
