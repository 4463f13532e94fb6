"""Running steps and calls on the live model in a way that leaves no trace."""

import collections
import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_forge.exporter import state
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.capture import internals
from lightning_forge.exporter.internals import is_fake
from lightning_forge.exporter.swaps import Swaps, portable_layers

_COPIED = (set, collections.deque, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Rehearsal:
    """Makes calls to `module` that are forgotten afterwards. Use it inside `state.borrowed`."""

    def __init__(self, module: nn.Module, swaps: Swaps | None, run_device: torch.device | None) -> None:
        weight = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))
        self.module, self._swaps = module, swaps
        self._dtype, self._device = weight.dtype, weight.device
        self._kernels_run = self._device.type != "meta" and (run_device or self._device).type == self._device.type

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """A block whose effects on the model are undone. Where fused kernels cannot run, their layers are swapped."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(state.scratch(self.module))
            fake = internals.faker()
            state.replace_tensors(self.module, lambda tensor, _: fake(tensor))
            for child in self.module.modules():
                for name, value in vars(child).items():
                    if isinstance(value, _COPIED):
                        vars(child)[name] = copy.copy(value) if hasattr(value, "__len__") else copy.deepcopy(value)
            for parameter in self.module.parameters():
                if not is_fake(parameter):
                    stack.callback(setattr, parameter, "data", parameter.data)
            if not self._kernels_run:
                stack.enter_context(portable_layers(self.module, self._swaps))
            stack.enter_context(internals.alone_and_undone())
            yield

    def fitted(self, call: Call) -> Call:
        """Return a copy of `call` on the model's device. What autocast or sharding made half gets the model's dtype."""
        device = torch.device("cpu") if self._device.type == "meta" else self._device

        def fit(tensor: Tensor) -> Tensor:
            is_half = tensor.dtype in (torch.float16, torch.bfloat16)
            return tensor.to(device, self._dtype if is_half else tensor.dtype, copy=True)

        return call.map(fit)

    def result(self, path: str, method: str, call: Call) -> Any:
        """Call a method of the submodule at `path`."""
        fitted = self.fitted(call)
        with self.take():
            owner = self.module.get_submodule(path)
            return (owner if method == "forward" else getattr(owner, method))(*fitted.args, **fitted.kwargs)


def with_data(call: Call) -> Call:
    """Give made-up values to the tensors of `call` that were computed from weights without data."""

    def filled(tensor: Tensor) -> Tensor:
        if not is_fake(tensor):
            return tensor
        return (torch.randn if tensor.is_floating_point() else torch.zeros)(tensor.shape, dtype=tensor.dtype)

    return call.map(filled)
