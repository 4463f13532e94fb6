"""Sharded tensors that act as whole ones, so that code written for one device gets DDP's results.

An operation on each element, and a norm, runs on the shards. Every other operation gathers its operands, and what it
writes to them goes back to the shards.
"""

import contextlib
import copy
import dataclasses
import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_forge.common._torch import CAN_SET_DATA, tree_leaves, tree_map_only
from lightning_forge.common.names import function_name
from lightning_forge.errors import StrategyError
from lightning_forge.meta import local_index
from lightning_forge.strategies import operations
from lightning_forge.strategies.fsdp2 import _torch
from lightning_forge.strategies.ranks.lockstep import Event, Kind, Lockstep

Function = Callable[..., Any]
_SOURCE = "_forge_source"
_stand_ins: list[Mapping[int, Tensor]] = []


class TensorOwner(Protocol):
    """What a sharded tensor needs of the model that it belongs to.

    Attributes:
        is_in_step: Whether the code that is running may work with this rank's own data.
    """

    lockstep: Lockstep
    is_in_step: bool

    def note_write(self) -> None:
        """Learn that any shard may have changed."""


@dataclasses.dataclass(eq=False)
class Provenance:
    """What a sharded tensor shows.

    Attributes:
        number: Under which the other ranks can serve it. Only weights and gradients have one.
        find: Returns that weight or gradient.
        gradient: The source of a weight's gradient.
        writes: How often it has been written.
    """

    model: TensorOwner
    name: str
    number: int = 0
    find: Callable[[], Any] = lambda: None
    gradient: "Provenance | None" = None
    writes: int = 0

    def derived(self) -> "Provenance":
        """Return the source of a tensor that is computed from this one."""
        return Provenance(self.model, self.name)

    def note_write(self) -> None:
        """Count a write."""
        self.writes += 1
        self.model.note_write()


class _ActsWhole:
    __slots__ = ()

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _stand_ins:
            args, kwargs = tree_map_only(_ActsWhole, _stand_in, (args, kwargs or {}))
            return function(*args, **kwargs)
        with _torch.without_subclasses():
            return _call(function, args, kwargs or {})


