"""Finding out before training whether the export after it will work."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch, devices, diagnostics
from lightning_forge.exporter.formats.registry import format_of, import_format
from lightning_forge.exporter.inputs import axes
from lightning_forge.exporter.inputs.axis_inference import AxisInference
from lightning_forge.exporter.inputs.examples import Examples
from lightning_forge.exporter.model.memory import weight_bytes
from lightning_forge.exporter.model.reference import ExampleError, ReferenceModel
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.notes import Notes
from lightning_forge.exporter.paths import output_paths
from lightning_forge.exporter.pipeline import generation, publishing, resources
from lightning_forge.exporter.pipeline.export import run_pipeline
from lightning_forge.exporter.pipeline.request import ExportRequest, unobserved
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.swaps import portable_layers
from lightning_forge.exporter.tracing.base import TraceRequest
from lightning_forge.exporter.tracing.errors import NeedsWeightsError

LARGE_BYTES = 2 * 10**9


@dataclasses.dataclass(frozen=True)
class Preflight:
    """What a preflight left out, and the problems that it found and that training may cure.

    Attributes:
        untraced: Why a model was not traced. It is a warning if the export is likely to fail too.
    """

    skipped: tuple[str, ...] = ()
    mismatches: tuple[str, ...] = ()
    untraced: Notes = dataclasses.field(default_factory=Notes)

    def __str__(self) -> str:
        outcome = "found a problem that training may cure" if self.mismatches else "passed"
        outcome = "could not trace the model" if self.untraced.texts else outcome + " in part" * bool(self.skipped)
        plain = [reason for reason, is_warning in self.untraced.texts.items() if not is_warning]
        return "\n  ".join([f"the preflight {outcome}.", *self.skipped, *plain])


def check_packages(paths: Sequence[str], settings: ExportSettings) -> None:
    """Raise `ExportError` if a format needs a package that cannot be imported. Those of ONNX take seconds."""
    for path in paths:
        import_format(format_of(path, settings.format))


def check_destination(paths: Sequence[str], settings: ExportSettings, run_device: torch.device) -> None:
    """Raise `ExportError` if a path cannot be written, a required GPU cannot be used, or a compiler is missing."""
    wanted = devices.DeviceRequest.choose(settings.device, nn.Module(), run_device)
    for path in output_paths(paths, settings):
        publishing.check_writable_path(path)
        name = format_of(path, settings.format)
        if wanted.required and (problem := import_format(name).device_problem(wanted.device)):
            wanted.refuse_if_required(problem)
        if name == "aoti":
            from lightning_forge.exporter.formats.aoti import check_compilers  # which imports torch's exporter

            check_compilers(wanted.device)


def run_preflight(request: ExportRequest, recovery_folders: Sequence[str] = ()) -> Preflight:
    """Try the export with the model's present weights, and publish nothing.

    A model that is large, or whose weights are meta tensors, is only traced, unless that needs the weights' values.
    The first of `recovery_folders` that has the room will hold a copy of the weights during the export.
    """
    request = dataclasses.replace(request, settings=dataclasses.replace(request.settings, weights=None))
    request = generation.locate_model(request)
    module, settings = request.module, request.settings
    has_data = not any(weight.is_meta for weight in module.parameters())
    resources.check_room(module, request.paths, settings, recovery_folders, gathered=not has_data)
    if not has_data or weight_bytes(module, settings.file_dtype) > LARGE_BYTES:
        reason = "The model is over 2 GB" if has_data else "The weights are sharded"
        if not (untraced := _trace_only(request)) or not has_data:
            return Preflight((f"{reason}, so no file was written, loaded or compared.",), (), Notes(untraced))
    return Preflight((), tuple(draft.problem for draft in run_pipeline(request, publish=False) if draft.problem))


def _trace_only(request: ExportRequest) -> dict[str, bool]:
    """Trace and convert with fake weights, which need neither data nor memory. Returns what could not be tried."""
    settings, mode = request.settings, _torch.fake_mode()

    def faked(tensor: Tensor, owner: nn.Module) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and not tensor.is_meta:
            return tensor.cpu()
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype)

    with unobserved(request) as subject:
        subject = dataclasses.replace(subject, module=Replica(subject.module, faked).module)
        reference = ReferenceModel(subject.module, redirect_cuda=True, fake=mode)
        with portable_layers(reference.module, settings.swaps), reference.ready():
            try:
                subject = subject.observing(reference)
                if settings.generate:
                    traces = generation.trace_requests(subject, reference)
                else:
                    traces = [
                        _trace_request(reference, each, subject.request.settings)
                        for each in subject.examples(reference)
                    ]
            except ExampleError as error:
                if not any(map(_torch.is_data_dependent, diagnostics.causes(error))):
                    raise
                return {f"The submodules' inputs depend on the weights. {error}": False}
        formats = dict.fromkeys(format_of(path, settings.format) for path in request.paths)
        return dict(filter(None, (_try_tracers(name, trace) for name in formats for trace in traces)))


def _try_tracers(name: str, request: TraceRequest) -> tuple[str, bool] | None:
    """Raise the first error if every tracer fails. If one needs real weights, return that, and if another failed."""
    file_format, errors = import_format(name), list[ExportError]()
    for tracer in file_format.TRACERS:
        try:
            file_format.convert(tracer.trace(request))
        except NeedsWeightsError as error:
            return " ".join([*map(str, errors[:1]), str(error)]), bool(errors)
        except ExportError as error:
            errors.append(error)
        else:
            return None
    raise errors[0]


def _trace_request(reference: ReferenceModel, examples: Examples, settings: ExportSettings) -> TraceRequest:
    interface = examples.interface
    calls = [interface.tensors, *examples.checks, *examples.real]
    if isinstance(settings.dynamic, str):
        dynamic = AxisInference(reference, interface, calls, None).infer((), guess_lengths=False).axes
    else:
        dynamic = axes.explicit(interface, calls, settings.dynamic)
    above_one = {name: 2 for name, size in dynamic.sizes(calls[0]).items() if size < 2}
    tensors = next(axes.resized(dynamic, calls[0], above_one))
    return TraceRequest(reference.module, interface, dynamic, tensors, settings, devices.CPU, fake=True)
