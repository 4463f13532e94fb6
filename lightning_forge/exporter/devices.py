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
from lightning_forge.exporter import _torch, diagnostics, notes

T = TypeVar("T")

CPU = torch.device("cpu")

_OUT_OF_MEMORY = re.compile(r"out of memory|(can't|failed to) allocate memory|ALLOC_FAILED", re.IGNORECASE)


class DeviceError(Exception):
    """The GPU cannot be used. The message gives the cause and the fix."""


@dataclasses.dataclass(frozen=True)
class DeviceRequest:
    """A device to work on, whether the user asked for it by name, and how a warning would speak of the work."""

    device: torch.device
    required: bool = False
    task: str = "The file was verified"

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

    def run(self, work: Callable[[torch.device], T], problem: Callable[[torch.device], str | None] | None = None) -> T:
        """Return `work(device)`, or `work(CPU)` if the GPU is out of reach or full. Nothing else moves to the CPU.

        `problem` returns why a GPU cannot be used, if that is known beforehand.
        """
        if self.device.type == "cpu":
            return work(CPU)
        try:
            if cause := (problem or torch_problem)(self.device):
                raise DeviceError(cause)
            with notes.collected() as found:
                result = work(self.device)
        except Exception as error:
            if not is_unusable(error):
                raise
            cause = f"It does not fit ({diagnostics.summary(error)})." if is_out_of_memory(error) else str(error)
            self.refuse_if_required(cause)
        else:
            notes.add(found)
            return result
        release(self.device)  # outside the handler, whose traceback holds the GPU's memory
        notes.warn(f"{self.task} on the CPU, not on {self.device}. {cause}")
        return work(CPU)

    def refuse_if_required(self, cause: str) -> None:
        """Raise `ExportError` if the user has asked for this GPU, which cannot be used."""
        if self.required:
            raise ExportError(
                f'The file could not be verified on {self.device}. {cause} With `device="auto"` or "cpu", the CPU '
                "verifies it."
            )


def torch_problem(device: torch.device) -> str | None:
    """Return why PyTorch cannot use `device`, or None if it can."""
    if device.type != "cuda" or (device.index or 0) < torch.cuda.device_count():
        return None
    if torch.version.cuda is None:
        return f"This PyTorch ({torch.__version__}) is built without CUDA; install a CUDA build."
    return f"PyTorch sees {torch.cuda.device_count()} GPUs; check the driver and CUDA_VISIBLE_DEVICES."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, says that the host or a GPU ran out of memory."""
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(cause))
        for cause in diagnostics.causes(error)
    )


def is_unusable(error: BaseException) -> bool:
    """Whether `error` says that the GPU is out of reach or full, rather than that the model or file is at fault."""
    return is_out_of_memory(error) or any(isinstance(cause, DeviceError) for cause in diagnostics.causes(error))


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
