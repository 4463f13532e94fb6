"""Choosing the device to verify on, falling back from it, and making a model compute alike on every device."""

import contextlib
import ctypes
import dataclasses
import gc
import itertools
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch, diagnostics

T = TypeVar("T")

CPU = torch.device("cpu")

_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to allocate memory|ALLOC_FAILED", re.IGNORECASE)


class DeviceError(Exception):
    """A file could not be run on the GPU. The message gives the cause and the fix."""


@dataclasses.dataclass(frozen=True)
class DeviceRequest:
    """The device to verify on, and whether the user asked for it by name."""

    device: torch.device
    required: bool

    @classmethod
    def choose(cls, setting: str, module: nn.Module, run_device: torch.device | None) -> Self:
        """Read the `device` setting. Without a run, "auto" is the device that the model is on."""
        if run_device is None:
            tensors = itertools.chain(module.parameters(), module.buffers())
            run_device = next((tensor.device for tensor in tensors), CPU)
        device = run_device if setting == "auto" else torch.device(setting)
        if device.type != "cuda":
            return cls(CPU, False)
        indices = [gpu.index for gpu in (device, run_device) if gpu.type == "cuda" and gpu.index is not None]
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
        cause = str(error) if isinstance(error, DeviceError) else f"It does not fit ({diagnostics.summary(error)})."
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
    causes = diagnostics.causes(error)
    return any(isinstance(cause, DeviceError) or _OUT_OF_MEMORY.search(str(cause)) for cause in causes)


def release(device: torch.device) -> None:
    """Free what a trace or a forward pass left behind, and hand it back to the system for whoever needs it next."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # glibc alone has it
        trim(0)
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class OnDevice(TorchFunctionMode):
    """Runs a model on `device` as a CPU run would compute it, even if its code was written for a GPU.

    `device="cuda"`, `.to("cuda")` and `.cuda()` mean `device`, and `torch.autocast("cuda")` has no effect.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = {name: self._redirect(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.to, (args[0], self.device), {}
        elif func is Tensor.to and len(args) > 1:
            args = (args[0], self._redirect(args[1]), *args[2:])
        if not torch.is_autocast_enabled("cuda"):
            return func(*args, **kwargs)
        torch.set_autocast_enabled("cuda", False)
        try:
            return func(*args, **kwargs)
        finally:
            torch.set_autocast_enabled("cuda", True)

    def _redirect(self, device: Any) -> Any:
        is_named = isinstance(device, str | torch.device) and str(device).partition(":")[0] not in ("cpu", "meta")
        return self.device if is_named or type(device) is int else device


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, and the bfloat16 matrix products that "medium" precision allows on a CPU.

    torch has two sets of flags for this, `fp32_precision` and the older `allow_tf32`. Reading an older flag raises
    while the two disagree, and models and `torch.export` do read them. So both sets are changed, and both restored.
    """
    backends: Any = torch.backends
    # Parents come first, since a flag that is "none" reads as its parent's value.
    parents = (backends, backends.cudnn)
    operators = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    with _torch.backend_flags_unfrozen(), contextlib.ExitStack() as stack:
        for flags in (*parents, *operators):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "none"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.callback(setattr, backends.cudnn, "allow_tf32", _cudnn_allowed_tf32())
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        yield


def _cudnn_allowed_tf32() -> bool:
    """Return the older flag, while the newer ones are off. It can be read only if it is off too."""
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        logging.getLogger(__name__).debug("`cudnn.allow_tf32` is on", exc_info=True)
        return True
