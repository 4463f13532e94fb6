"""Running the unswapped model, whose outputs every file is compared with."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.exporter import devices, precision, state
from lightning_forge.exporter.bounds import BoundsCheck
from lightning_forge.exporter.interface import Interface, Tensors, on


@dataclasses.dataclass(frozen=True)
class Eager:
    """A borrowed model, with the device and dtype in which it gives reference outputs."""

    module: nn.Module
    device: torch.device
    dtype: torch.dtype
    autocast: bool = False
    fake: Any = None  # the mode of its weights, if they are fake

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Put the model in place. The other methods are for use inside this block."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(precision.placed(self.module, self.device, self.dtype, wide_norms=False))
            stack.enter_context(state.default_dtype(self.dtype))
            stack.enter_context(devices.full_precision())
            stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast))
            yield

    @property
    def accuracy(self) -> torch.dtype:
        """The narrowest dtype that the reference computes in."""
        return torch.bfloat16 if self.autocast else self.dtype

    def run(self, interface: Interface, tensors: Tensors) -> Tensors:
        """Return the outputs on the CPU. Whatever the call leaves in the model is forgotten."""
        with state.scratch(self.module):
            return self.call(interface, tensors)[0]

    def attempt(self, interface: Interface, tensors: Tensors) -> Tensors | None:
        """Like `run`, for inputs that may be invalid: None if the model refuses them."""
        try:
            with BoundsCheck() if self.device.type != "cpu" else contextlib.nullcontext():  # type: ignore[no-untyped-call]
                return self.run(interface, tensors)
        except Exception:
            return None

    def call(self, interface: Interface, tensors: Tensors, left_out: list[str] | None = None) -> tuple[Tensors, float]:
        """Return the outputs and the milliseconds that they took. The call may leave state in the model."""
        inputs = on(tensors, self.device, self.dtype)
        call = interface.bind(
            inputs if self.fake is None else (self.fake.from_tensor(each, static_shapes=True) for each in inputs)
        )
        owner = self.module.get_submodule(interface.target.owner_name)
        with warnings.catch_warnings(action="ignore"), self.fake or contextlib.nullcontext():
            start = time.perf_counter()
            result = interface.target.invoke(owner, call)
            outputs = {name: each.detach().cpu() for name, each in interface.outputs(result, left_out).items()}
        return outputs, (time.perf_counter() - start) * 1000
