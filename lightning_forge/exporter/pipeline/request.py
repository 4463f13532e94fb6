"""What is to be exported, and the model and the test suites that follow from it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, notes
from lightning_forge.exporter.calls import Observed, check_example
from lightning_forge.exporter.devices import DeviceRequest
from lightning_forge.exporter.inputs.axes import Group
from lightning_forge.exporter.inputs.capture import Run, observe
from lightning_forge.exporter.inputs.examples import Examples, gather
from lightning_forge.exporter.model.checkpoint import provenance
from lightning_forge.exporter.model.inference import eager_inference, plain_replica, require_data
from lightning_forge.exporter.model.observers import remove_callbacks_observers
from lightning_forge.exporter.model.reference import ReferenceModel, with_best_reference
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.model.targets import Target, note_unexported_layers, resolve_targets, with_named_method
from lightning_forge.exporter.paths import check_paths
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.stored import storable
from lightning_forge.exporter.swaps import Swap, inexact_paths, swapped
from lightning_forge.exporter.verification import as_trained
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
        checks: Further checks, which run on the files of each path before they are published.
        stored: The settings as they were given, in plain data for the report.
    """

    module: nn.Module
    paths: tuple[str, ...]
    settings: ExportSettings = dataclasses.field(default_factory=ExportSettings)
    inputs: Any = None
    run: Run = dataclasses.field(default_factory=Run)
    checks: tuple[Check, ...] = ()
    stored: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def build(
        cls,
        module: object,
        path: object,
        settings: ExportSettings,
        inputs: Any = None,
        run: Run | None = None,
        checks: Sequence[Check] = (),
    ) -> Self:
        """Return the request of the callback, of `export_model` or of the command line."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"`module` must be an nn.Module, not {type(module).__name__}.")
        check_example("inputs", inputs)
        paths, run = check_paths(path, settings), run or Run()
        settings = with_named_method(module, settings)
        stored = storable(vars(settings) | {"inputs": inputs})
        source = run.provenance if settings.weights is None else provenance(settings.weights)
        settings = dataclasses.replace(settings, metadata={**source, **settings.metadata})
        return cls(module, paths, settings, inputs, run, tuple(checks), stored)

    @property
    def device(self) -> DeviceRequest:
        """Where the files are to be verified."""
        return DeviceRequest.choose(self.settings.device, self.module, self.run.device)


@dataclasses.dataclass(frozen=True)
class Subject:
    """The model that a request is about, as replicas in eval mode.

    Attributes:
        request: With any `method` that the run's steps decided.
        finished: The model with the weights to export.
        module: That model in the state in which it is evaluated, which is what the files hold.
        fast_path: Whether the user has the inference fast path of torch's transformer layers switched on.
        observed: Real calls, by submodule ("" for the whole model).
        swaps: Those that `module` has already, because a file cannot be held to what they replace.
    """

    request: ExportRequest
    finished: nn.Module
    module: nn.Module
    fast_path: bool
    observed: Mapping[str, Observed] = dataclasses.field(default_factory=dict)
    swaps: tuple[Swap, ...] = ()

    @property
    def targets(self) -> list[Target]:
        """The methods to export, one for each file."""
        if targets := resolve_targets(self.module, self.request.settings):
            return targets
        raise ExportError(
            f"{type(self.module).__name__} has no `forward`. Define `forward_for_export`, or name the method or child "
            f"to export with `method=`. Its children are: {', '.join(self.module._modules) or 'none'}."
        )

    def with_reference(self, work: Callable[[ReferenceModel], T]) -> T:
        """Return `work(reference)` for the best form in which the model runs."""
        request = self.request
        # The run's own GPU comes first, because fused kernels work there.
        preferred = (DeviceRequest.choose("auto", request.module, request.run.device).device, request.device.device)
        device = next((gpu for gpu in preferred if gpu.type == "cuda" and not devices.torch_problem(gpu)), devices.CPU)
        return with_best_reference(self.module, self.fast_path, request.settings.file_dtype, device, work)

    def observing(self, reference: ReferenceModel) -> "Subject":
        """Return the subject with what the run's steps show, inside `reference.ready()`."""
        request = self.request
        if not request.run.samples or request.settings.generate:  # which takes its prompts from the batches themselves
            return self
        found = observe(reference, request.settings, request.inputs, request.run)
        request = dataclasses.replace(request, settings=found.settings)
        return dataclasses.replace(self, request=request, module=found.module, observed=found.observed)

    def examples(self, reference: ReferenceModel) -> list[Examples]:
        """Return the examples of each target, inside `reference.ready()`."""
        return gather(reference, self.targets, self.request.settings, self.request.inputs, self.observed)

    def suites(self, *, guess_lengths: bool, only: str | None = None, known: KnownAxes = ({}, ())) -> list[TestSuite]:
        """Return the test suite of each target, or `only` that of one. `known` comes from an existing file."""

        def build(reference: ReferenceModel) -> list[TestSuite]:
            suites, (reported, declared), settings = [], known, self.request.settings
            for examples in self.examples(reference):
                if only in (None, examples.interface.target.key):
                    is_reported = list(reported) == examples.interface.names
                    own = dataclasses.replace(settings, dynamic=reported) if is_reported else settings
                    with notes.collected() as found:
                        suite = build_suite(reference, examples, own, declared, guess_lengths=guess_lengths)
                    suites.append(dataclasses.replace(suite, notes=found))
            return suites

        return self.with_reference(build)

    def check_swaps(self, suite: TestSuite) -> None:
        """Compare the model that gave the suite's outputs with the one that trained."""
        if self.swaps:
            trained = dataclasses.replace(self, module=self.finished)
            trained.with_reference(lambda reference: as_trained.check(reference, suite, self.swaps))


@contextlib.contextmanager
def unobserved(request: ExportRequest) -> Iterator[Subject]:
    """Give the request's model. Nothing in the block touches the user's own."""
    run = request.run
    with eager_inference() as fast_path:
        module = plain_replica(request.module, request.settings, run.stand_ins, run.attributes, run.prepare)
        remove_callbacks_observers(module)
        yield Subject(request, module, module, fast_path)


@contextlib.contextmanager
def subject_of(request: ExportRequest) -> Iterator[Subject]:
    """Like `unobserved`, with its targets and their real calls. The model must have data."""
    with unobserved(request) as subject, contextlib.ExitStack() as stack:
        require_data(resolve_targets(subject.module, request.settings))
        if paths := inexact_paths(subject.module, request.settings.swaps):
            module = Replica(subject.module).module
            swaps = stack.enter_context(swapped(module, {}, paths.__contains__))
            subject = dataclasses.replace(subject, module=module, swaps=swaps)
        if request.run.samples and not request.settings.generate:
            subject = subject.with_reference(subject.observing)
        if not request.settings.generate:
            note_unexported_layers(subject.module, subject.targets)
        yield subject
