"""A verified float file with its real data, and one quantized form of it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import torch

from lightning_forge.exporter import devices
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.pipeline import publishing
from lightning_forge.exporter.pipeline.drafts import Draft
from lightning_forge.exporter.runtimes import onnx_runtime
from lightning_forge.exporter.runtimes.child import Remote
from lightning_forge.exporter.transforms.layers import Layer
from lightning_forge.exporter.transforms.quantizer import INT4, STATIC, Form, Quantizer
from lightning_forge.exporter.verification import agreement
from lightning_forge.exporter.verification.checks import LoadedFile
from lightning_forge.exporter.verification.independence import Independence

ROWS_TO_CALIBRATE = 32  # half of which are held out


def loaded(draft: Draft, stack: contextlib.ExitStack, *, spins: bool = False) -> LoadedFile:
    """Load a file on the CPU, which is where ONNX Runtime has its integer kernels."""
    runtime = stack.enter_context(contextlib.closing(onnx_runtime.load(draft.stage.file, devices.CPU, spins=spins)))
    return LoadedFile(draft.suite.interface, runtime, torch.float32, draft.report)


class FloatFile:
    """What quantizing needs to know of a file. Its quantizer lives until `stack` is closed.

    Attributes:
        has_data: Whether there are enough real rows to judge a form on.
        can_calibrate: Whether there are enough to measure ranges on some, and to judge on the others.
        judged: The batches that forms are judged on, each with the float outputs. Without real data, the test cases.
        held_out: Those of them that the quantizer has not seen.
        timed: A call of the size that matters most.
    """

    def __init__(self, draft: Draft, stack: contextlib.ExitStack) -> None:
        self.draft, suite, is_decoder = draft, draft.suite, draft.traced.request.settings.generate
        real = _distinct(suite.real_inputs)
        rows = sum(_rows(suite.axes, batch) for batch in real)
        self.has_data = bool(real) if is_decoder else rows >= agreement.FEWEST_VALUES
        self.can_calibrate = rows >= ROWS_TO_CALIBRATE and (len(real) > 1 or suite.axes.batch is not None)
        cases = [case.tensors for case in draft.verdict.passed]
        self.timed = cases[-1] if is_decoder else (real or cases)[0]
        with contextlib.ExitStack() as session:
            file = loaded(draft, session)
            if is_decoder:  # whose own check judges it
                calibration, held_out = real, list[Tensors]()
            elif self.has_data:
                calibration, held_out = _split(file, suite.axes, real)
            else:
                calibration, held_out = [], real or cases[:1]
            self.held_out = [(batch, file.run(batch)) for batch in held_out]
            self.judged = self.held_out + [(batch, file.run(batch)) for batch in calibration if not is_decoder]
            self.can_calibrate &= bool(calibration)
            self.independence = Independence.of(file, suite.axes, cases[1 % len(cases)] if is_decoder else self.timed)
            feeds = [file.runtime.arrays(batch) for batch in calibration or cases[:1]]  # type: ignore[attr-defined]
        self.quantizer = stack.enter_context(Remote(Quantizer, draft.stage.file, feeds, bool(calibration)))
        self.layers: list[Layer] = self.quantizer.all_layers()

    def noise(self, form: Form) -> dict[Layer, float]:
        """Return how sensitive each layer is that `form` may keep wider."""
        return dict(self.quantizer.noise(form))

    def names(self, layers: Collection[Layer]) -> tuple[str, ...]:
        """Return the paths in the model of this file's layers. The exporter may have transposed and renamed weights."""

        def name_of(layer: Layer) -> str:
            for name, (size, energy) in self._parameters.items():
                if (size == layer.size and math.isclose(energy, layer.energy, rel_tol=1e-9)) or layer.weight.endswith(
                    f".{name}"
                ):
                    return name
            return layer.weight.removeprefix("model.")

        return tuple(dict.fromkeys(name_of(x).removesuffix(".weight") for x in layers if x in self.layers))

    @functools.cached_property
    def _parameters(self) -> dict[str, tuple[int, float]]:
        weights = self.draft.suite.reference.module.named_parameters()
        return {name: (weight.numel(), weight.detach().double().square().sum().item()) for name, weight in weights}


class Candidate:
    """One form of a file, loaded until `stack` is closed, which has run at every size that the float file took."""

    def __init__(self, source: FloatFile, form: Form, wider: Sequence[Layer], stack: contextlib.ExitStack) -> None:
        self._source, draft = source, source.draft.aside()
        with publishing.writing(draft.stage.path):
            checksums = source.quantizer.write(draft.stage.file, form, wider)
        file = loaded(draft, stack)
        for case in draft.verdict.passed:
            file.run(case.tensors)
        pairs = source.held_out if form in (STATIC, INT4) else source.judged
        pairs = pairs or [(case.tensors, case.expected) for case in draft.verdict.passed[:1]]
        results = [file.run(batch) for batch, _ in pairs]
        self._agreement = agreement.agreement([outputs for _, outputs in pairs], results, draft.report.outputs)
        self.draft = draft.written(
            *checksums,
            quantization=form,
            float_layers=() if form == INT4 else source.names(wider),
            errors={name: each.error or each.changed for name, each in self._agreement.items()},
            tolerance=agreement.ERROR_LIMIT,
            device=str(file.runtime.device),
            provider=file.runtime.provider,
        )
        self.file = dataclasses.replace(file, report=self.draft.report)

    def failures(self, decided: Collection[tuple[str, str]]) -> list[str]:
        """Describe what misses the default limits, but for the outputs that another check has `decided` on."""
        is_decoder = self.draft.traced.request.settings.generate  # whose own check judges it
        exempt = [name for key, name in self.file.outputs if is_decoder or (key, name) in decided]
        return agreement.misses(self._agreement, exempt=exempt) or self._source.independence.failures(self.file)


def _rows(axes: DynamicAxes, batch: Tensors) -> int:
    return axes.sizes(batch)[axes.batch] if axes.batch else len(torch.atleast_1d(next(iter(batch.values()))))


def _distinct(batches: Sequence[Tensors]) -> list[Tensors]:
    """A later epoch may bring the same batch again."""
    found: list[Tensors] = []
    for batch in batches:
        found += [batch] * (not any(all(map(torch.equal, batch.values(), other.values())) for other in found))
    return found


def _split(file: LoadedFile, axes: DynamicAxes, batches: list[Tensors]) -> tuple[list[Tensors], list[Tensors]]:
    """Return batches to calibrate on, and others. Only a single batch is cut, since its rows may belong together."""
    if len(batches) == 1 and axes.batch is not None:
        (batch,), group = batches, axes.groups[axes.batch]
        parts = torch.arange(_rows(axes, batch))
        halves = [batch | {name: batch[name].index_select(axis, parts[n::2]) for name, axis in group} for n in (0, 1)]
        with contextlib.suppress(RuntimeError):
            batches = [half for half in halves if file.run(half)]
    return batches[1::2], batches[::2]
