"""Quantizing verified ONNX files: as many layers as the limits allow, and the most sensitive ones last."""

import contextlib
import dataclasses
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics, notes
from lightning_forge.exporter.model.interface import Tensors, copy_to
from lightning_forge.exporter.pipeline import publishing, reporting
from lightning_forge.exporter.pipeline.drafts import Draft, run_checks
from lightning_forge.exporter.runtimes.child import Remote, remote_module
from lightning_forge.exporter.transforms import quantize
from lightning_forge.exporter.verification import agreement
from lightning_forge.exporter.verification.checks import Check, CheckResult, LoadedFile
from lightning_forge.exporter.verification.latency import median_latency

_HELD_OUT_EVERY = 4
_FEW_ROWS = 32

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _FloatFile:
    """A verified float file that has been moved aside, with what quantizing it needs.

    Attributes:
        calibration: The batches that set the ranges of the activations.
        held_out: The batches on which the result is judged, with the float file's outputs `expected`.
    """

    draft: Draft
    file: str
    layers: list[quantize.Layer]
    calibration: list[quantize.Feed]
    held_out: list[Tensors]
    expected: list[Tensors]
    latency_ms: float


def quantized(drafts: list[Draft], module: nn.Module, checks: Sequence[Check], *, dry_run: bool) -> list[Draft]:
    """Replace the staged files of one path with int8 ones. A `dry_run` shows only that they can be written and run."""
    failures: tuple[str, ...] = ()
    with remote_module(quantize.__name__) as quantizer:
        sources = [_set_aside(quantizer, draft) for draft in drafts]
        for modes, in_float in _candidates(sources):
            with contextlib.ExitStack() as stack, notes.collected() as found:
                try:
                    pairs = zip(sources, modes, strict=True)
                    files = [_quantize(quantizer, source, mode, in_float, stack) for source, mode in pairs]
                except ExportError as error:
                    _log.debug("Quantizing failed.", exc_info=True)
                    failures = failures or (str(error),)
                    continue
                result, written = run_checks(checks, module, files), list(zip(sources, files, strict=True))
                if not result.has_limits:
                    for source, file in written:
                        result |= CheckResult(tuple(agreement.misses(file.report.errors, source.expected[0])))
                if dry_run or not result.failures:
                    return [_finished(source, file, result).with_notes(found, result) for source, file in written]
                failures = result.failures
    cause = " ".join(failures) or "It has no linear, convolutional, embedding or LSTM weights to quantize."
    raise ExportError(
        f"{drafts[0].report.path} was not written, because no int8 form of it passed. {cause} Leave `quantize` out, "
        "or say how much accuracy it may lose with `validate=`."
    )


def _set_aside(quantizer: Remote, draft: Draft) -> _FloatFile:
    stage, suite = draft.stage, draft.suite
    folder = tempfile.mkdtemp(dir=os.path.dirname(stage.file))
    for name in (os.path.basename(stage.file), *draft.report.external_data):
        os.replace(os.path.join(os.path.dirname(stage.file), name), os.path.join(folder, name))
    file = os.path.join(folder, os.path.basename(stage.file))
    batches, needed = suite.real_inputs, quantize.input_names(file)
    held_out = list(batches[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY] or batches)
    rest = [batch for number, batch in enumerate(batches, 1) if number % _HELD_OUT_EVERY]
    feeds = [
        {name: value.numpy() for name, value in zip(batch, copy_to(batch, "cpu", torch.float32), strict=True)}
        for batch in rest
    ]
    calibration: list[quantize.Feed] = [{name: feed[name] for name in needed} for feed in feeds]
    try:
        layers = quantizer.analyse(file, calibration[0])
    except RuntimeError as error:
        raise ExportError(
            f"{stage.path} cannot be quantized: {diagnostics.summary(error)}. Leave `quantize` out."
        ) from error
    if not any(layer.operator == "Conv" for layer in layers):  # nothing will be calibrated
        held_out = list(batches)
    with contextlib.closing((loaded := _load(draft, file)).runtime):
        expected = [loaded.run(batch) for batch in held_out]
        return _FloatFile(draft, file, layers, calibration, held_out, expected, _latency(loaded, held_out))


