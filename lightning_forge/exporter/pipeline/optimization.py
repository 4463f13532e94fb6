"""`optimize=True`: replacing verified ONNX files by ones with fused operators that pass the same tests."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

import torch
from torch import nn

from lightning_forge.common.files import name_of
from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics, notes
from lightning_forge.exporter.generation import graphs
from lightning_forge.exporter.pipeline import publishing
from lightning_forge.exporter.pipeline.drafts import Draft, checked
from lightning_forge.exporter.pipeline.reporting import load_runtime
from lightning_forge.exporter.runtimes.child import remote_module
from lightning_forge.exporter.transforms import fusion
from lightning_forge.exporter.verification.checks import Check
from lightning_forge.exporter.verification.run import verify

_log = logging.getLogger(__name__)


def optimized(drafts: list[Draft], module: nn.Module, checks: Sequence[Check]) -> list[Draft]:
    """Return the files of one path in the first style that passes, or else as they are, with a warning."""
    is_decoder = drafts[0].traced.request.settings.generate and len(drafts) == 1
    styles: list[fusion.Style] = ["packed", "masked", "plain", "unfused"] if is_decoder else ["plain", "unfused"]
    problem = ""
    for style in styles:
        try:
            fused = list(filter(None, (_fused(draft, style) for draft in drafts)))
            if fused and checked(fused, module, checks):
                said = {f"Attention was not fused. {problem}": True} if style == "unfused" else {}
                if style == "plain" and is_decoder:
                    said[f"The cache is not written in place. {problem or 'Its layers are of another kind.'}"] = False
                return [
                    new.replacing(old).with_notes(notes.Notes(said)) for new, old in zip(fused, drafts, strict=True)
                ]
        except (ExportError, RuntimeError) as error:
            _log.debug("Fusing in the style %r failed.", style, exc_info=True)
            problem = f"That failed: {diagnostics.without_folders(diagnostics.summary(error))}."
    return [draft.with_notes(notes.Notes({f"No operator was fused. {problem}": True})) for draft in drafts]


def _fused(source: Draft, style: fusion.Style) -> Draft | None:
    draft, settings = source.aside(), source.traced.request.settings
    with remote_module(fusion.__name__) as fuser, publishing.writing(draft.stage.path):
        if (result := fuser.fuse(source.stage.file, draft.stage.file, style)) is None:
            return None
    sha256, data, counts, unfused = result
    suite, limits = draft.suite, draft.report.limits
    if graphs.IN_PLACE in counts:
        suite, limits = graphs.in_place_suite(suite), (*limits, graphs.IN_PLACE_LIMIT)
    runtime = load_runtime(draft.stage.path, draft.stage.file, torch.device(draft.report.device), settings.file_dtype)
    with contextlib.closing(runtime), notes.collected():
        verdict = verify(runtime, suite, settings.file_dtype, settings.tolerance, draft.enforced)
    if lost := [case for case in draft.verdict.passed if case in verdict.raised]:
        raise ExportError(f"The file raised on {lost[0].label}")
    if verdict.failures:
        raise ExportError(verdict.failures[0].text)
    facts = {"errors": verdict.errors, "checks": tuple(verdict.checks), "latency_ms": verdict.latency_ms}
    draft = dataclasses.replace(draft, suite=suite, verdict=verdict)
    left = f"{unfused} attention layers of {name_of(draft.stage.path)} were not fused, as their kind is not recognized."
    said = notes.Notes({left: True} if unfused and style != "unfused" else {})
    return draft.written(sha256, data, fused=counts, limits=limits, **facts).with_notes(said)
