"""TorchScript: a trace, in which the submodules that the user names are scripted."""

import contextlib
import functools
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common.arguments import suggest
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnosis, internals, state, trees
from lightning_forge.exporter.formats import Choose, Declared, Job, Written, archives, leniency
from lightning_forge.exporter.interface import Interface, Tensors, on
from lightning_forge.exporter.limits import REFUSAL, Limit

TIED_TO_DEVICE = True  # a tensor that `forward` creates is created where it was during the trace

device_problem = devices.torch_problem

_WHOLE = "."
_READS = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__"}
_LOOPS = {"unbind", "__len__"}  # iterating over a tensor unbinds it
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
        _scripted(job)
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
        return self.outputs(interface, _run(self._module, _arguments(interface, on(tensors, self.device, dtype))))


def _run(module: Any, arguments: tuple[Any, ...]) -> Any:
    # Optimizing would profile and recompile for each shape.
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return module(*arguments)


def _arguments(interface: Interface, tensors: list[Tensor]) -> tuple[Any, ...]:
    call = interface.file_call(tensors)
    return (*call.args, *call.kwargs.values())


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
            watcher = _Watcher(self._job, key)
            self._traces = {each: self._traces[each] for each in self._traces if not each}  # each may hold a copy
            self._traces[key] = _trace(self._job, watcher)
            self._places |= watcher.branches
        return self._traces[key]

    def _breaks(self, text: str, tensors: Tensors) -> bool:
        job, shapes = self._job, tuple(each.shape for each in tensors.values())
        if shapes not in self._broken:
            broken = self._broken[shapes] = set()
            while self._places.keys() - broken:
                try:
                    _run(
                        self.traced(broken), _arguments(job.interface, on(tensors, job.device, job.settings.file_dtype))
                    )
                    break
                except (RuntimeError, torch.jit.Error) as error:
                    if not (named := {each for each in self._places if str(error).rstrip().endswith(each)} - broken):
                        break
                    broken |= named
        return text in self._broken[shapes]


class _Watcher(TorchFunctionMode):
    """Sees each place where Python reads a traced tensor, which the trace would hold as a constant."""

    def __init__(self, job: Job, unchecked: Collection[str]) -> None:
        super().__init__()
        self.job, self.unchecked = job, unchecked
        self.branches: dict[str, tuple[diagnosis.Place, ...]] = {}
        self.error: ExportError | None = None
        with diagnosis.quiet():
            self.check = torch.jit.script(_check)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _LOOPS and any(internals.reads_input_values(args[0])):
            self.job.frozen = self.job.frozen or diagnosis.here()
        elif name in _READS:
            self._read(name, args[0], result)
        return result

    def _read(self, name: str, tensor: Tensor, result: Any) -> None:
        by_value, by_size = internals.reads_input_values(tensor)
        caller, places = sys._getframe(2), diagnosis.here()
        if not diagnosis.is_model_code(caller.f_code.co_filename):
            return  # torch checks its arguments, and records a tensor that is passed as a number
        if by_value and leniency.passing_answer(caller) is not None:
            self.job.skipped.add(diagnosis.Place.of(caller).short)
        elif by_value:
            self.error = self.error or ExportError(
                f"{self.job.interface.target} cannot be traced{diagnosis.at(places)}: Python code depends on a "
                "tensor's values there, and a trace would keep one outcome for all inputs. Name that submodule in "
                '`script=` ("." is the model itself), or use `torch.where`.'
            )
        elif by_size and name != "__bool__":
            self.job.frozen = self.job.frozen or places
        elif by_size:
            text = f"sizes for which a test at {diagnosis.Place.of(caller).short} is {result}"
            self.branches[text] = places
            if text not in self.unchecked:
                self.check(tensor, result, REFUSAL + text)


def _check(value: Tensor, expected: bool, message: str) -> Tensor:
    if bool(value) != expected:
        raise ValueError(message)
    return value


def _trace(job: Job, watcher: _Watcher) -> Any:
    @contextlib.contextmanager
    def watching(tensors: list[Tensor]) -> Iterator[None]:
        with watcher, leniency.symbolic_len():
            yield

    def arrange(result: Any) -> Any:
        plain = trees.plain(result)
        return plain if _has_one_type(plain) else job.interface.outputs(result)

    arguments = _arguments(job.interface, on(job.tensors, job.device, job.settings.file_dtype))
    with job.portable(job.device), internals.masks_taken_as_given(), state.preserved(job.module):
        wrapper = job.interface.wrap(_scripted(job), watching, arrange)
        try:
            traced = torch.jit.trace(wrapper, arguments, check_trace=False, strict=False)
        except (ExportError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ExportError(
                f"{job.interface.target} cannot be traced{diagnosis.at(diagnosis.origin(error))}: "
                f"{diagnosis.summary(error)}. Replace that layer with `swaps=`, or export to .pt2."
            ) from error
    if watcher.error is not None:
        raise watcher.error
    _drop_unused_state(traced)
    return traced


def _has_one_type(tree: Any) -> bool:
    """Whether each list and dict in `tree` holds tensors alone, as a trace requires."""
    if isinstance(tree, tuple):
        return all(map(_has_one_type, tree))
    return all(isinstance(child, Tensor) for child in trees.children(tree).values())


def _scripted(job: Job) -> nn.Module:
    """Put a scripted module in the place of each one in `script`, and return the model. Use inside `preserved`."""
    root = job.module
    layers = dict(root.named_modules(remove_duplicate=False))
    for name in sorted(job.settings.script, key=lambda name: name == _WHOLE):
        if name != _WHOLE and name not in layers:
            raise ExportError(f"`script` names {name!r}, which is no submodule.{suggest(name, layers)}")
        try:
            scripted = torch.jit.script(root if name == _WHOLE else layers[name])
        except Exception as error:
            raise ExportError(
                f"`script` names {name!r}, which TorchScript cannot compile: {str(error).strip()}"
            ) from error
        if name == _WHOLE:
            return scripted
        parent, _, child = name.rpartition(".")
        layers[parent]._modules[child] = scripted
    return root


def _drop_unused_state(traced: Any) -> None:
    """A teacher network would double the file, and a queue of past batches is training data."""
    graph = traced.inlined_graph

    def path(node: Any) -> str:
        parent = node.input().node()
        return f"{path(parent)}.{node.s('name')}" if parent.kind() == "prim::GetAttr" else str(node.s("name"))

    read = {path(node) for node in graph.findAllNodes("prim::GetAttr") if node.output().uses()}
    tensors = traced.state_dict(keep_vars=True) | dict(traced.named_buffers(remove_duplicate=False))
    for name, tensor in tensors.items():
        if name not in read:
            owner, _, attribute = name.rpartition(".")
            setattr(functools.reduce(getattr, owner.split("."), traced), attribute, tensor.new_empty(0))
