"""Moving torch's CPU generator, a Mersenne Twister, ahead without drawing the numbers in between.

The twister is linear over GF(2), so `n` steps equal the polynomial `x**n`, reduced by the twister's characteristic
polynomial, applied to its state. That takes milliseconds for any `n`. The method is known from Haramoto et al.,
"Efficient Jump Ahead for F2-Linear Random Number Generators" (2008). The tests compare it with torch's own draws.
"""

import functools
import hashlib

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_forge.meta._torch import STATE_HEAD, STATE_TAIL

Words = npt.NDArray[np.uint32]

_WORDS = 624
_DEGREE = 19937
# The exponents of the characteristic polynomial below its degree.
_TERMS = (
    *(19314, 19087, 18860, 18691, 18633, 18406, 18237, 18179, 18068, 17952, 17841, 17783, 17725, 17498, 17445),
    *(17329, 17271, 17160, 17044, 16933, 16875, 16822, 16817, 16595, 16590, 16537, 16421, 16368, 16363, 16252),
    *(16141, 16136, 16025, 15967, 15909, 15682, 15629, 15576, 15513, 15455, 15349, 15344, 15228, 15117, 15059),
    *(15006, 15001, 14953, 14779, 14774, 14721, 14605, 14552, 14547, 14436, 14325, 14320, 14209, 14151, 14093),
    *(13866, 13813, 13760, 13697, 13639, 13533, 13528, 13412, 13301, 13243, 13190, 13185, 13137, 12963, 12958),
    *(12905, 12789, 12736, 12731, 12673, 12620, 12509, 12504, 12393, 12335, 12277, 11997, 11944, 11881, 11838),
    *(11717, 11712, 11611, 11485, 11384, 11374, 11321, 11215, 11157, 11147, 11089, 10920, 10761, 10693, 10128),
    *(9969, 9901, 9505, 8206, 7979, 7752, 7583, 7525, 7477, 7129, 6569, 6337, 5661, 4753, 4362, 4135, 3908),
    *(3681, 3454, 3227, 3000, 2773, 2493, 1870, 1643, 1585, 1416, 1189, 0),
)
_SHORTEST_JUMP = 12  # below 624 * 2**12 words, stepping is quicker


@functools.cache
def has_known_layout() -> bool:
    """Whether the state of torch's generator holds what this file reads and writes."""
    generator = torch.Generator().manual_seed(7)
    try:
        generator.set_state(start := tagged(generator.get_state(), 0.5))
        torch.empty(_WORDS + 1, dtype=torch.int32, device="cpu").random_(7, generator=generator)
        end = generator.get_state()
        return torch.equal(end, advanced(start, _WORDS + 1)) and tag_of(end) == 0.5
    except (RuntimeError, ValueError):
        return False


def advanced(state: Tensor, count: int) -> Tensor:
    """Return the generator state that follows `state` after `count` 32-bit draws."""
    result = state.numpy().copy()
    head = result[: STATE_HEAD.itemsize].view(STATE_HEAD)
    if count:
        words, place = head["words"][0].astype(np.uint32), _WORDS + 1 - int(head["left"][0])
        # A jump leaves the unused bits of the first word undefined, so the last block is always stepped.
        blocks = max(0, count // _WORDS - 2) >> _SHORTEST_JUMP << _SHORTEST_JUMP
        for power in range(blocks.bit_length()):
            if blocks >> power & 1:
                words = _jump(words, power)
        words, place = _step(words, place, count - blocks * _WORDS)
        head["words"], head["next"], head["left"] = words, place, _WORDS + 1 - place
    return torch.from_numpy(result)


def words_used(state: Tensor) -> int:
    """How many words of its current block a generator in `state` has used."""
    return int(state.numpy()[: STATE_HEAD.itemsize].view(STATE_HEAD)["next"][0])


def scrambled(state: Tensor, key: bytes) -> Tensor:
    """Return a state that depends on all of `key`, with the `initial_seed` of `state`. `manual_seed` uses 32 bits."""
    result = np.zeros_like(state.numpy())
    head = result[: STATE_HEAD.itemsize].view(STATE_HEAD)
    head["seed"] = state.numpy()[: STATE_HEAD.itemsize].view(STATE_HEAD)["seed"]
    head["left"] = head["seeded"] = 1
    head["words"] = np.frombuffer(hashlib.shake_128(key).digest(4 * _WORDS), dtype="<u4")
    return torch.from_numpy(result)


def tag_of(state: Tensor) -> float | None:
    """The tag that `tagged` gave to `state`, or to the state that it has come from by drawing."""
    tail = state.numpy()[-STATE_TAIL.itemsize :].view(STATE_TAIL)[0]
    return float(tail["sample"]) if tail["is_valid"] else None


def tagged(state: Tensor, tag: float | None) -> Tensor:
    """Return `state` with a tag that stays through draws, and goes when the generator is seeded."""
    result = state.clone()
    result.numpy()[-STATE_TAIL.itemsize :].view(STATE_TAIL)[0] = (tag or 0.0, tag is not None)
    return result


def _step(words: Words, place: int, count: int) -> tuple[Words, int]:
    twister = _twister(words, place)
    twister.random_raw(count, output=False)
    state = twister.state["state"]
    return state["key"], state["pos"]


def _twister(words: Words, place: int) -> np.random.MT19937:
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": place}}
    return twister


def _jump(words: Words, power: int) -> Words:
    """The block of words that comes `2**power` blocks after `words`."""
    twister, blocks = _twister(words, _WORDS), [words]
    for _ in range(_DEGREE // _WORDS + 1):
        twister.random_raw(_WORDS, output=False)
        blocks.append(twister.state["state"]["key"])
    windows = np.lib.stride_tricks.sliding_window_view(np.concatenate(blocks), _WORDS)
    coefficients = np.frombuffer(_polynomial(power).to_bytes(_DEGREE // 8 + 1, "little"), dtype=np.uint8)
    result = np.zeros_like(words)
    for steps in np.array_split(np.flatnonzero(np.unpackbits(coefficients, bitorder="little")), 64):
        result ^= np.bitwise_xor.reduce(windows[steps], axis=0)
    return result


@functools.cache
def _polynomial(power: int) -> int:
    """`x ** (624 * 2**power)` modulo the characteristic polynomial, one bit per coefficient."""
    if power == 0:
        return 1 << _WORDS
    square = int(f"{_polynomial(power - 1):b}", 4)  # over GF(2), squaring doubles each exponent
    while (length := square.bit_length()) > _DEGREE:
        cut = max(_DEGREE, length - (_DEGREE - _TERMS[0]))
        top = square >> cut
        remainder = functools.reduce(int.__xor__, (top << term for term in _TERMS))
        square ^= (top << cut) ^ (remainder << (cut - _DEGREE))
    return square
