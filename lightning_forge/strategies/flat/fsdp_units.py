"""Watching FSDP1's units, in whose `forward` a layer has views of a gathered copy in place of its parameters."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from lightning_forge.common._torch import FSDP_CHILD
from lightning_forge.common.edits import applied
from lightning_forge.strategies import _torch
from lightning_forge.strategies.flat import guard
from lightning_forge.strategies.flat.strategy import checksum
from lightning_forge.strategies.ranks.lockstep import Lockstep

_ENGINE = "FSDP1"
_Slot = tuple[nn.Module, str, Tensor | None]


class UnitWatch:
    """Until `stack` is closed: guards the parameters, runs their hooks, and notes which are used or written to.

    Attributes:
        units: Those that have parameters, by name.
    """

    def __init__(self, root: FullyShardedDataParallel, stack: contextlib.ExitStack) -> None:
        units = {name: unit for name, unit in root.named_modules() if isinstance(unit, FullyShardedDataParallel)}
        self.units = {name: unit for name, unit in units.items() if _torch.flat_parameter(unit) is not None}
        names = {id(parameter): name for name, parameter in root.named_parameters()}
        self._parameters: list[Tensor] = []
        self._used: set[int] = set()
        self._changes: dict[str, Tensor] = {}
        self._before: list[Tensor] = []
        stack.enter_context(applied((vars(unit), "__deepcopy__", _refuse_copy) for unit in units.values()))
        for unit_name, unit in self.units.items():
            slots: list[_Slot] = []
            for owner, name, shape, *_ in _torch.flattened_parameters(unit):
                parameter = getattr(owner, name, None)
                slots.append((owner, name, parameter if id(parameter) in names else None))
                if isinstance(parameter, Tensor) and id(parameter) in names:
                    self._guard(unit, names[id(parameter)].replace(f"{FSDP_CHILD}.", ""), parameter, shape, stack)
            label = unit_name.replace(f"{FSDP_CHILD}.", "")
            stack.enter_context(
                unit.module.register_forward_pre_hook(functools.partial(self._enter, slots), prepend=True)
            )
            stack.enter_context(unit.module.register_forward_hook(functools.partial(self._leave, slots, label)))

    def _guard(self, unit: Any, name: str, parameter: Tensor, shape: torch.Size, stack: contextlib.ExitStack) -> None:
        def is_whole() -> bool:
            return _torch.is_in_backward() or unit.training_state.name == "SUMMON_FULL_PARAMS"

        self._parameters.append(parameter)
        if unit.sharding_strategy != ShardingStrategy.NO_SHARD:
            guard.put_on(parameter, guard.Rule(_ENGINE, name, shape, is_whole, is_whole, is_piece=True))
            stack.callback(guard.take_off, parameter)

    @_torch.untraced
    def _enter(self, slots: list[_Slot], *_: object) -> None:
        if _torch.is_in_backward():
            return
        views = [getattr(owner, name) for owner, name, _ in slots]
        self._before.append(checksum(views))
        for view, name, parameter in {id(v): (v, *slot[1:]) for v, slot in zip(views, slots, strict=True)}.values():
            if parameter is None or view.grad_fn is None or not parameter.requires_grad:
                continue
            hooks, later = _torch.gradient_hooks(parameter)
            if later:
                raise guard.refusal(
                    _ENGINE, f"a hook from `register_post_accumulate_grad_hook` on a `{name}` never runs"
                )
            for hook in (*hooks, functools.partial(self._note_use, parameter)):
                view.register_hook(hook)

    def _note_use(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._used.add(id(parameter))

    @_torch.untraced
    def _leave(self, slots: list[_Slot], label: str, *_: object) -> None:
        if not _torch.is_in_backward():
            is_changed = (self._before.pop() != checksum([getattr(owner, name) for owner, name, _ in slots])).any()
            self._changes[label] = is_changed | self._changes.get(label, False)

    def check_writes(self) -> None:
        """Raise if a step or a layer has written to a gathered weight."""
        changes, self._changes = self._changes, {}
        if changes and torch.stack(list(changes.values())).any():
            where = next(f"`{label}`" if label else "the step" for label, is_changed in changes.items() if is_changed)
            raise guard.refusal(_ENGINE, f"what {where} writes to its weights would be lost")

    def forget_cleared_gradients(self) -> None:
        """Call this before a backward pass, which may add to the gradients of the one before."""
        self._used &= {id(each) for each in self._parameters if each.grad is not None}

    def drop_unused_gradients(self, lockstep: Lockstep) -> None:
        """Leave a parameter that no rank has used without a gradient, where FSDP1 gives it zeros. Collective."""
        flags = lockstep.highest([0, *(int(id(each) in self._used) for each in self._parameters)])[1:]
        for parameter, is_used in zip(self._parameters, flags, strict=True):
            if not is_used:
                parameter.grad = None
            elif parameter.grad is None:  # other ranks have all of it, and must not be alone in using it
                parameter.grad = torch.zeros_like(parameter)


def _refuse_copy(memo: object) -> None:
    raise guard.refusal(_ENGINE, "a sharded module cannot be copied", "Copy it in `configure_model`.")
