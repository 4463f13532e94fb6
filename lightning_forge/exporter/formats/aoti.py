"""AOTInductor packages: a `torch.export` program, compiled for the device that verifies it."""

import functools

import torch
from torch import nn
from torch.export import ExportedProgram

from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch, devices, diagnostics
from lightning_forge.exporter.formats import pt2
from lightning_forge.exporter.formats.base import Artifact, FileInfo
from lightning_forge.exporter.runtimes import pytorch
from lightning_forge.exporter.tracing.base import Traced
from lightning_forge.exporter.tracing.constraints import ShapeConstraint

TRACERS = pt2.TRACERS

convert = pt2.convert
load = pytorch.load_package
device_problem = devices.torch_problem


def write(converted: Traced, constraints: list[ShapeConstraint], file: str) -> Artifact:
    """Compile the program, and package it with its weights."""
    request = converted.request
    if problem := device_problem(request.device):
        raise devices.DeviceError(problem)
    enforced = pt2.prepare(converted, constraints, request.device)
    _unfreeze(converted.program)
    try:
        with diagnostics.quiet(), devices.full_precision(), torch.no_grad():
            _torch.compile_package(converted.program, file)
    except OSError:
        raise
    except Exception as error:
        raise ExportError(
            f"{request.interface.target} was traced, but AOTInductor cannot compile it: {diagnostics.summary(error)}. "
            "`lightning-forge doctor` checks the compilers. Without `format`, the .pt2 file needs none."
        ) from error
    return Artifact(enforced)


def inspect(file: str) -> FileInfo:
    """A package declares neither its dtype nor its axes."""
    return FileInfo(torch.float32)


def _unfreeze(program: ExportedProgram) -> None:
    """`matmul` multiplies a transposed batch by a frozen weight with `bmm`, and by any other with the faster `mm`."""
    unfrozen = functools.cache(nn.Parameter)  # so that tied weights stay tied
    for name, weight in program.state_dict.items():
        if isinstance(weight, nn.Parameter) and weight.is_floating_point():
            program.state_dict[name] = unfrozen(weight)
