"""An ONNX Runtime session on NumPy arrays. A child process imports this, so it does not import torch."""

import contextlib
import ctypes
import io
import time
from typing import Any

import numpy as np
import onnxruntime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
BFLOAT16 = "tensor(bfloat16)"  # which NumPy lacks, so its bits travel as int16

_FATAL, _ONNX_BFLOAT16 = 4, 16

Array = np.ndarray[Any, Any]


class Session:
    """A serialized model, or a file by its path. With `gpu`, the CUDA provider is asked for that device."""

    def __init__(self, model: str | bytes, gpu: int | None, threads: int, spins: bool = True) -> None:
        options, providers = onnxruntime.SessionOptions(), list[Any]([CPU])
        options.log_severity_level = _FATAL  # errors are raised, and some are expected
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False  # which would keep the peak of every check
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the model runs between the calls
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
        if gpu is not None:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            providers.insert(0, (CUDA, {"device_id": str(gpu), "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}))
            with contextlib.redirect_stdout(io.StringIO()):
                getattr(onnxruntime, "preload_dlls", lambda: None)()
        self._session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
        self._session.disable_fallback()
        self._carried: dict[str, Array] = {}

    def describe(self) -> tuple[str, list[str], dict[str, str]]:
        """Return the first provider, the names of the inputs, and the type of each output."""
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        return self._session.get_providers()[0], [x.name for x in inputs], {x.name: x.type for x in outputs}

    def placement(self) -> dict[str, set[str]]:
        """Return the operators that each provider has taken, if this version tells."""
        placed: dict[str, set[str]] = {}
        for part in getattr(self._session, "get_provider_graph_assignment_info", list)():
            placed.setdefault(part.ep_name, set()).update(node.op_type for node in part.get_nodes())
        return placed

    def cpu_seconds(self, inputs: dict[str, Array]) -> float:
        """Return the work of a call. Unless the threads spin, other programs hardly change that."""
        start = time.process_time()
        self._session.run(None, inputs)
        return time.process_time() - start

    def step(self, inputs: dict[str, Array], carried: dict[str, str]) -> Array:
        """Return the first output, and keep the inputs for the next step, with the outputs in `carried` among them."""
        first, *others = self._session.run([self._session.get_outputs()[0].name, *carried], self._carried | inputs)
        self._carried |= inputs | dict(zip(carried.values(), others, strict=True))
        return first  # type: ignore[no-any-return]

    def run(self, inputs: dict[str, Array]) -> tuple[list[Array], float]:
        """Return the outputs, and the seconds that computing them took."""
        session, start = self._session, time.perf_counter()
        types = {spec.name: spec.type for spec in (*session.get_inputs(), *session.get_outputs())}
        if BFLOAT16 not in types.values():
            return session.run(None, inputs), time.perf_counter() - start
        values = {name: _as_value(array, types[name]) for name, array in inputs.items()}
        return list(map(_as_array, session.run_with_ort_values(None, values))), time.perf_counter() - start


def _as_value(array: Array, kind: str) -> Any:
    if kind == BFLOAT16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _ONNX_BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _as_array(value: Any) -> Array:
    if value.data_type() != BFLOAT16:
        return value.numpy()  # type: ignore[no-any-return]
    data = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    return np.frombuffer(bytearray(data), np.int16).reshape(value.shape())
