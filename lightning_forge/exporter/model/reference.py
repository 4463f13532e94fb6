"""Running the user's own, unswapped model, whose outputs every exported file is compared with."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_forge.common import sandbox
from lightning_forge.common.names import dtype_name
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.borrowing import BorrowedModel
from lightning_forge.exporter.model.device_asserts import no_device_asserts
from lightning_forge.exporter.model.interface import Interface, Tensors, copy_to
from lightning_forge.exporter.model.memory import is_out_of_memory

T = TypeVar("T")

_log = logging.getLogger(__name__)


class ExampleError(ExportError):
    """The model itself raised on an example."""

    def __init__(self, target: object, label: str = "", error: BaseException | None = None) -> None:
        if error is None:  # rebuilt from its message, as unpickling does
            super().__init__(target)
            return
        super().__init__(
            f"{target} raised on {label} in eval mode, before any export{diagnostics.at(diagnostics.origin(error))}: "
            f"{diagnostics.summary(error)}. Give inputs that the model accepts, with their batch axis."
        )


@dataclasses.dataclass(frozen=True)
class ReferenceModel:
    """A borrowed model, with the device and dtype in which it gives reference outputs.

    Attributes:
        fast_path: Whether torch's transformer layers may take their inference fast path.
        redirect_cuda: Whether "cuda" in the model's code means `device`, and its autocast regions have no effect.
        fake: The mode of its weights, if they are fake tensors.
        skipped: If it is a list, `attempt` puts out-of-memory errors there instead of raising them.
        warnings: How running out of memory has weakened this reference.
    """

    module: nn.Module
    device: torch.device
    dtype: torch.dtype
    autocast: bool = False
    fast_path: bool = False
    redirect_cuda: bool = False
    fake: Any = None
    skipped: list[str] | None = None
    warnings: tuple[str, ...] = ()

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Put the model on its device and in its dtype. The other methods are for use inside this block."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(precision.placed(self.module, self.device, self.dtype, wide_norms=False))
            stack.enter_context(precision.default_dtype(self.dtype))
            stack.enter_context(devices.full_precision())
            stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast))
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(self.fast_path)
            yield

    @property
    def accuracy(self) -> torch.dtype:
        """The narrowest dtype that the reference computes in."""
        return torch.bfloat16 if self.autocast else self.dtype

    def run(self, interface: Interface, tensors: Tensors, left_out: list[str] | None = None) -> Tensors:
        """Return the outputs on the CPU. Whatever the call leaves in the model is forgotten."""
        with sandbox.scratch(self.module):
            return self.call(interface, tensors, left_out)

    def require(self, interface: Interface, tensors: Tensors, label: str, left_out: list[str] | None = None) -> Tensors:
        """Like `run`, for inputs that must be valid: raises `ExampleError` with their `label` if the model raises."""
        try:
            return self.run(interface, tensors, left_out)
        except ExportError:
            raise
        except Exception as error:
            raise ExampleError(interface.target, label, error) from error

    def attempt(self, interface: Interface, tensors: Tensors) -> Tensors | None:
        """Like `run`, for inputs that may be invalid: None if the model raises on them."""
        try:
            with sandbox.scratch(self.module), no_device_asserts(self.device):
                return self.call(interface, tensors)
        except Exception as error:
            if is_out_of_memory(error):  # which says nothing about the inputs
                if self.skipped is None:
                    raise
                self.skipped.append(diagnostics.summary(error))
            _log.debug("%s raised on a generated input.", interface.target, exc_info=True)
            return None

    def call(self, interface: Interface, tensors: Tensors, left_out: list[str] | None = None) -> Tensors:
        """Return the outputs on the CPU. The call may leave state in the model."""
        inputs = copy_to(tensors, self.device, self.dtype)
        if self.fake is not None:
            inputs = [self.fake.from_tensor(tensor, static_shapes=True) for tensor in inputs]
        owner = self.module.get_submodule(interface.target.owner_name)
        redirect = devices.OnDevice(self.device) if self.redirect_cuda else contextlib.nullcontext()
        with warnings.catch_warnings(action="ignore"), self.fake or contextlib.nullcontext(), redirect:
            result = interface.invoke(owner, inputs)
            return {name: output.detach().cpu() for name, output in interface.outputs(result, left_out).items()}


def with_best_reference(
    model: BorrowedModel, dtype: torch.dtype, gpus: list[torch.device], work: Callable[[ReferenceModel], T]
) -> T:
    """Return `work(reference)` for the most exact form in which the model runs, on the first device that holds it.

    A model in half precision is upcast. Kernels that take only half precision get it back, or get autocast. Lack of
    memory first moves the reference to the next device. Only if none holds it does it cost precision or test cases.
    """
    usable = list(dict.fromkeys([*(gpu for gpu in gpus if not devices.torch_problem(gpu)), devices.CPU]))
    errors: list[Exception] = []
    shortages: dict[torch.device, str] = {}
    for last_resort in (False, True):
        for device in list(shortages) if last_resort else usable:
            for reference in _forms(model, device, dtype):
                if device in shortages and not last_resort:
                    break
                if shortages:
                    full, cause = next(iter(shortages.items()))
                    warning = (
                        f"The model ran out of memory on {full} ({cause}), so the file was compared with the model "
                        f"in {dtype_name(reference.accuracy)} on {device}."
                    )
                    reference = dataclasses.replace(reference, skipped=[] if last_resort else None, warnings=(warning,))
                try:
                    with reference.ready():
                        return work(reference)
                except Exception as error:
                    if is_out_of_memory(error):
                        shortages.setdefault(device, diagnostics.summary(error))
                    elif not isinstance(error, ExampleError):
                        raise
                    _log.debug("The model did not run in %s on %s.", reference.accuracy, device, exc_info=True)
                    diagnostics.clear_frames(error)  # which hold the device's memory
                    errors.append(error)
                finally:
                    devices.release(device)
    if not shortages:
        raise errors[0]
    raise ExportError(
        f"The model ran out of memory on {' and '.join(map(str, shortages))} before any export: "
        f"{next(iter(shortages.values()))}. Give a smaller example with `inputs=`, or export on a larger machine."
    ) from next(filter(is_out_of_memory, errors))


def _forms(model: BorrowedModel, device: torch.device, dtype: torch.dtype) -> list[ReferenceModel]:
    """The ways to run the model on one device, the most exact first."""
    own = precision.main_dtype(model.module)
    wide = torch.promote_types(torch.promote_types(own, dtype), torch.float32)
    forms = [(wide, False), (own, False), (own, device.type == "cuda" and own == torch.float32)]
    plain = [ReferenceModel(model.module, device, *form, model.fast_path) for form in dict.fromkeys(forms)]
    return [plain[0], dataclasses.replace(plain[0], redirect_cuda=True), *plain[1:]]
