"""`quantize=`: finding the forms of verified ONNX files that hold the limits, and choosing the fastest."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from lightning_forge.common.files import name_of
from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics, notes
from lightning_forge.exporter.pipeline.candidates import Candidate, FloatFile, loaded
from lightning_forge.exporter.pipeline.drafts import Draft, checked, run_checks
from lightning_forge.exporter.report import FormReport
from lightning_forge.exporter.transforms.layers import Layer
from lightning_forge.exporter.transforms.quantizer import BLOCKS, DYNAMIC, INT4, STATIC, Form
from lightning_forge.exporter.verification.checks import Check, CheckResult
from lightning_forge.exporter.verification.latency import in_turns, median_latency

_CLEARLY_FASTER = 0.97  # a later form must be, so that noise does not decide
_MOSTLY_FLOAT = 0.5
_GIVE_DATA = "Give real batches in `check_inputs`, or export a method that the steps call."

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Trial:
    """The files of one path in one form, and what the checks found. `wider` layers were kept in more bits."""

    name: str
    drafts: list[Draft]
    result: CheckResult
    said: notes.Notes = dataclasses.field(default_factory=notes.Notes)
    wider: Sequence[Layer] = ()

    def row(self, index: int, cpu_ms: float | None) -> FormReport:
        report, metrics = self.drafts[index].report, {name: pair[1] for name, pair in self.result.metrics.items()}
        return FormReport(
            self.name, len(self.wider), report.size_bytes, cpu_ms, report.errors, metrics, self.result.failures
        )


def quantized(drafts: list[Draft], module: nn.Module, checks: Sequence[Check], *, dry_run: bool) -> list[Draft]:
    """Replace the staged files of one path. A `dry_run` shows only that one form can be written and run."""
    settings, path = drafts[0].traced.request.settings, drafts[0].report.path
    is_auto, trials, errors = settings.quantize == "auto", list[_Trial](), list[str]()
    drafts = checked(drafts, module, checks) if is_auto else drafts
    with contextlib.ExitStack() as stack:
        sources = [FloatFile(draft, stack) for draft in drafts]
        forms = _forms(sources, settings.quantize, is_decoder=settings.generate, dry_run=dry_run)
        for form in forms:
            try:
                trials.append(trial := _search(sources, form, module, checks, dry_run=dry_run))
            except ExportError:
                raise
            except RuntimeError as error:  # in a child process
                _log.debug("Quantizing failed.", exc_info=True)
                errors.append(f"As {form}: {diagnostics.without_folders(diagnostics.summary(error))}.")
                continue
            if dry_run:
                return drafts
            if not is_auto and not trial.result.failures and (form == INT4 or not trial.wider):
                break
    in_float = _Trial("float", drafts, CheckResult(metrics=drafts[0].report.metrics))
    if not (passed := [trial for trial in trials if not trial.result.failures]) and not is_auto:
        cause = " ".join(trials[-1].result.failures if trials else errors[:1])
        raise ExportError(
            f"{path} was not written, because no {settings.quantize} form of it passed. "
            f"{cause or 'It has no linear, convolutional, embedding or recurrent weights to quantize.'} Use "
            '`quantize="auto"`, or say how much accuracy it may lose with `validate=`.'
        )
    times = dict(zip((trial.name for trial in (in_float, *passed)), _cpu_ms(sources, [in_float, *passed]), strict=True))
    best, *others = [in_float, *passed] if is_auto else passed
    for trial in others:
        best = trial if times[trial.name] < _CLEARLY_FASTER * times[best.name] else best
    said = dict.fromkeys(errors, False) | _remarks(sources, best, times[best.name] / max(times["float"], 1e-9))
    return [
        _finished(
            source, best, index, [trial.row(index, times.get(trial.name)) for trial in (in_float, *trials)]
        ).with_notes(best.said | notes.Notes(said), best.result)
        for index, source in enumerate(sources)
    ]


def _forms(sources: list[FloatFile], wanted: str | None, *, is_decoder: bool, dry_run: bool) -> list[Form]:
    """The forms that the layers and the real data allow, the likeliest to be fastest first."""
    layers = [layer for source in sources for layer in source.layers]
    has_data = (any if is_decoder else all)(source.has_data for source in sources)
    if not layers or not (has_data or wanted == "int8" or dry_run):
        if layers and wanted == "int4":
            raise ExportError(f"{sources[0].draft.report.path} was not written: int4 needs real data. {_GIVE_DATA}")
        return []
    if wanted == "int4":
        return [*[INT4] * any(layer.kind == "linear" for layer in layers), BLOCKS]
    in_convolutions = sum(layer.size for layer in layers if layer.kind == "convolution" and not layer.is_last)
    forms: list[Form] = [DYNAMIC] * (has_data and any(layer.kind in ("linear", "stack") for layer in layers))
    if is_decoder and wanted == "int8":
        forms = []
    elif in_convolutions and all(source.can_calibrate for source in sources):
        forms.insert(0 if 10 * in_convolutions > sum(layer.size for layer in layers) else len(forms), STATIC)
    return [*forms, BLOCKS, *[INT4] * (wanted == "auto" and any(layer.kind == "linear" for layer in layers))]


def _search(
    sources: list[FloatFile], form: Form, module: nn.Module, checks: Sequence[Check], *, dry_run: bool
) -> _Trial:
    """Keep more and more of the most sensitive layers wider. Returns the first trial that passes, or the last."""
    for wider in _wider_layers(sources, form):
        with contextlib.ExitStack() as stack, notes.collected() as said:
            candidates = [Candidate(source, form, wider, stack) for source in sources]
            result = run_checks(checks, module, [candidate.file for candidate in candidates])
            failures = [text for candidate in candidates for text in candidate.failures(result.decided)]
        drafts = [candidate.draft for candidate in candidates]
        trial = _Trial(form, drafts, result | CheckResult(tuple(failures)), said, wider)
        if dry_run or not trial.result.failures:
            break
        for draft in drafts:
            shutil.rmtree(os.path.dirname(draft.stage.file))
    return trial


def _wider_layers(sources: list[FloatFile], form: Form) -> Iterator[list[Layer]]:
    yield []
    noise = {layer: value for source in sources for layer, value in source.noise(form).items()}
    ranked = sorted(noise, key=lambda layer: -noise[layer])
    count = max(1, len(ranked) // 16)
    while count < len(ranked):
        yield ranked[:count]
        count = max(count + 1, min(2 * count, (count + len(ranked) + 1) // 2))  # and near the end, what is left halves
        count += (len(ranked) - count < len(ranked) // 16) * len(ranked)


def _cpu_ms(sources: list[FloatFile], trials: list[_Trial]) -> list[float]:
    """Time the files of each trial on the calls that matter most."""

    def seconds(files: list[Any]) -> float:
        return float(sum(file.cpu_seconds(source.timed) for file, source in zip(files, sources, strict=True)))

    with contextlib.ExitStack() as stack:
        sides = [[loaded(draft, stack).runtime for draft in trial.drafts] for trial in trials]
        return in_turns([functools.partial(seconds, files) for files in sides])


def _remarks(sources: list[FloatFile], best: _Trial, time_ratio: float) -> dict[str, bool]:
    """What the report says about the choice, and whether each is a warning."""
    first, said = sources[0].draft, dict[str, bool]()
    settings, is_float = first.traced.request.settings, best.name == "float"
    path = " with ".join(name_of(source.draft.report.path) for source in sources)
    is_judged = settings.generate and len(sources) > 1 and not is_float  # by decoding, whose note says from what
    if not is_judged and not any(source.has_data for source in sources) and any(source.layers for source in sources):
        outcome = "stays in float" if is_float else f"is {best.name}, and its accuracy on real data is not known"
        said[f"With too little real data, {path} {outcome}. {_GIVE_DATA}"] = is_float or not settings.generate
    elif time_ratio > 1:
        said[f"{path} is not faster in {best.name[:4]} than in float on this CPU."] = True
    if settings.quantize == "int4" and best.name != INT4:
        said[f"{path} is in 8 bits, as no form with 4-bit linear layers holds the limits."] = True
    if best.name != "float":
        error = max(first.report.errors.values())
        if (ratio := best.drafts[0].report.size_bytes / first.report.size_bytes) > _MOSTLY_FLOAT and not best.wider:
            said[f"{path} is {ratio:.0%} of its size in float, as much of it is not the weights of layers."] = False
        said[f"The float file matched the model to {error:.1e} on {first.report.device}."] = False
    if best.wider:
        names = [name for source in sources for name in source.names(best.wider)]
        said[f"Kept in {'8 bits' if best.name == INT4 else 'float'} to meet the limits: {listing(names, 8)}."] = False
    return said


def _finished(source: FloatFile, best: _Trial, index: int, rows: list[FormReport]) -> Draft:
    draft, report = best.drafts[index], best.drafts[index].report
    if draft is not source.draft:
        with contextlib.ExitStack() as stack:
            file = loaded(draft, stack, spins=True)
            run = functools.partial(file.run, draft.suite.repeated.tensors)
            report = dataclasses.replace(report, latency_ms=median_latency(run, lambda: file.runtime.seconds)[1])
        draft = draft.replacing(source.draft)
    return dataclasses.replace(draft, report=dataclasses.replace(report, forms=tuple(rows)))
