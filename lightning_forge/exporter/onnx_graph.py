"""Reading and editing an ONNX graph."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx_ir.passes import common as passes
from onnxscript import ir

Array = np.ndarray[Any, Any]
MICROSOFT = "com.microsoft"


def operands(value: ir.Value | None, *operators: str) -> list[Any]:
    """Return the inputs of the node that computes `value` if that is one of `operators`, and else none."""
    node = None if value is None else value.producer()
    return list(node.inputs) if node is not None and node.op_type in operators else []


def attribute(value: ir.Value | None, name: str, default: Any = None) -> Any:
    """Return an attribute of the node that computes `value`."""
    node = None if value is None else value.producer()
    found = default if node is None or name not in node.attributes else node.attributes[name].value
    return tuple(found) if isinstance(found, list) else found


def constant(value: ir.Value | None) -> Array | None:
    """Return the data of a value that no caller can feed."""
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value) -> float | None:
    """Return the number that a value is, if it is one."""
    data = constant(value) if value.shape is not None and all(size == 1 for size in value.shape) else None
    return None if data is None else data.item()


def sizes(value: ir.Value | None) -> list[Any]:
    """Return the size of each axis as a number or a name. A value of unknown rank has none."""
    shape = () if value is None else value.shape or ()
    return [size if isinstance(size, int) else size.value or object() for size in shape]


def ancestors(values: Iterable[ir.Value | None], passes_through: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Return the nodes that `values` are computed by, as far back as `passes_through` allows."""
    found, pending = set[ir.Node](), list(values)
    while pending:
        node = value.producer() if (value := pending.pop()) is not None else None
        if node is not None and node not in found and passes_through(node):
            found.add(node)
            pending += node.inputs
    return found


class Editor:
    """Adds nodes to a model in any order. `finish` sorts them, and drops what is no longer used."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self.model, self.graph = model, model.graph
        self._names = (f"{prefix}.{number}" for number in itertools.count())

    def __call__(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        """Add a node, and return its first output. An input that is not a value becomes a constant."""
        return self.node(operator, *inputs, domain=domain, **attributes).outputs[0]

    def node(self, operator: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> ir.Node:
        """Add a node."""
        values = [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        node = ir.node(operator, values, attributes, domain=domain, num_outputs=outputs, name=next(self._names))
        for value in node.outputs:
            value.name = next(self._names)
        self.graph.append(node)
        self.model.opset_imports.setdefault(domain, 1)
        return node

    def constant(self, data: Any) -> ir.Value:
        """Add an initializer. Python's integers become int64."""
        tensor = ir.tensor(np.asarray(data), name=next(self._names))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` to everything that reads `old`."""
        new.type, new.shape = old.type, old.shape
        if old.is_graph_output():
            old.name, new.name = next(self._names), old.name
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    def finish(self) -> None:
        """Make the graph valid again."""
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
