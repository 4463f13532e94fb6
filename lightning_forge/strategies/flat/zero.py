"""Watching ZeRO, which keeps the gradients and the weights that it trains in flat buffers of its own."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common.edits import applied
from lightning_forge.common.methods import Interceptor
from lightning_forge.common.names import listing
from lightning_forge.strategies.flat import guard
from lightning_forge.strategies.flat.strategy import checksum

_ENGINE = "DeepSpeed's ZeRO"
_MASTER_COPY = "_hp_mapping"


class ZeroWatch:
    """Until `stack` is closed, each optimizer step of `engine` is the one that DDP would make, or raises."""

    def __init__(self, engine: Any, stack: contextlib.ExitStack) -> None:
        self._engine = engine
        self._trained = {name: each for name, each in engine.module.named_parameters() if each.requires_grad}
        self._whole = {name: each for name, each in self._trained.items() if not hasattr(each, "ds_id")}
        self._frozen = {name: each for name, each in engine.module.named_parameters() if not each.requires_grad}
        self._used: set[str] = set()
        self._used_before: set[str] | None = None
        self._sums: Tensor | None = None
        is_linked = any(hasattr(each, _MASTER_COPY) for each in self._whole.values())
        if engine.zero_optimization_stage() in (1, 2) and not is_linked:
            raise guard.refusal(_ENGINE, "this version does not show where a weight's master copy is")
        for name, parameter in self._trained.items():
            stack.enter_context(parameter.register_hook(functools.partial(self._note_use, name)))
        stack.callback(self.allow_gradients)
        stack.callback(Interceptor(engine, "step", self._step).install().uninstall)
        self._note_weights()

    @staticmethod
    def guard_partitioned(module: nn.Module, stack: contextlib.ExitStack) -> None:
        """Guard the parameters of ZeRO-3, which have data only inside their layers and in `GatheredParameters`."""
        opened: set[int] = set()

        def noting(method: Callable[..., Any], param_list: Any = None, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code.co_qualname
            if caller.startswith("GatheredParameters."):
                (opened.update if caller.endswith("__enter__") else opened.difference_update)(map(id, param_list))
            return method(param_list, *args, **kwargs)

        def is_gathered(parameter: Any) -> bool:
            return bool(parameter.ds_status.name == "AVAILABLE")

        for name, each in module.named_parameters():
            if (shape := getattr(each, "ds_shape", None)) is not None:
                can_read, can_write = (
                    functools.partial(is_gathered, each),
                    functools.partial(opened.__contains__, id(each)),
                )
                guard.put_on(each, guard.Rule(_ENGINE, name, shape, can_read, can_write))
                stack.callback(guard.take_off, each)
                edits = [
                    (vars(each), key, functools.partial(noting, getattr(each, key)))
                    for key in ("all_gather", "partition")
                ]
                stack.enter_context(applied(edits))

    def guard_gradients(self) -> None:
        """Refuse uses of `.grad`, from a backward pass until the next step."""
        for name, parameter in self._whole.items():
            guard.put_on(parameter, guard.Rule(_ENGINE, name, parameter.shape, lambda: True, lambda: True))

    def allow_gradients(self) -> None:
        """Make the parameters plain again."""
        for parameter in self._whole.values():
            guard.take_off(parameter)

    def _note_use(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._used.add(name)

    def _note_weights(self) -> None:
        self._sums = checksum(list(self._whole.values())) if self._whole else None

    @torch.no_grad()
    def keep_writes(self) -> None:
        """Copy what has been written to the weights into this rank's master copy, which would otherwise undo it."""
        if self._sums is None:
            return
        changes = (self._sums != checksum(list(self._whole.values()))).tolist()
        for parameter in itertools.compress(self._whole.values(), changes):
            if (mapping := getattr(parameter, _MASTER_COPY, None)) is not None:
                place, master = mapping.lp_fragment_address, mapping.hp_fragment
                written = parameter.flatten().narrow(0, place.start, place.numel).to(master.device)
                master.copy_(torch.where(written == master.to(written.dtype), master, written))

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.allow_gradients()
        self.keep_writes()
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise guard.refusal(_ENGINE, f"what was frozen at the start is never trained: {listing(thawed, 3)}")
        self._check_use()
        result = step(*args, **kwargs)
        self._note_weights()
        return result

    def _check_use(self) -> None:
        """ZeRO gives an unused parameter a gradient of zeros, on which weight decay and momentum act."""
        used, before = self._used, self._used if self._used_before is None else self._used_before
        self._used, self._used_before = set(), used
        optimizer = self._engine.basic_optimizer
        decays = any(group.get("weight_decay") for group in optimizer.param_groups)
        is_plain = isinstance(optimizer, torch.optim.SGD) and not any(g["momentum"] for g in optimizer.param_groups)
        moved = self._trained.keys() - used if decays else set() if is_plain else used ^ before
        if moved:
            problem = f"the optimizer moves a weight in steps that do not use it: {listing(sorted(moved), 3)}"
            raise guard.refusal(_ENGINE, problem, "If it is never used, freeze it with `requires_grad_(False)`.")
