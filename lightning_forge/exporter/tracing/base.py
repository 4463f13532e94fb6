"""What a tracer is given, and what it returns."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_forge.common import trees
from lightning_forge.common.randomness import rewound
from lightning_forge.exporter import _torch, devices, diagnostics, notes
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.interface import Interface, Tensors, copy_to
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.model.targets import OWN_FUNCTION
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.swaps import Swap, merged_adapters, portable_layers
from lightning_forge.exporter.tracing import workarounds
from lightning_forge.exporter.tracing.assertions import FailingAssertion
from lightning_forge.exporter.tracing.constraints import ShapeConstraint
from lightning_forge.exporter.tracing.errors import ValueBranchError

if TYPE_CHECKING:
    from onnxscript import ir

SIZE_ADVICE = "Write that line with tensor operations that work for any size, or fix the axis with `dynamic=`."


@dataclasses.dataclass(frozen=True)
class TraceRequest:
    """What to trace.

    Attributes:
        tensors: The inputs to trace with.
        device: Where the exported model will be verified.
        fake: Whether the weights are fake tensors, as in the preflight of a large model.
        writes: Whether the model writes to its own tensors. No guard works under a tracer, so they are then copied.
        wide: The paths of the modules that compute in float32 in a file of half precision.
    """

    module: nn.Module
    interface: Interface
    axes: DynamicAxes
    tensors: Tensors
    settings: ExportSettings
    device: torch.device
    fake: bool = False
    writes: bool = False
    wide: frozenset[str] = frozenset()

    @contextlib.contextmanager
    def portable(self, device: torch.device) -> Iterator[tuple[nn.Module, tuple[Swap, ...]]]:
        """Give a replica in the form that is exported, with its swaps: in the file's dtype, and on `device`."""
        with contextlib.ExitStack() as stack:
            swapped = Replica(self.module, lambda tensor, _: tensor.clone() if self.writes else tensor).module
            swaps = stack.enter_context(portable_layers(swapped, self.settings.swaps))
            within, target = self.interface.target.owner_name, self.interface.target
            entry = within, target.method if target.function is None else OWN_FUNCTION
            if target.function is not None and self.wide:
                vars(swapped.get_submodule(within)).setdefault(OWN_FUNCTION, target.function)
            model = precision.placed(swapped, device, self.settings.file_dtype, wide=self.wide, entry=entry).module
            swaps += stack.enter_context(merged_adapters(model, self.settings.swaps, within))
            stack.enter_context(precision.default_dtype(self.settings.file_dtype))
            stack.enter_context(workarounds.frozen_fake_quantizers(model))
            stack.enter_context(_torch.masks_taken_as_given())
            stack.enter_context(devices.full_precision())
            stack.enter_context(diagnostics.quiet())
            yield model, swaps


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced model. Several formats may share one, so none of them may modify it.

    Attributes:
        program: The graph, in the tracer's or the format's own type.
        constraints: What the trace assumed about the input sizes.
        swaps: The layers that were replaced.
        frozen: The model's lines that turned a size into a constant.
        size_advice: What the user can do about code that holds for some sizes only.
        output_paths: The keys that lead to each output in the result, if the file will not keep its nesting.
    """

    request: TraceRequest
    program: Any
    constraints: Sequence[ShapeConstraint]
    swaps: tuple[Swap, ...]
    frozen: tuple[diagnostics.SourceLocation, ...] = ()
    size_advice: str = SIZE_ADVICE
    output_paths: Sequence[trees.Path] = ()

    def without_program(self) -> "Traced":
        """Return what is known about the trace, without the graph and the weights that it holds."""
        return dataclasses.replace(self, program=None)


@dataclasses.dataclass(frozen=True)
class OnnxProgram:
    """A model whose inputs and outputs are in the order of the interface's, but not named yet.

    Attributes:
        outputs: The names that the outputs are to have.
        conditions: From the TorchScript-based exporter: for each condition on sizes, the boolean that says if it holds.
    """

    model: "ir.Model"
    outputs: Sequence[str]
    conditions: "dict[str, ir.Value] | None" = None


@dataclasses.dataclass(frozen=True)
class Tracer:
    """One way to trace a model.

    Attributes:
        name: As the report gives it.
        trace: Raises `ExportError` if the model cannot be traced this way.
    """

    name: str
    trace: Callable[[TraceRequest], Traced]


def check_skipped_assertions(request: TraceRequest, lines: set[str]) -> None:
    """Name the assertions that a trace does not hold. Raises if the model goes on after one has failed."""
    for line in sorted(lines):
        if not request.fake and _survives_failing(request, line):
            raise ValueBranchError(
                f"{request.interface.target} cannot be traced at {line}: Python code depends on a tensor's values "
                "there, since the model catches the error and goes on. Use `torch.where` or `torch.cond`."
            )
    if lines:
        notes.note(f"The file leaves out the assertions on values at {', '.join(sorted(lines))}.")


def _survives_failing(request: TraceRequest, line: str) -> bool:
    tensors, failing = copy_to(request.tensors, devices.CPU, request.settings.file_dtype), FailingAssertion(line)
    with request.portable(devices.CPU) as (model, _), contextlib.suppress(Exception), rewound():
        owner = model.get_submodule(request.interface.target.owner_name)
        with torch.no_grad(), devices.OnDevice(devices.CPU), failing:
            request.interface.invoke(owner, tensors)
        return failing.has_failed
    return False
