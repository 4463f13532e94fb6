"""The dispatch mode that records ops instead of running them."""

import logging
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.errors import MaterializeError
from lightning_forge.meta import _torch
from lightning_forge.meta.graph import (
    EmptyNode,
    NodeOutput,
    OpNode,
    ReadArgument,
    TensorLayout,
    Version,
    WrittenArgument,
    map_arguments,
    tensors_in,
)
from lightning_forge.meta.recording import threads
from lightning_forge.meta.recording.immediate import run_now
from lightning_forge.meta.recording.op_tables import (
    FACTORIES,
    OVERWRITES,
    aten,
    check_fill,
    generator_of,
    is_quantized_dtype,
    is_random,
    written_tensors,
)
from lightning_forge.meta.recording.storage import (
    META,
    DeferredStorage,
    constant,
    deferred_storage,
    deferred_storages,
    mark_new,
    materialize_now,
    new_deferred,
    read_of,
    tracked,
)
from lightning_forge.meta.replay.executor import ValueCache
from lightning_forge.meta.rng import tracking
from lightning_forge.meta.rng.tracking import GeneratorPosition, RandomNode

_log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# The functions that build a module, and their names for it. The last is a part of `copy.deepcopy`.
_BUILDING = {"__init__": "self", "configure_model": "self", "_reconstruct": "y"}


