"""`meta_init()`, and what a deferred tensor does once it has ended."""

import contextlib
import operator
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.errors import MaterializeError
from lightning_forge.meta import cells, discovery, internals, shortcuts, streams
from lightning_forge.meta.cells import Cell
from lightning_forge.meta.disguise import Disguise
from lightning_forge.meta.functions import name_of
from lightning_forge.meta.graph import tensors_in
from lightning_forge.meta.guard import Guard, is_guarded, unguard
from lightning_forge.meta.recorder import Recorder
from lightning_forge.meta.replay import Cache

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
        *("cuda", "type", "float", "double", "half", "bfloat16", "__deepcopy__", "_has_compatible_shallow_copy_type"),
        "copy_",
    }
)
_CAUSED_BY_DEFERRING = re.compile("device=meta|Cannot swap t[12] because it has weakref")
_ADVICE = (
    "This call cannot take a tensor that `meta_init()` has deferred. In place of `torch.FloatTensor(tensor)` and its "
    "like, use `tensor.float()`. In place of `swap_tensors`, assign to `.data`. Or build this part outside the context."
)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.guarded: weakref.WeakSet[Cell] = weakref.WeakSet()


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
    with recording() as recorder:
        with internals.no_torch_function():
            while _thread.guarded:
                cell = _thread.guarded.pop()
                recorder.cells.add(cell)
                for tensor in cell.tensors():
                    unguard(tensor)
                if torch.__future__.get_swap_module_params_on_conversion():
                    cell.forget_tensors()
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
def recording() -> Iterator[Recorder]:
    """Record in this thread. Tensors from an earlier recording join in when they are first used."""
    outer = _thread.recorder
    if outer is not None and not outer.paused:
        yield outer
        return
    recorder = _thread.recorder = Recorder()
    disguise = Disguise(recorder)
    try:
        with recorder, disguise:
            yield recorder
    finally:
        _thread.recorder, recorder.paused = outer, True
        with internals.plain_torch():
            streams.keep_positions()
        _guard_all(list(recorder.cells), list(disguise.wrappers.values()))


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


def _guard_all(seen: list[Cell], wrappers: list[Tensor]) -> None:
    with internals.no_torch_function():
        cells.track_all(seen)
        for tensor in [*(tensor for cell in seen for tensor in cell.tensors()), *filter(cells.cells_in, wrappers)]:
            _guard.put_on(tensor)
        _thread.guarded.update(seen)
        for wrapper in wrappers:
            refresh(wrapper)


def refresh(tensor: Tensor) -> None:
    """Drop the guard of a tensor that has data. A wrapper is moved off `meta` once its inner tensors have data."""
    if cells.cells_in(tensor):
        return
    unguard(tensor)
    inner = internals.inner_tensors(tensor)
    for part in inner:
        refresh(part)
    if inner and tensor.is_meta and not any(part.is_meta for part in inner):
        cells.rebind(tensor, internals.rewrap(tensor))


def _use(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handle a use of a guarded tensor."""
    name, guarded = name_of(function), list(filter(is_guarded, tensors_in((args, kwargs))))
    with internals.no_torch_function():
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
            _fill_strays(name, waiting)
            waiting = []
    if not waiting:
        return function(*args, **kwargs)
    is_loading = name == "copy_" and not is_meta_init() and not any(map(is_guarded, tensors_in((args[1:], kwargs))))
    with recording():
        for tensor in waiting:
            tensor.dim()  # lets the function mode see it, even if `function` would not
        result = function(*args, **kwargs)
    if is_loading:  # the data is in memory now anyway, and `load_from_checkpoint` should give a model that runs
        _fill_now(args[0])
    return result


def _is_meta(tensor: Tensor) -> bool:
    """True, but not to those of torch's functions that would then skip their work, or warn that they do."""
    frame = shortcuts.asker()
    if frame and frame.f_globals["__name__"] == "torch.nn.init":
        raise _too_early(frame.f_code.co_name.removeprefix("_no_grad_"), tensor)
    return not (frame and frame.f_code.co_name == "_load_from_state_dict")


def _fill_now(tensor: Tensor) -> None:
    with internals.no_torch_function():
        cells.realize(cells.cells_in(tensor), Cache())
        refresh(tensor)


def _send(tensor: Tensor) -> tuple[Any, ...]:
    """A recording cannot go to another process, as under `ddp_spawn`, so the values do."""
    _fill_now(tensor)
    return operator.getitem, ((tensor,), 0)


def _fill_strays(name: str, tensors: list[Tensor]) -> None:
    """Fill tensors that `materialize` had no way to reach, such as a library's cache, or raise for any other."""
    wanted = {cell: tensor for tensor in tensors for cell in cells.cells_in(tensor)}
    for cell, tensor in wanted.items():
        if cell.made_after == Cell.materializations or any(isinstance(t, nn.Parameter) for t in cell.tensors()):
            raise _too_early(name, tensor)
    for module in cells.instances_of(nn.Module):
        for held in discovery.own_tensors(module):
            if not wanted.keys().isdisjoint(cells.cells_in(held)):
                raise _too_early(name, held)
    for tensor in tensors:
        _fill_now(tensor)


def _too_early(name: str, tensor: Tensor | None) -> MaterializeError:
    shape = "" if tensor is None else f" of shape {tuple(tensor.shape)}"
    return MaterializeError(
        f"`{name}` was called on a tensor{shape} that was made under `meta_init()` and has no data yet. "
        "Call `lightning_forge.materialize(module)` first, or give the Trainer the `MetaInit()` callback. "
        "To initialize or shard it before that, do so inside `meta_init()`."
    )


_guard = Guard(_use, _send)
