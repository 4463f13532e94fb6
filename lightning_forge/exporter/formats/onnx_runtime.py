"""Running an ONNX file, and making sure of the provider: ONNX Runtime falls back to the CPU without raising."""

import collections
import contextlib
import importlib.metadata
import io
from typing import Any

import onnx
import onnxruntime
import onnxscript
import torch
from onnxruntime import InferenceSession
from torch.utils.dlpack import from_dlpack

from lightning_forge.exporter import devices, diagnosis
from lightning_forge.exporter.interface import Interface, Tensors, on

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


class Session:
    """An ONNX file, loaded on the provider for `device` or not at all."""

    def __init__(self, model: str | bytes, device: torch.device) -> None:
        self.device, self.provider = device, _CUDA if device.type == "cuda" else _CPU
        self.versions = {each.__name__: each.__version__ for each in (onnx, onnxscript, onnxruntime)}
        self.notes: list[str] = []
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL  # errors are raised, and some are expected
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_cpu_mem_arena = False  # which would keep the peak of every check
        if device.type == "cpu":
            self._session = InferenceSession(model, options, [_CPU], enable_fallback=0)
        else:
            self._session = _on_cuda(model, options, device)
            self._note_placement()
        self._session.disable_fallback()

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Feed the inputs that the file lists: by name, or by position if the names are another exporter's."""
        values = [torch.view_as_real(each) if each.is_complex() else each for each in on(tensors, "cpu", dtype)]
        names, given = [each.name for each in self._session.get_inputs()], dict(zip(tensors, values, strict=True))
        if not given.keys() >= set(names):
            if len(names) != len(values):
                raise ValueError(f"its inputs are {names}, but the model's are {list(given)}")
            given = dict(zip(names, values, strict=True))
        outputs = self._session.get_outputs()
        if any("bfloat16" in each.type for each in (*self._session.get_inputs(), *outputs)):  # which NumPy lacks
            feed = {name: onnxruntime.OrtValue.from_dlpack(given[name]) for name in names}
            results = [from_dlpack(each).cpu() for each in self._session.run_with_ort_values(None, feed)]
        else:
            results = list(
                map(torch.from_numpy, self._session.run(None, {name: given[name].numpy() for name in names}))
            )
        return {each.name: result for each, result in zip(outputs, results, strict=True)}

    def _note_placement(self) -> None:
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return
        placed: dict[str, set[str]] = collections.defaultdict(set)
        for part in self._session.get_provider_graph_assignment_info():
            placed[part.ep_name] |= {node.op_type for node in part.get_nodes()}
        if placed and not placed[_CUDA]:
            raise devices.DeviceError("The CUDA provider has a kernel for none of its operators; try a lower `opset`.")
        if heavy := sorted(placed[_CPU] & _HEAVY):
            self.notes.append(f"The CUDA provider left {', '.join(heavy)} to the CPU; a lower `opset` may help.")


def load(file: str, device: torch.device) -> Session:
    """Load a file by its path, beside which its data is found."""
    return Session(file, device)


def device_problem(device: torch.device) -> str | None:
    """Load a model of one node on `device`, and return why that failed, with the fix, or None."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    try:
        with diagnosis.quiet():
            Session(model.SerializeToString(), device)
    except devices.DeviceError as error:
        return str(error)
    return None


def installed_wheels() -> list[str]:
    """Return which of the two ONNX Runtime distributions are installed."""
    return [name for name in _WHEELS if any(importlib.metadata.distributions(name=name))]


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
        raise devices.DeviceError(f"The CUDA provider failed to start: {diagnosis.summary(error)}.") from error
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
        return f"{wheel}, but PyTorch brings CUDA {ours}. Install a release for that version, or run {libraries}."
    return f"{wheel}, and its CUDA provider did not load. {devices.torch_problem(device) or f'Run {libraries}.'}"
