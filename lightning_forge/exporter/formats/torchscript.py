"""TorchScript: a trace, in which the submodules that the user names are scripted."""

import os
import re
import shutil
import zipfile

import torch

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.formats import archives
from lightning_forge.exporter.formats.base import Artifact, FileInfo
from lightning_forge.exporter.runtimes import pytorch
from lightning_forge.exporter.torchscript import jit
from lightning_forge.exporter.tracing.base import Traced
from lightning_forge.exporter.tracing.constraints import ShapeConstraint

if not hasattr(torch.jit, "trace"):
    raise ExportError(
        f"torch {torch.__version__} has no TorchScript any more. Export to .pt2 or .onnx, or install torch 2.14."
    )

TRACERS = (jit.TRACE,)

load = pytorch.load_torchscript
device_problem = devices.torch_problem

# The example inputs, and the paths and text of the source files.
_PRIVATE = re.compile(r"\.debug_pkl$|/traced_inputs(\.pkl$|/)")


def convert(traced: Traced) -> Traced:
    """A TorchScript trace is saved as it is."""
    return traced


def write(converted: Traced, constraints: list[ShapeConstraint], file: str) -> Artifact:
    """Save the trace without its example and its source paths."""
    enforced = tuple(constraint.text for constraint in constraints)
    module = converted.program.traced({constraint.text for constraint in converted.constraints} - set(enforced))
    whole = f"{file}.whole"
    with diagnostics.quiet(), archives.opened_for_writing(converted.request, whole) as writer:
        torch.jit.save(module, writer)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for entry in source.infolist():
            if not _PRIVATE.search(entry.filename):
                with source.open(entry) as reader, target.open(entry, "w") as copy:
                    shutil.copyfileobj(reader, copy, 1 << 20)
    os.remove(whole)
    return Artifact(enforced)


def inspect(file: str) -> FileInfo:
    """Read the dtype. A trace declares no axes."""
    with diagnostics.quiet():
        return FileInfo(archives.dtype_of(torch.jit.load(file, map_location="cpu").state_dict().values()))
