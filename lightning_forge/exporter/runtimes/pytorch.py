"""Running the files that PyTorch itself loads."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from lightning_forge.common.pytree import TreeSpec, tree_leaves, tree_unflatten
from lightning_forge.exporter import _torch, devices, diagnostics
from lightning_forge.exporter.model.interface import Interface, Tensors, copy_to
from lightning_forge.exporter.tracing import jit


@dataclasses.dataclass
class TorchRuntime:
    """A loaded PyTorch file. `call` takes the tensor arguments by position, nested in plain containers."""

    provider: str
    device: torch.device
    call: Callable[..., Any]
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Return the outputs by name, on the CPU."""
        result = self.call(*jit.positional(interface, copy_to(tensors, self.device, dtype)))
        return {name: output.detach().cpu() for name, output in interface.outputs(result).items()}


def read_program(file: str) -> ExportedProgram:
    """Read a `torch.export` archive."""
    with diagnostics.quiet(), open(file, "rb") as reader:
        return torch.export.load(reader)


def load_program(file: str, device: torch.device) -> TorchRuntime:
    """Load a `torch.export` archive onto `device`."""
    _require(device)
    program = read_program(file)
    module = (program if device.type == "cpu" else move_to_device_pass(program, device)).module()
    return TorchRuntime("torch.export", device, functools.partial(_call_as_traced, module, program.call_spec.in_spec))


def load_package(file: str, device: torch.device) -> TorchRuntime:
    """Load an AOTInductor package, which runs only on the type of device that it was compiled for."""
    _require(device)
    model, spec, built_for = _torch.load_package(file, device)
    if built_for != device.type:
        raise devices.DeviceError(f"This AOTInductor package was compiled for {built_for}.")
    return TorchRuntime("AOTInductor", device, functools.partial(_call_as_traced, model, spec))


def load_torchscript(file: str, device: torch.device) -> TorchRuntime:
    """Load a TorchScript archive onto `device`."""
    _require(device)
    return TorchRuntime("TorchScript", device, functools.partial(jit.run, torch.jit.load(file, map_location=device)))


def _call_as_traced(model: Callable[..., Any], spec: TreeSpec, *arguments: Any) -> Any:
    args, kwargs = tree_unflatten(tree_leaves(arguments), spec)
    return model(*args, **kwargs)


def _require(device: torch.device) -> None:
    if problem := devices.torch_problem(device):
        raise devices.DeviceError(problem)
