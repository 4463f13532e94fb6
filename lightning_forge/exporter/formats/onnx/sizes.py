"""Computing with sizes in float64, as Python does. The exporter uses float32, in which `ceil(50 * 0.3)` is 16.

Workaround for torch>=2.11 (size_arithmetic)
"""

import math
import operator
from typing import Any

import torch
from onnxscript import ir
from torch import fx

_OPERATORS = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    operator.pow: "Pow",
    operator.neg: "Neg",
    operator.lt: "Less",
    operator.le: "LessOrEqual",
    operator.gt: "Greater",
    operator.ge: "GreaterOrEqual",
    operator.eq: "Equal",
    torch.sym_float: "Identity",
    torch.sym_max: "Max",
    torch.sym_min: "Min",
}
# For each way to round: the test that says that rounding towards zero is one off, and what then corrects it.
_ROUNDINGS = {math.trunc: None, torch.sym_int: None, math.floor: ("Less", "Sub"), math.ceil: ("Greater", "Add")}


def compute_in_float64(graph: ir.Graph) -> None:
    """Replace each step of arithmetic on sizes that involves a float. The old nodes are left unused."""
    values: dict[fx.Node, ir.Value] = {}
    doubles: dict[fx.Node, ir.Value] = {}
    for node in list(graph.all_nodes()):
        if (source := node.meta.get("node")) is None or node.outputs[0].name != source.name:
            continue
        values[source] = old = node.outputs[0]
        if _is_float_arithmetic(source) and all(operand in values for operand in source.all_input_nodes):
            tape = ir.tape.Tape()
            operands = [_as_double(tape, operand, values, doubles) for operand in source.args]
            if source.target in _ROUNDINGS:
                new = _rounded(tape, operands[0], _ROUNDINGS[source.target])
            else:
                new = tape.op(_OPERATORS[source.target], operands)
            if isinstance(source.meta["val"], torch.SymFloat):
                doubles[source], new = new, tape.op("Cast", [new], {"to": ir.DataType.FLOAT})
            node.append(tape.nodes)
            new.type, new.shape, values[source] = old.type, old.shape, new
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def _is_float_arithmetic(node: fx.Node) -> bool:
    numbers = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in (node, *node.args)]
    is_known = node.target in _OPERATORS or node.target in _ROUNDINGS
    return is_known and any(isinstance(number, float | torch.SymFloat) for number in numbers)


def _as_double(tape: Any, operand: Any, values: dict[fx.Node, ir.Value], doubles: dict[fx.Node, ir.Value]) -> Any:
    if not isinstance(operand, fx.Node):
        return tape.op("Constant", [], {"value": ir.tensor(float(operand), ir.DataType.DOUBLE)})
    return doubles.get(operand) or tape.op("Cast", [values[operand]], {"to": ir.DataType.DOUBLE})


def _rounded(tape: Any, value: ir.Value, correction: tuple[str, str] | None) -> Any:
    """Older runtimes have no `Floor` or `Ceil` for float64."""
    whole = tape.op("Cast", [value], {"to": ir.DataType.INT64})
    if correction is None:
        return whole
    is_off = tape.op(correction[0], [value, tape.op("Cast", [whole], {"to": ir.DataType.DOUBLE})])
    return tape.op(correction[1], [whole, tape.op("Cast", [is_off], {"to": ir.DataType.INT64})])
