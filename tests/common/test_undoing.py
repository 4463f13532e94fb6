import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_forge.common.edits import ABSENT, applied
from lightning_forge.common.randomness import RandomState, rewound

KEYS = st.sampled_from("abc")


@given(st.dictionaries(KEYS, st.none() | st.integers()), st.lists(st.tuples(KEYS, st.just(ABSENT) | st.integers())))
def test_edits_hold_inside_the_block_and_are_undone_after_an_error(before, changes):
    entries = dict(before)
    inside = {key: value for key, value in (before | dict(changes)).items() if value is not ABSENT}

    def fail():
        with applied((entries, key, value) for key, value in changes):
            assert entries == inside
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert entries == before


def draw():
    return torch.randn(3).tolist(), random.gauss(), np.random.randn()


def test_what_a_rewound_block_draws_is_drawn_again():
    draw()  # leaves the second of a pair of normal numbers waiting
    with rewound([torch.device("cpu"), torch.device("meta")]):
        inside = draw()
    assert draw() == inside


@pytest.mark.parametrize(
    "move", [lambda: torch.rand(1), random.random, np.random.rand], ids=["torch", "python", "numpy"]
)
def test_a_random_state_can_be_sent_and_compared(move):
    sent = pickle.loads(pickle.dumps(RandomState.now()))
    assert sent == RandomState.now()
    move()
    assert sent != RandomState.now()
    sent.restore()
    assert sent == RandomState.now()


@pytest.mark.gpu
def test_a_gpus_generator_is_rewound():
    with rewound([torch.device("cuda")]):
        inside = torch.randn(3, device="cuda")
    assert torch.equal(torch.randn(3, device="cuda"), inside)
