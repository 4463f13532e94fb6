"""Finding attention and rotary position embeddings in an ONNX graph, by their structure."""

import dataclasses
from collections.abc import Iterator

from onnxscript import ir

from lightning_forge.exporter.onnx_graph import ancestors, attribute, constant, operands, scalar, sizes

SWAP_HEADS = (0, 2, 1, 3)
# The tests of a decoder are longer than this, so they show a window that is not.
_TESTED_DISTANCE = 64


@dataclasses.dataclass(frozen=True)
class Attention:
    """`softmax(scale * query @ key.T + sum(biases)) @ value`, with the axes batch, head, token and feature.

    The axis of the heads may be missing, or be part of that of the batch, as in `nn.MultiheadAttention`.

    Attributes:
        key: It may have its last two axes swapped, as `is_key_transposed` says, and fewer heads than `query`.
        fills: Conditions, each with what the scores become where it is true and where it is not. None leaves them.
        gate: What `output` has been multiplied by, to give zeros to a query that sees no key.
    """

    query: ir.Value
    key: ir.Value
    value: ir.Value
    is_key_transposed: bool
    scale: float
    biases: tuple[ir.Value, ...]
    fills: tuple[tuple[ir.Value, float | None, float | None], ...]
    gate: ir.Value | None
    output: ir.Value

    @property
    def has_plain_mask(self) -> bool:
        """Whether no number in the mask's making could stand for a window or a chunk that the tests do not reach."""
        masks = [*self.biases, *(condition for condition, *_ in self.fills)]
        nodes = ancestors(masks, lambda node: node.op_type != "Shape")
        numbers = [data for node in nodes for each in node.inputs if (data := constant(each)) is not None]
        return all(
            data.size <= 8
            and not any(_TESTED_DISTANCE < abs(number) < 2**31 - 1 for number in data.astype(float).ravel())
            for data in numbers
        )


def find_attention(graph: ir.Graph) -> list[Attention]:
    """Return every attention whose weights nothing else reads."""
    return [found for node in graph if node.op_type == "Softmax" and (found := _match(node)) is not None]


def count_unfused(graph: ir.Graph) -> int:
    """Return how often the result of a softmax over several rows for each sample is multiplied with a matrix."""

    def feeds_product(node: ir.Node, steps: int) -> bool:
        is_product = node.op_type in ("MatMul", "Einsum")
        return is_product or (steps > 0 and any(feeds_product(each, steps - 1) for each in node.successors()))

    softmaxes = [node for node in graph if node.op_type == "Softmax" and len(sizes(node.outputs[0])) not in (1, 2)]
    return sum(feeds_product(node, 3) for node in softmaxes)


