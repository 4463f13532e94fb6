"""The function mode that makes deferred tensors behave like real ones while recording.

Left alone, they would say that they are on `meta`, and code that checks would skip its work or put new tensors there.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_forge.errors import MaterializeError
from lightning_forge.meta import cells, functions, internals, shortcuts, streams
from lightning_forge.meta.cells import META, Cell
from lightning_forge.meta.functions import Function, name_of
from lightning_forge.meta.graph import Geometry, map_arguments, tensors_in
from lightning_forge.meta.guard import unguard
from lightning_forge.meta.recorder import Recorder, indexed
from lightning_forge.meta.replay import observe, state_at

Arguments = tuple[Any, ...]
Options = dict[str, Any]

_FEW = 8


class Disguise(TorchFunctionMode):
    """Answers for deferred tensors, and tracks them.

    Attributes:
        wrappers: The wrapper subclasses around deferred tensors that it has seen, by id.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.wrappers: dict[int, Tensor] = {}
        self._special: dict[str, Callable[[Function, Arguments, Options], Any]] = {
            "is_meta.get": self._is_meta,
            "data.set": self._set_data,
            "__deepcopy__": self._deepcopy,
            "_has_compatible_shallow_copy_type": self._can_set_data,
            "type": self._type,
            **dict.fromkeys(("__getitem__", "__setitem__"), self._index),
            **dict.fromkeys(("to", "cpu", "cuda", "type_as"), self._convert),
            **dict.fromkeys(("tensor", "as_tensor", "asarray"), self._from_data),
            **dict.fromkeys(functions.NEED_MEMORY, self._with_memory),
            **dict.fromkeys(functions.NEED_VALUES, self._with_values),
            **dict.fromkeys(functions.NEED_DEVICE, self._with_device),
        }

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        if recorder.paused:
            return function(*args, **kwargs)
        name, found = name_of(function), self.see((args, kwargs))
        if name == "grad_fn.get" and not found:  # asked of each parameter as a module registers it
            with internals.no_torch_function():
                cells.mark_new(args[0])
        if name in functions.SHAPE_QUERIES:
            return function(*args, **kwargs)
        if functions.chooses_a_kernel(name, kwargs):
            return self._unrecorded(function, args, kwargs, found)
        outer = recorder.meta_means
        if found:
            recorder.meta_means = None if _is_meta_device(kwargs.get("device")) else found[0].device
        try:
            result = self._call(name, function, args, kwargs, found) if found else function(*args, **kwargs)
        finally:
            recorder.meta_means = outer
        # FSDP2 cuts each parameter into a view per rank and drops all but one. Any that stays is found later.
        if name != "chunk" or len(result) <= _FEW:
            self.see(result)
        return result

    def see(self, value: Any) -> list[Cell]:
        """Track the deferred tensors in `value`, and return their cells."""
        found: list[Cell] = []
        with internals.no_torch_function():
            for tensor in tensors_in(value):
                if cell := cells.cell_of(tensor):
                    found.append(cell)
                    self._recorder.cells.add(cell)
                    if not torch.__future__.get_swap_module_params_on_conversion():
                        cell.track(tensor)
                elif tensor.is_meta and (inner := self.see(internals.inner_tensors(tensor))):
                    found += inner
                    self.wrappers[id(tensor)] = tensor
                else:
                    continue
                unguard(tensor)
        return found

    def _call(self, name: str, function: Function, args: Arguments, kwargs: Options, found: list[Cell]) -> Any:
        if special := self._special.get(name):
            return special(function, args, kwargs)
        if functions.is_autocast(name, function, found[0].device.type):
            return self._with_memory(function, args, kwargs)
        versions, draws = [cell.version for cell in found], self._recorder.draws
        try:
            result = function(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if "meta" not in str(error).lower() or draws != self._recorder.draws:
                raise
        else:
            may_lose_data = self._recorder.meta_means and inspect.isfunction(function)
            if not (may_lose_data and _has_plain_meta(result)) or _has_plain_meta((args, kwargs)):
                return result
        # Code inside torch has seen the meta device. It refused a mix with real tensors, or put data there.
        if draws != self._recorder.draws:
            raise MaterializeError(f"`{name}` cannot be deferred. Call it outside `meta_init()`.")
        for cell, version in zip(found, versions, strict=True):
            cell.version = version
        self._realize(found)
        return function(*args, **kwargs)

    def _unrecorded(self, function: Function, args: Arguments, kwargs: Options, found: list[Cell]) -> Any:
        """Run a function that does not write to its arguments just as eager does."""
        tensors = tensors_in((args, kwargs))
        if "out" in kwargs or any(t.requires_grad or internals.inner_tensors(t) for t in tensors):
            self._realize(found)
        args, kwargs = map_arguments(self._value, (args, kwargs))
        if any(map(internals.inner_tensors, tensors)) or internals.is_tracing_with_fakes():
            return function(*args, **kwargs)
        with internals.plain_torch():
            for device in {torch.device("cpu"), *(t.device for t in tensors_in((args, kwargs)))}:
                if generator := streams.default_generator(device):
                    streams.settle(generator, state_at)
        with internals.no_dispatch_modes():
            result = function(*args, **kwargs)
        with internals.no_torch_function():
            for tensor in tensors_in(result):
                cells.mark_new(tensor)
        return result

    def _realize(self, found: list[Cell]) -> None:
        cells.realize(found, self._recorder.cache)

    def _is_meta(self, function: Function, args: Arguments, kwargs: Options) -> bool:
        return shortcuts.take(self._recorder)

    def _with_memory(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        with internals.no_torch_function():
            self._realize([cell for tensor in tensors_in((args, kwargs)) if (cell := cells.cell_of(tensor))])
        return function(*args, **kwargs)

    def _with_values(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        return function(self._value(args[0]), *args[1:], **kwargs)

    def _value(self, tensor: Any) -> Any:
        with internals.plain_torch():
            if not isinstance(tensor, Tensor) or not (cell := cells.cell_of(tensor)):
                return tensor
            return cells.value_on(tensor, observe([cell.version], self._recorder.cache, own=False)[0])

    def _with_device(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        if name_of(function) == "new" and isinstance(args[-1], Tensor) and len(args) == 2:
            return args[1].detach()
        data = (map_arguments(self._value, value) if isinstance(value, list | tuple) else value for value in args[1:])
        return function(_stand_in(args[0]), *data, **kwargs)

    def _type(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        stand_in = function(_stand_in(args[0]), *args[1:], **kwargs)
        return stand_in if isinstance(stand_in, str) else self._convert(Tensor.to, (args[0], stand_in), {})

    def _convert(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """`to` and its like, which return the tensor itself if it is on the right device already."""
        tensor, name = args[0], name_of(function)
        others = map_arguments(lambda value: _stand_in(value) if isinstance(value, Tensor) else value, args[1:])
        layout = {key: value for key, value in kwargs.items() if key == "memory_format"}
        options = {key: _stand_in(v) if isinstance(v, Tensor) else v for key, v in kwargs.items() if key not in layout}
        stand_in = _stand_in(tensor)
        with internals.plain_torch():
            target = function(stand_in, *others, **options)
        if target.is_meta and not stand_in.is_meta:
            self._recorder.meta_means = None
            return torch.empty_like(tensor, dtype=target.dtype, device=META, **layout)
        copy = name == "to" and bool(kwargs.get("copy") or [v for v in args[1:] if isinstance(v, bool)][1:] == [True])
        self._recorder.meta_means = stand_in.device if self.see(tensor) else None
        device = tensor.device if target.device == stand_in.device else target.device
        return tensor.to(device, target.dtype, copy=copy, **layout)

    def _from_data(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        if not args or not isinstance(args[0], Tensor):
            args, kwargs = map_arguments(self._value, (args, kwargs))
            return map_arguments(lambda result: result.clone(), function(*args, **kwargs))
        if kwargs.get("device") is not None and indexed(torch.device(kwargs["device"])) == _stand_in(args[0]).device:
            kwargs = kwargs | {"device": META}
        return function(*args, **kwargs)

    def _index(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """Indexing turns a list into a tensor on the indexed tensor's device, which on `meta` drops the data."""

        def as_index(part: Any) -> Any:
            if not isinstance(part, list | tuple | range | np.ndarray):
                return part
            with internals.plain_torch():
                index = torch.tensor(map_arguments(self._value, part))
                return index if index.dtype in (torch.bool, torch.uint8) else index.long()

        tensor, index, *value = args
        if isinstance(index, list) and any(not isinstance(part, int | np.generic) for part in index):
            return self._with_memory(function, args, kwargs)  # torch may read such a list as a tuple
        index = tuple(map(as_index, index)) if isinstance(index, tuple) else as_index(index)
        return function(tensor, index, *value)

    def _can_set_data(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        with internals.no_torch_function():
            return function(*(_stand_in(tensor) if cells.cell_of(tensor) else tensor for tensor in args))

    def _set_data(self, function: Function, args: Arguments, kwargs: Options) -> None:
        tensor, data = args
        with internals.plain_torch():
            if tensor.is_meta == data.is_meta or not self._can_set_data(internals.can_set_data, args, {}):
                function(tensor, data)
            else:
                cells.rebind(tensor, data.data)
        self.see(tensor)

    def _deepcopy(self, function: Function, args: Arguments, kwargs: Options) -> Any:
        """torch clones each meta tensor by itself, where real ones that share a storage go on sharing one."""
        tensor, memo = args
        result = function(tensor, memo)
        with internals.plain_torch():
            if cell := cells.cell_of(tensor):
                geometry, key = Geometry.of(tensor), ("lightning_forge", cell)
                if key not in memo:
                    memo[key] = cells.deferred(cell.version, geometry).untyped_storage()
                result.data = geometry.over(memo[key])
        return result


def _stand_in(tensor: Tensor) -> Tensor:
    """An empty real tensor with the dtype and the device that `tensor` would have in eager."""
    with internals.plain_torch():
        found = cells.cells_in(tensor)
        return torch.empty(0, dtype=tensor.dtype, device=found[0].device if found else tensor.device)


def _has_plain_meta(value: Any) -> bool:
    with internals.no_torch_function():
        return any(t.is_meta and internals.has_storage(t) and not cells.cells_in(t) for t in tensors_in(value))


def _is_meta_device(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "meta"
