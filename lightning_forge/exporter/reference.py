"""Borrowing the model, and finding the device and dtype in which it gives the reference outputs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, precision, state
from lightning_forge.exporter.eager import Eager
from lightning_forge.exporter.examples import ExampleError
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.targets import Target, resolve_targets
from lightning_forge.exporter.weights import load_weights

T = TypeVar("T")


@contextlib.contextmanager
def opened(module: nn.Module, settings: ExportSettings) -> Iterator[tuple[nn.Module, list[Target]]]:
    """Borrow the model with the weights that `settings` names, and give it with the methods to export."""
    if lazy := [name for name, each in module.named_parameters() if nn.parameter.is_lazy(each)]:
        raise ExportError(f"`{lazy[0]}` belongs to a lazy layer that has never run. Call the model once first.")
    with state.borrowed(module) as plain:
        if not (targets := resolve_targets(plain, settings)):
            raise ExportError(
                f"{type(plain).__name__} has no `forward`. Define `forward_for_export`, or name the method or child "
                f"to export with `method=`. Its children are: {', '.join(plain._modules) or 'none'}."
            )
        if settings.weights is not None:
            load_weights(plain, settings.weights, [target.owner for target in targets], settings.file_dtype)
        yield plain, targets


def require_data(targets: list[Target]) -> None:
    """Raise if a weight is on the meta device, or is one rank's share of a larger one."""
    for target in targets:
        for name, tensor in itertools.chain(target.owner.named_parameters(), target.owner.named_buffers()):
            if tensor.is_meta:
                raise ExportError(f"`{name}` has no data. Call `materialize` first, or give `weights=`.")
            if hasattr(tensor, "device_mesh") or hasattr(tensor, "ds_id"):
                raise ExportError(
                    f"`{name}` is sharded. Use the Export callback, which gathers the weights, or export an "
                    "unsharded instance with `weights=`."
                )


def first_that_runs(module: nn.Module, dtype: torch.dtype, homes: list[torch.device], work: Callable[[Eager], T]) -> T:
    """Return `work(eager)` for the most exact form in which the model runs, on the first of `homes` that holds it.

    A model in half precision is widened. Kernels that take only half precision get it back, or get autocast.
    """
    own = precision.main_dtype(module)
    wide = torch.promote_types(torch.promote_types(own, dtype), torch.float32)
    failures: list[Exception] = []
    for device in dict.fromkeys([*(each for each in homes if not devices.torch_problem(each)), devices.CPU]):
        forms = [Eager(module, device, each) for each in dict.fromkeys([wide, own])]
        if device.type == "cuda" and own == torch.float32:
            forms.append(Eager(module, device, own, autocast=True))
        for eager in forms:
            try:
                with eager.ready():
                    return work(eager)
            except (ExampleError, torch.OutOfMemoryError) as error:
                failures.append(error)
            finally:
                devices.release(device)
    raise min(failures, key=devices.is_unusable)


def homes_of(module: nn.Module, wanted: devices.Wanted, run_device: torch.device | None) -> list[torch.device]:
    """Return where to run the reference: on the run's own GPU, where its fused kernels work, before any other."""
    return [
        each
        for each in (devices.Wanted.choose("auto", module, run_device).device, wanted.device)
        if each.type == "cuda"
    ]
