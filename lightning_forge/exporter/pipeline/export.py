"""An export, from the request to the published files."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Sequence

from lightning_forge.common.files import is_model_folder
from lightning_forge.errors import ExportError
from lightning_forge.exporter import notes
from lightning_forge.exporter.formats.registry import format_of, import_format
from lightning_forge.exporter.generation import genai
from lightning_forge.exporter.paths import output_paths, path_for
from lightning_forge.exporter.pipeline import folders, generation, publishing
from lightning_forge.exporter.pipeline.attempts import Traces, export_file
from lightning_forge.exporter.pipeline.drafts import Draft, checked
from lightning_forge.exporter.pipeline.request import ExportRequest, subject_of
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.settings import ExportSettings


def run_export(request: ExportRequest) -> list[ExportReport]:
    """Write and verify a file for each path and submodule. If any fails, raise `ExportError` and publish none."""
    for path in output_paths(request.paths, request.settings):
        publishing.check_writable_path(path)
    check_nothing_is_lost(request.paths, request.settings)
    folders.check_folders(request)
    return [draft.report for draft in run_pipeline(request, publish=True)]


def check_nothing_is_lost(paths: Sequence[str], settings: ExportSettings) -> None:
    """Raise `ExportError` if the export would replace a file that no export wrote, or one that has been edited."""
    for path in output_paths(paths, settings):
        side_files = [genai.CONFIG_NAME] if settings.generate and format_of(path) == "onnx" else []
        publishing.check_replaceable(path, dict.fromkeys(side_files))


def run_pipeline(request: ExportRequest, *, publish: bool) -> list[Draft]:
    """Take a request through every stage. Without `publish`, a mismatch that training may cure does not raise."""
    request = generation.locate_model(request)
    formats = {path: import_format(format_of(path, request.settings.format)) for path in request.paths}
    drafts: list[Draft] = []
    with contextlib.ExitStack() as stack:
        stages = {x: stack.enter_context(publishing.staged(x)) for x in output_paths(request.paths, request.settings)}
        of_all_files = stack.enter_context(notes.collected())
        notes.add(request.run.notes)

        # The graphs to export, and the test cases of each.
        subject = stack.enter_context(subject_of(request))
        settings = subject.request.settings
        plan = generation.plan_generation(subject) if settings.generate else None
        suites = plan.suites if plan else subject.suites(guess_lengths=True)
        for suite in suites:
            subject.check_swaps(suite)
        own_checks = [plan.check] if plan else []
        checks = (*own_checks, *request.checks)
        fixed_lengths = functools.cache(lambda key: subject.suites(guess_lengths=False, only=key)[0])

        traces = Traces(settings)
        for done, (path, file_format) in enumerate(formats.items(), 1):
            traces.wanted = [later.TRACERS[0] for later in list(formats.values())[done:]]
            files = []
            for suite in suites:
                file_path = path_for(path, key := suite.interface.target.key)
                stage = stages.get(file_path) or stack.enter_context(publishing.staged(file_path))  # an encoder's
                fixed = functools.partial(fixed_lengths, key)
                with notes.collected() as found:
                    export = functools.partial(export_file, file_format, stage, suite, fixed, traces)
                    draft = request.device.run(export, file_format.device_problem).explained()
                if draft.problem and (publish or not draft.may_be_cured_by_training):
                    raise ExportError(draft.problem)
                report = dataclasses.replace(draft.report, swaps=subject.swaps + draft.report.swaps)
                files.append(dataclasses.replace(draft, report=report).with_notes(found))

            # Transform the verified files, and run the caller's checks on what is to be published.
            if any(draft.problem for draft in files):
                drafts += files
                continue
            is_onnx = format_of(path) == "onnx"
            if settings.optimize and is_onnx:
                from lightning_forge.exporter.pipeline.optimization import optimized  # which imports ONNX Runtime

                files = optimized(files, subject.finished, own_checks)
            if settings.quantize and is_onnx:
                from lightning_forge.exporter.pipeline.quantization import quantized

                files = quantized(files, subject.finished, checks, dry_run=not publish)
            else:
                files = checked(files, subject.finished, checks)
            files = list(map(plan.with_config, files)) if plan else files
            of_model = dataclasses.replace(request, settings=settings)
            drafts += folders.with_side_files(files, of_model, path) if is_model_folder(path) else files

        # Publish.
        drafts = [draft.with_notes(of_all_files) for draft in drafts]
        if publish:
            functools.reduce(operator.or_, (draft.notes for draft in drafts)).issue_warnings(request.run.warned)
            drafts = [draft.with_settings(request.stored) for draft in drafts]
            publishing.publish([(draft.stage, draft.report) for draft in drafts])
        else:
            for draft in drafts:
                publishing.check_replaceable(draft.stage.path, draft.report.side_checksums)
    return drafts