def match_rotation(value: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Return `x`, `cos` and `sin` if `value` is `x * cos + cat(-second half of x, first half) * sin`."""
    for straight, crossed in _either_way(value, "Add"):
        for x, cos in _either_way(straight, "Mul"):
            for swapped, sin in _either_way(crossed, "Mul"):
                halves = operands(swapped, "Concat")
                if len(halves) != 2 or not (negated := operands(halves[0], "Neg")) or len(sizes(x)) != 4:
                    continue
                slices = [operands(half, "Slice") for half in (halves[1], negated[0])]
                is_split = all(each[:1] == [x] for each in slices) and sizes(halves[1])[:3] == sizes(x)[:3]
                if is_split and [scalar(each[1]) for each in slices] == [0, sizes(x)[3] / 2]:
                    return x, cos, sin
    return None


def _either_way(value: ir.Value, operator: str) -> Iterator[list[ir.Value]]:
    if pair := operands(value, operator):
        yield from (pair, pair[::-1])


def _match(softmax: ir.Node) -> Attention | None:
    scores, weights = softmax.inputs[0], softmax.outputs[0]
    if (
        scores is None
        or (rank := len(sizes(weights))) not in (3, 4)
        or attribute(weights, "axis", -1) % rank < rank - 1
    ):
        return None
    while _next(weights, "Cast", "Identity"):
        weights = weights.consumers()[0].outputs[0]
    if (product := _next(weights, "MatMul")) is None or product.inputs[0] is not weights:
        return None
    scale, biases, fills = 1.0, list[ir.Value](), list[tuple[ir.Value, float | None, float | None]]()
    while not operands(scores, "MatMul"):
        scores, factor = _unscaled(scores)
        scale *= factor
        if pair := next((pair for pair in _either_way(scores, "Add") if _leads_to_product(pair[0])), None):
            scores, biases = pair[0], [*biases, pair[1]]
        elif (choice := operands(scores, "Where")) and any(numbers := list(map(scalar, choice[1:]))):
            scores, fills = choice[1 + (numbers[0] is not None)], [*fills, (choice[0], numbers[0], numbers[1])]
        elif not operands(scores, "MatMul"):
            return None
        else:
            break
        if scale != 1:  # it would apply to that mask too
            return None
    (query, of_query), (key, of_key) = map(_unscaled, operands(scores, "MatMul"))
    if rank == 3:
        value, output = operands(product.outputs[0], "MatMul")[1], product.outputs[0]
        batches = [sizes(each)[0] for each in (query, key, value) if len(sizes(each)) == 3]
        if batches != sizes(weights)[:1] * 3 or not all(isinstance(sizes(each)[2], int) for each in (query, value)):
            return None
        return Attention(query, key, value, True, scale * of_query * of_key, tuple(biases), tuple(fills), None, output)
    is_transposed = attribute(key, "perm") != (0, 1, 3, 2)
    key, of_plain_key = (key, 1.0) if is_transposed else _unscaled(operands(key, "Transpose")[0])
    output = product.outputs[0]
    key, value = _unrepeated(key), _unrepeated(operands(output, "MatMul")[1])
    if any(len(sizes(each)) != 4 or not isinstance(sizes(each)[1], int) for each in (query, key, value)):
        return None
    # The heads that share a key may have been made further rows of one head.
    whole = next(iter(operands(query, "Reshape")), query)
    if len(sizes(whole)) == 4 and sizes(whole)[1] != sizes(query)[1] and sizes(whole)[3] == sizes(query)[3]:
        if (back := _next(output, "Reshape")) is None:
            return None
        query, output, biases = whole, back.outputs[0], list(map(_ungrouped, biases))
    gate = None
    if (gating := _next(output, "Mul")) is not None and sizes(gating.inputs[1])[1::2] == [1, 1]:
        gate, output = gating.inputs[1], gating.outputs[0]
    if not isinstance(sizes(query)[3], int) or not sizes(query)[0] == sizes(key)[0] == sizes(value)[0]:
        return None
    scale *= of_query * of_key * of_plain_key
    return Attention(query, key, value, is_transposed, scale, tuple(biases), tuple(fills), gate, output)


def _next(value: ir.Value, *operators: str) -> ir.Node | None:
    """The only reader of `value`, if it is one of `operators`."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type in operators and not value.is_graph_output() else None


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Return `x` and `c` for `x * c`, looking through casts to a wider type."""
    for x, other in _either_way(value, "Mul"):
        if (factor := scalar(other)) is not None:
            inner, more = _unscaled(x)
            return inner, factor * more
    if (pair := operands(value, "Div")) and (divisor := scalar(pair[1])):
        inner, more = _unscaled(pair[0])
        return inner, more / divisor
    if (source := operands(value, "Cast")) and _leads_to_product(source[0]):
        return _unscaled(source[0])
    return value, 1.0


def _leads_to_product(value: ir.Value) -> bool:
    steps = operands(value, "Mul", "Div", "Add", "Where", "Cast")
    is_product = bool(operands(value, "MatMul")) and len(sizes(value)) > 2
    return is_product or any(len(sizes(each)) > 2 and _leads_to_product(each) for each in steps)


def _unrepeated(value: ir.Value) -> ir.Value:
    """The `x` of `x[:, :, None].expand(batch, heads, repeats, length, size).reshape(batch, -1, length, size)`."""
    source = value
    for operator in ("Reshape", "Expand", "Unsqueeze"):
        if not (inputs := operands(source, operator)):
            return value
        source = inputs[0]
    return source if scalar(inputs[1]) == 2 and sizes(source)[2:] == sizes(value)[2:] else value


def _ungrouped(bias: ir.Value) -> ir.Value:
    return next(iter(operands(bias, "Concat", "Reshape")), bias)
