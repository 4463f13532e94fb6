"""Preparing the inputs, outputs and axes of a translated ONNX model for others to use."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from lightning_forge.exporter.formats.onnx import checks
from lightning_forge.exporter.tracing import conditions
from lightning_forge.exporter.tracing.base import Traced, TraceRequest
from lightning_forge.exporter.tracing.constraints import ShapeConstraint


def unread_fields(traced: Traced) -> list[str]:
    """Return the inputs that are fields of a batch, not the method's own arguments, and that nothing reads."""
    interface, axes = traced.request.interface, traced.request.axes
    inputs = dict(zip(interface.names, traced.program.model.graph.inputs, strict=True))
    keywords = interface.call.kwargs.keys() - interface.target.signature().parameters.keys()
    unread = [
        name
        for name, value in inputs.items()
        if (name in keywords or name not in interface.arguments) and not value.uses() and not value.is_graph_output()
    ]
    # An axis that only such inputs have may still have decided a branch.
    tested = conditions.axes_in(traced.constraints, axes) if traced.program.conditions is None else []
    needed = [group[0][0] for group in map(axes.groups.__getitem__, tested) if all(name in unread for name, _ in group)]
    return [name for name in unread if name not in needed]


def prepare(traced: Traced, constraints: Sequence[ShapeConstraint]) -> list[str]:
    """Name everything, make the graph check `constraints`, and drop the tracer's notes. Returns what it checks."""
    program, request, optional = traced.program, traced.request, unread_fields(traced)
    graph = program.model.graph
    inputs = dict(zip(request.interface.names, graph.inputs, strict=True))
    _name_axes(graph, inputs, request)
    if program.conditions is None:
        constraints = conditions.essential(constraints)
        groups = {
            label: tuple(slot for slot in group if slot[0] not in optional)
            for label, group in request.axes.groups.items()
        }
        axes = dataclasses.replace(request.axes, groups={label: group for label, group in groups.items() if group})
        checks.check_inputs(graph, inputs, axes, constraints)
    else:
        dropped = {constraint.text for constraint in traced.constraints if constraint not in constraints}
        checks.check_outputs(graph, {text: value for text, value in program.conditions.items() if text not in dropped})
    _name_values(graph, list(inputs), program.outputs)
    for name in optional:
        _make_optional(graph, inputs[name])
    parts: list[Any] = [program.model, graph, *graph.all_nodes(), *_values(graph)]
    for part in parts:
        part.metadata_props.clear()  # stack traces, with the paths of this machine
        part.doc_string = None
    program.model.metadata_props.update(request.settings.metadata)
    return [constraint.text for constraint in constraints]


def _make_optional(graph: ir.Graph, value: ir.Value) -> None:
    """An input that has an initializer may be fed, but need not be. Its dynamic axes are tied to no others."""
    assert value.shape is not None
    assert value.dtype is not None
    sizes = [size if isinstance(size, int) else None for size in value.shape]
    value.shape = ir.Shape(sizes)
    value.const_value = ir.tensor(np.zeros([size or 0 for size in sizes], value.dtype.numpy()), name=value.name)
    graph.register_initializer(value)


def _values(graph: ir.Graph) -> list[ir.Value]:
    given = (value for part in (graph, *graph.subgraphs()) for value in (*part.inputs, *part.initializers.values()))
    return [*given, *(value for node in graph.all_nodes() for value in node.outputs)]


def _name_axes(graph: ir.Graph, inputs: dict[str, ir.Value], request: TraceRequest) -> None:
    """Give the tracer's symbols, such as `s77`, the names of the axes."""
    names: dict[str, str] = {}
    for (name, axis), label in request.axes.names.items():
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


def _name_values(graph: ir.Graph, inputs: list[str], outputs: Sequence[str]) -> None:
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
