"""`meta_init()`, and what a deferred tensor does once it has ended."""

import contextlib
import operator
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common._torch import CAN_SET_DATA
from lightning_forge.common.names import function_name
from lightning_forge.errors import ForgeWarning, MaterializeError
from lightning_forge.meta import _torch
from lightning_forge.meta.graph import tensors_in
from lightning_forge.meta.recording import discovery, threads
from lightning_forge.meta.recording.deferred_tensor import UseGuard, is_guarded, unguard
from lightning_forge.meta.recording.dispatch_mode import OpRecorder
from lightning_forge.meta.recording.function_mode import DeferredFunctionMode
from lightning_forge.meta.recording.storage import (
    DeferredStorage,
    deferred_storage,
    deferred_storages,
    materialize_now,
    refresh,
    tracked,
)
from lightning_forge.meta.replay.executor import ValueCache, settle_generators
from lightning_forge.meta.rng import mt19937, tracking

# What needs no data, besides reading a property.
_METADATA = frozenset(
    {
        *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "storage_offset", "__len__"),
        *("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_signed", "is_inference"),
        *("requires_grad_", "requires_grad.set", "grad.set", "register_hook", "register_post_accumulate_grad_hook"),
        *("__hash__", "__dir__", "get_device", "untyped_storage", "is_shared", "empty_like"),
    }
)
# What `state_dict()`, `load_state_dict()`, `Module.to()` and `deepcopy` do. These are recorded too.
_RECORDED = frozenset(
    {
        *("data.get", "data.set", "detach", "T.get", "mT.get", "H.get", "mH.get", "real.get", "imag.get", "to", "cpu"),
        *("cuda", "type", "float", "double", "half", "bfloat16", "__deepcopy__", CAN_SET_DATA),
        "copy_",
    }
)
_CAUSED_BY_DEFERRING = re.compile("device=meta|data is not allocated|Cannot swap t[12] because it has weakref")
_ADVICE = (
    "This call cannot take a tensor that `meta_init()` has deferred. In place of `torch.FloatTensor(tensor)` and its "
    "like, use `tensor.float()`. In place of `swap_tensors`, assign to `.data`. Or build this part outside the context."
)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorder: OpRecorder | None = None
        self.guarded: weakref.WeakSet[DeferredStorage] = weakref.WeakSet()


_thread = _ThreadState()


@contextlib.contextmanager
def meta_init() -> Iterator[None]:
    """Record the construction of tensors and modules, without allocating or initializing anything.

    Use it as a context manager or as a decorator, then call `materialize`. It nests, and affects only the calling
    thread. What cannot be deferred, such as a value that the constructor looks at, is computed at once.

    Example:
        >>> with meta_init():
        ...     model = nn.Linear(4, 4)
        >>> model = materialize(model)
    """
    is_outermost = not is_meta_init()
    with deferring():
        yield
    if is_outermost:  # so that `random_split` and its like draw what they would after an eager model
        settle_generators()


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """`meta_init()`, for a caller that draws no random numbers until it materializes."""
    with recording() as recorder, threads.watching_new_threads():
        with _torch.no_torch_function():
            while _thread.guarded:
                deferred = _thread.guarded.pop()
                recorder.storages.add(deferred)
                for tensor in deferred.tensors():
                    unguard(tensor)
                if torch.__future__.get_swap_module_params_on_conversion():
                    for tensor in deferred.untrack():
                        recorder.track(tensor, deferred)
        try:
            yield
        except (RuntimeError, TypeError) as error:
            if _CAUSED_BY_DEFERRING.search(str(error)) and _ADVICE not in getattr(error, "__notes__", ()):
                error.add_note(_ADVICE)
            raise


def is_meta_init() -> bool:
    """Return whether the calling thread is inside `meta_init()`."""
    return _thread.recorder is not None and not _thread.recorder.paused


@contextlib.contextmanager
def recording() -> Iterator[OpRecorder]:
    """Record in this thread. Tensors from an earlier recording join in when they are first used."""
    outer = _thread.recorder
    if outer is not None and not outer.paused:
        yield outer
        return
    with _torch.plain_torch():
        if not mt19937.has_known_layout():
            raise MaterializeError(
                f"`meta_init()` cannot follow the random generator of torch {torch.__version__}. Upgrade "
                "lightning-forge, or build the model without it."
            )
    recorder = _thread.recorder = OpRecorder()
    try:
        with contextlib.ExitStack() as exits, recorder, DeferredFunctionMode(recorder, exits):
            yield recorder
    finally:
        _thread.recorder, recorder.paused = outer, True
        with _torch.plain_torch():
            tracking.end_recording(recorder)
        _guard_all(recorder)
    if recorder.unfollowed:
        warnings.warn(
            f"`meta_init()` cannot follow the random generator of {' or '.join(sorted(recorder.unfollowed))}, so "
            'random weights on that device were computed while recording. They equal eager\'s, but `init="fast"` '
            "does not apply to them and `weights=` does not skip their initialization. To defer them, create the "
            'layers under `with torch.device("cpu"):`.',
            ForgeWarning,
            stacklevel=1,
        )


