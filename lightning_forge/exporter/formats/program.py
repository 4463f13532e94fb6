"""Tracing with `torch.export`, on which the ONNX and `.pt2` formats both build."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from lightning_forge.errors import ExportError
from lightning_forge.exporter import conditions, devices, diagnosis, internals, state, trees
from lightning_forge.exporter.formats import Job, leniency, packing
from lightning_forge.exporter.interface import on
from lightning_forge.exporter.limits import Limit


@dataclasses.dataclass
class Trace:
    """A traced model. Conditions go on being added to `guards` when the program is transformed."""

    job: Job
    program: ExportedProgram = dataclasses.field(init=False)
    outputs: list[str] = dataclasses.field(default_factory=list)
    guards: list[internals.Guard] = dataclasses.field(default_factory=list)
    symbols: dict[Any, str] = dataclasses.field(default_factory=dict)

    def pinned(self) -> tuple[str, internals.Guard] | None:
        """Return a free axis that the trace has fixed, with the guard that did it."""
        for guard in self.guards:
            symbols = guard.condition.free_symbols
            if len(symbols) == 1 and symbols <= self.symbols.keys() and guard.fixes(symbol := next(iter(symbols))):
                return self.symbols[symbol], guard
        return None

    def limits(self) -> list[Limit]:
        """Return the conditions so far, or raise `ExportError` if one leaves a free axis with a single size."""
        job = self.job
        sizes = job.axes.sizes(job.tensors)
        if (pinned := self.pinned()) is not None:
            raise ExportError(
                f"Tracing fixes the axis `{pinned[0]}` of {job.interface.target} at {sizes[pinned[0]]}"
                f"{diagnosis.at(pinned[1].places)}, as a Python loop over it or a conversion to a Python number does. "
                f"{job.size_advice} TorchScript (.pt) can keep a loop, with `script=`."
            )
        return conditions.read_limits(self.guards, self.symbols, job.axes, sizes)


@contextlib.contextmanager
def traced(job: Job, *, flat: bool) -> Iterator[Trace]:
    """Trace the portable model on the CPU, and keep it so inside the block. With `flat`, outputs form one tuple."""
    with job.portable(devices.CPU), internals.any_size(), internals.masks_taken_as_given():
        try:
            trace = _trace_leniently(job, flat)
        except ExportError:
            raise
        except Exception as error:
            raise _untraceable(job, error) from error
        yield trace


def _trace_leniently(job: Job, flat: bool) -> Trace:
    """Trace as torch does. Only if that fails, or fixes an axis, trace again with our slower help."""
    try:
        if (trace := _trace(job, flat, [])).pinned() is None:
            return trace
    except Exception as error:
        if not any(map(internals.is_data_dependent, diagnosis.causes(error))) and not packing.is_involved(error):
            raise
    helps: list[Any] = [
        leniency.symbolic_len(),
        leniency.PassingAssertions(job.skipped),
        packing.kept_padded(job.module),
    ]
    return _trace(job, flat, helps)


def _trace(job: Job, flat: bool, helps: list[contextlib.AbstractContextManager[Any]]) -> Trace:
    trace, interface = Trace(job), job.interface
    tensors = on(job.tensors, devices.CPU, job.settings.file_dtype)
    free = job.axes.names
    shapes: Any = ShapesCollection()
    for name, tensor in zip(interface.names, tensors, strict=True):
        shapes[tensor] = {axis: Dim.AUTO if (name, axis) in free else Dim.STATIC for axis in range(tensor.ndim)}

    @contextlib.contextmanager
    def watching(fakes: list[torch.Tensor]) -> Iterator[None]:
        by_name = dict(zip(interface.names, fakes, strict=True))
        sizes = [(by_name[name].shape[axis], label) for (name, axis), label in free.items()]
        trace.symbols = {internals.symbol(size): label for size, label in sizes if isinstance(size, torch.SymInt)}
        trace.guards = internals.record_guards(fakes)
        with contextlib.ExitStack() as stack:
            for each in helps:
                stack.enter_context(each)
            yield

    def arrange(result: Any) -> Any:
        outputs = interface.outputs(result)
        trace.outputs = list(outputs)
        return tuple(outputs.values()) if flat else trees.plain(result)

    call = interface.file_call(tensors)
    with state.preserved(job.module):
        wrapper = interface.wrap(job.module, watching, arrange)
        trace.program = torch.export.export(wrapper, call.args, dict(call.kwargs), dynamic_shapes=shapes, strict=False)
    return trace


def _untraceable(job: Job, error: Exception) -> ExportError:
    where = f"{job.interface.target} cannot be traced{diagnosis.at(diagnosis.origin(error))}"
    if any(map(internals.is_data_dependent, diagnosis.causes(error))):
        return ExportError(
            f"{where}: Python code depends on a tensor's values there, and a trace would keep one outcome for all "
            "inputs. Use `torch.where` or `torch.cond`, leave the line out of a `forward_for_export`, or export "
            "TorchScript (.pt) with `script=` naming that submodule."
        )
    return ExportError(
        f"{where}: {diagnosis.summary(error)}. Rewrite that line with PyTorch operations, replace its layer with "
        "`swaps=`, or leave it out of a `forward_for_export`."
    )
