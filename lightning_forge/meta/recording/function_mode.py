"""The function mode that makes deferred tensors behave like real ones while recording.

Left alone, they would say that they are on `meta`, and code that checks would skip its work or put new tensors there.
"""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_forge.common._torch import CAN_SET_DATA
from lightning_forge.common.names import function_name
from lightning_forge.errors import MaterializeError
from lightning_forge.meta import _torch
from lightning_forge.meta.graph import TensorLayout, map_arguments, tensors_in
from lightning_forge.meta.recording import threads, torch_special_cases, transformers
from lightning_forge.meta.recording.deferred_tensor import unguard
from lightning_forge.meta.recording.dispatch_mode import OpRecorder
from lightning_forge.meta.recording.op_tables import (
    BYPASS_THE_DISPATCHER,
    NEED_DEVICE,
    NEED_MEMORY,
    NEED_VALUES,
    SHAPE_QUERIES,
    Function,
    chooses_a_kernel,
    is_autocast,
)
from lightning_forge.meta.recording.storage import (
    META,
    DeferredStorage,
    deferred_storage,
    deferred_storages,
    mark_new,
    materialize_now,
    new_deferred,
    rebind,
    value_on,
)
from lightning_forge.meta.replay.executor import observe, state_at
from lightning_forge.meta.rng import tracking

_log = logging.getLogger(__name__)

Arguments = tuple[Any, ...]
Options = dict[str, Any]


