"""Reading what an ONNX file declares."""

import onnx
import torch

from lightning_forge.exporter.formats.base import FileInfo

_FLOATS = {
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.BFLOAT16: torch.bfloat16,
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
}


def inspect(file: str) -> FileInfo:
    """Read the dtype, the dynamic axes, the opset and the names of the data files."""
    model = onnx.load(file, format="protobuf", load_external_data=False)
    inputs, weights = {value.name: value.type.tensor_type for value in model.graph.input}, model.graph.initializer
    input_dtypes = [_FLOATS[kind.elem_type] for kind in inputs.values() if kind.elem_type in _FLOATS]
    weight_dtypes = [_FLOATS[weight.data_type] for weight in weights if weight.data_type in _FLOATS]
    narrowest = min(weight_dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    dynamic = [
        (name, axis)
        for name, kind in inputs.items()
        for axis, size in enumerate(kind.shape.dim)
        if not size.HasField("dim_value")
    ]
    data = {entry.value for weight in weights for entry in weight.external_data if entry.key == "location"}
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    return FileInfo(input_dtypes[0] if input_dtypes else narrowest, tuple(dynamic), opset, tuple(sorted(data)))
