"""A copy of a model that shares its tensors' memory read-only. Every trial runs on one, and none on the model.

`copy.deepcopy` would not do. It doubles the weights, raises on a process group, and leaves closures pointing at the
original.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_forge.common.methods import Interceptor
from lightning_forge.common.randomness import GENERATORS
from lightning_forge.exporter import _torch
from lightning_forge.exporter.model import closures
from lightning_forge.exporter.model.guard import Guard
from lightning_forge.exporter.swaps.layers.bitsandbytes import weight_count

# Given a tensor and the module that holds it, returns the replica's tensor. The tensor itself stands for sharing it.
Convert = Callable[[Tensor, nn.Module], Tensor]

# An attribute with more items than this is copied when it is first read, so that an unused table costs nothing.
COPIED_AT_ONCE = 4096
_BYTES_PER_ITEM = 256

_ATOMS = frozenset({str, bytes, int, float, bool, type(None), torch.dtype, torch.device, torch.Size, type, object})
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_MODULE_STATE = vars(nn.Module()).keys()
# Objects of these packages stand for something outside the model: other threads, other ranks, a tracker, a compiler.
_SERVICES = (
    *("logging.", "threading.", "queue.", "multiprocessing.", "concurrent.", "asyncio.", "typing.", "tqdm.", "rich."),
    *("lightning.", "pytorch_lightning.", "lightning_fabric.", "lightning_forge.callbacks.", "deepspeed.", "triton."),
    *("wandb.", "mlflow.", "tensorboardX.", "torch.utils.tensorboard.", "torch.distributed.", "torch.fx.", "torch._"),
)
_LINEAGE = "_forge_lineage"


@dataclasses.dataclass(frozen=True)
class _Lineage:
    """What the root of each replica knows of the user's own model.

    Attributes:
        shared: The variables outside it that its code uses, which hooks must go on sharing with it.
        originals: The `id` of each of its parameters and buffers.
    """

    shared: frozenset[closures.Variable]
    originals: frozenset[int]


class _TooLargeError(Exception):
    pass


class Replica:
    """A copy of a module, with its attributes, hooks and closures.

    Args:
        stand_ins: Pairs of an object and what the copy has in its place.
        attributes: Returns the attributes to copy for a submodule.
        function: Code that will run on the copy, besides its own methods.

    Attributes:
        guard: The mode in which to run the copy. It gives the copy memory of its own for what it writes to.
    """

    def __init__(
        self,
        module: nn.Module,
        convert: Convert = lambda tensor, owner: tensor,
        *,
        stand_ins: Iterable[tuple[Any, Any]] = (),
        attributes: Callable[[nn.Module], Mapping[str, Any]] = vars,
        function: Any = None,
    ) -> None:
        self._convert, self._attributes, self._owner = convert, attributes, module
        self._copies: dict[int, tuple[Any, Any]] = {id(pair[0]): pair for pair in stand_ins}
        self._unfilled: list[nn.Module] = []
        self._budget, self._is_plain_data = float("inf"), True
        lineage = vars(module).get(_LINEAGE) or _Lineage(
            closures.variables_of_model(module, function), frozenset(map(id, (*module.parameters(), *module.buffers())))
        )
        self._shared, self.guard = lineage.shared, Guard(lineage.originals)
        layers = list(module.modules())
        for layer in layers:
            self._copy(layer)
        for self._owner in layers:  # first, so that a weight that other layers refer to is converted as its owner's
            for tensor in (*self._owner._parameters.values(), *self._owner._buffers.values()):
                self._copy(tensor)
        self.module: nn.Module = self.copy(module)
        vars(self.module)[_LINEAGE] = lineage

    def copy(self, value: Any) -> Any:
        """Return a copy of any object, which refers to the replica wherever `value` refers to the model."""
        copied = self._copy(value)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        return copied

    def _fill(self, module: nn.Module) -> None:
        twin, self._owner = self._copies[id(module)][1], module
        inherited: dict[str, _OnFirstRead] = getattr(type(module), "_forge_deferred", {})
        attributes = {name: getattr(module, name) for name, entry in inherited.items() if entry.was_read}
        attributes |= self._attributes(module)
        deferred: dict[str, _OnFirstRead] = {}
        for name, value in attributes.items():
            while isinstance(value, Interceptor):
                value = value.shadowed
            if (value is None and attributes[name] is not None) or name == _LINEAGE:
                continue
            try:
                if name in inherited and value is inherited[name].data:
                    vars(twin)[name] = value
                    continue
                is_needed = name in _MODULE_STATE or name in inherited
                vars(twin)[name] = self._copy(value) if is_needed else self._copy_if_small(value)
            except _TooLargeError:
                deferred[name] = _OnFirstRead()
        if deferred or inherited:
            entries = inherited | deferred
            _defer(twin, entries, lambda name: self._copy_attribute(module, attributes, name, entries[name]))

    def _copy_attribute(
        self, module: nn.Module, attributes: Mapping[str, Any], name: str, entry: "_OnFirstRead"
    ) -> Any:
        self._owner, value = module, attributes[name] if name in attributes else getattr(module, name)
        if entry.data is not None and (value is entry.data or name in attributes):
            return entry.data
        self._is_plain_data = True
        copied = self.copy(value)
        entry.data = copied if self._is_plain_data else None
        return copied

    def _copy_if_small(self, value: Any) -> Any:
        known, unfilled, self._budget = len(self._copies), len(self._unfilled), COPIED_AT_ONCE
        try:
            return self._copy(value)
        except (_TooLargeError, RecursionError) as error:
            while len(self._copies) > known:
                self._copies.popitem()
            del self._unfilled[unfilled:]
            raise _TooLargeError from error
        finally:
            self._budget = float("inf")

    def _spend(self, items: int) -> None:
        self._budget -= items
        if self._budget < 0:
            raise _TooLargeError

    def _remember(self, original: Any, copied: Any) -> Any:
        self._copies[id(original)] = (original, copied)  # the original is kept, so that its `id` is not used again
        return copied

    def _copy(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _ATOMS:
            return value
        if kind in (collections.OrderedDict, dict, set) and not value and id(value) not in self._copies:
            return self._remember(value, kind())  # most of a model's objects are empty tables of hooks
        if issubclass(kind, Tensor | nn.Module | np.ndarray) or callable(value):
            self._is_plain_data = False
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if kind in (weakref.ref, *weakref.ProxyTypes):
            return self._copy_weak(value)
        if issubclass(kind, Tensor):
            return self._remember(value, self._copy_tensor(value))
        if issubclass(kind, nn.Module) and not issubclass(kind, torch.jit.ScriptModule):
            self._unfilled.append(value)
            return self._remember(value, object.__new__(getattr(kind, "_forge_class", kind)))
        if issubclass(kind, tuple):
            self._spend(len(value))
            items = [self._copy(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return value._make(items) if hasattr(value, "_make") else kind(items)
        if kind is types.FunctionType:
            return self._copy_function(value)
        if kind is types.MethodType:
            function, holder = value.__func__, value.__self__
            is_of_class = any(function is item for cls in type(holder).__mro__ for item in vars(cls).values())
            return types.MethodType(function if is_of_class else self._copy(function), self._copy(holder))
        if kind is functools.partial:
            partial = functools.partial(self._copy(value.func), *self._copy(value.args), **self._copy(value.keywords))
            vars(partial).update(self._copy(vars(value)))
            return self._remember(value, partial)
        if issubclass(kind, np.ndarray | bytearray):
            self._spend(getattr(value, "nbytes", 0) // _BYTES_PER_ITEM)
            is_on_disk = isinstance(value, np.memmap) and not value.flags.writeable
            return self._remember(value, value if is_on_disk else value.copy())
        if issubclass(kind, (*GENERATORS, torch.jit.ScriptModule)):
            with contextlib.suppress(NotImplementedError):  # `random.SystemRandom` has no state
                return self._remember(value, copy.deepcopy(value))
        return value if _is_service(kind) else self._copy_object(value)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor
        if weight_count(tensor) is not None:
            return self._copy_quantized(tensor)
        new = self._convert(tensor, self._owner)
        if new is not tensor:
            new = new.detach()
        elif tensor.is_inference() or tensor.layout != torch.strided:
            new = tensor.detach().clone()
        else:
            new = tensor.data  # which has neither hooks nor a gradient, and counts its writes apart
        if type(new) is Tensor and type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
            new = new.as_subclass(tensor.__class__ if issubclass(tensor.__class__, nn.Parameter) else nn.Parameter)
        elif isinstance(tensor, nn.Parameter):
            new = nn.Parameter(new, requires_grad=False)
        if isinstance(tensor, nn.Parameter) and not _torch.is_fake(tensor):
            vars(new).update({name: item for name, item in vars(tensor).items() if not name.startswith("_")})
        self.guard.share(new)
        return new.requires_grad_(tensor.requires_grad and isinstance(tensor, nn.Parameter))

    def _copy_quantized(self, weight: Tensor) -> Tensor:
        """Its own `to` would move scales that it shares with the model, and its bytes may only look like floats."""
        bits = nn.Parameter(weight.data.as_subclass(Tensor).view(torch.uint8), requires_grad=False)
        data = self._convert(bits, self._owner).detach().view(weight.dtype)
        if _torch.is_fake(data):
            return nn.Parameter(data, requires_grad=False)
        new = self._remember(weight, data.as_subclass(type(weight)))
        self.guard.share(new)
        aliases = {name: data for name, x in vars(weight).items() if isinstance(x, Tensor) and x.is_set_to(weight)}
        vars(new).update(self._copy({name: x for name, x in vars(weight).items() if name not in aliases}), **aliases)
        return new  # type: ignore[no-any-return]

    def _copy_weak(self, reference: Any) -> Any:
        is_ref = type(reference) is weakref.ref
        with contextlib.suppress(ReferenceError, AttributeError):
            target = reference() if is_ref else reference.__repr__.__self__
            if id(target) in self._copies:
                return (weakref.ref if is_ref else weakref.proxy)(self._copy(target))
        return reference

    def _copy_object(self, value: Any) -> Any:
        """Copy a container or an instance of a Python class. What lives in an extension is shared."""
        kind = type(value)
        base: Any = next((cls for cls in (*_CONTAINERS, types.SimpleNamespace) if issubclass(kind, cls)), object)
        try:
            new = base.__new__(kind)
        except TypeError:
            return self._remember(value, _copy_iterator(value))
        state = None if kind in _CONTAINERS else object.__getstate__(value)
        if base is object and not state and not callable(value):
            return value  # which may be a sentinel, and be compared by identity
        self._remember(value, new)
        if base in _CONTAINERS:
            self._copy_items(base, value, new)
        fields, slots = state if isinstance(state, tuple) else (state, None)
        self._spend(len(fields or ()))
        for name, item in (fields or {}).items():
            vars(new)[name] = self._copy(item)
        for name, item in (slots or {}).items():
            object.__setattr__(new, name, self._copy(item))
        return new

    def _copy_items(self, base: Any, value: Any, new: Any) -> None:
        """This goes round a subclass's own methods, which may need attributes that it has yet to get."""
        self._spend(base.__len__(value))
        if isinstance(value, collections.defaultdict):
            new.default_factory = value.default_factory
        if base is collections.deque:
            base.__init__(new, map(self._copy, list(base.__iter__(value))), value.maxlen)
        elif base in (list, set):
            base.__init__(new, map(self._copy, list(base.__iter__(value))))
        elif base is dict and _ATOMS.issuperset(map(type, [*dict.keys(value), *dict.values(value)])):
            dict.update(new, dict.items(value))
        else:
            for key, item in list(base.items(value)):
                base.__setitem__(new, self._copy(key), self._copy(item))

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        """Give a hook or a lambda its own variables, but for those through which it talks to the model's code."""
        namespace, cells, names = function.__globals__, function.__closure__ or (), closures.global_names(function)
        variables = {name: closures.global_variable(function, name) for name in names if name in namespace}
        copied_names = [
            name
            for name, variable in variables.items()
            if (names[name] or not _is_constant(namespace[name])) and self._is_private(variable, namespace[name])
        ]
        own_globals = bool(copied_names) and not any(
            names[name] and variables[name] in self._shared for name in variables
        )
        if not (cells or own_globals) and all(map(_is_constant, function.__defaults__ or ())):
            return function
        if own_globals and id(namespace) not in self._copies:
            self._remember(namespace, dict(namespace))
        values = closures.contents(cells)
        private = [
            index
            for index, value in values.items()
            if id(cells[index]) not in self._copies and self._is_private(id(cells[index]), value)
        ]
        for index in private:
            self._remember(cells[index], types.CellType())
        closure = tuple(self._copies.get(id(cell), (cell, cell))[1] for cell in cells)
        new = types.FunctionType(
            function.__code__, self._copies[id(namespace)][1] if own_globals else namespace, closure=closure
        )
        self._remember(function, new)
        for index in private:
            closure[index].cell_contents = self._copy(values[index])
        if own_globals:
            new.__globals__.update({name: self._copy(namespace[name]) for name in copied_names})
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(function, name))
        new.__defaults__, new.__kwdefaults__ = self._copy((function.__defaults__, function.__kwdefaults__))
        vars(new).update(self._copy(vars(function)))
        return new

    def _is_private(self, variable: closures.Variable, value: Any) -> bool:
        return variable not in self._shared or (isinstance(value, nn.Module | Tensor) and id(value) in self._copies)


