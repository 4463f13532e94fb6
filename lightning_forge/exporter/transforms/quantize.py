"""int8 quantization of an ONNX file, with ONNX Runtime's quantizer. It is meant for a child process."""

import collections
import dataclasses
import itertools
import math
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxscript import ir

from lightning_forge.exporter.formats.onnx import storage

Mode = Literal["dynamic", "static"]
Array = np.ndarray[Any, Any]
Feed = Mapping[str, Array]

# For each operator with weights: which of its inputs they are.
_WEIGHT_INPUT = {"MatMul": 1, "Gemm": 1, "Conv": 1, "LSTM": 1, "Gather": 0}
_OPERATORS = {
    "dynamic": ["MatMul", "Gemm", "LSTM", "Gather", "Transpose"],
    # The operators between convolutions too, so that activations stay in int8 from one to the next.
    "static": [
        "Conv",
        "Gemm",
        "MatMul",
        "Add",
        "Relu",
        "Clip",
        "MaxPool",
        "AveragePool",
        "GlobalAveragePool",
        "Concat",
    ],
}
_WEIGHT_LEVELS, _ACTIVATION_LEVELS = 64, 255


@dataclasses.dataclass(frozen=True)
class Layer:
    """A node with weights.

    Attributes:
        input: The name of its first input.
        fed_by: The node that computes that input, if it has no weights itself.
        weight: The name of its initializer.
        size: The number of weights.
        energy: The sum of their squares, by which the model's own parameter can be recognized.
        noise: An estimate of the power of the error that quantizing it adds, as a share of that of its output.
    """

    node: str
    operator: str
    input: str
    fed_by: str | None
    weight: str
    size: int
    energy: float
    noise: float

    def is_quantized_by(self, mode: Mode) -> bool:
        """Whether that mode quantizes this kind of layer."""
        return self.operator in _OPERATORS[mode]


def analyse(file: str, feed: Feed) -> list[Layer]:
    """Return the layers of a float model, the most sensitive first, judged from one run on `feed`."""
    model = onnx.load(file, load_external_data=False)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [
        node
        for node in model.graph.node
        if node.op_type in _WEIGHT_INPUT
        and (weight := initializers.get(node.input[_WEIGHT_INPUT[node.op_type]])) is not None
        and weight.data_type == onnx.TensorProto.FLOAT
        and len(weight.dims) > 1
    ]
    watched = [name for node in nodes for name in (node.input[0], _first_output(node)) if name not in initializers]
    statistics = _statistics(file, list(dict.fromkeys(watched)), feed)
    producers = {
        name: node.name for node in model.graph.node if node.op_type not in _WEIGHT_INPUT for name in node.output
    }
    layers = []
    for node in nodes:
        tensor = initializers[node.input[_WEIGHT_INPUT[node.op_type]]]
        weight = numpy_helper.to_array(tensor, os.path.dirname(file))
        channels, energy = _by_output_channel(node, weight), float(np.square(weight, dtype=np.float64).sum())
        if node.op_type == "Gather":  # one scale for the whole table
            noise = (np.abs(weight).max() / _WEIGHT_LEVELS) ** 2 / 12
        else:
            extent, power = statistics.get(node.input[0], (0.0, 0.0))
            from_weights = np.mean((np.abs(channels).max(1) / _WEIGHT_LEVELS) ** 2) * channels.shape[1] * power
            noise = ((extent / _ACTIVATION_LEVELS) ** 2 * energy / len(channels) + from_weights) / 12
        share = np.nan_to_num(noise / max(statistics[_first_output(node)][1], 1e-30), nan=np.inf)
        fed_by = producers.get(node.input[0])
        layers.append(
            Layer(node.name, node.op_type, node.input[0], fed_by, tensor.name, weight.size, energy, float(share))
        )
    return sorted(layers, key=lambda layer: -layer.noise)


def suitable_modes(layers: Sequence[Layer]) -> list[Mode]:
    """Return the modes worth trying, the better first. Only static quantization makes a convolution faster."""
    in_convolutions = sum(layer.size for layer in layers if layer.operator == "Conv")
    if 2 * in_convolutions > sum(layer.size for layer in layers):
        return ["static"]
    return ["dynamic", "static"] if in_convolutions else ["dynamic"]


