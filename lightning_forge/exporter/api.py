"""The two functions that users call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_forge.common.files import PathLike
from lightning_forge.exporter.paths import check_paths
from lightning_forge.exporter.pipeline.export import run_export
from lightning_forge.exporter.pipeline.request import ExportRequest
from lightning_forge.exporter.pipeline.verify import run_verify
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.settings import ExportSettings


def export_model(
    module: nn.Module, path: PathLike | Sequence[PathLike], inputs: Any = None, **settings: Any
) -> ExportReport:
    """Write `module` to a file, which appears only after it has been reloaded and has matched the model.

    The export works on a copy that shares the weights, so the model is not touched.

    Args:
        module: The model, compiled or not, in any mode and dtype and on any device.
        path: The file to write, or a list of them. The extension picks the format: `.onnx`, `.pt2` (torch.export),
            `.pt` or `.ts` (TorchScript). A path that ends in `/` is a model folder.
        inputs: One example call: a tensor, a tuple of positional arguments, a dict of keyword arguments, or a function
            that returns one. The default is the module's `example_input_array`.

    Keyword Args:
        method: The name of the method or submodule to export, or a function of the module and the inputs. The default
            is `forward_for_export`, else `forward`.
        submodules: Export each of these to a file of its own.
        outputs: The names of the outputs to keep, or a dict that also renames them.
        weights: A checkpoint to export in place of the module's own weights.
        dynamic: "auto", False for fixed shapes, or the dynamic axes by input, such as `{"x": {0: "batch"}}`.
        dtype: That of the file's weights and float inputs. The default is float32.
        opset: The ONNX opset.
        swaps: Replacements for layers, by class or by name.
        tolerance: The largest error that passes, as a fraction of an output's scale.
        device: Where the file is verified: "auto", "cpu", "cuda" or "cuda:N".
        script: The submodules that TorchScript compiles instead of tracing them.
        check_inputs: Further example calls to verify on.
        metadata: Strings to store in the report, and in an ONNX file.
        format: "aoti" makes a `.pt2` path an AOTInductor package. The default is the extension's format.
        quantize: "int8", "int4", or "auto" for the fastest ONNX file that holds the limits. `inputs` and
            `check_inputs` must then be real data.
        optimize: Use ONNX Runtime's fused operators, so that an ONNX file needs that runtime.
        assets: More for a model folder: paths of files, or objects with `save_pretrained`.
        generate: Export the Hugging Face model inside `module` for decoding, with a key-value cache. It needs no
            `inputs`; any that are given are prompts to verify on.

    Returns:
        The report of the first file. Its `others` has those of any further files.

    Raises:
        ExportError: The model cannot be exported, or a file does not match it. No file has been replaced.

    Example:
        >>> report = export_model(nn.Linear(4, 2), "model.onnx", torch.randn(3, 4))
        >>> report.axes
        {'input': {0: 'batch'}}
    """
    reports = run_export(ExportRequest.build(module, path, ExportSettings.from_keywords(settings), inputs))
    return _with_others(reports[0], reports)


def verify_export(
    module: nn.Module, path: PathLike | Sequence[PathLike], inputs: Any = None, **settings: Any
) -> ExportReport:
    """Compare an existing file with `module`, and write nothing. `.pt2` and TorchScript files must be trusted.

    Args:
        module: The model that the file should match.
        path: The file, or a list of them.
        inputs: One example call, as for `export_model`.
        **settings: As for `export_model`. `dynamic`, `dtype` and `generate` default to what the file was exported with.

    Returns:
        The report of the first file that does not match, with `passed=False`, or else that of the first file.

    Raises:
        ExportError: A file cannot be loaded, or the model does not run on the example.
    """
    stored = ExportReport.beside(check_paths(path)[0])
    settings = {"generate": bool(stored and stored.settings.get("generate"))} | settings
    reports = run_verify(ExportRequest.build(module, path, ExportSettings.from_keywords(settings), inputs))
    return _with_others(min(reports, key=lambda report: report.passed), reports)


def _with_others(chosen: ExportReport, reports: list[ExportReport]) -> ExportReport:
    return dataclasses.replace(chosen, others=tuple(report for report in reports if report is not chosen))