class OpRecorder(_torch.DispatchMode):
    """Records the ops of one thread.

    Attributes:
        storages: The deferred storages that it has seen.
        held: Tensors that are tracked only when the recording ends, by id: wrappers such as DTensor, and those that
            `Module.to` may give to `swap_tensors`, which refuses weakly referenced ones.
        builders: The modules that were being built when a tensor was made, by id.
        meta_means: The device that `meta` stands for during the present call. C++ code makes temporary tensors on
            the device of its arguments, and it cannot be told that a deferred tensor is not really on `meta`.
        paused: Whether ops pass straight through.
        positions: Where each random op that it has recorded left its generator.
        unfollowed: The types of the devices on which random ops ran at once, since their generator is not followed.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: weakref.WeakSet[DeferredStorage] = weakref.WeakSet()
        self.held: dict[int, Tensor] = {}
        self.builders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.cache = ValueCache()
        self.meta_means: torch.device | None = None
        self.paused = False
        self.positions: list[GeneratorPosition] = []
        self.unfollowed: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or _torch.is_tracing_with_fakes():
            return op(*args, **kwargs)
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            self._materialize_in_real_wrappers(tensors_in((args, kwargs)))
            return NotImplemented  # a wrapper such as DTensor comes back with its inner tensors
        with _torch.no_torch_function():
            if torch.is_inference_mode_enabled() and _torch.is_composite(op):
                with self:
                    return _torch.run_composite(op, args, kwargs)
            return self._handle(op, args, kwargs)

    def _materialize_in_real_wrappers(self, tensors: list[Tensor]) -> None:
        """A wrapper that took the reported device for its own, as quantized tensors do, needs real contents."""
        with _torch.no_torch_function():
            inside = [part for tensor in tensors if not tensor.is_meta for part in tensors_in(vars(tensor))]
            if any(map(deferred_storages, inside)):
                materialize_now(inside, self.cache)

    def _handle(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            mark_new(args[0])
        if op.overloadpacket is aten.set_:
            return self._set(op, args, kwargs)
        if op.is_view or (
            torch.Tag.inplace_view in op.tags and op.overloadpacket not in (aten.resize_, aten.resize_as_)
        ):
            return op(*args, **kwargs)
        tensors, written = tensors_in((args, kwargs)), written_tensors(op, args, kwargs)
        device = self._device_of(tensors, kwargs)
        if device == META or any(tensor.is_meta and not deferred_storage(tensor) for tensor in written):
            return op(*args, **kwargs)  # the user's own meta tensors
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": device}
        if op not in FACTORIES and any(tensor.is_meta and not deferred_storage(tensor) for tensor in tensors):
            raise MaterializeError(f"`{op}` needs the value of a tensor that was made on the plain meta device.")
        if is_random(op) and not tracking.default_generator(device):
            self.unfollowed.add(device.type)
        elif self._can_defer(op, tensors, written, args, kwargs):
            result = (self._make if op in FACTORIES else self._call)(op, args, kwargs, device)
            if result is not NotImplemented:
                return result
        return run_now(op, args, kwargs, device, self.cache)

    def _device_of(self, tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device:
        """Where eager would put the results."""
        if (device := kwargs.get("device")) is not None:
            return self.meta_means or META if device.type == "meta" else indexed(device)
        devices = (deferred.device if (deferred := deferred_storage(tensor)) else tensor.device for tensor in tensors)
        return next((device for device in devices if device != _CPU), _CPU)

    @staticmethod
    def _can_defer(op: _torch.OpOverload, tensors: list[Tensor], written: list[Tensor], args: Any, kwargs: Any) -> bool:
        if op.namespace != "aten" or kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
            return False
        if torch.Tag.data_dependent_output in op.tags or any(map(is_quantized_dtype, (*args, *kwargs.values()))):
            return False
        if any(
            t.layout != torch.strided or t.is_quantized or t.is_nested or t.is_conj() or t.is_neg() for t in tensors
        ):
            return False
        if not all(tensor.is_meta for tensor in written):
            return False
        return not tensors or op in FACTORIES or is_random(op) or any(tensor.is_meta for tensor in tensors)

    def _make(self, op: _torch.OpOverload, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
        """Record a factory as an allocation and a fill, so that every way to make a value looks the same."""
        factory = FACTORIES[op]
        tensor = factory.allocate(map_arguments(_on_meta, args), kwargs | {"device": META})
        # `torch.load` and `deepcopy` make such a stub, and then put it on a real storage.
        is_stub = not tensor.dim() and op is aten.new_empty.default and not args[0].is_meta
        if is_stub:
            return NotImplemented
        if not tensor.numel():
            real = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
            mark_new(real)
            return real
        self._adopt(tensor, Version(EmptyNode([_fresh(tensor, device)])))
        if fill := factory.fill(args):
            function, *values = fill
            check_fill(function, tensor.dtype, *values)
            self.write(tensor, function, tuple(values), generator=kwargs.get("generator"), random=is_random(op))
        return tensor

    def write(
        self,
        tensor: Tensor,
        function: Callable[..., Any],
        values: tuple[Any, ...],
        *,
        random: bool,
        generator: torch.Generator | None = None,
    ) -> None:
        """Record that `function(tensor, *values)` sets every element of a deferred tensor without reading it."""
        deferred = deferred_storage(tensor)
        assert deferred is not None
        output = overwritten(deferred.version, TensorLayout.of(tensor))
        reads = [value.version for value in values if isinstance(value, ReadArgument)]
        node_type = RandomNode if random else OpNode
        node = node_type(function, (WrittenArgument(0, output.layout), *values), {}, [output], reads)
        if isinstance(node, RandomNode):
            self._draw(node, generator, deferred.device)
        deferred.version = Version(node)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Record a copy into a deferred tensor. A whole storage just takes the other's version."""
        deferred, read = deferred_storage(target), read_of(source)
        assert deferred is not None
        mine, theirs, layout = deferred.version.output, read.version.output, TensorLayout.of(target)
        same = (layout, mine.nbytes, mine.device) == (read.layout, theirs.nbytes, theirs.device)
        if same and layout.covers(mine.nbytes):
            deferred.version = read.version
        else:
            self.write(target, aten.copy_.default, (read,), random=False)

    def _call(self, op: _torch.OpOverload, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
        if op is aten.copy_.default and args[0].shape == args[1].shape and _is_dense(args[0]):
            self.copy(args[0], args[1])
            return args[0]
        if op in OVERWRITES and not any(isinstance(value, Tensor) for value in args[1:]):
            check_fill(op, args[0].dtype, *args[1:])
            self.write(args[0], op, args[1:], generator=kwargs.get("generator"), random=is_random(op))
            return args[0]
        if op is aten.clone.default:
            result = torch.empty_like(args[0], memory_format=kwargs.get("memory_format") or torch.preserve_format)
            self._adopt(result, Version(EmptyNode([_fresh(result, device)])))
            self.copy(result, args[0])
            return result
        on_meta = {"device": META} if "device" in _torch.argument_names(op) else {}
        try:
            result = op(*map_arguments(_on_meta, args), **map_arguments(_on_meta, kwargs | on_meta))
        except Exception:  # no meta kernel, a result that depends on the data, or an error that eager should word
            _log.debug("Running %s at once", op, exc_info=True)
            return NotImplemented
        if any(tensor.layout != torch.strided or tensor.is_quantized for tensor in tensors_in(result)):
            return NotImplemented
        self._record(op, args, kwargs | ({"device": device} if on_meta else {}), result, device)
        return result

    def _record(self, op: _torch.OpOverload, args: Any, kwargs: Any, result: Any, device: torch.device) -> None:
        written = written_tensors(op, args, kwargs)
        targets = {deferred: tensor for tensor in written if (deferred := deferred_storage(tensor))}
        outputs = [_updated(deferred.version, tensor, op, len(written)) for deferred, tensor in targets.items()]
        results = tensors_in(result)
        fresh = {
            _torch.storage_id(tensor.untyped_storage()): place
            for place, tensor in reversed(list(enumerate(results)))
            if tensor.is_meta and not deferred_storage(tensor)
        }
        returned = tuple(sorted(fresh.values()))
        outputs += [_fresh(results[place], device) for place in returned]
        if not outputs:
            return
        reads: list[Version] = []

        def recorded(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None if isinstance(value, torch.Generator) else value
            if any(value is tensor for tensor in written) and (deferred := deferred_storage(value)):
                return WrittenArgument(list(targets).index(deferred), TensorLayout.of(value))
            read = read_of(value)
            reads.append(read.version)
            return read

        node_type = RandomNode if is_random(op) else OpNode
        node = node_type(op, map_arguments(recorded, args), map_arguments(recorded, kwargs), outputs, reads, returned)
        if isinstance(node, RandomNode):
            self._draw(node, generator_of(args, kwargs), device)
        for slot, deferred in enumerate(targets):
            deferred.version = Version(node, slot)
        for slot, place in enumerate(returned, len(targets)):
            self._adopt(results[place], Version(node, slot))

    def _draw(self, node: RandomNode, generator: torch.Generator | None, device: torch.device) -> None:
        generator = generator or tracking.default_generator(device)
        assert generator is not None
        with _torch.plain_torch():
            tracking.record_draw(node, generator, self)

    def _adopt(self, tensor: Tensor, version: Version) -> None:
        self.track(tensor, DeferredStorage(tensor.untyped_storage(), version))
        self.builders.update({id(module): module for module in _modules_being_built()})

    def track(self, tensor: Tensor, deferred: DeferredStorage) -> None:
        """Remember a tensor on a deferred storage, so that it gets its guard and its data."""
        self.storages.add(deferred)
        if torch.__future__.get_swap_module_params_on_conversion() and _torch.view_base(tensor) is None:
            self.held[id(tensor)] = tensor
        else:
            deferred.track(tensor)

    def _set(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`Tensor.set_`, which cannot move a tensor between the meta device and a real one."""
        target, source = args[0], args[1] if len(args) > 1 else None
        for deferred in filter(None, map(deferred_storage, tensors_in(args))):
            threads.stop_counting(deferred)
        if isinstance(source, Tensor) and not target.is_meta:
            materialize_now([source], self.cache)
        elif source is not None and deferred_storage(target) and source.device != META:
            real = op(torch.empty(0, dtype=target.dtype, device=source.device), *args[1:], **kwargs)
            layout = TensorLayout.of(real)
            source = new_deferred(constant(real), layout)
            (deferred,) = tracked([source])
            deferred.data = real.untyped_storage()  # the function mode moves `target` there when it next sees it
            self.track(target, deferred)
            return target.set_(source)
        return op(*args, **kwargs)


def _modules_being_built() -> Iterator[nn.Module]:
    for frame, _ in traceback.walk_stack(None):
        if name := _BUILDING.get(frame.f_code.co_name):
            owner: Any = frame.f_locals.get(name)
            if issubclass(type(owner), nn.Module):
                yield owner


def indexed(device: torch.device) -> torch.device:
    """`device` as a tensor on it would report it."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    with _torch.plain_torch():
        return torch.empty(0, device=device).device


def overwritten(version: Version, layout: TensorLayout) -> NodeOutput:
    """The output of a node that sets the part `layout` of a storage without reading it."""
    old = version.output
    if layout.covers(old.nbytes):
        return NodeOutput(old.nbytes, old.device, layout, None, layout)
    previous: Version | None = version
    # An earlier write to just the same part is dead, as a shard's first values are when a checkpoint follows.
    while previous and previous.output.layout == layout and _writes_one_part(previous):
        previous = previous.output.previous
    return NodeOutput(old.nbytes, old.device, layout, previous, old.frame)


def _writes_one_part(version: Version) -> bool:
    arguments = version.node.args if isinstance(version.node, OpNode) else ()
    return version.output.previous is not None and sum(isinstance(value, WrittenArgument) for value in arguments) == 1


def _updated(version: Version, tensor: Tensor, op: _torch.OpOverload, count: int) -> NodeOutput:
    """The output for a tensor that `op` writes in place, among `count` such tensors."""
    old, layout = version.output, TensorLayout.of(tensor)
    if tensor.untyped_storage().nbytes() != old.nbytes:  # an `out=` tensor that had to grow
        return _fresh(tensor, old.device)
    if op in OVERWRITES and count == 1:
        return overwritten(version, layout)
    return NodeOutput(old.nbytes, old.device, layout, version, old.frame)


def _fresh(tensor: Tensor, device: torch.device) -> NodeOutput:
    layout = TensorLayout.of(tensor)
    return NodeOutput(tensor.untyped_storage().nbytes(), device, layout, None, layout)


def _is_dense(tensor: Tensor) -> bool:
    return all(step or size <= 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_meta:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    return None if isinstance(value, torch.Generator) else value
