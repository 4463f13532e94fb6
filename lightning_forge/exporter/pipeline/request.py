"""What is to be exported, and the test suites that follow from it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_forge.exporter.calls import Observed
from lightning_forge.exporter.devices import DeviceRequest
from lightning_forge.exporter.inputs.axes import Group
from lightning_forge.exporter.inputs.examples import gather
from lightning_forge.exporter.model.borrowing import BorrowedModel
from lightning_forge.exporter.model.reference import ReferenceModel, with_best_reference
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.verification.checks import Check
from lightning_forge.exporter.verification.suite import TestSuite, build_suite

T = TypeVar("T")

# The dynamic axes in a file's report, by input, and those that the file itself declares.
KnownAxes = tuple[Mapping[str, Mapping[int, str]], Group]


@dataclasses.dataclass(frozen=True)
class ExportRequest:
    """One export, verification or preflight.

    Attributes:
        paths: The files. With `submodules`, each stands for one file for each submodule.
        inputs: The user's example call, if there is one.
        observed: Real calls from a run, by submodule ("" for the whole model).
        run_device: Where the run computed. The default is where the model is.
        checks: Further checks, which run on the files of each path before they are published.
    """

    module: nn.Module
    paths: tuple[str, ...]
    settings: ExportSettings = dataclasses.field(default_factory=ExportSettings)
    inputs: Any = None
    observed: Mapping[str, Observed] = dataclasses.field(default_factory=dict)
    run_device: torch.device | None = None
    checks: tuple[Check, ...] = ()

    @property
    def device(self) -> DeviceRequest:
        """Where the files are to be verified."""
        return DeviceRequest.choose(self.settings.device, self.module, self.run_device)


def build_suites(
    request: ExportRequest,
    model: BorrowedModel,
    *,
    guess_lengths: bool,
    only: str | None = None,
    known: KnownAxes = ({}, ()),
) -> list[TestSuite]:
    """Return the test suite of each target, or `only` that of one. `known` comes from an existing file."""

    def build(reference: ReferenceModel) -> list[TestSuite]:
        suites, (reported, declared) = [], known
        for examples in gather(reference, model.targets, request.settings, request.inputs, request.observed):
            if only in (None, examples.interface.target.key):
                settings = request.settings
                if list(reported) == examples.interface.names:
                    settings = dataclasses.replace(settings, dynamic=reported)
                examples = dataclasses.replace(
                    examples,
                    varied={*examples.varied, *declared},
                    notes=(*model.notes, *examples.notes),
                    warnings=(*model.warnings, *examples.warnings),
                )
                suites.append(build_suite(reference, examples, settings, guess_lengths=guess_lengths))
        return suites

    return with_reference(request, model, build)


def with_reference(request: ExportRequest, model: BorrowedModel, work: Callable[[ReferenceModel], T]) -> T:
    """Return `work(reference)` for the best form in which the model runs."""
    # The run's own GPU comes first, because fused kernels work there.
    preferred = (DeviceRequest.choose("auto", model.module, request.run_device).device, request.device.device)
    gpus = [device for device in preferred if device.type == "cuda"]
    return with_best_reference(model, request.settings.file_dtype, gpus, work)
