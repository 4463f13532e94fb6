"""Writing an ONNX file with its weights in fewer bits. It is meant for a child process.

No form lets a row of a batch affect another: activations are scaled by fixed ranges, or by each row's own.
"""

import functools
import os
import tempfile
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import numpy as np
from onnxscript import ir

from lightning_forge.exporter.formats.onnx import storage
from lightning_forge.exporter.onnx_graph import MICROSOFT, Array, Editor, constant
from lightning_forge.exporter.transforms import layers, rounding
from lightning_forge.exporter.transforms.layers import Activations, Feed, Layer

Form = Literal["int8, static", "int8, dynamic", "int8, blocks", "int4, blocks"]
STATIC: Form = "int8, static"
DYNAMIC: Form = "int8, dynamic"
BLOCKS: Form = "int8, blocks"
INT4: Form = "int4, blocks"

_FLOAT = int(ir.DataType.FLOAT)
_INT8_ACTIVATIONS = 4  # `MatMulNBits` then multiplies integers, with a scale for each block of each row
_MEASURED_BATCHES = 8


class Quantizer:
    """Quantizes the float model in `file`, in one form after another.

    `feeds` show which layers are sensitive. They decide ranges and rounding only if they `are_real`.
    """

    def __init__(self, file: str, feeds: Sequence[Feed], are_real: bool) -> None:
        self._are_real = are_real
        self._file, self._feeds, self._model = file, feeds, ir.load(file)
        self._layers = layers.find_layers(self._model.graph)
        self._rounded: dict[Any, tuple[Array, ...]] = {}

    def all_layers(self) -> list[Layer]:
        """Return the layers in the order in which they run."""
        return self._layers

    def noise(self, form: Form) -> dict[Layer, float]:
        """Return how sensitive each layer is that `form` may keep wider."""
        if form != INT4:
            return {x: layers.noise(x, self._weight(x), self._seen.get(x), of_activations=True) for x in self._layers}
        return {
            x: layers.noise(x, self._weight(x), self._seen.get(x), of_activations=False) / x.size for x in self._narrow
        }

    def write(self, target: str, form: Form, wider: Collection[Layer]) -> tuple[str, dict[str, str]]:
        """Write one form. The layers `wider` stay in float, or in 8 bits under int4. Returns as `storage.save`."""
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
            calibrated = [x for x in self._layers if form == STATIC and x.kind == "convolution" and not x.is_last]
            if calibrated := [layer for layer in calibrated if layer not in wider]:
                from lightning_forge.exporter.transforms import static  # ONNX Runtime's quantizer imports torch

                model = static.quantize(self._file, self._model.graph, calibrated, self._layers, self._feeds, folder)
            else:
                model = self._model.clone()
            op, nodes = Editor(model, "quantized"), {node.name: node for node in model.graph}
            shared = functools.cache(lambda *key: [op.constant(part) for part in self._rounded[key]])

            def rounded(layer: Layer, how: str, compute: Callable[[Array], tuple[Array, ...]]) -> list[ir.Value]:
                """Each weight is rounded and stored once, however many layers use it."""
                key = layer.weight, how, layer.kind == "linear" and layer.is_transposed
                if key not in self._rounded:
                    self._rounded[key] = compute(self._weight(layer))
                return shared(*key)

            for layer in self._layers:
                if layer not in calibrated and (form == INT4 or layer not in wider):
                    own = BLOCKS if form == INT4 and (layer in wider or layer not in self._narrow) else form
                    self._rewrite(op, nodes[layer.node], layer, own, functools.partial(rounded, layer))
            op.finish()
            return storage.save(model, target)

    def _rewrite(self, op: Editor, node: ir.Node, layer: Layer, form: Form, rounded: Any) -> None:
        (x, *_), by_output = node.inputs, functools.partial(layers.by_output, layer)
        shape, is_in_blocks = list(self._model.graph.initializers[layer.weight].shape or ()), form in (BLOCKS, INT4)
        if layer.kind == "table" and is_in_blocks and not int(shape[1]) % rounding.BLOCK:  # type: ignore[arg-type]
            values, scales = rounded("blocks", rounding.in_8_bit_blocks)  # which an output layer may share
            ids = node.inputs[1]
            scales = op("Unsqueeze", op("Gather", scales, ids), [-1])
            rows = op("Mul", op("Sub", op("Cast", op("Gather", values, ids), to=_FLOAT), np.float32(128)), scales)
            result = op("Reshape", rows, op("Concat", op("Shape", ids), shape[1:], axis=0))
        elif layer.kind == "table":
            values, scales = (
                op("Gather", each, node.inputs[1]) for each in rounded("table", lambda w: rounding.by_axis(w, 1))
            )
            result = op("Mul", op("Cast", values, to=_FLOAT), scales)
        elif layer.kind == "linear" and is_in_blocks:
            outputs, inputs = shape[::-1] if layer.is_transposed else shape
            if form == INT4:
                powers = self._seen[layer].powers if self._are_real else np.ones(inputs)  # type: ignore[arg-type]
                parts = rounded("int4", lambda w: rounding.in_4_bit_blocks(by_output(w), powers))
            else:
                parts = rounded("blocks", lambda w: rounding.in_8_bit_blocks(by_output(w)))
            options = {
                "bits": 4 if form == INT4 else 8,
                "block_size": rounding.BLOCK,
                "accuracy_level": _INT8_ACTIVATIONS,
            }
            result = op("MatMulNBits", x, *parts, domain=MICROSOFT, K=inputs, N=outputs, **options)
        elif layer.kind in ("linear", "stack") and not is_in_blocks:
            result = _product_by_rows(op, x, *rounded("rows", functools.partial(_columns, layer)))
        else:  # ONNX Runtime makes floats of these once, when it loads the file
            values, scales = rounded("stored", lambda w: rounding.by_axis(w, _inner_axes(layer, w)))
            weight, use = op("Mul", op("Cast", values, to=_FLOAT), scales), node.inputs[layer.index]
            is_flipped = use is not None and use.name != layer.weight
            return node.replace_input_with(layer.index, op("Transpose", weight) if is_flipped else weight)
        if node.op_type == "Gemm" and len(node.inputs) > 2 and node.inputs[2] is not None:
            result = op("Add", result, node.inputs[2])
        return op.replace(node.outputs[0], result)

    def _weight(self, layer: Layer) -> Array:
        data = constant(self._model.graph.initializers[layer.weight])
        assert data is not None
        return data

    @functools.cached_property
    def _narrow(self) -> set[Layer]:
        """The layers that may have 4 bits. One that is tied to a table shares its 8."""
        tables = {layer.weight for layer in self._layers if layer.kind == "table"}
        return {layer for layer in self._layers if layer.kind == "linear" and layer.weight not in tables}

    @functools.cached_property
    def _seen(self) -> dict[Layer, Activations]:
        return layers.measure(self._file, self._layers, self._feeds[:_MEASURED_BATCHES])


