"""A model under FSDP2: its units, its whole parameters, and what the ranks do together in a step."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from lightning_forge.errors import StrategyError
from lightning_forge.strategies.fsdp2 import _torch, layout, tensor
from lightning_forge.strategies.fsdp2.unit import BACKWARD, FORWARD, Unit, Weight
from lightning_forge.strategies.ranks import replication
from lightning_forge.strategies.ranks.lockstep import Lockstep
from lightning_forge.strategies.ranks.meeting import BACKWARD_PASS

_ATTRIBUTE = "_forge_sharded_model"


class _Holder(nn.Module):
    """What `fully_shard` is applied to, so that the model's own modules keep their classes."""

    def __init__(self, parameters: Sequence[Tensor] = (), modules: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.weights, self.parts = nn.ParameterList(parameters), nn.ModuleList(modules)


class _Ignored:
    """Keeps a value on a module, but not on its copies, and out of the reach of code that walks its attributes."""

    __slots__ = ("cell",)

    def __init__(self, value: Any) -> None:
        self.cell = types.CellType(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class ShardedModel:
    """Shards `module`, whose tensors may still be deferred. Once they have data, `start` must follow.

    Attributes:
        is_in_step: Whether a step's own code is running, and not its optimizer.
        keeps_for_backward: Whether units stay gathered from their forward pass to their backward pass.
    """

    lockstep: Lockstep

    def __init__(
        self, module: nn.Module, blocks: Sequence[nn.Module], mesh: DeviceMesh, policy: MixedPrecisionPolicy
    ) -> None:
        self._module, self._mesh = module, mesh
        self.is_started = self.is_in_step = self.keeps_for_backward = False
        self._own_units = [part for part in module.modules() if isinstance(part, FSDPModule)]
        taken = set(map(id, _torch.managed_parameters(module)))
        self._layouts = layout.lay_out(module, blocks, taken, casts=policy.param_dtype is not None)
        places = layout.places_of(module)
        self._places = [[places[id(each)] for each in unit.parameters] for unit in self._layouts]
        self._holders = [self._shard(*pair, policy) for pair in zip(self._layouts, self._places, strict=True)]
        self._units: list[Unit] = []
        self._sources: list[tensor.Provenance] = []
        self._whole: list[Tensor] = []
        self._accumulated: set[int] = set()
        self._written: set[Unit | None] = {None}
        vars(module)[_ATTRIBUTE] = _Ignored(self)  # a later Trainer finds it here

    @staticmethod
    def of(module: nn.Module | None) -> "ShardedModel | None":
        """Return what has sharded `module`, if anything has."""
        kept = getattr(module, _ATTRIBUTE, None)
        return kept.cell.cell_contents if isinstance(kept, _Ignored) else None

    def _shard(self, unit: layout.UnitLayout, places: list[list[Any]], policy: MixedPrecisionPolicy) -> nn.Module:
        if policy.param_dtype is not None and not unit.is_nested:  # the rest of the model computes as without it
            dtypes = [each.dtype for each in unit.parameters if each.is_floating_point()]
            policy = dataclasses.replace(policy, output_dtype=next(iter(dtypes), None))
        holder = _Holder(unit.parameters)
        fully_shard(holder, mesh=self._mesh, mp_policy=policy, reshard_after_forward=True)
        for original, sharded, owners in zip(unit.parameters, holder.weights, places, strict=True):
            for owner, name in owners:
                _torch.put_parameter(owner, name, sharded)
            if not _torch.is_wrapper(original):  # whatever else refers to it must not keep all of its data
                original.data = torch.empty(0, dtype=original.dtype, device=self._mesh.device_type)
        return holder

    def start(self, groups: list[list[int]], group: Any, device: torch.device) -> None:
        """Put the model's own parameters back, and make it ready to run. Collective.

        Args:
            groups: The ranks of each data-parallel group.
            group: That of this rank.
        """
        self.is_started, self._group = True, group
        width = max((len(unit.parameters) for unit in self._layouts), default=1)
        self.lockstep = Lockstep(groups, device, width, self._serve)
        self._module.to(device)
        for holder, places in zip(self._holders, self._places, strict=True):
            for index, ((owner, name), *_) in enumerate(places):  # `on_tensor` may have replaced it
                holder.weights[index] = getattr(owner, name)  # type: ignore[operator]
        root = _Holder(modules=[*self._holders, *self._own_units])
        fully_shard(root, mesh=self._mesh)
        self._root = _torch.Root(root, self._end_backward)
        sharded = {id(each): functools.partial(_same, each) for each in _torch.managed_parameters(self._module)}
        for parts in zip(self._layouts, self._holders, self._places, strict=True):
            self._units.append(unit := self._unit(*parts))
            sharded |= {id(each.parameter): functools.partial(_same, each.slot.sharded) for each in unit.weights}
        for name, parameter in self._module.named_parameters():
            if find := sharded.get(id(parameter)):
                tensor.adopt(parameter, self._source(name, find))
            else:
                self._whole.append(parameter)

    def _unit(self, plan: layout.UnitLayout, holder: nn.Module, places: list[list[Any]]) -> Unit:
        unit = Unit(self, len(self._units), plan.name, holder)
        for slot, original, owners in zip(unit.slots, plan.parameters, places, strict=True):
            is_plain = not _torch.is_wrapper(original) and not _torch.is_wrapper(_torch.shard_of(slot.sharded))
            unit.weights.append(Weight(slot, original if is_plain else None, owners))
        plan.parameters = []
        for layer in plan.layers:
            unit.run_around(layer)
        return unit

    def _source(self, name: str, find: Callable[[], Tensor]) -> tensor.Provenance:
        def find_gradient() -> Tensor | None:
            with _torch.without_subclasses():
                return find().grad

        gradient = tensor.Provenance(self, f"{name}.grad", len(self._sources), find_gradient)
        self._sources += [gradient, tensor.Provenance(self, name, len(self._sources) + 1, find, gradient)]
        return self._sources[-1]

    # What units and sharded tensors call.

    def note_write(self) -> None:
        """Learn that any shard may have changed."""
        self._written.add(None)

    def after_forward(self, unit: Unit) -> None:
        """Learn that a unit's shards have been written back."""
        self._written.add(unit)
        if not self._own_units:
            self._root.gather_beside_queued_work()

    def before_gathering(self, unit: Unit) -> None:
        """On a GPU, let an all-gather run beside the work that is queued, unless that writes to its shards."""
        if unit in self._written or None in self._written:
            self._root.gather_after_queued_work()
            self._written.clear()

    def expect_gradients(self, parameter: Tensor | None = None) -> None:
        """Learn that this backward pass makes gradients."""
        self._accumulated.add(id(parameter))
        self._root.expect_end_of_backward()

    def _serve(self, number: int, is_mine: bool) -> None:
        if number < BACKWARD:
            unit, sources = None, [self._sources[number]]
        else:
            unit = self._units[min(number - BACKWARD, FORWARD - number)]
            sources = [tensor.source_of(weight.parameter) for weight in unit.weights]
        found = sources[0].find()
        if not self.lockstep.agree(-1 if found is None else sum(source.writes for source in sources)):
            raise StrategyError(
                f"Only some ranks use `{sources[0].name}`, which is sharded, and the others have changed their part "
                'of it by then. Use it on every rank, or use `strategy="ddp"`.'
            )
        if not is_mine:
            tensor.gather(found) if unit is None else unit.serve()

    def _end_backward(self, finish: Callable[[], None]) -> None:
        """Average the gradients that are left: those of whole parameters, and of units that not every rank ran."""
        accumulated, flags = self._accumulated, [unit.gradient_flags() for unit in self._units]
        if accumulated or any(map(any, flags)):
            kinds = [replication.gradient_kind(each) if id(each) in accumulated else 0 for each in self._whole]
            self.lockstep.meet(BACKWARD_PASS)
            merged = iter(self.lockstep.highest([0, *kinds, *(flag for of_unit in flags for flag in of_unit)])[1:])
            replication.average_gradients(self._whole, [next(merged) for _ in kinds], self._group)
            for unit in self._units:
                unit.wanted = [next(merged) for _ in unit.weights]
        for unit in self._units:
            unit.set_idle()
        finish()
        accumulated.clear()

    # What the strategy calls.

    def average_gradients_until(self, stack: contextlib.ExitStack) -> None:
        """End each backward pass that makes a gradient by averaging, until the stack is closed."""
        for parameter in self._whole:
            tensor.uncover(parameter)
            stack.callback(tensor.mark_whole, parameter)
        for parameter in (*self._whole, *(weight.parameter for unit in self._units for weight in unit.weights)):
            if parameter.is_floating_point() or parameter.is_complex():
                trains = parameter.requires_grad  # a frozen one takes no hook, and may be unfrozen later
                stack.enter_context(parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient))
                parameter.requires_grad_(trains)

    def _on_gradient(self, parameter: Tensor) -> None:
        self.expect_gradients(parameter)

    def watch_optimizer_until(self, optimizer: Optimizer, stack: contextlib.ExitStack) -> None:
        """Keep what `optimizer` computes sharded, also if a step calls it, until the stack is closed."""
        outer = []

        def enter(*_: object) -> None:
            outer.append(self.is_in_step)
            self.is_in_step = False

        def leave(*_: object) -> None:
            self.is_in_step = outer.pop()

        stack.enter_context(optimizer.register_step_pre_hook(enter))
        stack.enter_context(optimizer.register_step_post_hook(leave))

    @contextlib.contextmanager
    def in_step(self, *, keeps_for_backward: bool) -> Iterator[None]:
        """Run a step's own code. After an error, nothing stays gathered."""
        before = self.is_in_step, self.keeps_for_backward
        self.is_in_step, self.keeps_for_backward = True, keeps_for_backward
        self.note_write()
        try:
            yield
        except BaseException:
            self.release()
            raise
        finally:
            self.is_in_step, self.keeps_for_backward = before

    @contextlib.contextmanager
    def showing_shards(self) -> Iterator[None]:
        """Have every parameter stand for its shard. A signal's handler may save a checkpoint while a unit runs."""
        running = [each.parameter for unit in self._units for each in unit.weights]
        running = [parameter for parameter in running if not tensor.is_sharded(parameter)]
        with contextlib.ExitStack() as stack:
            for parameter in running:
                tensor.cover(parameter)
                stack.callback(tensor.uncover, parameter)
            yield

    def release(self) -> None:
        """Free what has been kept for a backward pass."""
        for unit in self._units:
            unit.release()
        self._root.forget_passes()


def _same(value: Tensor) -> Tensor:
    return value
