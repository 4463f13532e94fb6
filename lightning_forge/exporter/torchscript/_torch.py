"""The private parts of TorchScript that its tracers use. `tests/exporter/test_torch.py` covers them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common.edits import assigned


def no_onnx_log() -> contextlib.AbstractContextManager[None]:
    """Keep the TorchScript-based ONNX exporter from printing its whole graph, from C++, when it fails.

    See `setup_onnx_logging` in torch/onnx/_internal/torchscript_exporter/utils.py.
    """
    torch._C._jit_set_onnx_log_enabled(False)  # which each export turns on, and leaves on
    return assigned(torch._C, "_jit_set_onnx_log_enabled", lambda enabled: None)


def reads_input_values(tensor: Tensor) -> tuple[bool, bool]:
    """While `torch.jit.trace` runs: whether `tensor` depends on an input's values, and whether on any size."""
    sized = False
    for value in _sources(tensor):
        if value.node().kind() == "prim::Param":
            return True, sized
        sized = True
    return False, sized


def reads_float_inputs(tensor: Tensor) -> bool:
    """While `torch.jit.trace` runs: whether `tensor` depends on the values of an input that is not of integers."""
    dtypes = [value.type().dtype() for value in _sources(tensor) if value.node().kind() == "prim::Param"]
    return any(dtype is None or dtype.is_floating_point or dtype.is_complex for dtype in dtypes)


def _sources(tensor: Tensor) -> Iterator[Any]:
    """The inputs and the sizes that a traced tensor was computed from. TorchScript's graph has no public reader."""
    pending, seen = [torch._C._get_value_trace(tensor)], set()  # type: ignore[attr-defined]
    while pending:
        if (value := pending.pop()).unique() in seen:
            continue
        seen.add(value.unique())
        if (kind := value.node().kind()) in ("prim::Param", "aten::size", "aten::numel"):
            yield value
        elif kind not in ("prim::TracedAttr", "prim::GetAttr"):
            pending.extend(value.node().inputs())
