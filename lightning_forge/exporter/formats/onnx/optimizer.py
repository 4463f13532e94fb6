"""Simplifying an ONNX graph without changing what it computes.

onnxscript's default optimizer matches constants approximately, so it removes `+ 1e-8` and `* 0.999999`. This one
folds constants, and applies only rules that are listed here. Runtimes do their own fusions when they load a file.

Workaround for onnxscript>=0.7.2 (small_constant)
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxscript.optimizer
from onnx_ir.passes import common as passes
from onnxscript import ir, rewriter
from onnxscript.rewriter.rules import common as rules

from lightning_forge.exporter.onnx_graph import ancestors

_EXACT_RULES = (
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_gemm_rule,
)
_IDENTITIES = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def optimize(model: ir.Model) -> None:
    """Simplify `model` in place."""
    passes.InlinePass()(model)
    for _ in range(2):  # a rewrite can leave more to fold
        onnxscript.optimizer.fold_constants_ir(model, onnx_shape_inference=True, should_fold=_reordering(model.graph))
        rewriter.rewrite(model, _EXACT_RULES)
    rewriter.rewrite(model, [rewriter.RewriteRule(_sigmoid, _exact_sigmoid, _is_no_gate)])
    _protect_doubles(model.graph)
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def _reordering(graph: ir.Graph) -> Callable[[ir.Node], bool | None]:
    """Fold the reordering of a recurrent layer's gates whatever its size, so that its weights can be quantized."""
    weights = [value for node in graph if node.op_type in ("LSTM", "GRU", "RNN") for value in node.inputs[1:3]]
    found = ancestors(weights, lambda node: node.op_type in ("Unsqueeze", "Concat", "Slice"))
    return lambda node: node in found or None


def _sigmoid(op: Any, x: ir.Value) -> Any:
    return op.Sigmoid(x, _outputs=["result"])


def _is_no_gate(context: Any, x: ir.Value, result: ir.Value) -> bool:
    """ONNX Runtime's `Sigmoid` is off by up to 2.4e-7. That is harmless in a gate, but not in a small probability.

    Workaround for onnxruntime>=1.26 (small_sigmoid)
    """
    is_gate = not result.is_graph_output() and all(node.op_type == "Mul" for node in result.consumers())
    return not is_gate and x.dtype is not None


def _exact_sigmoid(op: Any, x: ir.Value, result: ir.Value) -> Any:
    one = op.Constant(value=ir.tensor(1, dtype=x.dtype))
    return op.Div(one, op.Add(one, op.Exp(op.Neg(x))))


def _protect_doubles(graph: ir.Graph) -> None:
    """ONNX Runtime removes `+ c` and `* c` if `c` is 0 or 1 in float32. Spell such a float64 step in another way.

    Workaround for onnxruntime>=1.26 (small_double)
    """
    for node in [node for node in graph.all_nodes() if node.op_type in _IDENTITIES]:
        for index in (0, 1) if node.op_type in ("Add", "Mul") else (1,):
            operand, identity = node.inputs[index], _IDENTITIES[node.op_type]
            constant = None if operand is None else ir.convenience.get_const_tensor(operand)
            if constant is None or constant.dtype != ir.DataType.DOUBLE or constant.size != 1:
                continue
            value = constant.numpy()
            if value == identity or np.float32(value.clip(-2, 2)) != identity:
                continue
            if identity == 0:
                node.replace_input_with(index, _constant(node, value if node.op_type == "Add" else -value))
                node.op_type = "Sum"
            else:
                node.prepend(first := ir.node(node.op_type, [node.inputs[1 - index], _constant(node, value * 0 + 2)]))
                node.replace_input_with(1 - index, first.outputs[0])
                node.replace_input_with(index, _constant(node, value / 2))
            break


def _constant(user: ir.Node, value: Any) -> ir.Value:
    user.prepend(node := ir.node("Constant", [], {"value": ir.tensor(np.asarray(value))}))
    return node.outputs[0]
