"""Running an ONNX file, and making sure of the provider: ONNX Runtime falls back to the CPU without raising."""

import collections
import contextlib
import importlib.metadata
import io
from typing import Any

import onnx
import onnx.parser
import onnxruntime
import onnxscript
import torch
from onnxruntime import InferenceSession
from torch.utils.dlpack import from_dlpack

from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.model.interface import Interface, Tensors, copy_to
from lightning_forge.exporter.tracing.constraints import REFUSAL

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_FATAL = 4
# Shape arithmetic goes to the CPU by design. These do so only when CUDA lacks the kernel.
_HEAVY = {
    "Attention",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "GRU",
    "Gemm",
    "LSTM",
    "LayerNormalization",
    "MatMul",
    "Softmax",
}
_PROBE = """
<ir_version: 8, opset_import: ["": 17]>
probe (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) {
    convolved = Conv(x, x)
    y = MatMul(convolved, convolved)
}
"""


class OnnxSession:
    """An ONNX file, loaded on the provider for `device` or not at all."""

    def __init__(self, session: Any, model: str | bytes, device: torch.device) -> None:
        self._session, self._model = session, model
        self.device, self.provider = device, _CUDA if device.type == "cuda" else _CPU
        self.versions = {package.__name__: package.__version__ for package in (onnx, onnxscript, onnxruntime)}
        self.input_names = [spec.name for spec in session.get_inputs()]
        self.notes = _placement_notes(session) if device.type == "cuda" else []

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Feed the inputs that the file lists: by name, or by position if the names are another exporter's."""
        values, names = copy_to(tensors, "cpu", dtype), self.input_names
        given = dict(zip(tensors, values, strict=True))
        if not given.keys() >= set(names):
            if len(names) != len(values):
                raise ValueError(f"its inputs are {names}, but the model's are {list(given)}")
            given = dict(zip(names, values, strict=True))
        return self.feed({name: given[name] for name in names})

    def feed(self, inputs: Tensors) -> Tensors:
        """Run on exactly these inputs. What fails on a GPU but runs on the CPU raises `DeviceError`."""
        try:
            with _current_gpu_kept(self.device):
                return self._outputs(inputs)
        except Exception as error:
            if self.device.type == "cpu" or REFUSAL in str(error) or devices.is_unusable(error):
                raise
            load(self._model, devices.CPU).feed(inputs)
            raise devices.DeviceError(
                f"The CUDA provider failed where the CPU's works: {diagnostics.summary(error)}."
            ) from error

    def _outputs(self, inputs: Tensors) -> Tensors:
        inputs = {name: torch.view_as_real(x) if x.is_complex() else x for name, x in inputs.items()}
        outputs = self._session.get_outputs()
        if any("bfloat16" in spec.type for spec in (*self._session.get_inputs(), *outputs)):  # which NumPy lacks
            values = self._session.run_with_ort_values(None, {name: _as_value(x) for name, x in inputs.items()})
            results = [
                from_dlpack(value).cpu() if "bfloat16" in spec.type else torch.from_numpy(value.numpy())
                for spec, value in zip(outputs, values, strict=True)
            ]
        else:
            arrays = self._session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
            results = list(map(torch.from_numpy, arrays))
        return {spec.name: result for spec, result in zip(outputs, results, strict=True)}


def _as_value(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return onnxruntime.OrtValue.from_dlpack(tensor)
    return onnxruntime.OrtValue.ortvalue_from_numpy(tensor.numpy())  # older releases take no booleans through DLPack


def load(model: str | bytes, device: torch.device) -> OnnxSession:
    """Load a serialized model, or a file by its path, beside which its data is found."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL  # errors are raised, and some are expected
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False  # which would keep the peak of every check
    if device.type == "cpu":
        session = InferenceSession(model, options, [_CPU], enable_fallback=0)
    else:
        with _current_gpu_kept(device):
            session = _on_cuda(model, options, device)
    session.disable_fallback()
    return OnnxSession(session, model, device)


def device_problem(device: torch.device) -> str | None:
    """Run a convolution and a matrix product on `device`, and return why that failed, with the fix, or None.

    The CUDA provider loads cuDNN and cuBLAS only when a node first needs them.
    """
    try:
        with diagnostics.quiet():
            load(onnx.parser.parse_model(_PROBE).SerializeToString(), device).feed({"x": torch.ones(1, 1, 2, 2)})
    except devices.DeviceError as error:
        return str(error)
    return None


def installed_wheels() -> list[str]:
    """Return which of the two ONNX Runtime distributions are installed."""
    return [name for name in _WHEELS if any(importlib.metadata.distributions(name=name))]


def _current_gpu_kept(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The CUDA provider makes its GPU the thread's current one, which may not be the one that the run trains on."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        return torch.cuda.device(torch.cuda.current_device())
    return contextlib.nullcontext()


def _placement_notes(session: Any) -> list[str]:
    """Name the heavy operators that the CUDA provider left to the CPU, and raise if it took no operator at all."""
    placed: dict[str, set[str]] = collections.defaultdict(set)
    for part in getattr(session, "get_provider_graph_assignment_info", list)():
        placed[part.ep_name] |= {node.op_type for node in part.get_nodes()}
    if placed and not placed[_CUDA]:
        raise devices.DeviceError("The CUDA provider has a kernel for none of its operators; try a lower `opset`.")
    heavy = ", ".join(sorted(placed[_CPU] & _HEAVY))
    return [f"The CUDA provider left {heavy} to the CPU; a lower `opset` may help."] if heavy else []


def _on_cuda(model: str | bytes, options: Any, device: torch.device) -> Any:
    if _CUDA not in onnxruntime.get_available_providers():  # a build flag, which proves nothing when it is set
        raise devices.DeviceError(_why_not_cuda(device))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    cuda = {"device_id": str(device.index or 0), "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    with contextlib.redirect_stdout(io.StringIO()):
        getattr(onnxruntime, "preload_dlls", lambda: None)()
    try:
        session = InferenceSession(model, options, [(_CUDA, cuda), _CPU], enable_fallback=0)
    except RuntimeError as error:  # from the provider; a fault in the file has one of ONNX Runtime's own types
        raise devices.DeviceError(f"The CUDA provider failed to start: {diagnostics.summary(error)}.") from error
    if session.get_providers()[0] != _CUDA:
        raise devices.DeviceError(_why_not_cuda(device))
    return session


def _why_not_cuda(device: torch.device) -> str:
    reinstall = "`pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
    if len(installed_wheels()) > 1:
        return f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run {reinstall}."
    if _CUDA not in onnxruntime.get_available_providers():
        return f"The installed ONNX Runtime is the CPU wheel. Run {reinstall}."
    info = importlib.import_module("onnxruntime.capi.build_and_package_info")
    built, ours = getattr(info, "cuda_version", ""), torch.version.cuda
    wheel = f"onnxruntime-gpu {onnxruntime.__version__} is built for CUDA {built}"
    libraries = "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
    if ours is not None and built.partition(".")[0] != ours.partition(".")[0]:
        # The wheel's extras would replace PyTorch's cuDNN with one for the other version, under the same file name.
        return f"{wheel}, but PyTorch brings CUDA {ours}. Install a release of onnxruntime-gpu for CUDA {ours}."
    return f"{wheel}, and its CUDA provider did not load. {devices.torch_problem(device) or f'Run {libraries}.'}"
