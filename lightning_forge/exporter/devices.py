"""Choosing the device to verify on, and what happens when it cannot be used."""

import contextlib
import ctypes
import dataclasses
import gc
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnosis

T = TypeVar("T")

CPU = torch.device("cpu")

_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to allocate memory|ALLOC_FAILED", re.IGNORECASE)


class DeviceError(Exception):
    """A file could not be run on the GPU. The message gives the cause and the fix."""


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The device to verify on, and whether the user asked for it by name."""

    device: torch.device
    required: bool

    @classmethod
    def choose(cls, setting: str, module: nn.Module, run_device: torch.device | None) -> Self:
        """Read the `device` setting. Without a run, "auto" is the device that the model is on."""
        if run_device is None:
            run_device = next((each.device for each in itertools.chain(module.parameters(), module.buffers())), CPU)
        device = run_device if setting == "auto" else torch.device(setting)
        if device.type != "cuda":
            return cls(CPU, False)
        indices = [each.index for each in (device, run_device) if each.type == "cuda" and each.index is not None]
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return cls(torch.device("cuda", indices[0] if indices else current), setting != "auto")

    def run(self, work: Callable[[torch.device], T]) -> tuple[T, str | None]:
        """Return `work(device)` and None or, if the GPU turns out to be unusable, `work(CPU)` and a note on why."""
        try:
            return work(self.device), None
        except Exception as error:
            if self.device.type == "cpu" or not is_unusable(error):
                raise
            note = self.fall_back(error)
        return work(CPU), note  # outside the handler, whose traceback holds the GPU's memory

    def fall_back(self, error: Exception) -> str:
        """Return the note that says why the CPU verifies instead, or raise if the device is required."""
        cause = str(error) if isinstance(error, DeviceError) else f"It does not fit ({diagnosis.summary(error)})."
        if self.required:
            raise ExportError(
                f'The file could not be verified on {self.device}. {cause} With `device="auto"` or "cpu", the CPU '
                "verifies it."
            ) from error
        return f"The file was verified on the CPU, not on {self.device}. {cause}"


def torch_problem(device: torch.device) -> str | None:
    """Return why PyTorch cannot use `device`, or None if it can."""
    if device.type != "cuda" or (device.index or 0) < torch.cuda.device_count():
        return None
    if torch.version.cuda is None:
        return f"This PyTorch ({torch.__version__}) is built without CUDA; install a CUDA build."
    return f"PyTorch sees {torch.cuda.device_count()} GPUs; check the driver and CUDA_VISIBLE_DEVICES."


def is_unusable(error: BaseException) -> bool:
    """Whether `error` says that the GPU is out of reach or full, rather than that the model or file is at fault."""
    return any(isinstance(each, DeviceError) or _OUT_OF_MEMORY.search(str(each)) for each in diagnosis.causes(error))


def release(device: torch.device) -> None:
    """Free what a trace or a forward pass left behind, and hand it back to the system for whoever needs it next."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # glibc alone has it
        trim(0)
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, and the bfloat16 matrix products that "medium" precision allows on a CPU."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        for flags in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "ieee"
        yield
