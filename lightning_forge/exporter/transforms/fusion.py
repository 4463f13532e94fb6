"""Putting ONNX Runtime's fused operators in an ONNX file. It is meant for a child process."""

import collections
import functools
from typing import Any, Literal

import numpy as np
from onnxscript import ir, rewriter
from onnxscript.rewriter.ort_fusions import skip_normalization

from lightning_forge.exporter.formats.onnx import storage
from lightning_forge.exporter.onnx_graph import MICROSOFT, Editor, attribute, constant, operands, scalar, sizes
from lightning_forge.exporter.transforms.attention import (
    SWAP_HEADS,
    Attention,
    count_unfused,
    find_attention,
    match_rotation,
)

# What attention becomes. The first two write a decoder's cache in place. "packed" also keeps padding out of the cache,
# and so needs no mask, which flash attention could not take.
Style = Literal["packed", "masked", "plain", "unfused"]
_IN_PLACE = "GroupQueryAttention"

_NORM = "SimplifiedLayerNormalization"
_INT32 = int(ir.DataType.INT32)


def fuse(source: str, target: str, style: Style) -> tuple[str, dict[str, str], dict[str, int], int] | None:
    """Write `source` to `target` with fused operators.

    Returns:
        The checksums, as `storage.save`, how often each operator occurs, and how many attentions are left. None if
        `style` does not fit the graph.
    """
    model = ir.load(source)
    fuser = _Fuser(Editor(model, "fused"))
    found = [] if style == "unfused" else find_attention(model.graph)
    if style in ("packed", "masked"):
        if not fuser.fuse_cached(found, is_packed=style == "packed"):
            return None
    else:
        for attention in found:
            (fuser.fuse_plain if len(sizes(attention.query)) == 4 else fuser.fuse_single_head)(attention)
    fuser.finish()
    rewriter.rewrite(model, rewriter.RewriteRuleSet([_RMS_RULE], commute=True))
    skip_normalization.fuse_skip_rms_normalization(model)
    skip_normalization.fuse_skip_layer_normalization(model)
    counts = collections.Counter(node.op_type for node in model.graph if node.domain or node.op_type == _NORM)
    unfused = count_unfused(model.graph)
    return *storage.save(model, target), dict(counts), unfused


