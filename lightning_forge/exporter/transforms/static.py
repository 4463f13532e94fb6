"""Static int8 quantization of convolutions, with ONNX Runtime's quantizer."""

import collections
import math
import os
from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxscript import ir

from lightning_forge.exporter.onnx_graph import ancestors
from lightning_forge.exporter.transforms import rounding
from lightning_forge.exporter.transforms.layers import Feed, Layer, run_with

# With these in int8 too, activations stay in int8 from one convolution to the next.
_BETWEEN = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


def quantize(
    source: str,
    graph: ir.Graph,
    chosen: Collection[Layer],
    layers: Collection[Layer],
    feeds: Sequence[Feed],
    folder: str,
) -> ir.Model:
    """Return the model in `source`, whose graph is `graph`, with the `chosen` of its layers in int8.

    What follows the last layers stays in float, since one range could not hold scores beside boxes.
    """
    names, weighted = {layer.node for layer in chosen}, {layer.node for layer in layers}
    in_float = {node.name: node for node in graph if node.name in weighted - names}
    inner = ancestors((node.inputs[0] for node in graph if node.name in weighted), lambda node: True)
    for node in graph:
        sources = [value.producer() for value in node.inputs if value is not None]
        feeds_a_float = any(reader.op_type == "Conv" and reader.name in in_float for reader in node.successors())
        is_between = node.op_type in _BETWEEN and node in inner and any(x and x.name in names for x in sources)
        if is_between and (node.op_type in ("Relu", "Clip") or not feeds_a_float):
            names.add(str(node.name))
    corrected, written = (os.path.join(folder, name) for name in ("corrected.onnx", "int8.onnx"))
    _correct_biases(source, corrected, names, feeds)
    quantization.quantize_static(
        corrected,
        written,
        _Batches(
            [{x.name: feed[str(x.name)] for x in graph.inputs if x.name and not x.is_initializer()} for feed in feeds]
        ),
        op_types_to_quantize=["Conv", *_BETWEEN],
        nodes_to_quantize=list(names),
        per_channel=True,
        reduce_range=True,  # see `rounding.ROW_LEVELS`
        weight_type=quantization.QuantType.QInt8,
        activation_type=quantization.QuantType.QUInt8,
        use_external_data_format=True,
    )
    model = ir.external_data.load_to_model(ir.load(written))  # the folder will be gone
    _keep_in_float(model.graph, in_float.keys())
    model.metadata_props.pop("onnx.infer", None)
    return model


def _correct_biases(source: str, target: str, names: Collection[str], feeds: Sequence[Feed]) -> None:
    """Round the convolutions' weights as the quantizer will, and take the mean error that this causes off each bias.

    After a ReLU, inputs have a large mean, so rounding errors shift a whole output channel (Nagel et al., 2019).
    """
    model, watched = onnx.load(source), onnx.load(source, load_external_data=False)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    uses = collections.Counter(name for node in model.graph.node for name in node.input)
    convolutions = {
        f"{node.name}.mean": node
        for node in model.graph.node
        if node.op_type == "Conv" and node.name in names and len(node.input) == 3
        if all(name in initializers and uses[name] == 1 for name in node.input[1:])
    }
    watched.graph.node.extend(
        helper.make_node("GlobalAveragePool", x.input[:1], [name]) for name, x in convolutions.items()
    )
    pooled = run_with(watched, source, list(convolutions), feeds)
    for output, node in convolutions.items():
        weight, bias = (numpy_helper.to_array(initializers[name]) for name in node.input[1:])
        rounded = np.multiply(*rounding.by_axis(weight, tuple(range(1, weight.ndim)), rounding.ROW_LEVELS))
        by_group = np.concatenate([batch[output] for batch in pooled]).mean(0).reshape(-1, 1, weight.shape[1])
        errors = (rounded - weight).reshape(len(by_group), -1, weight.shape[1], math.prod(weight.shape[2:])).sum(-1)
        for name, value in zip(node.input[1:], (rounded, bias - (errors * by_group).sum(-1).ravel()), strict=True):
            initializers[name].CopyFrom(numpy_helper.from_array(value.astype(np.float32), name))
    onnx.save(model, target, save_as_external_data=True)


def _keep_in_float(graph: ir.Graph, names: Collection[str | None]) -> None:
    """Give the convolutions of these names their inputs through a `Sum` of one operand, which changes nothing.

    When ONNX Runtime loads a file, it quantizes the float weights of any layer that stands directly between int8
    activations, with one scale for the whole tensor. It would remove an `Identity` first.
    """
    for node in [node for node in graph if node.name in names and node.op_type.startswith("Conv")]:
        barrier = ir.node("Sum", node.inputs[:1], name=f"{node.name}_in_float")
        barrier.outputs[0].name = barrier.name
        graph.insert_before(node, barrier)
        node.replace_input_with(0, barrier.outputs[0])


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)
