"""Watching a TorchScript trace for Python code that reads a traced tensor, which the trace would hold as a constant."""

import contextlib
import dis
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_forge.common import trees
from lightning_forge.common._torch import tree_leaves
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.diagnostics import SourceLocation
from lightning_forge.exporter.torchscript import _torch, torchvision
from lightning_forge.exporter.tracing import assertions, workarounds
from lightning_forge.exporter.tracing.base import TraceRequest
from lightning_forge.exporter.tracing.errors import ValueBranchError

# How the description of a branch on integer inputs begins.
ON_VALUES = "values"

# Any other function that gives Python a number has read a value or a size.
_METADATA = re.compile(
    r"__get__|__hash__|_[a-z]|is_(?!nonzero|same)|n?dim|stride|storage_|element_|data_ptr|get_dev|q_"
)
_ARRAYS = ("tolist", "numpy", "__array__")
_NUMBERS = ("__index__", "__float__", "item")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
_ARITHMETIC = re.compile(r"(__[ri]?)?(add|r?sub|mul|pow|(true_?)?div(ide)?)(__)?")


class Watcher(TorchFunctionMode):
    """Refuses a read of the inputs' values, and turns a read of their sizes into a condition for the file to check.

    Args:
        check: Given a traced boolean tensor and its description, while the trace runs.
        lenient: Keep `int(tensor)` traced, and make a branch on integer inputs, such as lengths, a condition too.

    Attributes:
        branches: The lines behind each condition that comes from an `if`, or is among `formatted`.
        formatted: The conditions on a size that only went into a string. A test may show that they do not matter.
        reads_integers: Whether the first read of values is one that a lenient trace may follow.
        frozen: The first lines that turned a size into a Python number. Such a condition always matters.
        skipped: The lines whose assertions on values are not in the trace.
    """

    def __init__(self, request: TraceRequest, check: Callable[[Tensor, str], None], *, lenient: bool = False) -> None:
        super().__init__()
        self._request, self._check, self._lenient = request, check, lenient
        self._value_read: tuple[SourceLocation, ...] | None = None
        self.branches: dict[str, tuple[SourceLocation, ...]] = {}
        self.formatted: set[str] = set()
        self.reads_integers = False
        self.frozen: tuple[SourceLocation, ...] = ()
        self.skipped: set[str] = set()

    @contextlib.contextmanager
    def watching(self, inputs: list[Tensor]) -> Iterator[None]:
        """Enter around the model's call. Raises `ExportError` afterwards, where the model cannot catch it."""
        shadowed = ("len", "int") if self._lenient else ("len",)
        with (
            devices.OnDevice(inputs[0].device),
            self,
            workarounds.symbolic_builtins(self._request.module, *shadowed),
            torchvision.exact_resizing(),
        ):
            yield
        if self._value_read is not None:
            raise ValueBranchError(
                f"{self._request.interface.target} cannot be traced{diagnostics.at(self._value_read)}: Python code "
                "depends on a tensor's values there, and a trace would keep one outcome for all inputs. Name that "
                'submodule in `script=` ("." is the model itself), or use `torch.where`.'
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is Tensor.data:  # type: ignore[attr-defined]  # a constant in a trace
            return args[0].detach()
        result = func(*(_with_typed_scalar(name, args) if _ARITHMETIC.fullmatch(name) else args), **(kwargs or {}))
        if name in _CONSTRUCTORS and (data := args[name == "new_tensor" :]) and trees.has_tensors(data[0]):
            return result if result is data[0] else _stacked(data[0], result)
        if name in _ARRAYS or (isinstance(result, int | float | complex) and not _METADATA.match(name)):
            self._read(name, [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)], result)
        elif name == "unbind" and not self.frozen and any(_torch.reads_input_values(args[0])):  # as a loop does
            self.frozen = diagnostics.here()
        return result

    def _read(self, name: str, tensors: list[Tensor], result: Any) -> None:
        caller = assertions.calling_frame()
        if not diagnostics.is_model_code(caller.f_code.co_filename):
            return  # torch checks its arguments, and records a tensor that is passed as a number
        origins = [_torch.reads_input_values(tensor) for tensor in tensors]
        if not any(map(any, origins)) or assertions.is_off_while_tracing(caller):
            return
        by_value = any(from_values for from_values, _ in origins) and name not in ("__len__", "numel")
        line = SourceLocation.of(caller).short
        if not by_value and name in ("__bool__", "is_nonzero"):
            self._branch(tensors[0], result, f"sizes for which a test at {line} is {result}")
        elif not by_value and (condition := _gives_again(name, tensors[0], result)) is not None:
            text = f"sizes for which a number at {line} is {result}"[:200]
            if _is_formatting(caller):  # most likely for a message, so a test may show that it does not matter
                self.branches[text] = diagnostics.here()
                self.formatted.add(text)
            else:
                self.frozen = self.frozen or diagnostics.here()
            self._check(condition.all(), text)
        elif assertions.passing_answer(caller) is not None:
            self.skipped.add(line)
        elif self._lenient and name == "__bool__" and not _torch.reads_float_inputs(tensors[0]):
            self._branch(tensors[0], result, f"{ON_VALUES} for which a test at {line} is {result}")
        elif self._value_read is None:
            self.reads_integers = name != "__bool__" or not _torch.reads_float_inputs(tensors[0])
            self._value_read = diagnostics.here()

    def _branch(self, tensor: Tensor, taken: bool, text: str) -> None:
        self.branches[text] = diagnostics.here()
        self._check((tensor != 0 if taken else tensor == 0).reshape(()), text)