class _Fuser:
    """The fused operators take and give the axes batch, token and feature, with all heads in the last."""

    def __init__(self, editor: Editor) -> None:
        self._op = editor
        self._outputs: dict[ir.Value, ir.Value] = {}
        self._masks: dict[Any, ir.Value | None] = {}
        self._size = functools.cache(lambda value, axis: editor("Shape", value, start=axis, end=axis + 1))
        self._table = functools.cache(self._rotary_table)

    def fuse_plain(self, found: Attention) -> None:
        op, heads, shared = self._op, sizes(found.query)[1], sizes(found.key)[1]
        key, value, axis = self._plain_key(found), found.value, 2
        if heads != shared:
            key, value = (op("Gather", each, np.arange(heads) * shared // heads, axis=1) for each in (key, value))
        elif operands(found.value, "Transpose"):  # else they come from a cache, in the layout that is the other choice
            key, value, axis = self._merged(key, sizes(found.query)[3] * heads), self._merged(value), 1
        query, key, value, bias = self._without_biases(self._merged(found.query), key, value)
        inputs = (query, key, value, bias, None, self._mask(found, query, self._size(value, axis)))
        self._finish(found, op("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=heads, scale=found.scale))

    def fuse_single_head(self, found: Attention) -> None:
        op, key = self._op, self._op("Transpose", found.key, perm=(0, 2, 1))
        if (mask := self._mask(found, found.query, self._size(key, 1), has_heads=False)) is not None:
            mask = op("Unsqueeze", mask, [1])
        inputs = (found.query, key, found.value, None, None, mask)
        op.replace(found.output, op("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=1, scale=found.scale))

    def fuse_cached(self, layers: list[Attention], *, is_packed: bool) -> bool:
        """Return whether the graph is a decoder whose whole cache is read by these layers alone."""
        op, inputs = self._op, {value.name: value for value in self._op.graph.inputs}
        ids, mask = inputs.pop("input_ids", None), inputs.pop("attention_mask", None)
        parts = [operands(each, "Concat") for found in layers for each in (found.key, found.value)]
        pasts = [pair[0] for pair in parts if len(pair) == 2]
        if ids is None or mask is None or not pasts or len(pasts) < len(parts) or set(pasts) != set(inputs.values()):
            return False
        if any(len(sizes(found.query)) != 4 for found in layers):
            return False
        if len(pasts) > len(inputs) or (is_packed and not all(found.has_plain_mask for found in layers)):
            return False
        readers = [(value, list(value.uses())) for value in (ids, mask)]
        rows, new, total = self._size(ids, 0), self._size(ids, 1), self._size(mask, 1)
        cached = op("Sub", total, new)  # a cache that is written in place is longer than that
        for node in [node for past in pasts for node in past.consumers() if node.op_type == "Shape"]:
            if (attribute(node.outputs[0], "start"), attribute(node.outputs[0], "end")) == (2, 3):
                op.replace(node.outputs[0], cached)
        last = op("Expand", op("Sub", total, [1]), rows)
        if is_packed:
            last, packed = self._packed(ids, mask, cached)
            for (_, uses), value in zip(readers, packed, strict=True):
                for node, index in uses:
                    node.replace_input_with(index, value)
        lengths = op("Cast", last, to=_INT32), op("Cast", op("Squeeze", total), to=_INT32)
        for found in layers:
            past, fresh = zip(operands(found.key, "Concat"), operands(found.value, "Concat"), strict=True)
            query, key, value = map(self._merged, (found.query, *fresh))
            bias = [] if is_packed else [None, None, None, self._mask(found, query, total)]
            heads = {"num_heads": sizes(found.query)[1], "kv_num_heads": sizes(found.key)[1], "scale": found.scale}
            node = op.node(_IN_PLACE, query, key, value, *past, *lengths, *bias, domain=MICROSOFT, outputs=3, **heads)
            op.replace(found.key, node.outputs[1])
            op.replace(found.value, node.outputs[2])
            self._finish(found, node.outputs[0], is_gated=not is_packed)
        self.finish()
        caches = [*pasts, *op.graph.outputs[1:]]
        others = [node for value in caches for node in value.consumers() if node.op_type != _IN_PLACE]
        return all(node.op_type == "Shape" and attribute(node.outputs[0], "end") in (1, 2) for node in others)

    def _packed(self, ids: ir.Value, mask: ir.Value, cached: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        """Move the padding among the new tokens to their end. Also returns where each row's cache will end."""
        op, new = self._op, self._size(ids, 1)
        before, fresh = op("Slice", mask, [0], cached, [1]), op("Slice", mask, cached, self._size(mask, 1), [1])
        ranks = op("Sub", op("Mul", fresh, new), op("Range", 0, op("Squeeze", new), 1))
        order = op.node("TopK", ranks, new, axis=1, outputs=2).outputs[1]
        ids, fresh = (op("GatherElements", each, order, axis=1) for each in (ids, fresh))
        total, in_fresh = (op("ReduceSum", each, [1], keepdims=0) for each in (mask, fresh))
        # After a cache, the operator takes all of the new tokens for real. The next call overwrites any padding.
        count = op("Where", op("Equal", cached, [0]), op("Max", total, [1]), op("Add", op("Sub", total, in_fresh), new))
        return op("Sub", count, [1]), [ids, op("Concat", before, fresh, axis=1)]

    def finish(self) -> None:
        """Skip splitting an output into heads where the model joins them again."""
        for node in [node for node in self._op.graph if node.op_type == "Reshape"]:
            joined, (value, *_) = node.outputs[0], operands(node.inputs[0], "Transpose") or [None]
            while (source := operands(value, "Reshape")) and sizes(source[0]) == sizes(value):
                value = source[0]
            if value in self._outputs and attribute(node.inputs[0], "perm") == SWAP_HEADS:
                batch, heads, length, size = sizes(value)
                if sizes(joined) == [batch, length, heads * size]:
                    self._op.replace(joined, self._outputs[value])
        self._op.finish()

    def _finish(self, found: Attention, merged: ir.Value, *, is_gated: bool = True) -> None:
        op = self._op
        if found.gate is not None and is_gated:
            merged = op("Mul", merged, op("Squeeze", found.gate, [1]))
        split = op("Transpose", op("Reshape", merged, [0, 0, *sizes(found.output)[1::2]]), perm=SWAP_HEADS)
        op.replace(found.output, split)
        self._outputs[split] = merged

    def _without_biases(self, *projections: ir.Value) -> list[Any]:
        """Return the projections before their biases, and those in one vector, which the operator adds as it copies."""
        sums = [operands(each, "Add") for each in projections]
        biases = [constant(pair[1]) for pair in sums if pair and sizes(pair[1]) == sizes(pair[0])[2:]]
        found = [bias for bias in biases if bias is not None and bias.ndim == 1]
        if len(found) < len(projections):
            return [*projections, None]
        return [*(pair[0] for pair in sums), self._op.constant(np.concatenate(found))]

    def _plain_key(self, found: Attention) -> ir.Value:
        if not found.is_key_transposed:
            return found.key
        source, order = found.key, [0, 1, 3, 2]
        if inputs := operands(source, "Transpose"):
            source, order = inputs[0], [attribute(source, "perm")[axis] for axis in order]
        return self._op("Transpose", source, perm=order)

    def _merged(self, value: ir.Value, width: int | None = None) -> ir.Value:
        """Return `value` with its heads in the last axis, as it mostly was before the model split them."""
        op, width = self._op, width or sizes(value)[1] * sizes(value)[3]
        if (rotation := match_rotation(value)) and all(
            sizes(each)[1::2] == [1, sizes(value)[3]] for each in rotation[1:]
        ):
            (cos, positions), (sin, _) = map(self._table, rotation[1:])
            x = self._merged(rotation[0])
            positions = (
                op("Expand", positions, op("Shape", x, end=2))
                if sizes(rotation[1])[::2] != sizes(value)[::2]
                else positions
            )
            return op("RotaryEmbedding", x, positions, cos, sin, domain=MICROSOFT, num_heads=sizes(value)[1])
        if attribute(value, "perm") != SWAP_HEADS:
            return op("Reshape", op("Transpose", value, perm=SWAP_HEADS), [0, 0, width])
        (split,) = operands(value, "Transpose")
        if (source := operands(split, "Reshape")) and sizes(source[0]) == [*sizes(split)[:2], width]:
            return source[0]  # type: ignore[no-any-return]
        return op("Reshape", split, [0, 0, width])

    def _rotary_table(self, value: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The model's own cosines or sines, with a row for each token, and the number of each token's row."""
        op, size = self._op, sizes(value)[3]
        table = op("Slice", op("Reshape", value, [-1, size]), [0], [size // 2], [1])
        shape = op("Concat", self._size(value, 0), self._size(value, 2), axis=0)
        return table, op("Reshape", op("Range", 0, op("Squeeze", self._size(table, 0)), 1), shape)

    def _mask(self, found: Attention, query: ir.Value, keys: ir.Value, *, has_heads: bool = True) -> ir.Value | None:
        """Everything that is added to the scores, with a number for each query and key."""
        op, name = self._op, (found.biases, found.fills, sizes(found.query)[-2], sizes(found.value)[-2])
        if name not in self._masks:
            assert found.query.dtype is not None
            dtype, terms = found.query.dtype, list(found.biases)
            for condition, *numbers in found.fills:
                terms.append(op("Where", condition, *(np.float32(number or 0) for number in numbers)))
            terms = [term if term.dtype == dtype else op("Cast", term, to=int(dtype)) for term in terms]
            shape = op("Concat", [1] * (1 + has_heads), self._size(query, 1), keys, axis=0)
            self._masks[name] = (
                op("Expand", functools.reduce(functools.partial(op, "Add"), terms), shape) if terms else None
            )
        return self._masks[name]


def _rms_norm(op: Any, x: ir.Value, weight: ir.Value, power: ir.Value, axes: ir.Value, epsilon: ir.Value) -> Any:
    mean = op.ReduceMean(op.Pow(x, power), axes, keepdims=1, _allow_other_attributes=True)
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, epsilon))), weight)


def _is_rms_norm(
    context: Any, x: ir.Value, weight: ir.Value, power: ir.Value, axes: ir.Value, epsilon: ir.Value
) -> bool:
    return (scalar(power), scalar(axes)) == (2, -1) and scalar(epsilon) is not None and sizes(weight) == sizes(x)[-1:]


def _fused_rms_norm(op: Any, x: ir.Value, weight: ir.Value, epsilon: ir.Value, **_: Any) -> Any:
    return op.SimplifiedLayerNormalization(x, weight, axis=-1, epsilon=scalar(epsilon))


_RMS_RULE = rewriter.RewriteRule(_rms_norm, _fused_rms_norm, _is_rms_norm)
