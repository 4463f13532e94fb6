"""An export, from the request to the published files."""

import contextlib
import functools

from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.formats.registry import format_of, import_format
from lightning_forge.exporter.model.borrowing import borrow, require_data
from lightning_forge.exporter.paths import output_paths, path_for, unused_options
from lightning_forge.exporter.pipeline import generation, publishing
from lightning_forge.exporter.pipeline.attempts import Attempts, TraceCache
from lightning_forge.exporter.pipeline.drafts import Draft, checked
from lightning_forge.exporter.pipeline.reporting import describe_export, load_runtime
from lightning_forge.exporter.pipeline.request import ExportRequest, build_suites
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.verification.enforcement import select_constraints
from lightning_forge.exporter.verification.run import verify


def run_export(request: ExportRequest) -> list[ExportReport]:
    """Write and verify a file for each path and submodule. If any fails, raise `ExportError` and publish none."""
    return [draft.report for draft in run_pipeline(request, publish=True)]


def run_pipeline(request: ExportRequest, *, publish: bool) -> list[Draft]:
    """Take a request through every stage. Without `publish`, a mismatch that training may cure does not raise."""
    request = generation.locate_model(request)
    settings, drafts = request.settings, list[Draft]()
    formats = {path: import_format(format_of(path, settings.format)) for path in request.paths}
    with contextlib.ExitStack() as stack:
        stages = {path: stack.enter_context(publishing.staged(path)) for path in output_paths(request.paths, settings)}

        # The graphs to export, and the test cases of each.
        model = stack.enter_context(borrow(request.module, settings))
        require_data(model.targets)
        plan = generation.plan_generation(request, model) if settings.generate else None
        suites = plan.suites if plan else build_suites(request, model, guess_lengths=True)
        checks = (plan.check, *request.checks) if plan else request.checks
        fixed_lengths = functools.cache(lambda key: build_suites(request, model, guess_lengths=False, only=key)[0])

        traces = TraceCache(settings, [file_format.TRACERS for file_format in formats.values()])
        for path, file_format in formats.items():
            files = []
            for graph in suites:
                file_path = path_for(path, graph.interface.target.key)
                stage = stages.get(file_path) or stack.enter_context(publishing.staged(file_path))  # an encoder's
                attempts = Attempts(file_format, graph, fixed_lengths, request.device)
                for attempt in attempts:
                    with attempts.recording_errors():
                        # Trace.
                        traced = file_format.convert(traces.take(attempt))
                        enforced, suite = select_constraints(attempt.suite, traced.constraints, attempt.required)

                        # Write, and free the graph before a runtime needs the memory.
                        with publishing.writing(stage.path):
                            artifact = file_format.write(traced, enforced, stage.file)
                        traced = traced.without_program()
                        devices.release(attempt.device)

                        # Load, and run the test cases.
                        runtime = load_runtime(stage.path, stage.file, attempt.device, settings.file_dtype)
                        verdict = verify(runtime, suite, settings.file_dtype, settings.tolerance, enforced)
                        report = describe_export(stage, suite, runtime, verdict, traced, artifact)
                        attempts.record(Draft(stage, report, suite, traced, enforced, verdict))
                        del runtime
                files.append(draft := attempts.result().explained())
                if draft.problem and (publish or not draft.may_be_cured_by_training):
                    raise ExportError(draft.problem)

            # Transform the verified files, and run the caller's checks on what is to be published.
            if any(draft.problem for draft in files):
                drafts += files
            elif settings.quantize and "quantize" not in unused_options([path]):
                from lightning_forge.exporter.pipeline.quantization import quantized  # which imports ONNX Runtime

                drafts += quantized(files, model.module, checks, dry_run=not publish)
            else:
                drafts += checked(files, model.module, checks)

        # Publish.
        drafts = list(map(plan.with_config, drafts)) if plan else drafts
        for message in dict.fromkeys(message for draft in drafts for message in draft.warnings):
            diagnostics.warn(message)
        if publish:
            publishing.publish([(draft.stage, draft.report) for draft in drafts])
    return drafts
