"""Saving and restoring the random generators of torch, Python and NumPy."""

import contextlib
import dataclasses
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclasses.dataclass(frozen=True)
class RandomState:
    """Where the generators stand. It holds plain values, so it can be compared, and sent to another process.

    Attributes:
        of_torch: The state of the CPU's generator, then that of each device's.
    """

    of_torch: tuple[bytes, ...]
    of_python: Any
    of_numpy: bytes

    @classmethod
    def now(cls, devices: Iterable[torch.device] = ()) -> Self:
        """Read the generators, with those of `devices`."""
        of_torch = tuple(state.numpy().tobytes() for state in torch_states(accelerators(devices)))
        return cls(of_torch, random.getstate(), pickle.dumps(np.random.get_state()))

    def restore(self, devices: Iterable[torch.device] = ()) -> None:
        """Put the generators back. `devices` take the states of those that were read, in order."""
        states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in self.of_torch]
        set_torch_states(accelerators(devices), states)
        random.setstate(self.of_python)
        np.random.set_state(pickle.loads(self.of_numpy))


def torch_states(devices: list[torch.device]) -> list[torch.Tensor]:
    """Return the state of the CPU's generator, and then those of `devices`, which are `accelerators`."""
    return [torch.get_rng_state(), *(torch.get_device_module(device).get_rng_state(device) for device in devices)]


def set_torch_states(devices: list[torch.device], states: list[torch.Tensor]) -> None:
    """Put back what `torch_states` has returned."""
    torch.set_rng_state(states[0])
    for device, state in zip(devices, states[1:], strict=True):
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def rewound(devices: Iterable[torch.device] = (), generators: Iterable[Any] = ()) -> Iterator[None]:
    """On exit, rewind the default generators, those of `devices`, and `generators`, which are of `GENERATORS`."""
    listed = list(devices)
    before = RandomState.now(listed)
    states = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        before.restore(listed)
        for generator, state in states:
            _set_state(generator, state)


def generator_state(generator: Any) -> bytes:
    """Return the state of one of `GENERATORS`. That of `random.SystemRandom`, which has none, is empty."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    elif state:
        generator.setstate(pickle.loads(state))


def accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    """Return the devices that have a generator of their own: CUDA, MPS, XPU and the like."""
    return [device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")]