def _is_formatting(frame: FrameType) -> bool:
    """Whether `frame` is putting a value into an f-string."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("FORMAT_", "CONVERT_VALUE"))


def _gives_again(name: str, tensor: Any, result: Any) -> Any:
    """The traced condition on which the function `name` would give `result`, or None if it cannot be traced."""
    if name in _NUMBERS or name in _ARRAYS:
        return tensor == torch.tensor(result, dtype=tensor.dtype, device=tensor.device)
    if name == "__int__":
        return tensor.long() == result
    if name in ("__len__", "numel"):
        return (tensor.size(0) if name == "__len__" else tensor.numel()) == result
    return None


def _stacked(data: Any, like: Tensor) -> Tensor:
    """Build with operators what `torch.tensor(data)` gives, which a trace would hold as a constant."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item, like[0]) for item in data])
    if isinstance(data, Tensor):
        return data.detach().to(like.device, like.dtype, copy=True).reshape(() if not like.ndim else data.shape)
    return torch.scalar_tensor(data, dtype=like.dtype, device=like.device)


def _is_size(value: Any) -> bool:
    """Whether the model takes `value` for a Python number. In a trace, that is a tensor if it comes from sizes."""
    is_scalar = isinstance(value, Tensor) and not value.ndim and value.dtype in (torch.int64, torch.float64)
    return is_scalar and _torch.reads_input_values(value) == (False, True)


def _with_typed_scalar(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """Give the operands of arithmetic the dtypes that make a trace compute as Python does.

    Sizes would be divided in float32. And a saved trace holds a Python float as a float64 tensor, which would make
    `mask.sum(1) + 1e-9` float64.

    Workaround for torch>=2.11 (traced_scalar)
    """
    if len(args) != 2 or not isinstance(args[0], Tensor):
        return args
    sizes = [_is_size(each) for each in args]
    if any(sizes) and all(is_size or isinstance(each, int | float) for each, is_size in zip(args, sizes, strict=True)):
        if "div" not in name and not torch.result_type(*args).is_floating_point:
            return args
        return [x.double() if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in args]
    if any(sizes) and isinstance(data := args[sizes[0]], Tensor) and args[not sizes[0]].is_floating_point():
        dtype = torch.result_type(data, 1.0)
        return [each.to(dtype) if is_size else each for each, is_size in zip(args, sizes, strict=True)]
    if not isinstance(args[1], float):
        return args
    tensor, dtype = args[0], torch.result_type(*args)
    is_exposed = not tensor.is_floating_point() if tensor.ndim else _torch.reads_input_values(tensor)[0]
    return (tensor, torch.scalar_tensor(args[1], dtype=dtype)) if is_exposed and dtype.is_floating_point else args