class _Sharded(_ActsWhole):
    __slots__ = ()

    def full_tensor(self) -> Tensor:
        """Return the whole tensor. Collective."""
        with _torch.without_subclasses():
            return _read(self if isinstance(self, _ShardedParameter) else _alias(self))

    def to_local(self) -> Tensor:
        """Return this rank's shard."""
        source_of(self).model.note_write()
        return _torch.shard_of(plain(self))

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """As `DTensor.redistribute`."""
        return plain(self).redistribute(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(plain(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        """A copy of a parameter is whole, since the copy of its module has no unit to gather it."""
        if _is_parameter(self):
            return nn.Parameter(self.detach().full_tensor().clone(), self.requires_grad)
        return sharded_like(self, self.to_local().clone())

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        whole = self.detach().full_tensor()
        return (nn.Parameter(whole, self.requires_grad) if _is_parameter(self) else whole).__reduce_ex__(2)


def _is_parameter(tensor: object) -> bool:
    return isinstance(tensor, nn.Parameter)


class ShardedTensor(_Sharded, DTensor):  # type: ignore[misc]
    """A DTensor that acts as the whole tensor."""

    __slots__ = ()


class _ShardedParameter(_Sharded):
    """Mixed into the class of a parameter while its data is elsewhere. Its own gradient is this rank's."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return ShardedTensor  # code that knows FSDP2 asks `isinstance(parameter, DTensor)`

    def __getattr__(self, name: str) -> Any:
        return getattr(plain(self), name) if name in _torch.DTENSOR_ATTRIBUTES else object.__getattribute__(self, name)


class _WholeParameter:
    """Mixed into the class of a parameter that is not sharded, so that all can be read alike after a run."""

    __slots__ = ()

    def full_tensor(self: Any) -> Tensor:
        """Return the tensor."""
        return self.view_as(self)  # type: ignore[no-any-return]

    to_local = full_tensor


class _GatheredView(_ActsWhole, Tensor):
    """A view of a gathered tensor, such as a row. What is written to it goes back to the shards."""

    gathered: "_Gathered"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_unwatched(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unwatched(self).__reduce_ex__(protocol)


@functools.cache
def _mixed(mixin: type, cls: Any) -> type:
    mixed: type = type(cls)(cls.__name__, (mixin, cls), {"__slots__": (), "__module__": cls.__module__})
    _torch.allow_foreach(mixed)
    return mixed


def _set_class(tensor: Tensor, cls: type) -> None:
    vars(object)["__class__"].__set__(tensor, cls)


def mark_whole(parameter: Tensor) -> None:
    """Give a plain parameter the `full_tensor` and `to_local` that the sharded ones have, until `uncover`."""
    if type(parameter) is nn.Parameter:
        _set_class(parameter, _mixed(_WholeParameter, nn.Parameter))


def adopt(parameter: Tensor, source: Provenance) -> None:
    """Make a parameter act as the weight `source`."""
    vars(parameter)[_SOURCE] = source
    _torch.allow_foreach(ShardedTensor)
    if type(parameter) is DTensor:
        _set_class(parameter, ShardedTensor)
    else:
        cover(parameter)


def cover(parameter: Tensor) -> None:
    """Have uses of an adopted parameter go to its shard."""
    if not isinstance(parameter, _Sharded):
        _set_class(parameter, _mixed(_ShardedParameter, type(parameter)))


def uncover(parameter: Tensor) -> None:
    """Have them go to its own data."""
    if isinstance(parameter, _ShardedParameter | _WholeParameter):
        _set_class(parameter, type(parameter).__bases__[1])


@contextlib.contextmanager
def alone(gathered: Mapping[int, Tensor]) -> Iterator[None]:
    """Work on one rank: `gathered` stands in for parameters, by their ids, and any other tensor is torch's DTensor."""
    _stand_ins.append(gathered)
    try:
        yield
    finally:
        _stand_ins.pop()


def _stand_in(tensor: Any) -> Tensor:
    if id(tensor) in _stand_ins[-1]:
        return _stand_ins[-1][id(tensor)]
    return plain(tensor) if is_sharded(tensor) else _unwatched(tensor)


def is_sharded(value: object) -> bool:
    """Return whether `value` is a sharded tensor of this kind."""
    return isinstance(value, _Sharded)


def source_of(tensor: Any) -> Provenance:
    """Return what a sharded tensor shows."""
    source: Provenance = vars(tensor)[_SOURCE]
    return source


def _dtensor(tensor: Any) -> DTensor:
    found: DTensor = source_of(tensor).find() if isinstance(tensor, _ShardedParameter) else tensor
    return found


def _shard(tensor: Any) -> Tensor:
    return _torch.shard_of(_dtensor(tensor))


def plain(tensor: Any) -> DTensor:
    """Return torch's own DTensor on the same shard."""
    with _torch.without_subclasses():
        return _torch.laid_out_like(_dtensor(tensor), _shard(tensor), DTensor)


def sharded_like(like: Any, shard: Tensor, source: Provenance | None = None) -> Tensor:
    """Return a tensor that is laid out as the DTensor `like`, with this shard."""
    with _torch.without_subclasses():
        if not is_sharded(like):
            return _torch.laid_out_like(like, shard, DTensor)
        result = _torch.laid_out_like(_dtensor(like), shard, ShardedTensor)
    vars(result)[_SOURCE] = source or source_of(like).derived()
    return result


def own_part(whole: Tensor, like: Any) -> Tensor:
    """Return the part of a whole tensor that this rank holds of the DTensor `like`."""
    layout = plain(like)
    return whole.expand(layout.shape)[local_index(layout)]


def gather(tensor: Any) -> Tensor:
    """Return the whole of a DTensor, outside autograd. The ranks must have met."""
    with torch.no_grad():
        layout = plain(tensor)
        whole = layout.to(layout.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        return whole.to(layout.device).contiguous().detach()  # type: ignore[no-any-return]


def _read(tensor: Any) -> Tensor:
    source = source_of(tensor)
    if (current := source.find()) is not None and _shard(current) is _shard(tensor):
        event = Event(Kind.SERVED, source.number, f"reading `{source.name}`")
    else:
        number = zlib.crc32(f"{source.name} {tensor.shape}".encode())
        event = Event(Kind.JOINT, number, f"using a tensor that was computed from `{source.name}`")
    source.model.lockstep.meet(event)
    if isinstance(tensor, _ShardedParameter):
        return _Read.apply(tensor)  # type: ignore[no-any-return, no-untyped-call]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise StrategyError(
            f"`{source.name}` is used outside the `forward` of its layer, where a weight that `configure_model` has "
            "sharded itself gets no gradient. Call the layer, or use the weight under `torch.no_grad()`."
        )
    return gather(tensor)


class _Read(torch.autograd.Function):
    """The gradient goes to the parameter as it is, and is averaged when the backward pass ends."""

    generate_vmap_rule = True

    @staticmethod
    def forward(parameter: Tensor) -> Tensor:
        return gather(parameter)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Gathered:
    """A whole copy of a sharded tensor."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.whole = tensor, _read(tensor)
        self._rows = own_part(self.whole.detach(), tensor)
        self._seen = _shard(tensor).clone()

    def write_back(self) -> None:
        """Give the shard the elements that have changed in the copy. It may have had other writes since."""
        shard = _shard(self.tensor).data
        torch.where(self._rows != self._seen, self._rows, shard, out=shard)
        self._seen.copy_(self._rows)
        source_of(self.tensor).model.note_write()


def _unwatched(view: Tensor) -> Tensor:
    with _torch.without_subclasses():
        return view.as_subclass(Tensor)


def _call(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name, first = function_name(function), args[0] if args else None
    if name in operations.AUTOGRAD or (isinstance(first, _GatheredView) and operations.is_metadata(name)):
        return function(*args, **kwargs)
    if name in operations.BACKWARD:
        return _differentiate(function, args, kwargs)
    if is_sharded(first):
        if name in _ACCESSORS:
            return _ACCESSORS[name](*args)
        if operations.is_metadata(name):
            return function(_dtensor(first), *args[1:], **kwargs)
        if name in operations.CONVERSIONS:
            sample = _shard(first).new_empty(0)
            others = tree_map_only(_Sharded, _shaped, args[1:])
            if isinstance(converted := function(sample, *others, **kwargs), str) or converted is sample:
                return first if converted is sample else converted
            if converted.device != sample.device:
                return _on_whole(name, function, args, kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    result = NotImplemented
    if name == "equal" and (answer := _equal(*tensors)) is not None:
        return answer
    if name in operations.BLANKS or not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        if name in operations.NORMS:
            result = _norms(function, args, kwargs)
        elif operations.is_elementwise(name):
            result = _on_shards(name, function, args, kwargs)
    return _on_whole(name, function, args, kwargs) if result is NotImplemented else result


def _shaped(tensor: Any) -> Tensor:
    """A tensor with the shape, dtype and device of a sharded one, and no values."""
    return _shard(tensor).new_empty(()).expand(tensor.shape)


def _alias(tensor: Any) -> Tensor:
    return sharded_like(tensor, _shard(tensor), source_of(tensor))


def _can_take(tensor: Any, data: Any) -> bool:
    """`Module.to` asks this before it converts a parameter."""
    old, new = _shaped(tensor), _shaped(data) if is_sharded(data) else data
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        raise StrategyError(
            f"`{source_of(tensor).name}` is sharded, so it cannot become {new.dtype} of shape {tuple(new.shape)} on "
            f"{new.device}. Make that change in `configure_model`, or to a `copy.deepcopy` of the model."
        )
    return True


def _set_data(tensor: Any, data: Any) -> None:
    if data is not tensor and _can_take(tensor, data):
        with torch.no_grad():
            _call(Tensor.copy_, (tensor, data), {})


def _get_gradient(tensor: Any) -> Tensor | None:
    gradient, source = _dtensor(tensor).grad, source_of(tensor).gradient
    return None if gradient is None else sharded_like(tensor, _shard(gradient), source)


def _set_gradient(tensor: Any, gradient: Any = None) -> None:
    if gradient is not None:
        if _layout(gradient) == _layout(tensor):
            shard = _shard(gradient)
        else:
            shard = own_part((_read(gradient) if is_sharded(gradient) else gradient).detach(), tensor).clone()
        gradient = _torch.laid_out_like(_dtensor(tensor), shard, DTensor)
    _dtensor(tensor).grad = gradient
    (source_of(tensor).gradient or source_of(tensor)).note_write()


_ACCESSORS: dict[str, Function] = {
    "data.get": _alias,
    "detach": _alias,
    "data.set": _set_data,
    CAN_SET_DATA: _can_take,
    "grad.get": _get_gradient,
    "grad.set": _set_gradient,
    "__delete__": _set_gradient,
}


def _layout(tensor: Any) -> tuple[Any, ...] | None:
    if not isinstance(tensor, DTensor):
        return None
    tensor = _dtensor(tensor)
    return tensor.device_mesh, tensor.placements, tensor.shape


def _on_shards(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an elementwise function on the shards, if its result is to be sharded."""
    if not args or "out" in kwargs or kwargs.get("inplace") or kwargs.get("device") or kwargs.get("requires_grad"):
        return NotImplemented
    is_in_place, takes_lists = operations.is_in_place(name), operations.takes_lists(name)
    leads = list(args[0]) if takes_lists else [args[0]]
    sources = [source_of(lead) for lead in leads if is_sharded(lead)]
    # What a step computes from a weight may differ between the ranks, and then is no shard of anything.
    if not sources or (not is_in_place and (sources[0].model.is_in_step or _torch.is_in_backward())):
        return NotImplemented
    fits = True

    def part(value: Any, lead: Any) -> Any:
        nonlocal fits
        if isinstance(value, DTensor):
            fits = fits and _layout(value) == _layout(lead)
            return _shard(value)
        if not isinstance(value, Tensor) or not value.dim() or not isinstance(lead, DTensor):
            return value
        fits = fits and is_in_place and value.dim() <= lead.dim()
        return own_part(value, lead) if fits else value

    def parts(value: Any) -> Any:
        if takes_lists and isinstance(value, list | tuple) and len(value) == len(leads):
            return list(map(part, value, leads))
        return part(value, None if takes_lists else leads[0])

    local_args, local_kwargs = list(map(parts, args)), {key: parts(value) for key, value in kwargs.items()}
    if not fits:
        return NotImplemented
    result = function(*local_args, **local_kwargs)
    if is_in_place:
        for source in sources:
            source.note_write()
        return args[0]
    if result is NotImplemented:
        return result
    pairs = zip(leads, result if takes_lists else [result], strict=True)
    results = [sharded_like(lead, shard) if isinstance(lead, DTensor) else shard for lead, shard in pairs]
    return results if takes_lists else results[0]


def _norms(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The norm of a whole tensor is the norm of its shards' norms, so clipping need not gather the gradients."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    order = options.pop("p", options.pop("ord", args[1] if len(args) == 2 else 2))
    order = 2 if order == "fro" else order
    if not args or len(args) > 2 or options or not isinstance(order, int | float) or order <= 0:
        return NotImplemented
    tensors = [args[0]] if isinstance(args[0], Tensor) else list(args[0])
    if not (sources := [source_of(tensor) for tensor in tensors if is_sharded(tensor)]):
        return NotImplemented
    number = zlib.crc32(f"{order} {[source.name for source in sources]}".encode())
    if sources[0].model.lockstep.meet(Event(Kind.OPTIONAL, number, "computing a norm")) is None:
        return NotImplemented
    shards = map(_shard, tensors)
    norms = [_partial_norm(shard, order) for shard in shards]
    alike = defaultdict(list)
    for index, layout in enumerate(map(_layout, tensors)):
        if layout is not None:
            alike[layout[0], layout[1], norms[index].dtype].append(index)
    for (mesh, placements, _), indices in alike.items():
        rows = [Replicate() if placement.is_replicate() else Shard(0) for placement in placements]
        of_ranks = DTensor.from_local(torch.stack([norms[index] for index in indices])[None], mesh, rows).full_tensor()
        for index, norm in zip(indices, torch.linalg.vector_norm(of_ranks, order, dim=0), strict=True):
            norms[index] = norm.to(norms[index].device)
    norms = [norm.to(tensor.dtype.to_real()) for norm, tensor in zip(norms, tensors, strict=True)]
    return norms[0] if isinstance(args[0], Tensor) else norms


def _partial_norm(shard: Tensor, order: float) -> Tensor:
    """In float32 at least, so that a norm in half precision is rounded once, as that of the whole tensor is."""
    shard = shard if shard.numel() else shard.new_zeros(1)
    norm: Tensor = torch.linalg.vector_norm(shard, order, dtype=torch.promote_types(shard.dtype, torch.float32))
    return norm


def _equal(first: Tensor, second: Tensor) -> bool | None:
    """`BaseFinetuning` compares every pair of parameters."""
    if first.shape != second.shape:
        return False
    if not is_sharded(first) or _layout(first) != _layout(second) or _dtensor(first).device_mesh.ndim > 1:
        return None
    source = source_of(first)
    event = Event(Kind.OPTIONAL, zlib.crc32(f"equal {source.name}".encode()), "comparing weights")
    differs = source.model.lockstep.meet(event, [not torch.equal(_shard(first), _shard(second))])
    return None if differs is None else not differs[0]


def _on_whole(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run any function on whole copies."""
    template = operations.template_operand(name)
    if template is not None and template < len(args) and is_sharded(args[template]):
        args = (*args[:template], _shaped(args[template]), *args[template + 1 :])
    copies: dict[int, tuple[Any, _Gathered, Tensor]] = {}

    def whole(tensor: Any) -> Tensor:
        if id(tensor) not in copies:
            is_view = isinstance(tensor, _GatheredView)
            gathered = tensor.gathered if is_view else _Gathered(tensor)
            copies[id(tensor)] = tensor, gathered, _unwatched(tensor) if is_view else gathered.whole
        return copies[id(tensor)][2]

    def watched(result: Tensor) -> Tensor:
        for tensor, gathered, operand in copies.values():
            if result is operand and name != "contiguous":  # a kernel that asks for that goes on to read the memory
                return tensor  # type: ignore[no-any-return]
            if type(result) is Tensor and _torch.shares_memory(result, operand):
                view = result.as_subclass(_GatheredView)
                view.gathered = gathered
                return view
        return result

    args, kwargs = tree_map_only(_ActsWhole, whole, (args, kwargs))
    with _torch.with_subclasses():
        result = function(*args, **kwargs)
    for _, gathered, _ in copies.values():
        gathered.write_back()
    return result if isinstance(result, torch.Size) else tree_map_only(Tensor, watched, result)


def _differentiate(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a backward pass whose inputs are parameters. The hooks that it calls must find them sharded."""

    def edge(tensor: Any) -> Any:
        return _unwatched(tensor) if isinstance(tensor, _GatheredView) else get_gradient_edge(tensor)

    wants_zeros = kwargs.pop("materialize_grads", False)
    edges, options = tree_map_only(_ActsWhole, edge, (args, kwargs))
    with _torch.with_subclasses():
        gradients = function(*edges, **options)
        if not wants_zeros:
            return gradients
        pairs = zip(args[1], gradients, strict=True)
        return tuple(tensor.new_zeros(tensor.shape) if gradient is None else gradient for tensor, gradient in pairs)
