"""Running steps and calls on the borrowed model, on the device where it trained, and undoing their effects."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_forge.common import sandbox, trees
from lightning_forge.exporter import _torch, devices
from lightning_forge.exporter._torch import is_fake
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture.recording import StopReplay
from lightning_forge.exporter.inputs.capture.sampling import Step
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.device_asserts import no_device_asserts
from lightning_forge.exporter.model.memory import is_out_of_memory
from lightning_forge.exporter.model.targets import Target
from lightning_forge.exporter.swaps import Swaps, portable_layers

logger = logging.getLogger(__name__)

_DEVICE_ERROR = re.compile(r"(same|expected|on|two|different) device|cuda|cudnn", re.IGNORECASE)


class Replayer:
    """Replays steps and calls on one device. Use its methods inside `placed`.

    Attributes:
        errors: What the replays raised, in order.
    """

    def __init__(self, module: nn.Module, device: torch.device, swaps: Swaps | None, *, kernels_run: bool) -> None:
        """Without `kernels_run`, fused layers cannot run on `device`, and are swapped for each replay."""
        self.module, self.device = module, device
        self.errors: list[Exception] = []
        self._swaps, self._kernels_run = swaps, kernels_run
        self._dtype = precision.main_dtype(module)

    @contextlib.contextmanager
    def placed(self) -> Iterator[None]:
        """Have the whole model on the device. Weights without data become fake tensors."""
        with sandbox.preserved(self.module):
            fake = _torch.faker()
            sandbox.replace_tensors(self.module, lambda tensor, _: fake(tensor))
            with precision.placed(self.module, self.device):
                yield

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Undo the block's effects on the model, and keep it from waiting for other ranks."""
        swapped = contextlib.nullcontext() if self._kernels_run else portable_layers(self.module, self._swaps)
        with sandbox.scratch(self.module), swapped, _torch.no_collectives():
            yield

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Like `isolated`, but undo writes to any tensor, and add what the block raises to `errors`."""
        with self.isolated():
            try:
                with contextlib.suppress(StopReplay), _torch.RolledBackWrites():
                    yield
            except Exception as error:
                logger.debug("A replay on %s raised.", self.device, exc_info=True)
                traceback.clear_frames(error.__traceback__)  # which would keep the device's memory
                self.errors.append(error)

    def run_step(self, step: Step, batch: Call) -> None:
        """Run a step on a copy of a batch. Use it inside `attempt`."""
        step(self.module, self._on_device(batch).args[0])

    def outputs(self, target: Target, call: Call) -> list[Tensor] | None:
        """Return the tensors that a call gives, or None if it raises. The call may be one that no step has made."""
        # Under mixed precision the weights are float32, and some kernels run only because of autocast.
        for autocast in (False, True) if self.device.type == "cuda" and self._dtype == torch.float32 else (False,):
            with self.attempt(), no_device_asserts(self.device), contextlib.ExitStack() as stack:
                stack.enter_context(sandbox.generators_rewound(self.module))  # so that two calls can be compared
                if autocast:
                    stack.enter_context(torch.autocast("cuda", torch.bfloat16))
                result = target.invoke(self.module.get_submodule(target.owner_name), self._on_device(call))
                return [tensor for _, tensor in trees.tensors(result)]
        return None

    def _on_device(self, call: Call) -> Call:
        """Return a copy of `call` on the device. What autocast or sharding made half gets the model's dtype."""
        return call.map(
            lambda tensor: tensor.to(
                self.device, self._dtype if tensor.dtype in precision.HALF else tensor.dtype, copy=True
            )
        )


def replayers(module: nn.Module, swaps: Swaps | None, run_device: torch.device | None) -> list[Replayer]:
    """Return a replayer for the device that the model trained on, if it can run there, and then one for the CPU."""
    found = sandbox.devices_of(module)
    has_data = torch.device("meta") not in found
    trained_on = run_device or next(iter(found), devices.CPU)
    usable = [trained_on] if has_data and not devices.torch_problem(trained_on) else []
    candidates = dict.fromkeys([*usable, devices.CPU])
    return [Replayer(module, device, swaps, kernels_run=device in usable) for device in candidates]


def is_device_error(error: BaseException) -> bool:
    """Whether `error` is about memory or about where a tensor is, and so says nothing about the call."""
    return is_out_of_memory(error) or bool(_DEVICE_ERROR.search(str(error)))


def with_data(call: Call) -> Call:
    """Give made-up values to the tensors of `call` that were computed from weights without data."""

    def filled(tensor: Tensor) -> Tensor:
        if not is_fake(tensor):
            return tensor
        return (torch.randn if tensor.is_floating_point() else torch.zeros)(tensor.shape, dtype=tensor.dtype)

    return call.map(filled)