@contextlib.contextmanager
def not_recording() -> Iterator[None]:
    """Run ops for real, even inside `meta_init()`."""
    recorder = _thread.recorder
    if recorder is None or recorder.paused:
        yield
        return
    recorder.paused = True
    try:
        yield
    finally:
        recorder.paused = False


def _guard_all(recorder: OpRecorder) -> None:
    with _torch.no_torch_function():
        held, recorder.held = list(recorder.held.values()), {}
        storages = {*recorder.storages, *tracked(held)}
        for deferred in storages:
            threads.end_counting(deferred)
        _track_unseen_parameters(storages, list(recorder.builders.values()))
        materialize_now([t for d in storages if d.data is not None for t in d.tensors()], recorder.cache)
        for tensor in [*(t for deferred in storages for t in deferred.tensors()), *filter(deferred_storages, held)]:
            _guard.put_on(tensor)
        _thread.guarded.update(storages)
        for tensor in held:
            refresh(tensor)


def _track_unseen_parameters(storages: set[DeferredStorage], builders: list[nn.Module]) -> None:
    """No mode sees `Parameter(tensor)`, so one that is only put in a list has to be searched for."""

    def has_more(deferred: DeferredStorage) -> bool:
        tensors = deferred.tensors()
        return deferred.data is None and (not tensors or _torch.tensors_on_storage(tensors[0]) > len(tensors))

    if any(map(has_more, storages)):
        held = discovery.held_tensors(nn.ModuleList(each for each in builders if "_modules" in vars(each)))
        tracked(each.tensor for each in held.values() if deferred_storage(each.tensor) in storages)


def _use(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handle a use of a guarded tensor."""
    name, guarded = function_name(function), list(filter(is_guarded, tensors_in((args, kwargs))))
    with _torch.no_torch_function():
        for tensor in guarded:
            refresh(tensor)
        waiting = list(filter(is_guarded, guarded))
        if not guarded:  # in a container that is not looked into
            raise _too_early(name, None)
        if waiting and name not in _RECORDED and not is_meta_init():
            if name == "is_meta.get":
                return _is_meta(waiting[0])
            if name in _METADATA or name.endswith(".get"):
                return function(*args, **kwargs)
            if name in ("__repr__", "__format__"):
                return f"<deferred tensor of shape {tuple(waiting[0].shape)} and {waiting[0].dtype}>"
            _materialize_unreached(name, waiting)
            waiting = []
    if not waiting:
        return function(*args, **kwargs)
    is_loading = name == "copy_" and not is_meta_init() and not any(map(is_guarded, tensors_in((args[1:], kwargs))))
    with recording():
        for tensor in waiting:
            tensor.dim()  # lets the function mode see it, even if `function` would not
        result = function(*args, **kwargs)
        for tensor in tensors_in(result):
            tensor.dim()
    if is_loading:  # the data is in memory now anyway, and `load_from_checkpoint` should give a model that runs
        _materialize(args[0])
    return result


def _is_meta(tensor: Tensor) -> bool:
    """True, but not to those of torch's functions that would then skip their work, or warn that they do."""
    frame = _torch.asking_frame()
    if frame and frame.f_globals["__name__"] == "torch.nn.init":
        _materialize_unreached(frame.f_code.co_name.removeprefix(_torch.INITIALIZER_PREFIX), [tensor])
        return False
    return not (frame and frame.f_code.co_name == _torch.LOADING_STEP)


def _materialize(tensor: Tensor) -> None:
    with _torch.no_torch_function():
        materialize_now([tensor], ValueCache())
        refresh(tensor)


def _send(tensor: Tensor) -> tuple[Any, ...]:
    """A recording cannot go to another process, as under `ddp_spawn`, so the values do."""
    _materialize(tensor)
    return operator.getitem, ((tensor,), 0)


def _materialize_unreached(name: str, tensors: list[Tensor]) -> None:
    """Compute tensors that a `materialize` has left behind, such as a network in a cache. Raise before one has run."""
    for tensor in tensors:
        for deferred in deferred_storages(tensor):
            if deferred.serial > DeferredStorage.last_materialized:
                raise _too_early(name, tensor)
    for tensor in tensors:
        _materialize(tensor)


def _too_early(name: str, tensor: Tensor | None) -> MaterializeError:
    shape = "" if tensor is None else f" of shape {tuple(tensor.shape)}"
    return MaterializeError(
        f"`{name}` was called on a tensor{shape} that was made under `meta_init()` and has no data yet. "
        "Call `lightning_forge.materialize(module)` first, or give the Trainer the `MetaInit()` callback. "
        "To initialize or shard it before that, do so inside `meta_init()`."
    )


_guard = UseGuard(_use, _send)