def quantize(
    source: str, target: str, mode: Mode, in_float: Collection[Layer], calibration: Sequence[Feed]
) -> tuple[str, dict[str, str]]:
    """Write `source` to `target` in int8, but for the layers `in_float`. Returns the checksums, as `storage.save`."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(source)) as folder:
        written = os.path.join(folder, "model.onnx")
        options = {
            "op_types_to_quantize": _OPERATORS[mode],
            # The dynamic quantizer first turns a Gemm into a MatMul, which it renames.
            "nodes_to_exclude": [name for layer in in_float for name in (layer.node, f"{layer.node}_MatMul")]
            + [layer.fed_by for layer in in_float if layer.fed_by],
            "per_channel": True,
            # 7-bit weights. With 8, x86 CPUs without VNNI saturate, so the result would depend on the server.
            "reduce_range": True,
            "weight_type": quantization.QuantType.QInt8,
            "use_external_data_format": bool(storage.inspect(source).data),
        }
        if mode == "dynamic":
            quantization.quantize_dynamic(source, written, **options)
        else:
            reader, unsigned = _Batches(calibration), quantization.QuantType.QUInt8
            only_weights = {"MatMulConstBOnly": True}
            corrected = os.path.join(folder, "corrected.onnx")
            _correct_biases(source, corrected, {layer.node for layer in in_float}, calibration)
            quantization.quantize_static(
                corrected, written, reader, activation_type=unsigned, extra_options=only_weights, **options
            )
        model = ir.load(written)
        if mode == "static":
            _feed_floats(model.graph, in_float)
        model.metadata_props.pop("onnx.infer", None)
        return storage.save(model, target)


def input_names(file: str) -> list[str]:
    """Return the names of the inputs that a file needs."""
    graph = onnx.load(file, load_external_data=False).graph
    optional = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in optional and value.type.HasField("tensor_type")]


def _correct_biases(source: str, target: str, in_float: Collection[str], calibration: Sequence[Feed]) -> None:
    """Round the convolutions' weights as the quantizer will, and take the mean error that this causes off each bias.

    After a ReLU, inputs have a large mean, so rounding errors shift a whole output channel (Nagel et al., 2019).
    """
    model = onnx.load(source, load_external_data=False)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    uses = collections.Counter(name for node in model.graph.node for name in node.input)
    convolutions = [
        node
        for node in model.graph.node
        if node.op_type == "Conv" and node.name not in in_float and len(node.input) == 3
        if all(name in initializers and uses[name] == 1 for name in node.input[1:])
    ]
    pooled = _run_with(source, [(node.input[0], "GlobalAveragePool") for node in convolutions], calibration)
    onnx.load_external_data_for_model(model, os.path.dirname(source))
    for node in convolutions:
        weight, bias = (numpy_helper.to_array(initializers[name]) for name in node.input[1:])
        step = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True).clip(1e-30) / _WEIGHT_LEVELS
        rounded = (weight / step).round() * step
        means = np.concatenate([batch[node.input[0], "GlobalAveragePool"] for batch in pooled]).mean(0)
        by_group = means.reshape(-1, 1, weight.shape[1])
        errors = (rounded - weight).reshape(len(by_group), -1, weight.shape[1], math.prod(weight.shape[2:])).sum(-1)
        for name, value in zip(node.input[1:], (rounded, bias - (errors * by_group).sum(-1).ravel()), strict=True):
            initializers[name].CopyFrom(numpy_helper.from_array(value.astype(np.float32), name))
    onnx.save(model, target, save_as_external_data=True)


def _feed_floats(graph: ir.Graph, layers: Collection[Layer]) -> None:
    """Give the layers their inputs unquantized, and through a `Sum` of one operand, which changes nothing.

    When ONNX Runtime loads a file, it quantizes the float weights of any layer that stands directly between int8
    activations, with one scale for the whole tensor. It would remove an `Identity` first.
    """
    values = {value.name: value for value in (*graph.inputs, *(output for node in graph for output in node.outputs))}
    inputs = {layer.node: values[layer.input] for layer in layers if layer.input in values}
    for node in [node for node in graph if node.name in inputs]:
        barrier = ir.node("Sum", [inputs[str(node.name)]], name=f"{node.name}_in_float")
        barrier.outputs[0].name = barrier.name
        graph.insert_before(node, barrier)
        node.replace_input_with(0, barrier.outputs[0])


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _first_output(node: onnx.NodeProto) -> str:
    return str(next(name for name in node.output if name))


def _by_output_channel(node: onnx.NodeProto, weight: Array) -> Array:
    """The weights as a matrix with one row for each output channel."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    if node.op_type == "MatMul" or (node.op_type == "Gemm" and not is_transposed):
        return weight.reshape(-1, weight.shape[-1]).T
    return weight.reshape(-1, weight.shape[-1]) if node.op_type == "LSTM" else weight.reshape(len(weight), -1)


def _statistics(file: str, names: list[str], feed: Feed) -> dict[str, tuple[float, float]]:
    """Return the range and the mean square of the named values."""
    reductions = ("ReduceMin", "ReduceMax", "ReduceSumSquare", "Size")
    (results,) = _run_with(file, list(itertools.product(names, reductions)), [feed])
    statistics = {}
    for name in names:
        low, high, energy, size = (results[name, operator].item() for operator in reductions)
        statistics[name] = max(high, 0) - min(low, 0), energy / max(size, 1)
    return statistics


def _run_with(file: str, wanted: list[tuple[str, str]], feeds: Sequence[Feed]) -> list[dict[tuple[str, str], Array]]:
    """For each feed, return each wanted `(value, operator)`. They are reduced in the graph, which saves memory."""
    if not (outputs := {pair: ".".join(pair) for pair in wanted}):
        return [{} for _ in feeds]
    model = onnx.load(file, load_external_data=False)
    for (name, operator), output in outputs.items():
        model.graph.node.append(helper.make_node(operator, [name], [output]))
        model.graph.output.append(helper.make_empty_tensor_value_info(output))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    onnx.save(model, watched := f"{file}.watched.onnx")  # beside its data
    session = onnxruntime.InferenceSession(watched, options, ["CPUExecutionProvider"])
    os.remove(watched)
    return [dict(zip(outputs, session.run(list(outputs.values()), feed), strict=True)) for feed in feeds]