def _candidates(sources: list[_FloatFile]) -> Iterator[tuple[list[quantize.Mode], list[quantize.Layer]]]:
    """Yield a mode for each file and the layers to keep in float, whose number doubles each time."""
    choices = [quantize.suitable_modes(source.layers) for source in sources]
    count = 0
    while True:
        tried = False
        for rank in range(max(map(len, choices))):
            modes = [suitable[min(rank, len(suitable) - 1)] for suitable in choices]
            pairs = zip(sources, modes, strict=True)
            layers = [layer for source, mode in pairs for layer in source.layers if layer.is_quantized_by(mode)]
            if count < len(layers):
                tried = True
                yield modes, sorted(layers, key=lambda layer: -layer.noise)[:count]
        if not tried:
            return
        total = sum(len(source.layers) for source in sources)
        count = max(count + 1, min(2 * count, (count + total) // 2))  # and near the end, what is left halves


def _quantize(
    quantizer: Remote,
    source: _FloatFile,
    mode: quantize.Mode,
    in_float: list[quantize.Layer],
    stack: contextlib.ExitStack,
) -> LoadedFile:
    """Write and load one int8 file, and run it at every size at which the float file ran."""
    draft, kept = source.draft, [layer for layer in in_float if layer in source.layers]
    try:
        with publishing.writing(draft.stage.path):
            sha256, data = quantizer.quantize(source.file, draft.stage.file, mode, kept, source.calibration)
        file = _load(draft, draft.stage.file)
        stack.callback(file.runtime.close)
        for case in draft.verdict.passed:
            file.run(case.tensors)
    except Exception as error:
        raise ExportError(f"With {mode} quantization: {diagnostics.summary(error)}.") from error
    report = dataclasses.replace(
        draft.report,
        quantization=f"int8, {mode}",
        float_layers=tuple(dict.fromkeys(_layer_name(layer, draft.suite.reference.module) for layer in kept)),
        errors=agreement.disagreement(source.expected, [file.run(batch) for batch in source.held_out]),
        tolerance=agreement.FLOAT_LIMIT,
        device=str(file.runtime.device),
        provider=file.runtime.provider,
        sha256=sha256,
        external_data=data,
        size_bytes=reporting.size_of(draft.stage.file, data),
    )
    return dataclasses.replace(file, report=report)


def _finished(source: _FloatFile, file: LoadedFile, result: CheckResult) -> Draft:
    draft, latency = source.draft, _latency(file, source.held_out)
    before, said = draft.report, dict[str, bool]()
    judge = "the default limit was not applied" if result.has_limits else "they meet the default limit"
    note = (
        f"The float file matched the model to {max(before.errors.values()):.1e} on {before.device}. The int8 file is "
        f"{file.report.size_bytes / before.size_bytes:.2f}x its size, and takes {latency / source.latency_ms:.2f}x "
        f"its time on this CPU. Its errors are those against the float file on real batches, and {judge}."
    )
    if latency >= source.latency_ms:
        said[f"{before.path} is not faster in int8 than in float on this CPU. It may only be smaller."] = True
    rows = sum(len(value) if value.ndim else 1 for feed in source.calibration for value in list(feed.values())[:1])
    if file.report.quantization.endswith("static") and rows < _FEW_ROWS:
        said[f"The int8 ranges come from only {rows} rows of data. Give more real ones in `check_inputs`."] = True
    if file.report.float_layers:
        note += f" Kept in float to meet the limits: {listing(file.report.float_layers, 8)}."
    repeated = draft.suite.repeated.tensors
    report = dataclasses.replace(file.report, latency_ms=_latency(file, [repeated]))
    return dataclasses.replace(draft, report=report).with_notes(notes.Notes(said | {note: False}))


def _load(draft: Draft, file: str) -> LoadedFile:
    """Load a file on the CPU, which is where ONNX Runtime has its int8 kernels."""
    runtime = reporting.load_runtime(draft.report.path, file, devices.CPU, torch.float32)
    return LoadedFile(draft.suite.interface, runtime, torch.float32, draft.report)


def _latency(file: LoadedFile, batches: Sequence[Tensors]) -> float:
    return median_latency(lambda: file.run(batches[0]), lambda: file.runtime.seconds)[1]


def _layer_name(layer: quantize.Layer, module: nn.Module) -> str:
    """The path of the layer in the model. The exporter may have transposed its weight, and renamed it."""
    for name, weight in module.named_parameters():
        is_same = weight.numel() == layer.size and math.isclose(
            weight.double().square().sum(), layer.energy, rel_tol=1e-9
        )
        if is_same or layer.weight.endswith(f".{name}"):
            return name.removesuffix(".weight")
    return layer.weight.removeprefix("model.").removesuffix(".weight")