class DeferredFunctionMode(TorchFunctionMode):
    """Answers for deferred tensors, and tracks them. `exits` is closed when the recording ends."""

    def __init__(self, recorder: OpRecorder, exits: contextlib.ExitStack) -> None:
        super().__init__()
        self._recorder, self._exits = recorder, exits
        self._defers_pretrained = False
        self._special: dict[str, Callable[[Function, Arguments, Options], Any]] = {
            "is_meta.get": self._is_meta,
            "data.set": self._set_data,
            "__deepcopy__": self._deepcopy,
            CAN_SET_DATA: self._can_set_data,
            "type": self._type,
            "grad_fn.get": self._grad_fn,
            **dict.fromkeys(("view_as", "expand_as"), self._view_as),
            **dict.fromkeys(("__getitem__", "__setitem__"), self._index),
            **dict.fromkeys(("to", "cpu", "cuda", "type_as"), self._convert),
            **dict.fromkeys(("tensor", "as_tensor", "asarray"), self._from_data),
            **dict.fromkeys(NEED_MEMORY, self._with_memory),
            **dict.fromkeys(NEED_VALUES, self._with_values),
            **dict.fromkeys(NEED_DEVICE, self._with_device),
        }

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        if recorder.paused:
            return function(*args, **kwargs)
        name, found = function_name(function), self.see((args, kwargs))
        if name == "grad_fn.get" and not found:  # asked of each parameter as a module registers it
            self._register(args[0])
        if name in SHAPE_QUERIES:
            return function(*args, **kwargs)
        if name in BYPASS_THE_DISPATCHER:
            materialize_now(tensors_in((args, kwargs)), recorder.cache)
        if name in BYPASS_THE_DISPATCHER or chooses_a_kernel(name, kwargs):
            return self._unrecorded(function, args, kwargs)
        outer = recorder.meta_means
        if found:
            self._each(threads.stop_counting if name == "data.set" else threads.check_writes, found)
            recorder.meta_means = None if _is_meta_device(kwargs.get("device")) else found[0].device
        try:
            result = self._call(name, function, args, kwargs, found) if found else function(*args, **kwargs)
        finally:
            recorder.meta_means = outer
        self._each(threads.note_writes, {*found, *self.see(result)})
        return result

    @staticmethod
    def _each(function: Callable[[DeferredStorage], None], storages: Iterable[DeferredStorage]) -> None:
        with _torch.no_torch_function():
            for deferred in storages:
                function(deferred)

    def _register(self, parameter: Tensor) -> None:
        with _torch.no_torch_function():
            mark_new(parameter)
            is_plain_meta = parameter.is_meta
        # `from_pretrained` begins by building its model on the plain meta device.
        if is_plain_meta and not self._defers_pretrained and transformers.can_defer():
            self._exits.enter_context(transformers.deferring(self._recorder))
            self._defers_pretrained = True

    def see(self, value: Any) -> list[DeferredStorage]:
        """Track the deferred tensors in `value`, and return their storages."""
        found: list[DeferredStorage] = []
        with _torch.no_torch_function():
            for tensor in tensors_in(value):
                if deferred := deferred_storage(tensor):
                    if deferred.data is not None:
                        materialize_now([tensor], self._recorder.cache)
                        continue
                    found.append(deferred)
                    self._recorder.track(tensor, deferred)
                elif tensor.is_meta and (inner := self.see(_torch.inner_tensors(tensor))):
                    found += inner
                    self._recorder.held[id(tensor)] = tensor
                else:
                    continue
                unguard(tensor)
        return found

    def _call(
        self, name: str, function: Function, args: Arguments, kwargs: Options, found: list[DeferredStorage]
    ) -> Any:
        if special := self._special.get(name):
            return special(function, args, kwargs)
        if is_autocast(name, function, found[0].device.type):
            return self._with_memory(function, args, kwargs)
        versions, draws = [deferred.version for deferred in found], len(self._recorder.positions)
        try:
            result = function(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if "meta" not in str(error).lower() or draws != len(self._recorder.positions):
                raise
            _log.debug("Giving the arguments of %s their data", name, exc_info=True)
        else:
            may_lose_data = self._recorder.meta_means and inspect.isfunction(function)
            if not (may_lose_data and _has_plain_meta(result)) or _has_plain_meta((args, kwargs)):
                return result
        # Code inside torch has seen the meta device. It refused a mix with real tensors, or put data there.
        if draws != len(self._recorder.positions):
            raise MaterializeError(f"`{name}` cannot be deferred. Call it outside `meta_init()`.")
        for deferred, version in zip(found, versions, strict=True):
            deferred.version = version
        materialize_now(tensors_in((args, kwargs)), self._recorder.cache)
        return function(*args, **kwargs)

    def _unrecorded(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """Run a function that writes to no deferred tensor just as eager does."""
        tensors = tensors_in((args, kwargs))
        if "out" in kwargs or any(t.requires_grad or _torch.inner_tensors(t) for t in tensors):
            materialize_now(tensors, self._recorder.cache)
        args, kwargs = map_arguments(self._value, (args, kwargs))
        if any(map(_torch.inner_tensors, tensors)) or _torch.is_tracing_with_fakes():
            return function(*args, **kwargs)
        with _torch.plain_torch():
            for device in {torch.device("cpu"), *(t.device for t in tensors_in((args, kwargs)))}:
                if generator := tracking.default_generator(device):
                    tracking.settle(generator, state_at)
        with _torch.no_dispatch_modes():
            result = function(*args, **kwargs)
        with _torch.no_torch_function():
            for tensor in tensors_in(result):
                mark_new(tensor)
        return result

    def _is_meta(self, function: Function, args: Arguments, kwargs: Options) -> bool:
        return torch_special_cases.record(self._recorder)

    def _with_memory(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        with _torch.no_torch_function():
            materialize_now(filter(deferred_storage, tensors_in((args, kwargs))), self._recorder.cache)
        return function(*args, **kwargs)

    def _view_as(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """A view of a parameter as itself is the way to the node that accumulates its gradient."""
        is_for_node = args[0] is args[-1] and len(args) == 2 and args[0].requires_grad and torch.is_grad_enabled()
        return self._with_memory(function, args, kwargs) if is_for_node else function(*args, **kwargs)

    def _grad_fn(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        if (node := function(*args)) is not None and _torch.asking_frame() is None:
            raise MaterializeError(
                "The `grad_fn` of a deferred tensor belongs to no graph that will run, so a hook on it would be lost. "
                "Use `register_post_accumulate_grad_hook` or `get_gradient_edge`, or do this in `on_fit_start`."
            )
        return node

    def _with_values(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        return function(self._value(args[0]), *args[1:], **kwargs)

    def _value(self, tensor: Any) -> Any:
        with _torch.plain_torch():
            if not isinstance(tensor, Tensor) or not (deferred := deferred_storage(tensor)):
                return tensor
            return value_on(tensor, observe([deferred.version], self._recorder.cache, own=False)[0])

    def _with_device(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        if function_name(function) == "new" and isinstance(args[-1], Tensor) and len(args) == 2:
            return args[1].detach()
        data = (map_arguments(self._value, value) if isinstance(value, list | tuple) else value for value in args[1:])
        return function(_empty_as_eager(args[0]), *data, **kwargs)

    def _type(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        empty = function(_empty_as_eager(args[0]), *args[1:], **kwargs)
        return empty if isinstance(empty, str) else self._convert(Tensor.to, (args[0], empty), {})

    def _convert(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """`to` and its like, which return the tensor itself if it is on the right device already."""
        tensor, name = args[0], function_name(function)
        others = map_arguments(lambda value: _empty_as_eager(value) if isinstance(value, Tensor) else value, args[1:])
        memory_format = {key: value for key, value in kwargs.items() if key == "memory_format"}
        options = {
            key: _empty_as_eager(v) if isinstance(v, Tensor) else v
            for key, v in kwargs.items()
            if key not in memory_format
        }
        empty = _empty_as_eager(tensor)
        with _torch.plain_torch():
            target = function(empty, *others, **options)
        if target.is_meta and not empty.is_meta:
            self._recorder.meta_means = None
            return torch.empty_like(tensor, dtype=target.dtype, device=META, **memory_format)
        copy = name == "to" and bool(kwargs.get("copy") or [v for v in args[1:] if isinstance(v, bool)][1:] == [True])
        self._recorder.meta_means = empty.device if self.see(tensor) else None
        device = tensor.device if target.device == empty.device else target.device
        return tensor.to(device, target.dtype, copy=copy, **memory_format)

    def _from_data(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        if not args or not isinstance(args[0], Tensor):
            args, kwargs = map_arguments(self._value, (args, kwargs))
            return map_arguments(lambda result: result.clone(), function(*args, **kwargs))
        empty = _empty_as_eager(args[0])
        with _torch.no_dispatch_modes():  # a default device is supplied by a mode further down
            target = torch.as_tensor(empty, device=kwargs.get("device"))
        if target.device == empty.device and self.see(args[0]):
            kwargs = kwargs | {"device": META}
        return function(*args, **kwargs)

    def _index(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """Indexing turns a list into a tensor on the indexed tensor's device, which on `meta` drops the data."""

        def as_index(part: Any) -> Any:
            if not isinstance(part, list | tuple | range | np.ndarray):
                return part
            with _torch.plain_torch():
                index = torch.tensor(map_arguments(self._value, part))
                return index if index.dtype in (torch.bool, torch.uint8) else index.long()

        tensor, index, *value = args
        if isinstance(index, list) and any(not isinstance(part, int | np.generic) for part in index):
            return self._with_memory(function, args, kwargs)  # torch may read such a list as a tuple
        index = tuple(map(as_index, index)) if isinstance(index, tuple) else as_index(index)
        return function(tensor, index, *value)

    def _can_set_data(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        with _torch.no_torch_function():
            return function(*(_empty_as_eager(tensor) if deferred_storage(tensor) else tensor for tensor in args))

    def _set_data(self, function: Function, args: Arguments, kwargs: Options) -> None:
        tensor, data = args
        with _torch.plain_torch():
            if tensor.is_meta == data.is_meta or not self._can_set_data(_torch.can_set_data, args, {}):
                function(tensor, data)
            else:
                rebind(tensor, data.data)
        self.see(tensor)

    def _deepcopy(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """torch clones each meta tensor by itself, where real ones that share a storage go on sharing one."""
        tensor, memo = args
        result = function(tensor, memo)
        with _torch.plain_torch():
            if deferred := deferred_storage(tensor):
                layout, key = TensorLayout.of(tensor), ("lightning_forge", deferred)
                if key not in memo:
                    memo[key] = new_deferred(deferred.version, layout).untyped_storage()
                result.data = layout.over(memo[key])
        return result


def _empty_as_eager(tensor: Tensor) -> Tensor:
    """An empty real tensor with the dtype and the device that `tensor` would have in eager."""
    with _torch.plain_torch():
        found = deferred_storages(tensor)
        return torch.empty(0, dtype=tensor.dtype, device=found[0].device if found else tensor.device)


def _has_plain_meta(value: Any) -> bool:
    with _torch.no_torch_function():
        return any(t.is_meta and _torch.has_storage(t) and not deferred_storages(t) for t in tensors_in(value))


def _is_meta_device(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "meta"
