"""The two functions that users call."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_forge.common.files import PathLike
from lightning_forge.exporter.calls import check_example
from lightning_forge.exporter.existing import verify_all
from lightning_forge.exporter.exporting import export_all
from lightning_forge.exporter.paths import check_paths
from lightning_forge.exporter.report import ExportReport
from lightning_forge.exporter.settings import ExportSettings


def export_model(
    module: nn.Module, path: PathLike | Sequence[PathLike], inputs: Any = None, **settings: Any
) -> ExportReport:
    """Write `module` to a file, which appears only after it has been reloaded and has matched the model.

    The model is left as it was found.

    Args:
        module: The model, compiled or not, in any mode and dtype and on any device.
        path: The file to write, or a list of them. The extension picks the format: `.onnx`, `.pt2` (torch.export),
            `.pt` or `.ts` (TorchScript).
        inputs: One example call: a tensor, a tuple of positional arguments, a dict of keyword arguments, or a function
            that returns one. The default is the module's `example_input_array`.
        **settings: `method`, `submodules`, `weights`, `dynamic`, `dtype`, `opset`, `swaps`, `tolerance`, `device`,
            `script` and `check_inputs`, as `Export` takes them.

    Returns:
        The report of the first file. Each file has its own beside it, which `ExportReport.load` reads.

    Raises:
        ExportError: The model cannot be exported, or a file does not match it. No file has been replaced.
    """
    paths, checked = _checked(module, path, inputs, settings)
    return export_all(module, paths, checked, inputs=inputs)[0]


def verify_export(
    module: nn.Module, path: PathLike | Sequence[PathLike], inputs: Any = None, **settings: Any
) -> ExportReport:
    """Compare an existing file with `module`, and write nothing. `.pt2` and TorchScript files must be trusted.

    Args:
        module: The model that the file should match.
        path: The file, or a list of them.
        inputs: One example call, as for `export_model`.
        **settings: As for `export_model`. `dynamic` and `dtype` default to what the file was exported with.

    Returns:
        The report of the first file that does not match, with `passed=False`, or else that of the first file.

    Raises:
        ExportError: A file cannot be loaded, or the model does not run on the example.
    """
    paths, checked = _checked(module, path, inputs, settings)
    return min(verify_all(module, paths, checked, inputs=inputs), key=lambda report: report.passed)


def _checked(
    module: object, path: object, inputs: Any, given: dict[str, Any]
) -> tuple[tuple[str, ...], ExportSettings]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be an nn.Module, not {type(module).__name__}.")
    settings = ExportSettings.from_keywords(given)
    check_example("inputs", inputs)
    return check_paths(path, settings), settings
