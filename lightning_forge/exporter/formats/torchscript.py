"""TorchScript: a trace, in which the submodules that the user names are scripted."""

import functools
import os
import re
import shutil
import zipfile
from collections.abc import Collection
from typing import Any

import torch

from lightning_forge.exporter import devices, diagnosis
from lightning_forge.exporter.formats import Choose, Declared, Job, Written, archives
from lightning_forge.exporter.formats.torchscript_trace import Watcher, positional, trace, with_scripted
from lightning_forge.exporter.interface import Interface, Tensors, on
from lightning_forge.exporter.limits import Limit

TIED_TO_DEVICE = True  # a tensor that `forward` creates is created where it was during the trace

device_problem = devices.torch_problem

# The example inputs, and the paths and text of the source files.
_PRIVATE = re.compile(r"\.debug_pkl$|/traced_inputs(\.pkl$|/)")


def write(job: Job, file: str, choose: Choose) -> Written:
    """Trace the model, and save it without its example, its source paths and the weights that it does not use."""
    if problem := devices.torch_problem(job.device):
        raise devices.DeviceError(problem)
    job.size_advice = (
        f'{Job.size_advice} Or keep it with `script=`, which takes a submodule\'s name, or "." for the model.'
    )
    branches = _Branches(job)
    limits = choose(branches.limits)
    traced = branches.traced({limit.text for limit in branches.limits} - {limit.text for limit in limits})
    whole = f"{file}.whole"
    with diagnosis.quiet(), archives.opened_for_writing(job, whole) as writer:
        torch.jit.save(traced, writer)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for entry in source.infolist():
            if not _PRIVATE.search(entry.filename):
                with source.open(entry) as reader, target.open(entry, "w") as copy:
                    shutil.copyfileobj(reader, copy, 1 << 20)
    os.remove(whole)
    return Written(tuple(limit.text for limit in limits))


def rehearse(job: Job) -> list[str]:
    """Compile the submodules that are to be scripted. A trace needs real weights."""
    with job.portable(devices.CPU):
        with_scripted(job)
    return ["TorchScript was not traced, which needs the weights."]


def inspect(file: str) -> Declared:
    """Read the dtype. A trace declares no axes."""
    with diagnosis.quiet():
        return Declared(archives.dtype_of(torch.jit.load(file, map_location="cpu").state_dict().values()))


def load(file: str, device: torch.device) -> "_Runtime":
    """Load the archive onto `device`."""
    return _Runtime(file, device)


class _Runtime(archives.TorchRuntime):
    def __init__(self, file: str, device: torch.device) -> None:
        super().__init__("TorchScript", device)
        self._module = torch.jit.load(file, map_location=device)

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        return self.outputs(interface, _run(self._module, positional(interface, on(tensors, self.device, dtype))))


def _run(module: Any, arguments: tuple[Any, ...]) -> Any:
    # Optimizing would profile and recompile for each shape.
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return module(*arguments)


class _Branches:
    """The model's branches on sizes. Each is traced as a check that raises, so a run shows which a call breaks."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._places: dict[str, tuple[diagnosis.Place, ...]] = {}
        self._traces: dict[frozenset[str], Any] = {}
        self._broken: dict[tuple[torch.Size, ...], set[str]] = {}
        self.traced(())
        self.limits = [
            Limit(text, places, functools.partial(self._breaks, text), condition=text)
            for text, places in self._places.items()
        ]

    def traced(self, unchecked: Collection[str]) -> Any:
        """Return a trace that checks every branch but these."""
        if (key := frozenset(unchecked)) not in self._traces:
            watcher = Watcher(self._job, key)
            self._traces = {each: self._traces[each] for each in self._traces if not each}  # each may hold a copy
            self._traces[key] = trace(self._job, watcher)
            self._places |= watcher.branches
        return self._traces[key]

    def _breaks(self, text: str, tensors: Tensors) -> bool:
        job, shapes = self._job, tuple(each.shape for each in tensors.values())
        if shapes not in self._broken:
            broken = self._broken[shapes] = set()
            while self._places.keys() - broken:
                try:
                    _run(
                        self.traced(broken), positional(job.interface, on(tensors, job.device, job.settings.file_dtype))
                    )
                    break
                except (RuntimeError, torch.jit.Error) as error:
                    if not (named := {each for each in self._places if str(error).rstrip().endswith(each)} - broken):
                        break
                    broken |= named
        return text in self._broken[shapes]
