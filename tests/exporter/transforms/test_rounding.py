"""Weights in blocks, as ONNX Runtime's own kernel reads them."""

import numpy as np
import onnx
import onnxruntime
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from lightning_forge.exporter.transforms import rounding


def as_read(parts, bits, outputs, inputs):
    constants = [numpy_helper.from_array(part, f"part{number}") for number, part in enumerate(parts)]
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": rounding.BLOCK}
    node = helper.make_node("MatMulNBits", ["x", *(x.name for x in constants)], ["y"], domain="com.microsoft", **sizes)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "g", [x], [y], constants), opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": np.eye(inputs, dtype=np.float32)})[0].T


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sampled_from([1, 3, 256, 257]), st.sampled_from([1, 31, 32, 33, 96]), st.integers(-12, 6), st.booleans())
def test_each_weight_comes_back_within_a_step(outputs, inputs, exponent, is_shifted):
    weight = ((np.random.default_rng(0).normal(size=(outputs, inputs)) + 3 * is_shifted) * 10.0**exponent).astype("f")
    weight[0, 0] = 0
    peak = np.abs(weight).max(1, keepdims=True)
    assert (np.abs(as_read(rounding.in_8_bit_blocks(weight), 8, outputs, inputs) - weight) <= peak / 250).all()
    narrow = rounding.in_4_bit_blocks(weight, np.ones(inputs))
    assert (np.abs(as_read(narrow, 4, outputs, inputs) - weight) <= peak / 4).all()


def test_four_bits_favour_the_weights_whose_inputs_are_large():
    weight, powers = np.random.default_rng(0).normal(size=(64, 64)).astype("f"), np.where(np.arange(64) % 16, 1, 1e4)
    aware, blind = (as_read(rounding.in_4_bit_blocks(weight, x), 4, 64, 64) - weight for x in (powers, np.ones(64)))
    assert (aware**2 * powers).sum() < 0.5 * (blind**2 * powers).sum()
