"""Running the user's own, unswapped model, whose outputs every exported file is compared with."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_forge.common.names import dtype_name
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics, notes
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.guard import CollectiveError
from lightning_forge.exporter.model.interface import Interface, Tensors, copy_to
from lightning_forge.exporter.model.replica import Replica

T = TypeVar("T")

_NARROWED = "The model ran out of memory on {0}, so the file was compared with the model in {1}."
_UNCHECKED = (
    "Some test inputs ran out of memory, so the file was not checked on them. Run `lightning-forge verify` on a larger "
    "machine."
)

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
    """The model to export, with the device and dtype in which it gives reference outputs.

    Attributes:
        module: A replica of the user's model. It is never run itself: each call gets a replica of it.
        fast_path: Whether torch's transformer layers may take their inference fast path.
        redirect_cuda: Whether "cuda" in the model's code means `device`, and its autocast regions have no effect.
        fake: The mode of its weights, if they are fake tensors.
        skips_if_full: Whether `attempt` treats running out of memory like any other error.
        errors: What the model has raised in `attempt`, in order.
        writers: The methods that have written to one of the model's tensors.
        copies: Inside `ready`, its replica on the device comes last here.
    """

    module: nn.Module
    device: torch.device = devices.CPU
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    fast_path: bool = False
    redirect_cuda: bool = False
    fake: Any = None
    skips_if_full: bool = False
    errors: list[str] = dataclasses.field(default_factory=list)
    writers: set[str] = dataclasses.field(default_factory=set)
    copies: list[nn.Module] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def ready(self) -> Iterator[nn.Module]:
        """Give the model on its device and in its dtype. The other methods are for use inside this block."""
        with contextlib.ExitStack() as stack:
            self.copies.append(precision.placed(self.module, self.device, self.dtype, wide_norms=False).module)
            stack.callback(self.copies.pop)
            stack.enter_context(precision.default_dtype(self.dtype))
            stack.enter_context(devices.full_precision())
            stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast))
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(self.fast_path)
            yield self.copies[-1]

    @property
    def accuracy(self) -> torch.dtype:
        """The narrowest dtype that the reference computes in."""
        return torch.bfloat16 if self.autocast else self.dtype

    def replica(self) -> Replica:
        """Return a new replica to run."""
        return Replica(self.copies[-1])

    @contextlib.contextmanager
    def running(self, guard: Any) -> Iterator[None]:
        """Have in force all that the model runs under."""
        redirect = devices.OnDevice(self.device) if self.redirect_cuda else contextlib.nullcontext()
        with warnings.catch_warnings(action="ignore"), self.fake or contextlib.nullcontext(), guard, redirect:
            yield

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of an input as the model takes it."""
        (placed,) = copy_to({"": tensor}, self.device, self.dtype)
        return placed if self.fake is None else self.fake.from_tensor(placed, static_shapes=True)

    def run(
        self, interface: Interface, tensors: Tensors, replica: Replica | None = None, *, guarded: bool = True
    ) -> Tensors:
        """Return the outputs on the CPU. The call leaves its state in `replica`, which by default is a new one."""
        replica, inputs = replica or self.replica(), list(map(self.place, tensors.values()))
        with self.running(replica.guard if guarded else contextlib.nullcontext()):
            result = interface.invoke(replica.module.get_submodule(interface.target.owner_name), inputs)
            self.writers.update([str(interface.target)] if replica.guard.has_copied else [])
            return {name: output.detach().cpu() for name, output in interface.outputs(result).items()}

    def require(self, interface: Interface, tensors: Tensors, label: str, replica: Replica | None = None) -> Tensors:
        """Like `run`, for inputs that must be valid: raises `ExampleError` with their `label` if the model raises."""
        try:
            return self.run(interface, tensors, replica)
        except ExportError:
            raise
        except CollectiveError as error:
            raise ExportError(
                f"{interface.target} cannot be exported{diagnostics.at(diagnostics.origin(error))}: {error}. Leave "
                "that line out of a `forward_for_export`, or replace its layer with `swaps=`."
            ) from error
        except Exception as error:
            raise ExampleError(interface.target, label, error) from error

    def attempt(self, interface: Interface, tensors: Tensors, replica: Replica | None = None) -> Tensors | None:
        """Like `run`, for inputs that may be invalid: None if the model raises on them."""
        replica = replica or self.replica()
        replica.guard.checks_values = self.device.type != "cpu"
        try:
            return self.run(interface, tensors, replica)
        except Exception as error:
            if devices.is_out_of_memory(error):  # which says nothing about the inputs
                if not self.skips_if_full:
                    raise
                notes.warn(_UNCHECKED)
            _log.debug("%s raised on a generated input.", interface.target, exc_info=True)
            self.errors.append(diagnostics.without_data(error))
            return None


def with_best_reference(
    module: nn.Module, fast_path: bool, dtype: torch.dtype, device: torch.device, work: Callable[[ReferenceModel], T]
) -> T:
    """Return `work(reference)` for the most exact form in which the model runs, on `device` or else on the CPU.

    A model in half precision is upcast. Kernels that take only half precision get it back, or get autocast. Lack of
    memory first moves the reference to the CPU. Only if that fails too does it cost precision or test cases.
    """
    errors: list[Exception] = []
    full: list[torch.device] = []

    def in_any_form(where: torch.device, *, last_resort: bool = False) -> T:
        for reference in _forms(ReferenceModel(module, where, fast_path=fast_path, skips_if_full=last_resort), dtype):
            try:
                with notes.collected() as found, reference.ready():
                    result = work(reference)
            except Exception as error:
                if not (is_full := devices.is_out_of_memory(error)) and not isinstance(error, ExampleError):
                    raise
                _log.debug("The model did not run in %s on %s.", reference.accuracy, where, exc_info=True)
                diagnostics.clear_frames(error)  # which hold the device's memory
                errors.append(error)
                full.extend([where] * is_full)
                if is_full and not last_resort:
                    raise
            else:
                if last_resort:
                    notes.warn(_NARROWED.format(where, dtype_name(reference.accuracy)))
                notes.add(found)
                return result
        raise errors[0] if where.type == "cpu" or last_resort else devices.DeviceError(str(errors[0]))

    try:
        return devices.DeviceRequest(device, task="The model gave the reference outputs").run(in_any_form)
    except Exception as error:
        if error not in errors or not full:
            raise
    try:
        return in_any_form(full[0], last_resort=True)
    except Exception as error:
        if error not in errors:
            raise
    shortage = next(filter(devices.is_out_of_memory, errors))
    raise ExportError(
        f"The model ran out of memory on {' and '.join(map(str, dict.fromkeys(full)))} before any export: "
        f"{diagnostics.summary(shortage)}. Give a smaller example with `inputs=`, or export on a larger machine."
    ) from shortage


def _forms(reference: ReferenceModel, dtype: torch.dtype) -> list[ReferenceModel]:
    """The ways to run the model on one device, the most exact first."""
    own = precision.main_dtype(reference.module)
    wide = torch.promote_types(torch.promote_types(own, dtype), torch.float32)
    forms = dict.fromkeys(
        [(wide, False), (own, False), (own, reference.device.type == "cuda" and own == torch.float32)]
    )
    first, *others = (dataclasses.replace(reference, dtype=each, autocast=autocast) for each, autocast in forms)
    return [first, dataclasses.replace(first, redirect_cuda=True), *others]
