"""Filling a deferred model, at once or a few tensors at a time."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from lightning_forge.common.arguments import choice, flag, float_dtype
from lightning_forge.common.files import PathLike, as_path
from lightning_forge.common.names import listing
from lightning_forge.common.weights import WeightsError, open_weights
from lightning_forge.errors import MaterializeError
from lightning_forge.meta import cells, conversion, discovery, internals, origins, resets, streams
from lightning_forge.meta.cells import Cell
from lightning_forge.meta.context import not_recording, refresh
from lightning_forge.meta.discovery import Held
from lightning_forge.meta.draws import Draws
from lightning_forge.meta.graph import Version
from lightning_forge.meta.loading import Loader
from lightning_forge.meta.progress import Progress
from lightning_forge.meta.replay import Replay, state_at
from lightning_forge.meta.report import MetaInitReport

M = TypeVar("M", bound=nn.Module)
OnTensor = Callable[[str, Tensor], Tensor | None]
Device = torch.device | str | int

INITS = ("exact", "fast")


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
    target = conversion.as_device(device)
    plan = Materialization(module, dtype=dtype, init=init, weights=weights, strict=strict, on_tensor=on_tensor)
    plan.fill(device=target)
    plan.finish()
    return module


def is_on_meta_device(module: nn.Module) -> bool:
    """Return whether any parameter, buffer or tensor attribute of `module` still has no data."""
    _check_module(module)
    with internals.no_torch_function():
        held = discovery.held_tensors(module).values()
        return any(cells.cells_in(item.tensor) or (item.places and item.tensor.is_meta) for item in held)


class Materialization:
    """The filling of one model. The constructor checks everything, before any tensor gets data.

    The first arguments are those of `materialize`.

    Args:
        reload: Whether `weights` also overwrites tensors that have data.
        resuming: Whether `weights` is about to be loaded in full anyway, so that it need not fit.
        progress: Whether long work shows a progress bar.

    Attributes:
        parameters: The number of parameters in the whole model.
        draws: Whether any parameter is initialized, rather than read from `weights`.
        is_empty: Whether nothing was deferred, or built while recording.
        report: What was done, once `finish` has returned.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        dtype: torch.dtype | str | None = None,
        init: str = "exact",
        weights: PathLike | None = None,
        strict: bool = True,
        on_tensor: OnTensor | None = None,
        reload: bool = True,
        resuming: bool = False,
        progress: bool = True,
    ) -> None:
        _check_module(module)
        if on_tensor is not None and not callable(on_tensor):
            raise TypeError(f"`on_tensor` must be a function of a name and a tensor, not {on_tensor!r}.")
        self.init = choice("init", init, INITS)
        self.report: MetaInitReport | None = None
        self._dtype = None if dtype is None else float_dtype("dtype", dtype)
        self._weights = None if weights is None else as_path("weights", weights)
        self._on_tensor = on_tensor
        self._device: torch.device | None = None
        self._draws = Draws(state_at, fast=self.init == "fast")
        self._files = contextlib.ExitStack()
        self._filled = self._nbytes = 0
        self._seconds = 0.0
        self._outcome: dict[str, Any] = {}
        flag("strict", strict)
        with self._working():
            self._prepare(module, strict, reload, resuming)
            with internals.no_torch_function():
                self.parameters = sum(parameter.numel() for parameter in module.parameters())
                self._pending = _work_in(module)
                self.is_empty = not self._pending
                versions = [cell.version for cell in self._cells(self._pending.values())]
                self.draws = any(version.node.last_draw >= 0 for version in versions)
                self._origins = origins.of(versions) if self.draws else []
                self._progress = Progress(sum(version.output.nbytes for version in versions), progress)

    def _prepare(self, module: nn.Module, strict: bool, reload: bool, resuming: bool) -> None:
        loader, blank = None, resets.adopt_plain_meta(module)
        if self._weights is not None:
            source = self._files.enter_context(open_weights(self._weights))
            loader = Loader(module, source, strict=strict and not resuming, only_deferred=not reload, resuming=resuming)
            self._files.callback(loader.close)
        if blank and (loader is None or not all(loader.has(item.tensor) for item in blank)):
            resets.record_resets(module)
            blank = [item for item in blank if loader is None or not loader.has(item.tensor)]
            self._outcome["reset"] = tuple(item.name for item in blank)
        with internals.plain_torch():
            held = discovery.held_tensors(module, deep=bool(blank)).values()
            unknown = [i.name for i in held if not (loader and loader.has(i.tensor)) and resets.is_unwritten(i.tensor)]
        if unknown:
            raise MaterializeError(
                f"These tensors were made on the plain meta device, and neither `weights` nor a `reset_parameters` "
                f"method gives them a value: {listing(unknown)}. Build the model under `meta_init()` instead of "
                f'`torch.device("meta")`.'
            )
        if loader is not None:
            with internals.plain_torch():  # first, so that the file's values are not rounded on the way
                for item in held:
                    if item.is_state and cells.cells_in(item.tensor):
                        conversion.convert(item, None, self._dtype)
            loader.load()
            self._outcome |= {"loaded": loader.loaded, "missing": loader.missing, "unexpected": loader.unexpected}

    @property
    def random_start(self) -> list[Tensor]:
        """Where the random streams of the recording start. Assign another rank's to fill the model that it fills."""
        return origins.export(self._origins)

    @random_start.setter
    def random_start(self, value: list[Tensor]) -> None:
        origins.assign(self._origins, value)

    def fill(self, tensors: Iterable[Tensor] | None = None, *, device: Device | None = None) -> None:
        """Fill these tensors of the module, or all that are left. Any order of calls gives the same values."""
        keys = list(self._pending) if tensors is None else [id(tensor) for tensor in tensors]
        with self._working():
            self._device = conversion.as_device(device)
            items = [self._pending.pop(key) for key in keys if key in self._pending]
            with internals.plain_torch():
                for item in items:
                    if item.is_state:
                        conversion.convert(item, self._device, self._dtype)
                queue = collections.deque(sorted(items, key=_draw_order))
                replay = Replay([cell.version for cell in self._cells(items)], self._draws)
            del items
            while queue:
                self._fill(queue.popleft(), replay)

    def _fill(self, item: Held, replay: Replay) -> None:
        with internals.plain_torch():
            for cell in cells.cells_in(item.tensor):
                storage = replay.compute(cell.version)
                cells.install(cell, storage)
                self._nbytes += storage.nbytes()
                self._progress.advance(storage.nbytes())
            refresh(item.tensor)
            cells.mark_new(item.tensor, False)
        for place, key in item.places:
            if not isinstance(place, dict):  # a TorchScript module keeps its tensors in C++
                place[key] = item.tensor
        self._filled += 1
        if self._on_tensor is not None and item.places:
            with torch.no_grad():
                conversion.replace(item, self._on_tensor(item.name, item.tensor))

    def finish(self) -> MetaInitReport:
        """Fill what is left, on the last device used, and leave the generators as eager construction would."""
        if self.report is None:
            self.fill(device=self._device)
            with self._working(), internals.plain_torch():
                streams.release_generators(self._final_state)
            self._close()
            Cell.materializations += 1
            self._origins = []
            self.report = MetaInitReport(
                self.init, self.parameters, self._filled, self._nbytes, self._seconds, self._weights, **self._outcome
            )
        return self.report

    def _final_state(self, position: streams.Position) -> Tensor | None:
        if self.init == "fast":
            return None
        # Initialization is not worth replaying just to learn where it leaves the generator.
        return state_at(position) if self.draws or not self._weights or origins.is_cheap(position) else None

    @staticmethod
    def _cells(items: Iterable[Held]) -> list[Cell]:
        return list(dict.fromkeys(cell for item in items for cell in cells.cells_in(item.tensor)))

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with not_recording(), torch.inference_mode(False):
                yield
        except BaseException as error:
            self._close()
            if isinstance(error, WeightsError):
                raise MaterializeError(str(error)) from error
            raise
        self._seconds += time.perf_counter() - start

    def _close(self) -> None:
        self._files.close()
        if hasattr(self, "_progress"):
            self._progress.close()


def _work_in(module: nn.Module) -> dict[int, Held]:
    """The deferred tensors, and the state of modules that were built while recording but already have data."""
    held = discovery.held_tensors(module)
    fresh = [item for item in held.values() if item.is_state and (item.tensor.is_meta or cells.is_new(item.tensor))]
    new = {id(owner) for item in fresh for owner in item.modules}
    return {
        key: item
        for key, item in held.items()
        if cells.cells_in(item.tensor) or (item.is_state and any(id(owner) in new for owner in item.modules))
    }


def _draw_order(item: Held) -> int:
    """Filling in the order of the draws spares the generator jumps, and puts copies of one draw side by side."""
    versions: list[Version] = [cell.version for cell in cells.cells_in(item.tensor)]
    return max((version.node.last_draw for version in versions), default=-1)


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an nn.Module, not {type(module).__name__}.")
