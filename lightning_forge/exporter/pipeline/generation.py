"""`generate=True`: from a request to the graphs, the check and the configuration file that decoding needs."""

import contextlib
import dataclasses
import json
import os

from lightning_forge.common.compiled import uncompiled
from lightning_forge.common.files import checksum, resolve
from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, notes
from lightning_forge.exporter.calls import evaluate
from lightning_forge.exporter.generation import genai, graphs, prompts
from lightning_forge.exporter.generation.decoding import DecodingCheck
from lightning_forge.exporter.generation.huggingface import GenerativeModel, find_model
from lightning_forge.exporter.inputs.capture.samples import TRAINING
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.model.targets import resolve_method
from lightning_forge.exporter.pipeline import publishing
from lightning_forge.exporter.pipeline.drafts import Draft
from lightning_forge.exporter.pipeline.request import ExportRequest, Subject
from lightning_forge.exporter.tracing.base import TraceRequest
from lightning_forge.exporter.verification.checks import Check
from lightning_forge.exporter.verification.suite import TestSuite


@dataclasses.dataclass(frozen=True)
class GenerationPlan:
    """The test suites of the decoder and of any encoder, in that order, and the check on both files together."""

    model: GenerativeModel
    suites: list[TestSuite]
    check: Check

    def with_config(self, draft: Draft) -> Draft:
        """Write onnxruntime-genai's configuration beside the staged decoder. Other files are returned as they are."""
        interface, stage = draft.suite.interface, draft.stage
        if interface.target.key or draft.report.format != "onnx":
            return draft
        if reason := genai.problem(self.model, interface.tensors):
            return draft.with_notes(notes.Notes({f"There is no {genai.CONFIG_NAME}, because {reason}.": False}))
        name, vocabulary = os.path.basename(stage.path), draft.suite.cases[0].expected["logits"].shape[-1]
        config = os.path.join(os.path.dirname(stage.file), genai.CONFIG_NAME)
        with publishing.writing(stage.path), open(config, "w", encoding="utf-8") as file:
            file.write(
                genai.config_text(
                    self.model, name, interface.tensors, vocabulary, in_place=graphs.IN_PLACE in draft.report.fused
                )
            )
        side = {genai.CONFIG_NAME: checksum(config)}
        report = dataclasses.replace(draft.report, side_files=tuple(side), side_checksums=side)
        with notes.collected() as found:
            _warn_if_displacing(stage.path)
        return dataclasses.replace(draft, report=report).with_notes(found)


def locate_model(request: ExportRequest) -> ExportRequest:
    """With `generate`, return the request with the path of the Hugging Face model as its `method`."""
    if not (settings := request.settings).generate:
        return request
    with uncompiled(request.module) as plain:
        target = None if settings.method is None else resolve_method(plain, settings.method)
        if target is not None and target.function is not None:
            raise ValueError("With `generate=True`, `method` names the submodule that generates. It is no function.")
        path = find_model(plain, target.owner_name if target else "").path
    return dataclasses.replace(request, settings=dataclasses.replace(settings, method=path or "forward"))


def plan_generation(subject: Subject) -> GenerationPlan:
    """Run the model to make its test cases and the tokens that the files must give."""
    request, model = subject.request, find_model(subject.module, subject.targets[0].owner_name)
    real = _real_prompts(request, model)
    chosen, texts = prompts.choose_prompts(model, real), prompts.texts_in(model, real)

    def build(reference: ReferenceModel) -> GenerationPlan:
        found = graphs.build_graphs(reference, model, next(iter(chosen.values())))
        check = DecodingCheck.build(reference, model, chosen, texts)
        _describe(model, check)
        data = prompts.calibration(model, real, texts)
        return GenerationPlan(model, [graphs.build_suite(reference, model, graph, data) for graph in found], check)

    return subject.with_reference(build)


def trace_requests(subject: Subject, reference: ReferenceModel) -> list[TraceRequest]:
    """Return what to trace when the weights of `reference` are fake."""
    request, model = subject.request, find_model(subject.module, subject.targets[0].owner_name)
    found = graphs.build_graphs(
        reference, model, next(iter(prompts.choose_prompts(model, _real_prompts(request, model)).values()))
    )
    return [
        TraceRequest(
            reference.module, graph.interface, graph.axes, graph.inputs({}), request.settings, devices.CPU, True
        )
        for graph in found
    ]


def _real_prompts(request: ExportRequest, model: GenerativeModel) -> list[Tensors]:
    """The user's examples must hold prompts. A run's batches may."""
    extra = evaluate("check_inputs", request.settings.check_inputs)
    given = [("inputs", request.inputs)]
    given += [("check_inputs", example) for example in (extra if isinstance(extra, list) else [extra])]
    real = []
    for argument, example in given:
        if example is not None:
            if (prompt := prompts.read_prompt(model, evaluate(argument, example))) is None:
                raise ExportError(
                    f"With `generate=True`, `{argument}` is a batch of prompts, but it holds no `{model.input_name}` "
                    f"that {model} could take. Give one with its batch axis, or leave `{argument}` out."
                )
            real.append(prompt)
    samples = sorted(request.run.samples, key=lambda sample: sample.step == TRAINING)
    return [*real, *filter(None, (prompts.read_prompt(model, sample.batch) for sample in samples))]


def _describe(model: GenerativeModel, check: DecodingCheck) -> None:
    notes.note(f"Exported {model} for decoding. `logits` is for the last token of each row.")
    if model.has_encoder:
        decoded = next(iter(check.expected.values()))
        start = decoded.sequences[0, : -decoded.logits.shape[1]].tolist()
        notes.advise(f"The model's `generate` started the decoder with {start}, and stops at {model.token_ids('eos')}.")
    if rules := listing([f"`{name}`" for name in model.token_rules]):
        notes.advise(f"The model's `generate` applies {rules} to the logits, which the file leaves to its caller.")
    if model.window is not None:
        notes.note(f"The cache keeps every token, also those that have left the sliding window of {model.window}.")
    if names := [f"`{name}`" for name in model.other_inputs]:
        notes.warn(f"{model} also takes {listing(names)}, but the file takes text alone.")


def _warn_if_displacing(path: str) -> None:
    """A folder has one configuration, which may be that of another decoder."""
    filesystem, inner = resolve(path)
    folder, name = os.path.split(inner)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        other = json.loads(filesystem.cat_file(f"{folder}/{genai.CONFIG_NAME}"))["model"]["decoder"]["filename"]
        if other != name and filesystem.exists(f"{folder}/{other}"):
            notes.warn(
                f"Exporting {name} replaces the {genai.CONFIG_NAME} of {other}, because onnxruntime-genai reads one "
                "for each folder. Give each decoder a folder of its own."
            )
