"""Running the files that PyTorch itself loads."""

import dataclasses
import functools
import importlib
import json
import sys
import time
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from lightning_forge.common._torch import TreeSpec, tree_leaves, tree_map_only, tree_unflatten
from lightning_forge.exporter import _torch, devices, diagnostics
from lightning_forge.exporter.model.interface import Interface, Tensors, copy_to
from lightning_forge.exporter.runtimes.child import Remote


@dataclasses.dataclass
class TorchRuntime:
    """A loaded PyTorch file. `model` is a `_Model`, here or in a child process."""

    provider: str
    device: torch.device
    model: Any
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Return the outputs by name, on the CPU."""
        result, self.seconds = self.model.timed(interface.positional(copy_to(tensors, "cpu", dtype)))
        return interface.outputs(result)

    def close(self) -> None:
        """End the child process, or else drop the model."""
        if isinstance(self.model, Remote):
            self.model.close()
        self.model = None


@dataclasses.dataclass(frozen=True)
class _Model:
    """`call` takes the tensor arguments by position, nested in plain containers."""

    call: Callable[..., Any]
    device: torch.device

    @torch.no_grad()
    def timed(self, arguments: tuple[Any, ...]) -> tuple[Any, float]:
        """Return the result on the CPU for arguments on the CPU, and the seconds that this took."""
        start = time.perf_counter()
        result = self.call(*tree_map_only(torch.Tensor, lambda x: x.to(self.device), arguments))
        return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), result), time.perf_counter() - start


def read_program(file: str) -> ExportedProgram:
    """Read a `torch.export` archive."""
    with diagnostics.quiet(), open(file, "rb") as reader:
        return torch.export.load(reader)


def load_program(file: str, device: torch.device, *, in_child: bool = True) -> TorchRuntime:
    """Load a `torch.export` archive onto `device`. It holds torch's own operators, and so stays in this process."""
    _require(device)
    program = read_program(file)
    module = (program if device.type == "cpu" else move_to_device_pass(program, device)).module()
    call = functools.partial(_call_as_traced, module, program.call_spec.in_spec)
    return TorchRuntime("torch.export", device, _Model(call, device))


def load_package(file: str, device: torch.device, *, in_child: bool = True) -> TorchRuntime:
    """Load an AOTInductor package, which runs only on the type of device that it was compiled for."""
    _require(device)
    if (built_for := _built_for(file)) != device.type:
        raise devices.DeviceError(f"This AOTInductor package was compiled for {built_for}.")
    arguments = (file, device, torch.get_num_threads(), "torchvision" in sys.modules)
    return TorchRuntime("AOTInductor", device, Remote(_package, *arguments) if in_child else _package(*arguments))


def load_torchscript(file: str, device: torch.device, *, in_child: bool = True) -> TorchRuntime:
    """Load a TorchScript archive onto `device`, in this process."""
    _require(device)
    call = functools.partial(run_torchscript, torch.jit.load(file, map_location=device))
    return TorchRuntime("TorchScript", device, _Model(call, device))


def run_torchscript(module: Any, *arguments: Any) -> Any:
    """Call a traced model without TorchScript's optimizer, which would profile and recompile for each shape."""
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return module(*arguments)


def _built_for(file: str) -> str:
    with zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("wrapper_metadata.json"))
        return str(json.loads(archive.read(name))["AOTI_DEVICE_KEY"])


def _package(file: str, device: torch.device, threads: int, with_torchvision: bool) -> _Model:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    if with_torchvision:  # for its operators
        importlib.import_module("torchvision")
    return _Model(functools.partial(_call_as_traced, *_torch.load_package(file, device)), device)


def _call_as_traced(model: Callable[..., Any], spec: TreeSpec, *arguments: Any) -> Any:
    args, kwargs = tree_unflatten(tree_leaves(arguments), spec)
    return model(*args, **kwargs)


def _require(device: torch.device) -> None:
    if problem := devices.torch_problem(device):
        raise devices.DeviceError(problem)
