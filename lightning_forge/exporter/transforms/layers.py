"""The layers of an ONNX model that have weights, and how much quantizing each would disturb it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import onnx
import onnxruntime
from onnxscript import ir

from lightning_forge.exporter.onnx_graph import Array, ancestors, attribute, constant, operands, sizes

Feed = Mapping[str, Array]
# "stack" is a product with several matrices at once. Of an "other", only the storage can be made smaller.
Kind = Literal["linear", "stack", "table", "convolution", "other"]

# For each operator with weights: which of its inputs they may be.
_WEIGHTS = {"MatMul": (1, 0), "Gemm": (1,), "Gather": (0,), "Conv": (1,), "ConvTranspose": (1,)}
_WEIGHTS |= dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2))


@dataclasses.dataclass(frozen=True)
class Layer:
    """One use of a weight.

    Attributes:
        node: The name of the node.
        index: Which of its inputs the weight is.
        weight: The name of the initializer.
        is_transposed: Whether a linear layer's weight is stored with a column for each output.
        size: The number of weights.
        energy: The sum of their squares, by which the model's own parameter can be recognized.
        is_last: Whether no layer with weights comes after it.
    """

    node: str
    index: int
    kind: Kind
    weight: str
    is_transposed: bool
    size: int
    energy: float
    is_last: bool = False


@dataclasses.dataclass(frozen=True)
class Activations:
    """Of a layer's input: its range, and the mean square of each channel. Of its output: the mean square."""

    extent: float
    powers: Array
    output_power: float


def find_layers(graph: ir.Graph) -> list[Layer]:
    """Return the layers in the order in which they run."""
    found = {}
    for node in graph:
        for index in _WEIGHTS.get(node.op_type, ()):
            weight, is_flipped = node.inputs[index], False
            if weight is not None and attribute(weight, "perm") == (1, 0):
                weight, is_flipped = operands(weight, "Transpose")[0], True
            data = constant(weight) if weight is not None and weight.is_initializer() else None
            if weight is None or data is None or data.dtype != np.float32 or data.ndim < 2 or not data.size:
                continue
            if np.isfinite(energy := float(np.einsum("i,i", data.ravel(), data.ravel(), dtype=np.float64))):
                is_transposed = is_flipped == bool(attribute(node.outputs[0], "transB", 0))
                kind = _kind(node, index, data.ndim, is_flipped)
                found[Layer(str(node.name), index, kind, str(weight.name), is_transposed, data.size, energy)] = node
    inner = ancestors((value for node in found.values() for value in node.inputs), lambda node: True)
    return [dataclasses.replace(layer, is_last=node not in inner) for layer, node in found.items()]


def _kind(node: ir.Node, index: int, rank: int, is_flipped: bool) -> Kind:
    output = node.outputs[0]
    is_plain = [attribute(output, *default) for default in (("alpha", 1), ("beta", 1), ("transA", 0))] == [1, 1, 0]
    if node.op_type in ("MatMul", "Gemm") and index == 1 and is_plain:
        return "linear" if rank == 2 else "stack" if len(sizes(node.inputs[0])) > 1 else "other"
    if node.op_type == "Gather" and rank == 2 and not is_flipped and not attribute(output, "axis"):
        return "table"
    return "convolution" if node.op_type == "Conv" else "other"


def by_output(layer: Layer, weight: Array) -> Array:
    """Return the weights as a matrix with one row for each output channel."""
    if layer.kind == "stack" or (layer.kind == "linear" and layer.is_transposed):
        return weight.reshape(-1, weight.shape[-1]).T
    return weight.reshape(len(weight), -1)


def measure(file: str, layers: Sequence[Layer], feeds: Sequence[Feed]) -> dict[Layer, Activations]:
    """Run the float model on `feeds`, and describe what its linear layers and convolutions get and give."""
    model = onnx.load(file, load_external_data=False)
    nodes, wanted = {node.name: node for node in model.graph.node}, {}

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"measured.{len(model.graph.node)}"
        model.graph.node.append(onnx.helper.make_node(operator, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    for layer in (layer for layer in layers if layer.kind in ("linear", "stack", "convolution")):
        x, y = nodes[layer.node].input[0], nodes[layer.node].output[0]
        squares = add("Mul", x, x)
        if layer.kind == "convolution":
            means = add("GlobalAveragePool", squares)
        else:  # as an `Einsum`, since `ReduceMean` takes its axes differently in each opset
            rows = add("Einsum", add("Flatten", squares, axis=-1), equation="ij->j")
            means = add("Div", rows, add("Cast", add("Size", x), to=onnx.TensorProto.FLOAT))
        wanted[layer] = add("ReduceMin", x), add("ReduceMax", x), means, add("ReduceMean", add("Mul", y, y))
    outputs = [name for names in wanted.values() for name in names]
    results = run_with(model, file, outputs, feeds)
    found = {}
    for layer, names in wanted.items():
        low, high, powers, output = ([result[name] for result in results] for name in names)
        if layer.kind == "convolution":
            channels = np.concatenate([each.reshape(len(each), -1) for each in powers]).mean(0)
        else:
            channels = np.mean(powers, 0) * len(powers[0])
        extent = float(max(np.max(high), 0) - min(np.min(low), 0))
        found[layer] = Activations(extent, channels, float(np.mean([x.item() for x in output])))
    return found


def run_with(model: onnx.ModelProto, file: str, outputs: list[str], feeds: Sequence[Feed]) -> list[dict[str, Array]]:
    """Return further values of `model`, which was loaded from `file`, for each feed."""
    if not outputs:
        return [{} for _ in feeds]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    onnx.save(model, watched := f"{file}.watched.onnx")  # beside its data
    session = onnxruntime.InferenceSession(watched, options, ["CPUExecutionProvider"])
    os.remove(watched)
    needed = [value.name for value in session.get_inputs()]
    return [dict(zip(outputs, session.run(outputs, {x: feed[x] for x in needed}), strict=True)) for feed in feeds]


def noise(layer: Layer, weight: Array, seen: Activations | None, *, of_activations: bool) -> float:
    """Estimate the power of the error that 8 bits add to a layer's output, as a share of that of the output."""
    rows = by_output(layer, weight)
    steps = float(np.mean((np.abs(rows).max(1) / 64) ** 2))
    if seen is None:
        return steps / 12 / max(layer.energy / layer.size, 1e-30)
    error = steps * rows.shape[1] * float(seen.powers.mean())
    error += of_activations * (seen.extent / 255) ** 2 * layer.energy / len(rows)
    return float(np.nan_to_num(error / 12 / max(seen.output_power, 1e-30), nan=np.inf))
