"""Running an ONNX file, and making sure of the provider: ONNX Runtime falls back to the CPU without raising."""

import contextlib
import importlib.metadata
from typing import Any

import onnx
import onnx.parser
import onnxruntime
import onnxscript
import torch

from lightning_forge.exporter import devices, diagnostics, notes
from lightning_forge.exporter.model.interface import Interface, Tensors, copy_to
from lightning_forge.exporter.runtimes.child import Remote
from lightning_forge.exporter.runtimes.onnx_session import BFLOAT16, CPU, CUDA, Session

_WHEELS = ("onnxruntime", "onnxruntime-gpu")
# Shape arithmetic goes to the CPU by design. These do so only when CUDA lacks the kernel.
_HEAVY = {
    "Attention",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "GRU",
    "Gemm",
    "GroupQueryAttention",
    "LSTM",
    "LayerNormalization",
    "MatMul",
    "MultiHeadAttention",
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

    def __init__(self, session: Any, device: torch.device) -> None:
        self._session, self.device, self.seconds = session, device, 0.0
        self.provider, self.input_names, self._output_types = session.describe()
        self.versions = {package.__name__: package.__version__ for package in (onnx, onnxscript, onnxruntime)}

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
        """Run on exactly these inputs."""
        with _current_gpu_kept(self.device):
            arrays, self.seconds = self._session.run({name: _as_array(tensor) for name, tensor in inputs.items()})
        outputs = zip(self._output_types.items(), map(torch.from_numpy, arrays), strict=True)
        return {name: x.view(torch.bfloat16) if kind == BFLOAT16 else x for (name, kind), x in outputs}

    def cpu_seconds(self, tensors: Tensors) -> float:
        """Return the CPU time of a call of a float32 file."""
        return float(self._session.cpu_seconds(self.arrays(tensors)))

    def step(self, tensors: Tensors, carried: dict[str, str]) -> torch.Tensor:
        """Return the first output. Those in `carried` stay in the runtime, and are inputs of the next step."""
        with _current_gpu_kept(self.device):
            return torch.from_numpy(self._session.step(self.arrays(tensors), carried))

    def arrays(self, tensors: Tensors) -> dict[str, Any]:
        """Return those of `tensors` that a float32 file takes."""
        values = zip(tensors, copy_to(tensors, "cpu", torch.float32), strict=True)
        return {name: _as_array(value) for name, value in values if name in self.input_names}

    def close(self) -> None:
        """End the child process, if there is one."""
        if isinstance(self._session, Remote):
            self._session.close()


def _as_array(tensor: torch.Tensor) -> Any:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def load(model: str | bytes, device: torch.device, *, in_child: bool = True, spins: bool = True) -> OnnxSession:
    """Load a serialized model, or a file by its path, beside which its data is found."""
    gpu = None if device.type == "cpu" else device.index or 0
    if gpu is not None and CUDA not in onnxruntime.get_available_providers():  # a build flag, which proves no more
        raise devices.DeviceError(_why_not_cuda(device))
    arguments = (model, gpu, torch.get_num_threads(), spins)
    try:
        with _current_gpu_kept(device):
            session = Remote(Session, *arguments) if in_child else Session(*arguments)
    except RuntimeError as error:
        if gpu is None or type(error).__name__ not in ("RuntimeError", "CrashError"):  # the file is at fault
            raise
        raise devices.DeviceError(f"The CUDA provider failed to start: {diagnostics.summary(error)}.") from error
    loaded = OnnxSession(session, device)
    if gpu is not None:
        _check_placement(loaded, session.placement() if loaded.provider == CUDA else {})
    return loaded


def device_problem(device: torch.device) -> str | None:
    """Run a convolution and a matrix product on `device`, and return why that failed, with the fix, or None.

    The CUDA provider loads cuDNN and cuBLAS only when a node first needs them.
    """
    try:
        with contextlib.closing(load(onnx.parser.parse_model(_PROBE).SerializeToString(), device)) as probe:
            probe.feed({"x": torch.ones(1, 1, 2, 2)})
    except devices.DeviceError as error:
        return str(error)
    except RuntimeError as error:
        return f"The CUDA provider failed: {diagnostics.summary(error)}."
    return None


def installed_wheels() -> list[str]:
    """Return which of the two ONNX Runtime distributions are installed."""
    return [name for name in _WHEELS if any(importlib.metadata.distributions(name=name))]


def _current_gpu_kept(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The CUDA provider makes its GPU the thread's current one, which may not be the one that the run trains on."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        return torch.cuda.device(torch.cuda.current_device())
    return contextlib.nullcontext()


def _check_placement(loaded: OnnxSession, placed: dict[str, set[str]]) -> None:
    """Raise unless the CUDA provider has taken some operator, and name the heavy ones that it left to the CPU."""
    if loaded.provider != CUDA:
        loaded.close()
        raise devices.DeviceError(_why_not_cuda(loaded.device))
    if placed and not placed.get(CUDA):
        loaded.close()
        raise devices.DeviceError("The CUDA provider has a kernel for none of its operators; try a lower `opset`.")
    if heavy := ", ".join(sorted(placed.get(CPU, set()) & _HEAVY)):
        notes.note(f"The CUDA provider left {heavy} to the CPU; a lower `opset` may help.")


def _why_not_cuda(device: torch.device) -> str:
    reinstall = "`pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
    if len(installed_wheels()) > 1:
        return f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run {reinstall}."
    if CUDA not in onnxruntime.get_available_providers():
        return f"The installed ONNX Runtime is the CPU wheel. Run {reinstall}."
    info = importlib.import_module("onnxruntime.capi.build_and_package_info")
    built, ours = getattr(info, "cuda_version", ""), torch.version.cuda
    wheel = f"onnxruntime-gpu {onnxruntime.__version__} is built for CUDA {built}"
    libraries = "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
    if ours is not None and built.partition(".")[0] != ours.partition(".")[0]:
        # The wheel's extras would replace PyTorch's cuDNN with one for the other version, under the same file name.
        return f"{wheel}, but PyTorch brings CUDA {ours}. Install a release of onnxruntime-gpu for CUDA {ours}."
    return f"{wheel}, and its CUDA provider did not load. {devices.torch_problem(device) or f'Run {libraries}.'}"
