"""Making an ONNX graph raise for inputs that it was not exported for.

ONNX has no assertion. A `Reshape` that cannot succeed raises on every provider, and the error shows its node's name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxscript import ir

from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.tracing import conditions
from lightning_forge.exporter.tracing.constraints import REFUSAL, ShapeConstraint

_OPERATORS = {
    "add": "Add",
    "mul": "Mul",
    "remainder": "Mod",
    "maximum": "Max",
    "minimum": "Min",
    "eq": "Equal",
    "le": "LessOrEqual",
    "lt": "Less",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
}


def check_inputs(
    graph: ir.Graph, inputs: Mapping[str, ir.Value], axes: DynamicAxes, constraints: Sequence[ShapeConstraint]
) -> None:
    """Check symbolic constraints before anything else runs. `axes` may name only inputs that are in `inputs`."""
    if not constraints:
        return
    builder = _Builder(inputs)
    readers = {inputs[name]: list(inputs[name].uses()) for name, _ in axes.names}
    zero = builder.zero_if(
        {constraint.text: conditions.express(constraint.condition, axes, builder.emit) for constraint in constraints}
    )
    for value, uses in readers.items():
        checked = builder.after(zero, value)
        for node, index in uses:
            node.replace_input_with(index, checked)
    graph.insert_before(graph[0], builder.nodes) if len(graph) else graph.extend(builder.nodes)


def check_outputs(graph: ir.Graph, holds: Mapping[str, ir.Value]) -> None:
    """Give no output unless each of these booleans, which the graph computes, is true."""
    if holds:
        builder = _Builder({})
        zero = builder.zero_if(holds)
        graph.outputs[:] = [builder.after(zero, value) for value in graph.outputs]
        graph.extend(builder.nodes)


class _Builder:
    """Collects new nodes, in an order in which they can run."""

    def __init__(self, inputs: Mapping[str, ir.Value]) -> None:
        self._inputs = inputs
        self.nodes: list[ir.Node] = []

    def call(self, operator: str, *operands: ir.Value, name: str | None = None, **attributes: Any) -> ir.Value:
        self.nodes.append(node := ir.node(operator, operands, attributes, name=name or f"check_{len(self.nodes)}"))
        node.outputs[0].name = f"check.{len(self.nodes)}"
        return node.outputs[0]

    def emit(self, operation: str, *operands: Any) -> ir.Value:
        """One step of `conditions.express`."""
        if operation == "constant":
            return self.call("Constant", value=ir.tensor(operands, ir.DataType.INT64))
        if operation == "size":
            return self.call(
                "Gather", self.call("Shape", self._inputs[operands[0]]), self.emit("constant", operands[1])
            )
        if operation == "ne":
            return self.call("Not", self.emit("eq", *operands))
        if operation == "floor_divide":  # `Div` rounds towards zero
            return self.call("Div", self.call("Sub", operands[0], self.emit("remainder", *operands)), operands[1])
        return self.call(_OPERATORS[operation], *operands)

    def zero_if(self, holds: Mapping[str, ir.Value]) -> ir.Value:
        """A zero whose computation raises with the text of the first condition that is false."""
        zero = self.emit("constant", 0)
        for text, value in holds.items():
            size = self.call("Sub", self.emit("constant", 2), self.call("Cast", value, to=int(ir.DataType.INT64)))
            zero = self.call("Reshape", zero, size, name=REFUSAL + text)
        return zero

    def after(self, zero: ir.Value, value: ir.Value) -> ir.Value:
        """`value` unchanged, but not before `zero` is known, so that no runtime drops the checks as unused."""
        checked = self.call("Reshape", value, self.call("Add", self.call("Shape", value), zero))
        checked.type, checked.shape = value.type, value.shape
        return checked
