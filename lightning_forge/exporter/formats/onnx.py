"""ONNX: translating a traced program, and preparing the graph for others to run."""

import itertools
import re
import traceback
from typing import Any

import onnxscript
import torch
from onnxscript import ir
from torch import fx

from lightning_forge.errors import ExportError
from lightning_forge.exporter import conditions, diagnosis, internals
from lightning_forge.exporter.formats import Choose, Job, Written, onnx_file
from lightning_forge.exporter.formats.onnx_file import inspect
from lightning_forge.exporter.formats.onnx_runtime import device_problem, load
from lightning_forge.exporter.formats.program import Trace, traced
from lightning_forge.exporter.limits import REFUSAL, Limit

__all__ = ["TIED_TO_DEVICE", "device_problem", "inspect", "load", "rehearse", "write"]

TIED_TO_DEVICE = False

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


def write(job: Job, file: str, choose: Choose) -> Written:
    """Trace and translate the model, and save it with named inputs, outputs and axes."""
    with traced(job, flat=True) as trace:
        model = _translate(trace, optimize=True)
        found = trace.limits()
    limits = conditions.essential(choose(found))
    _name_axes(model.graph, job)
    _enforce(model.graph, job, limits)
    _name_values(model.graph, job.interface.names, trace.outputs)
    parts: list[Any] = [model, model.graph, *model.graph.all_nodes(), *_values(model.graph)]
    for part in parts:
        part.metadata_props.clear()  # stack traces, with the paths of this machine
        part.doc_string = None
    sha256, data = onnx_file.save(model, file)
    return Written(tuple(limit.text for limit in limits), model.opset_imports[""], sha256, data)


def rehearse(job: Job) -> list[str]:
    """Trace and translate the model."""
    with traced(job, flat=True) as trace:
        _translate(trace, optimize=False)
        trace.limits()
    return []


def _translate(trace: Trace, *, optimize: bool) -> ir.Model:
    target, opset = trace.job.interface.target, trace.job.settings.opset
    if trace.pinned() is not None:
        trace.limits()
    for module in trace.program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _adapt_attention(module)
    try:
        with internals.one_onnx_registry():
            translated = torch.onnx.export(trace.program, opset_version=opset, optimize=optimize, verbose=False)
    except Exception as error:
        advice = "Replace that layer with `swaps=`, or export to .pt2" + (", or leave `opset` out" if opset else "")
        raise ExportError(
            f"{target} cannot be translated to ONNX{diagnosis.at(_origin(error))}: "
            f"{diagnosis.summary(error)}. {advice}."
        ) from error
    assert translated is not None
    model: ir.Model = translated.model
    if opset is not None and (written := model.opset_imports[""]) != opset:
        raise ExportError(
            f"`opset={opset}` cannot be honoured: {target} has operators that onnxscript {onnxscript.__version__} "
            f"cannot convert to it. Use `opset={written}`, or leave it out."
        )
    return model


def _origin(error: BaseException) -> tuple[diagnosis.Place, ...]:
    """The model's lines behind the node that the translator had in hand."""
    for cause in diagnosis.causes(error)[::-1]:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            for node in (each for each in frame.f_locals.values() if isinstance(each, fx.Node)):
                if places := diagnosis.in_trace(node.stack_trace or ""):
                    return places
    return ()


def _adapt_attention(module: fx.GraphModule) -> None:
    graph, aten = module.graph, torch.ops.aten
    attentions = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    for node in attentions:
        _zero_hidden_rows(node)
    # A trace drops a `contiguous` that does nothing, but attention may have other strides once it is decomposed.
    for view in graph.find_nodes(op="call_function", target=aten.view.default) if attentions else ():
        if _follows_attention(view.args[0]):
            view.target = aten.reshape.default
    module.recompile()


def _follows_attention(node: Any) -> bool:
    aten = torch.ops.aten
    while node.target in (aten.permute.default, aten.transpose.int, aten.masked_fill.Scalar):
        node = node.args[0]
    return node.target is aten.scaled_dot_product_attention.default


def _zero_hidden_rows(attention: fx.Node) -> None:
    """Attention that may look at nothing gives zeros in PyTorch, but NaN or the mean of the values in ONNX."""
    graph, aten, users = attention.graph, torch.ops.aten, list(attention.users)
    mask: Any = attention.args[3] if len(attention.args) > 3 else attention.kwargs.get("attn_mask")
    if mask is None:
        return
    with graph.inserting_before(attention.next):
        if mask.meta["val"].dtype != torch.bool:
            mask = graph.call_function(aten.ne.Scalar, (mask, -torch.inf))
        sees = graph.call_function(aten.any.dim, (mask, -1, True))
        blind = graph.call_function(aten.logical_not.default, (sees,))
        zeroed = graph.call_function(aten.masked_fill.Scalar, (attention, blind, 0.0))
    for user in users:
        user.replace_input_with(attention, zeroed)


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
