"""AOTInductor packages: a `torch.export` program, compiled for the device that verifies it."""

import functools
import json

import torch
from torch import nn
from torch.export import ExportedProgram

from lightning_forge.common.names import dtype_name
from lightning_forge.common.toolchain import aoti_problem
from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch, devices, diagnostics
from lightning_forge.exporter.formats import pt2
from lightning_forge.exporter.formats.base import Artifact, FileInfo
from lightning_forge.exporter.runtimes import pytorch
from lightning_forge.exporter.tracing.base import Traced, TraceRequest
from lightning_forge.exporter.tracing.constraints import ShapeConstraint

TRACERS = pt2.TRACERS

convert = pt2.convert
load = pytorch.load_package
device_problem = devices.torch_problem


def check_compilers(device: torch.device) -> None:
    """Raise `ExportError` if this machine cannot build a package for `device`."""
    if not device_problem(device) and (problem := aoti_problem(device)):
        raise ExportError(f"{problem} Without `format`, the .pt2 file needs no compiler.")


def write(converted: Traced, constraints: list[ShapeConstraint], file: str) -> Artifact:
    """Compile the program, and package it with its weights."""
    request = converted.request
    if problem := device_problem(request.device):
        raise devices.DeviceError(problem)
    check_compilers(request.device)
    enforced = pt2.prepare(converted, constraints, request.device)
    _unfreeze(converted.program)
    try:
        with diagnostics.quiet(), devices.full_precision(), torch.no_grad():
            _torch.compile_package(converted.program, file, _input_checks(request))
    except OSError:
        raise
    except Exception as error:
        raise ExportError(
            f"{request.interface.target} was traced, but AOTInductor cannot compile it: {diagnostics.summary(error)}. "
            "Without `format`, the .pt2 file is not compiled."
        ) from error
    return Artifact(enforced)


def inspect(file: str) -> FileInfo:
    """A package declares neither its dtype nor its axes."""
    return FileInfo(torch.float32)


def _input_checks(request: TraceRequest) -> str:
    """Return C++ that raises for an input of another dtype, device, shape or layout. The kernels would misread it."""
    lines = ["int64_t rank, step, *sizes, *strides; int32_t dtype, device; bool fits;"]
    lines += [f"int64_t size_{number} = -1;" for number in range(len(request.axes.groups))]
    for index, (name, example) in enumerate(request.tensors.items()):
        dtype = dtype_name(request.settings.file_dtype if example.is_floating_point() else example.dtype)
        shape = [request.axes.names.get((name, axis), size) for axis, size in enumerate(example.shape)]
        getters = {"dim": "rank", "sizes": "sizes", "strides": "strides", "dtype": "dtype", "device_type": "device"}
        lines += [f"aoti_torch_get_{getter}(inputs[{index}], &{variable});" for getter, variable in getters.items()]
        lines += [
            f"fits = rank == {example.ndim} && dtype == aoti_torch_dtype_{dtype}();",
            f"fits = fits && device == aoti_torch_device_type_{request.device.type}(); step = 1;",
        ]
        for axis, size in reversed(list(enumerate(shape))):
            wanted = f"size_{list(request.axes.groups).index(size)}" if isinstance(size, str) else size
            if isinstance(size, str):
                lines.append(f"if (fits && {wanted} < 0) {wanted} = sizes[{axis}];")
            lines += [
                f"fits = fits && sizes[{axis}] == {wanted} && (sizes[{axis}] < 2 || !step || strides[{axis}] == step);",
                f"if (fits) step *= sizes[{axis}];",
            ]
        text = f"`{name}` must be a contiguous {dtype}[{', '.join(map(str, shape))}] on {request.device.type}"
        lines.append(f"if (!fits) throw std::runtime_error({json.dumps(text)});")
    return "\n".join(lines)


def _unfreeze(program: ExportedProgram) -> None:
    """`matmul` multiplies a transposed batch by a frozen weight with `bmm`, and by any other with the faster `mm`."""
    unfrozen = functools.cache(nn.Parameter)  # so that tied weights stay tied
    for name, weight in program.state_dict.items():
        if isinstance(weight, nn.Parameter) and weight.is_floating_point():
            program.state_dict[name] = unfrozen(weight)