class _OnFirstRead:
    """A large attribute. Once any replica has read it, later ones get it at once, where a tracer can see it.

    Attributes:
        data: Its one copy, if that is plain data, which all later replicas share.
    """

    was_read = False
    data: Any = None


class _Deferring:
    """Comes before the own class of a module with large attributes."""

    _forge_deferred: dict[str, _OnFirstRead]

    def __init_subclass__(cls) -> None:
        """Keep the module's own class from hearing of the subclass."""

    def __dir__(self) -> Iterable[str]:  # TorchScript reads every attribute that is listed
        return [name for name in super().__dir__() if name not in self._forge_deferred or name in vars(self)]


def _defer(twin: nn.Module, deferred: dict[str, _OnFirstRead], fetch: Callable[[str], Any]) -> None:
    def read(name: str, module: nn.Module) -> Any:
        deferred[name].was_read = True
        return fetch(name)

    cls: Any = type(twin)
    members: dict[str, Any] = {name: functools.cached_property(functools.partial(read, name)) for name in deferred}
    members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    members |= {"_forge_class": cls, "_forge_deferred": deferred}
    # As a base, `_Deferring` would change the layout of some classes, and Python would refuse the assignment.
    metaclass = type("Deferring", (type(cls),), {"mro": lambda new: [new, _Deferring, *cls.__mro__]})
    object.__setattr__(twin, "__class__", metaclass(cls.__name__, (cls,), members))


@functools.cache
def _is_service(kind: type) -> bool:
    """A Lightning callback that a hook belongs to is copied, and so are the hyperparameters."""
    if issubclass(kind, (type, enum.Enum, types.ModuleType)) or hasattr(kind, "__del__"):
        return True
    if issubclass(kind, dict) or any(cls.__name__ == "Callback" for cls in kind.__mro__):
        return False
    return any(f"{cls.__module__}.".startswith(_SERVICES) for cls in kind.__mro__ if cls.__name__ != "Generic")


def _is_constant(value: Any) -> bool:
    kind: Any = type(value)
    return kind in _ATOMS or _is_service(kind)


def _copy_iterator(value: Any) -> Any:
    """Return a copy of an iterator that has one, and else `value`. A generator has none."""
    if isinstance(value, Iterator):
        with contextlib.suppress(TypeError), warnings.catch_warnings(action="ignore"):
            return copy.copy(value)
    return value
