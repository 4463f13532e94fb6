"""Random programs of initializers, views and aliases, against eager."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_forge.meta import materialize
from tests.meta.oracle import Holder, assert_as_eager, assert_same, bits, deferred, eager, prepared

# The larger shapes are above the size from which tensors are computed slice by slice.
SHAPES = [(1, 1), (3, 5), (4, 4), (7, 9), (70, 70), (67, 131)]


def like(other, tensor):
    """A part of `other` with the shape of `tensor` if there is one, which may overlap it."""
    rows, columns = tensor.shape
    return other[:rows, -columns:] if other.shape[0] >= rows and other.shape[1] >= columns else torch.rand(tensor.shape)


def apart(other, tensor):
    return like(other, tensor) * 1


def forked(tensor):
    with torch.random.fork_rng(devices=[]):
        return tensor.normal_()


def set_data(tensor, other):
    tensor.data = other.data
    return tensor


def through_numpy(tensor):
    if tensor.dtype != torch.bfloat16:
        tensor.detach().numpy()[0] = 2
    return tensor


def assign(tensor, index, value):
    tensor[index] = value
    return tensor


# Each takes two tensors of the program so far and a small number, and returns a matrix.
STEPS = {
    "randn": lambda a, b, n: torch.randn(SHAPES[n]),
    "rand": lambda a, b, n: torch.rand(SHAPES[n], dtype=a.dtype),
    "ones": lambda a, b, n: a.new_ones(SHAPES[n]),
    "constant": lambda a, b, n: torch.tensor([[1.0, n]]),
    "linear": lambda a, b, n: nn.Linear(*SHAPES[n]).weight,
    "normal_": lambda a, b, n: a.normal_(n, 2),
    "uniform_": lambda a, b, n: a.uniform_(-1, n),
    "trunc_normal_": lambda a, b, n: nn.init.trunc_normal_(a),
    "bernoulli_": lambda a, b, n: a.bernoulli_(0.3),
    "fill_": lambda a, b, n: a.fill_(n / 7),
    "zero_": lambda a, b, n: a.zero_(),
    "mul_": lambda a, b, n: a.mul_(0.3),
    "clamp_": lambda a, b, n: a.clamp_(-0.5, n),
    "sin_": lambda a, b, n: a.sin_(),
    "add_": lambda a, b, n: a.add_(apart(b, a)),
    "copy_": lambda a, b, n: a.copy_(apart(b, a)),
    "copy_row": lambda a, b, n: a.copy_(apart(b, a)[0]),
    "scale_by_element": lambda a, b, n: a.mul_(b[0, 0].clone()),
    "mask": lambda a, b, n: assign(a, a > 0.5, n),
    "index": lambda a, b, n: assign(a, [0, -1], n),
    "rows": lambda a, b, n: a[n % len(a) :],
    "columns": lambda a, b, n: a[:, : 1 + a.shape[1] // 2],
    "strided": lambda a, b, n: a[::2, :: n + 1],
    "row": lambda a, b, n: a[n % len(a)][None],
    "diagonal": lambda a, b, n: a.diagonal()[:, None],
    "transpose": lambda a, b, n: a.t(),
    "reshape": lambda a, b, n: a.reshape(a.shape[::-1]),
    "flatten": lambda a, b, n: a.flatten()[None],
    "data": lambda a, b, n: a.data,
    "parameter": lambda a, b, n: nn.Parameter(a.detach()),
    "set_data": lambda a, b, n: set_data(nn.Parameter(a.detach()), b),
    "clone": lambda a, b, n: a.clone(),
    "contiguous": lambda a, b, n: a.contiguous(),
    "deepcopy": lambda a, b, n: copy.deepcopy(a.detach()),
    "cast": lambda a, b, n: a.to((torch.bfloat16, torch.float64, torch.float32)[n % 3]),
    "sum": lambda a, b, n: a + like(b, a),
    "ratio": lambda a, b, n: a / 3,
    "cat": lambda a, b, n: torch.cat([a, like(b, a)]),
    "center": lambda a, b, n: a - a.mean(0),
    "item": lambda a, b, n: a.add_(b[0, 0].item()),
    "numpy": lambda a, b, n: through_numpy(a),
    "seed": lambda a, b, n: torch.manual_seed(n) and a,
    "fork": lambda a, b, n: forked(a),
}

places = st.integers(0, 4)
steps = st.tuples(st.sampled_from(sorted(STEPS)), places, places, st.integers(0, len(SHAPES) - 1))
programs = st.tuples(st.sampled_from(SHAPES[::-1]), st.lists(steps, min_size=4, max_size=25), st.integers(1, 3))


def builder(program):
    shape, listed, stride = program

    @torch.no_grad()
    def build():
        pool = [torch.randn(shape)]
        for name, first, second, number in listed:
            pool.append(STEPS[name](pool[-1 - first % len(pool)], pool[-1 - second % len(pool)], number))
        kept = [t if isinstance(t, nn.Parameter) else t.detach() for t in pool[::-stride]]  # the others are freed
        return Holder(**{f"t{place}": tensor for place, tensor in enumerate(kept)})

    return build


def filled_in_order(program, shuffle, init):
    model = deferred(builder(program))
    tensors = [*model.parameters(), *(value for value in vars(model).values() if isinstance(value, torch.Tensor))]
    shuffle.shuffle(tensors)
    plan = prepared(model, init=init)
    for tensor in tensors:
        plan.fill([tensor])
    plan.finish()
    return model


@settings(max_examples=300)
@given(programs)
@pytest.mark.heavy
def test_exact_equals_eager(program):
    assert_as_eager(builder(program))


@settings(max_examples=100)
@given(programs, st.randoms(use_true_random=False))
@pytest.mark.heavy
def test_the_order_of_filling_does_not_matter(program, shuffle):
    assert_same(filled_in_order(program, shuffle, "exact"), eager(builder(program)))
    assert_same(filled_in_order(program, shuffle, "fast"), materialize(deferred(builder(program)), init="fast"))


@settings(max_examples=100)
@given(programs, st.sampled_from(["exact", "fast"]), st.integers(0, 60), st.integers(0, 60))
@pytest.mark.heavy
def test_a_copy_of_a_box_equals_that_box_of_the_whole(program, init, row, column):
    def box(model):
        tensor = model.t0.detach()
        return tensor[row % tensor.shape[0] :, column % tensor.shape[1] :]

    part = materialize(deferred(lambda: Holder(box=box(builder(program)()).clone())), init=init)
    assert torch.equal(bits(part.box), bits(box(materialize(deferred(builder(program)), init=init))))
