"""Tracing a model with fake tensors in the place of its weights, which needs neither their data nor their memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.exporter import axes, devices, diagnosis, formats, internals, reference, state
from lightning_forge.exporter.calls import Observed
from lightning_forge.exporter.eager import Eager
from lightning_forge.exporter.examples import ExampleError, Examples, gather
from lightning_forge.exporter.formats import Job
from lightning_forge.exporter.interface import Tensors
from lightning_forge.exporter.invent import resized
from lightning_forge.exporter.paths import format_of
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.swaps import portable_layers


def trace_without_weights(
    module: nn.Module, paths: Sequence[str], settings: ExportSettings, inputs: Any, observed: Mapping[str, Observed]
) -> list[str]:
    """Raise `ExportError` if the model cannot be traced or translated, and return what could not be tried."""
    skipped: list[str] = []
    with reference.opened(module, settings) as (plain, targets):
        mode = internals.fake_mode()

        def faked(tensor: Tensor, owner: nn.Module) -> Tensor:
            if not isinstance(tensor, nn.Parameter) and not tensor.is_meta:
                return tensor.cpu()
            with mode:
                return torch.empty(tensor.shape, dtype=tensor.dtype)

        state.replace_tensors(plain, faked)
        eager = Eager(plain, devices.CPU, torch.float32, fake=mode)
        with portable_layers(plain, settings.swaps), eager.ready():
            try:
                gathered = gather(eager, targets, settings, inputs, observed)
            except ExampleError as error:
                if not any(map(internals.is_data_dependent, diagnosis.causes(error))):
                    raise
                return [f"Nothing was traced, as the submodules' inputs depend on the weights. {error}"]
            jobs = [_job(eager, examples, settings) for examples in gathered]
        for name in dict.fromkeys(map(format_of, paths)):
            for job in jobs:
                skipped += formats.load(name).rehearse(dataclasses.replace(job))
    return list(dict.fromkeys(skipped))


def _job(eager: Eager, examples: Examples, settings: ExportSettings) -> Job:
    interface = examples.interface
    calls = [interface.tensors, *examples.checks, *map(examples.tensors_of, examples.real)]

    def runs(tensors: Tensors) -> bool:
        return eager.attempt(interface, tensors) is not None

    if isinstance(settings.dynamic, str):
        batch = axes.find_batch(calls, 0, lambda group, size: any(map(runs, resized(calls[0], {group: size}))))
        free = axes.automatic(calls, examples.varied, batch)
    else:
        free = axes.explicit(interface, calls, settings.dynamic)
    small = {name: 2 for name, size in free.sizes(calls[0]).items() if size < 2}
    return Job(eager.module, interface, free, next(axes.resized(free, calls[0], small)), settings, devices.CPU)
