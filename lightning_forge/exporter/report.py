"""The evidence that an export leaves: in memory, and as JSON beside the file."""

import dataclasses
import itertools
import json
import logging
import math
from collections.abc import Sequence
from typing import Any, Self

import fsspec

from lightning_forge.common.files import PathLike, is_model_folder, located, read_small
from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError, safe_cause, without_secrets
from lightning_forge.exporter.swaps import Swap

FORMAT_VERSION = 1
REPORT_SUFFIX = ".json"
DEFAULT_FILE = "model.onnx"  # also the one in a model folder

_MAX_BYTES = 16 << 20
_MISSING = {"errors": math.inf, "metrics": math.nan}


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """An input or output of the file. A dynamic axis has its name in `shape`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class FormReport:
    """One form of a file that quantizing tried.

    Attributes:
        name: "float", or a value of `ExportReport.quantization`.
        wider_layers: How many layers it kept in float, or in 8 bits under int4.
        cpu_ms: The CPU time of a call at the run's sizes, if it holds the limits.
        failures: Why it does not.
    """

    name: str
    wider_layers: int
    size_bytes: int
    cpu_ms: float | None
    errors: dict[str, float]
    metrics: dict[str, float]
    failures: tuple[str, ...]

    def __str__(self) -> str:
        facts = [f"{self.size_bytes / 1e6:.3g} MB", *(f"{name} {value:.6g}" for name, value in self.metrics.items())]
        facts += [f"{self.cpu_ms:.3g} ms of CPU time"] if self.cpu_ms is not None else ["misses the limits"]
        return f"{self.name}{f' but for {self.wider_layers} layers' if self.wider_layers else ''}: {', '.join(facts)}"


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """What was written, and how well it matches the model.

    Attributes:
        path: The file.
        passed: Whether the file matched the model on every check.
        device: Where the file really ran: "cpu", or "cuda:0" and so on.
        format: "onnx", "pt2", "aoti" or "torchscript".
        provider: The ONNX Runtime provider that ran it, or the PyTorch runtime.
        tracer: What traced the model, such as "torch.export".
        method: The method that the file stands for.
        dtype: The dtype of its weights and float inputs.
        opset: The ONNX opset that the file declares.
        inputs: Its inputs, in order.
        outputs: Its outputs, in order.
        limits: Conditions on the input sizes, outside which the file raises.
        errors: For each output, the largest error as a fraction of the output's scale.
        tolerance: The largest error that passes.
        checks: The inputs on which the file was compared with the model.
        failures: Why the file did not pass.
        swaps: The layers that were replaced.
        latency_ms: The median time of a warm call of the file, on the inputs of the repeated check.
        eager_latency_ms: The same for the model.
        size_bytes: The size of the file and its external data.
        sha256: The checksum of the file.
        external_data: The checksum of each data file, by its name.
        versions: The packages that wrote or ran the file.
        notes: What was left out or done another way, and why.
        advice: Those of the notes that whoever serves the file must act on.
        quantization: "int8, static", "int8, dynamic", "int8, blocks" or "int4, blocks", or "" for a float file.
            `errors` then compare the file with its float form, as a fraction of a quantity's spread.
        forms: The forms that quantizing tried, with the float one first.
        fused: How often `optimize` put in each of ONNX Runtime's operators.
        float_layers: The layers that quantization left in float to meet the limits.
        metrics: Each validation metric, for the model and for the file.
        side_files: The other files that were written into the same folder, by name.
        side_checksums: The checksum of each of those, by its name.
        settings: The settings that `lightning-forge verify` needs to check the file as the export did.
        metadata: The strings from `metadata=`, and the checkpoint, step and epoch of the weights.
        structure: For `load_export`: how the inputs and outputs are nested, and which outputs are complex.
        others: The reports of the other files from the same call. They are not stored with this one.
    """

    path: str = dataclasses.field(repr=False)  # a URL may hold a password
    passed: bool
    device: str
    format: str = ""
    provider: str = ""
    method: str = ""
    dtype: str = ""
    opset: int | None = None
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    limits: tuple[str, ...] = ()
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    tolerance: float = 0.0
    checks: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()
    swaps: tuple[Swap, ...] = ()
    latency_ms: float | None = None
    eager_latency_ms: float | None = None
    size_bytes: int = 0
    sha256: str = ""
    external_data: dict[str, str] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    tracer: str = ""
    quantization: str = ""
    float_layers: tuple[str, ...] = ()
    side_files: tuple[str, ...] = ()
    metrics: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    structure: dict[str, list[Any]] = dataclasses.field(default_factory=dict, repr=False)
    side_checksums: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    forms: tuple[FormReport, ...] = ()
    fused: dict[str, int] = dataclasses.field(default_factory=dict)
    advice: tuple[str, ...] = ()
    others: tuple["ExportReport", ...] = dataclasses.field(default=(), compare=False, repr=False)

    @property
    def axes(self) -> dict[str, dict[int, str]]:
        """The dynamic axes of each input, with their names."""
        return {
            spec.name: {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
            for spec in self.inputs
        }

    def summary(self) -> str:
        """Return the few lines that an export prints. `str(report)` has the rest too."""
        return without_secrets("\n  ".join([*self._outline(), *self.advice]))

    def __str__(self) -> str:
        swaps = [f"swapped {listing(self.swaps, 1)}"] if self.swaps else []
        return without_secrets("\n  ".join([*self._outline(), *map(str, self.forms), *swaps, *self.notes]))

    def _outline(self) -> list[str]:
        verdict = ("approximates" if self.quantization else "matches") if self.passed else "DOES NOT MATCH"
        size = ", ".join(filter(None, [f"{self.size_bytes / 1e6:.3g} MB", self.quantization]))
        lines = [
            f"{self.path} ({size}) {verdict} {self.method} on {self.device} ({self.provider})",
            f"{_in_short(self.inputs)} -> {_in_short(self.outputs)}",
        ]
        if self.errors:
            worst = max(self.errors.values())
            limit = "against the float file" if self.quantization else f"(tolerance {self.tolerance:.0e})"
            lines.append(f"{len(self.checks)} checks, largest error {worst:.1e} {limit}")
        if self.errors and self.latency_ms is not None and self.eager_latency_ms is not None:
            lines[-1] += f"; {self.latency_ms:.3g} ms a call, eager {self.eager_latency_ms:.3g} ms"
        lines += [
            f"{name}: {model:.6g} for the model, {file:.6g} for the file"
            for name, (model, file) in self.metrics.items()
        ]
        if self.limits:
            lines.append(f"requires {listing(self.limits, 4)}")
        return [*lines, *self.failures[:3]]

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON data. A number that is not finite becomes None."""
        data = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self), "axes": self.axes}
        del data["others"]
        data["path"] = without_secrets(self.path)
        data["metrics"] = {name: [_finite_or_none(value) for value in pair] for name, pair in self.metrics.items()}
        data["errors"] = {name: _finite_or_none(error) for name, error in self.errors.items()}
        for numbers in (form[key] for form in data["forms"] for key in ("errors", "metrics")):
            numbers.update({name: _finite_or_none(value) for name, value in numbers.items()})
        return dict(json.loads(json.dumps(data)))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read the report of the exported file `path`. The path of the report itself serves too."""
        exported = str(path).removesuffix(REPORT_SUFFIX) + DEFAULT_FILE * is_model_folder(str(path))
        filesystem, inner = located(exported)
        return cls.read(filesystem, inner + REPORT_SUFFIX, exported)

    @classmethod
    def beside(cls, path: str) -> Self | None:
        """Return the report of an exported file, or None if it has no readable one."""
        try:
            return cls.load(path)
        except ExportError:
            logging.getLogger(__name__).debug("A file has no readable report.", exc_info=True)
            return None

    @classmethod
    def read(cls, filesystem: fsspec.AbstractFileSystem, file: str, exported: str) -> Self:
        """Like `load`, for the report `file` of an fsspec filesystem."""
        try:
            data = json.loads(read_small(filesystem, file, _MAX_BYTES))
            if data["format_version"] > FORMAT_VERSION:
                raise ValueError(f"it has format version {data['format_version']}; upgrade lightning-forge")
            return cls._from_dict(data | {"path": exported})
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = f"Could not read the export report {exported}{REPORT_SUFFIX}: {error!s:.200}"
            raise ExportError(problem) from safe_cause(error)

    @classmethod
    def _from_dict(cls, data: dict[str, Any]) -> Self:
        values = {field.name: data[field.name] for field in dataclasses.fields(cls) if field.name in data}
        for side in ("inputs", "outputs"):
            values[side] = [TensorSpec(each["name"], each["dtype"], tuple(each["shape"])) for each in data[side]]
        values["swaps"] = [Swap(**each) for each in data["swaps"]]
        values["errors"] = _without_none(data["errors"], math.inf)
        values["forms"] = [
            FormReport(
                **form
                | {"failures": tuple(form["failures"])}
                | {key: _without_none(form[key], value) for key, value in _MISSING.items()}
            )
            for form in data.get("forms", ())
        ]
        values["metrics"] = {
            name: tuple(math.nan if value is None else value for value in pair)
            for name, pair in data.get("metrics", {}).items()
        }
        frozen: dict[str, Any] = {key: tuple(each) if isinstance(each, list) else each for key, each in values.items()}
        return cls(**frozen)


def _in_short(specs: Sequence[TensorSpec]) -> str:
    """List a few tensors, and the layers of a cache as one."""
    groups = [list(group) for _, group in itertools.groupby(specs, lambda spec: spec.name.partition(".")[0])]
    return listing([f"{x[0].name.partition('.')[0]}.* ({len(x)})" if len(x) > 1 else x[0] for x in groups], 4)


def _without_none(numbers: dict[str, float | None], missing: float) -> dict[str, float]:
    return {name: missing if value is None else value for name, value in numbers.items()}


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
