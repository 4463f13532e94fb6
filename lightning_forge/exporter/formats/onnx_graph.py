"""Preparing a translated ONNX graph for others to run."""

import itertools
import re
from typing import Any

from onnxscript import ir

from lightning_forge.exporter import conditions
from lightning_forge.exporter.formats import Job
from lightning_forge.exporter.limits import REFUSAL, Limit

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


def prepare(model: ir.Model, job: Job, limits: list[Limit], outputs: list[str]) -> None:
    """Name the axes, inputs and outputs, make the graph check `limits`, and drop what the tracer noted in it."""
    _name_axes(model.graph, job)
    _enforce(model.graph, job, limits)
    _name_values(model.graph, job.interface.names, outputs)
    parts: list[Any] = [model, model.graph, *model.graph.all_nodes(), *_values(model.graph)]
    for part in parts:
        part.metadata_props.clear()  # stack traces, with the paths of this machine
        part.doc_string = None


def _values(graph: ir.Graph) -> list[ir.Value]:
    graphs = [graph, *graph.subgraphs()]
    given = (value for each in graphs for value in (*each.inputs, *each.initializers.values()))
    return [*given, *(value for node in graph.all_nodes() for value in node.outputs)]


def _name_axes(graph: ir.Graph, job: Job) -> None:
    """Give the tracer's symbols, such as `s77`, the names of the axes."""
    inputs, names = dict(zip(job.interface.names, graph.inputs, strict=True)), dict[str, str]()
    for (name, axis), label in job.axes.names.items():
        shape = inputs[name].shape
        assert shape is not None
        names.setdefault(str(shape[axis]), label)
        inputs[name].shape = ir.Shape([label if index == axis else size for index, size in enumerate(shape)])

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or size.value is None:
            return size
        return names.get(size.value) or re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), size.value)

    for value in _values(graph):
        if value.shape is not None and not value.shape.is_static() and not value.is_graph_input():
            value.shape = ir.Shape(list(map(renamed, value.shape)))


def _name_values(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.append(copy := ir.node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = copy.outputs[0]
    names = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
    values = _values(graph)
    taken = {*names.values(), *(value.name for value in values)}
    for value in values:
        if value not in names and value.name in (*inputs, *outputs):
            value.name = next(name for count in itertools.count() if (name := f"{value.name}_{count}") not in taken)
            taken.add(value.name)
    for value, name in names.items():
        value.name = name


def _enforce(graph: ir.Graph, job: Job, limits: list[Limit]) -> None:
    """ONNX has no assertion. A `Reshape` that cannot succeed raises on every provider, and shows its node's name."""
    if not limits:
        return
    inputs = dict(zip(job.interface.names, graph.inputs, strict=True))
    uses = {
        value: list(value.uses()) for name, value in inputs.items() if any(name == each for each, _ in job.axes.names)
    }
    nodes: list[ir.Node] = []

    def call(operator: str, *operands: ir.Value, name: str | None = None, **attributes: Any) -> ir.Value:
        nodes.append(ir.node(operator, operands, attributes, name=name or f"limits_{len(nodes)}"))
        nodes[-1].outputs[0].name = f"limits.{len(nodes)}"
        return nodes[-1].outputs[0]

    def emit(operation: str, *operands: Any) -> ir.Value:
        if operation == "constant":
            return call("Constant", value=ir.tensor(operands, ir.DataType.INT64))
        if operation == "size":
            return call("Gather", call("Shape", inputs[operands[0]]), emit("constant", operands[1]))
        if operation == "ne":
            return call("Not", emit("eq", *operands))
        if operation == "floor_divide":  # `Div` rounds towards zero
            return call("Div", call("Sub", operands[0], emit("remainder", *operands)), operands[1])
        return call(_OPERATORS[operation], *operands)

    zero = emit("constant", 0)
    for limit in limits:
        holds = call("Cast", conditions.spell(limit.condition, job.axes, emit), to=int(ir.DataType.INT64))
        zero = call("Reshape", zero, call("Sub", emit("constant", 2), holds), name=REFUSAL + limit.text)
    for value, readers in uses.items():  # nothing may run before the checks, nor drop them as unused
        checked = call("Reshape", value, call("Add", call("Shape", value), zero))
        checked.type, checked.shape = value.type, value.shape
        for node, index in readers:
            node.replace_input_with(index, checked)
    graph.insert_before(graph[0], nodes) if len(graph) else graph.extend(nodes)
