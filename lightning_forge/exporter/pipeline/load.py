"""Loading an exported file as a callable."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common import trees
from lightning_forge.common._torch import tree_map
from lightning_forge.common.files import PathLike, as_path, checksum, fetching
from lightning_forge.common.names import dtype_name, listing, suggest
from lightning_forge.errors import ExportError, safe_cause, without_secrets
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.formats.registry import format_of_file, import_format
from lightning_forge.exporter.paths import existing_file
from lightning_forge.exporter.pipeline.reporting import load_runtime
from lightning_forge.exporter.report import ExportReport, TensorSpec
from lightning_forge.exporter.runtimes.pytorch import TorchRuntime


def load_export(path: PathLike, *, device: str | torch.device | None = None) -> "ExportedModel":
    """Load an exported file, after checking it against the report beside it.

    `.pt2` and TorchScript files hold code, and must be trusted.

    Args:
        path: The file, in any of the formats, or a model folder.
        device: Where it is to run: "cpu", "cuda" or "cuda:N". The default is the type of device that verified it.

    Returns:
        A callable that takes the exported method's tensor arguments, and returns its result.

    Raises:
        ExportError: The file is not the one that its report describes, or it cannot run on that device.

    Example:
        >>> report = export_model(nn.Linear(4, 2), "model.onnx", torch.randn(3, 4))
        >>> load_export("model.onnx")(torch.randn(5, 4)).shape
        torch.Size([5, 2])
    """
    report = ExportReport.load(existing_file(as_path("path", path)))
    chosen = _device(report.device.partition(":")[0] if device is None else device)
    with _verified_copy(report) as file:
        try:
            if chosen.type != "cpu" and (
                problem := import_format(format_of_file(report.path, file)).device_problem(chosen)
            ):
                raise devices.DeviceError(problem)
            runtime = load_runtime(report.path, file, chosen, getattr(torch, report.dtype), in_child=False)
            return ExportedModel(report, chosen, runtime)
        except devices.DeviceError as error:
            raise ExportError(f'{report.path} cannot run on {chosen}. {error} Or pass `device="cpu"`.') from error


@dataclasses.dataclass(frozen=True, repr=False)
class ExportedModel:
    """An exported file that has been loaded.

    Attributes:
        report: The file's report.
        device: Where it runs. Inputs are moved there, and outputs are there.
    """

    report: ExportReport
    device: torch.device
    _runtime: Any

    def __repr__(self) -> str:
        return f"ExportedModel({without_secrets(self.report.path)!r}, device={str(self.device)!r})"

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take the tensor arguments by position or by name, and return the result in plain tuples and dicts."""
        specs = self.report.inputs
        paths = self.report.structure.get("inputs") or [[spec.name] for spec in specs]  # a report of version 0.1.0
        given = dict(trees.tensors(trees.plain(_named(list(dict.fromkeys(path[0] for path in paths)), args, kwargs))))
        is_torch = isinstance(self._runtime, TorchRuntime)
        needed = {spec.name for spec in specs} if is_torch else set(self._runtime.input_names)
        inputs, sizes = {}, dict[str, int]()
        for spec, path in zip(specs, paths, strict=True):
            if spec.name in needed:
                inputs[spec.name] = _checked(spec, given.get(tuple(path)), sizes)
        if is_torch:
            arguments = _nested(paths, [tensor.to(self.device) for tensor in inputs.values()])
            return self._runtime.model.call(*arguments.values())
        outputs = self._runtime.feed({name: tensor.detach().cpu() for name, tensor in inputs.items()})
        for name in self.report.structure.get("complex", ()):  # ONNX holds a complex number as two real ones
            outputs[name] = torch.view_as_complex(outputs[name])
        paths = self.report.structure.get("outputs") or [[name] if len(outputs) > 1 else [] for name in outputs]
        return tree_map(lambda output: output.to(self.device), _nested(paths, list(outputs.values())))


def _device(value: object) -> torch.device:
    try:
        device = torch.device(str(value))
    except RuntimeError as error:
        raise ValueError(f'`device` must be "cpu", "cuda" or "cuda:N", not {value!r}.') from error
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f'`device` must be "cpu", "cuda" or "cuda:N", not {value!r}.')
    return devices.DeviceRequest.choose(str(device), torch.nn.Module(), None).device


@contextlib.contextmanager
def _verified_copy(report: ExportReport) -> Iterator[str]:
    """Give the file as a local one, with its data files beside it, if all have the report's checksums."""
    with fetching(report.path) as fetch:
        files = {}
        for name, sha256 in {"": report.sha256, **report.external_data}.items():
            try:
                files[name] = fetch(name)
            except (OSError, ValueError) as error:
                raise ExportError(
                    f"{report.path} cannot be read: {diagnostics.summary(error)}. If the export that wrote its report "
                    "was cut short, export it again."
                ) from safe_cause(error)
            if checksum(files[name]) != sha256:
                raise ExportError(
                    f"{os.path.basename(files[name])} is not the file that the report of {report.path} describes: "
                    "their checksums differ. It has been damaged or replaced since it was verified. Export it again."
                )
        yield files[""]


def _named(names: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """The arguments by name. What the file holds as a constant cannot be passed."""
    expected = f"The file takes {listing(names)}."
    if len(args) > len(names):
        raise TypeError(f"{len(args)} positional arguments were given. {expected}")
    for name in kwargs:
        if name not in names[len(args) :]:
            raise TypeError(f"`{name}` is not an argument, or was given twice.{suggest(name, names)} {expected}")
    return dict(zip(names, args, strict=False)) | kwargs


def _checked(spec: TensorSpec, tensor: Tensor | None, sizes: dict[str, int]) -> Tensor:
    """The tensor as the file takes it. Compiled code checks nothing, and would read outside a smaller tensor."""
    if tensor is None:
        raise TypeError(f"The input `{spec}` is missing.")
    dtype = getattr(torch, spec.dtype)
    fits = tensor.ndim == len(spec.shape) and all(
        size == (sizes.setdefault(declared, size) if isinstance(declared, str) else declared)
        for declared, size in zip(spec.shape, tensor.shape, strict=True)
    )
    if not fits or not (tensor.dtype == dtype or (tensor.is_floating_point() and dtype.is_floating_point)):
        bound = "".join(f", where {name} is {sizes[name]}" for name in dict.fromkeys(spec.shape) if name in sizes)
        raise ValueError(f"The input `{spec}`{bound}, was given as {dtype_name(tensor.dtype)}{list(tensor.shape)}.")
    return tensor.to(dtype).contiguous()


def _nested(paths: Iterable[Sequence[Any]], tensors: Sequence[Tensor]) -> Any:
    """Put each tensor at its path. Keys that count from zero make a tuple, and others a dict."""
    groups: dict[Any, tuple[list[Sequence[Any]], list[Tensor]]] = {}
    for path, tensor in zip(paths, tensors, strict=True):
        if not path:
            return tensor
        rests, members = groups.setdefault(path[0], ([], []))
        rests.append(path[1:])
        members.append(tensor)
    children = {key: _nested(*group) for key, group in groups.items()}
    return tuple(children.values()) if list(children) == list(range(len(children))) else children