def _columns(layer: Layer, weight: Array) -> tuple[Array, Array]:
    matrices = weight if layer.kind == "stack" or layer.is_transposed else weight.T
    values, scales = rounding.by_axis(matrices, -2, rounding.ROW_LEVELS)
    return np.ascontiguousarray(values), scales if layer.kind == "stack" else scales[0]


def _inner_axes(layer: Layer, weight: Array) -> int | tuple[int, ...]:
    """The axes within one output channel."""
    if layer.kind == "stack":
        return -2
    return -1 if layer.kind == "other" and weight.ndim < 4 else tuple(range(1, weight.ndim))


def _product_by_rows(op: Editor, x: ir.Value | None, values: ir.Value, scales: ir.Value) -> ir.Value:
    """An integer product for which each row of `x` is scaled by its own peak."""
    is_input = op.model.opset_imports[""] >= 18
    high, low = (op(name, x, [-1]) if is_input else op(name, x, axes=[-1]) for name in ("ReduceMax", "ReduceMin"))
    peak = op("Max", high, op("Neg", low), np.float32(1e-30))
    step, middle = np.float32(1 / 127), np.uint8(128)
    rows = op("QuantizeLinear", op("Div", x, peak), step, middle)
    return op("Mul", op("MatMulIntegerToFloat", rows, values, step, scales, middle, domain=MICROSOFT), peak)
