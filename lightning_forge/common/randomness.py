"""Saving and restoring the default random generators of torch, Python and NumPy."""

import contextlib
import dataclasses
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch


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
        on_devices = (torch.get_device_module(device).get_rng_state(device) for device in _accelerators(devices))
        of_torch = tuple(state.numpy().tobytes() for state in (torch.get_rng_state(), *on_devices))
        return cls(of_torch, random.getstate(), pickle.dumps(np.random.get_state()))

    def restore(self, devices: Iterable[torch.device] = ()) -> None:
        """Put the generators back. `devices` take the states of those that were read, in order."""
        on_cpu, *on_devices = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in self.of_torch)
        torch.set_rng_state(on_cpu)
        for device, state in zip(_accelerators(devices), on_devices, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self.of_python)
        np.random.set_state(pickle.loads(self.of_numpy))


@contextlib.contextmanager
def rewound(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Forget whatever is drawn inside the block."""
    listed = list(devices)
    before = RandomState.now(listed)
    try:
        yield
    finally:
        before.restore(listed)


def _accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in devices if device.type not in ("cpu", "meta")]
