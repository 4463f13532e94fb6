"""Other results that eager PyTorch could have given, for judging a mismatch.

A file is not wrong for breaking a tie another way, or for rounding less than the model does. Such a file passes, and
the report says why. These extra runs of the model are made only after a mismatch.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.exporter import compare, notes
from lightning_forge.exporter.inputs import synthetic
from lightning_forge.exporter.model import memory
from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.verification.cases import TestCase
from lightning_forge.exporter.verification.suite import TestSuite

# A file may be this many times as far from the exact result as the model is.
_ROUNDING_FACTOR = 4
_MAX_ROUNDING_ERROR = compare.TOLERANCES[torch.bfloat16]

_FAST_PATH = (
    "`{}` differs from the model's on padded inputs. Without gradients, nn.TransformerEncoder takes a fast path that "
    "writes zeros at padded positions. The file computes them as training does, and as the model does after "
    "`torch.backends.mha.set_fastpath_enabled(False)`."
)
_AUTOCAST = "The model computes `{}` under its own `torch.autocast`. The file does not, as the model does not on a CPU."
_TIES = "In `{}`, the file breaks ties by the lowest index. PyTorch leaves their order open."
_ROUNDING = "`{}` was judged against the model's own rounding error, which is above the tolerance."

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Alternatives:
    """The alternatives for one test case. Each is computed once, when it is first needed."""

    suite: TestSuite
    case: TestCase

    def judge(
        self, name: str, actual: Tensor, tolerance: float, error_of: Callable[[Tensor, Tensor], float], *, strict: bool
    ) -> tuple[float, float] | None:
        """Return the error and the limit with which an output passes, or None. `strict` excuses no rounding."""
        expected, reasons = self.case.expected[name], list[str]()
        for variant, reason in (
            ("_without_fast_path", _FAST_PATH),
            ("_without_autocast", _AUTOCAST),
            ("_with_stable_ties", _TIES),
        ):
            if error_of(expected, other := getattr(self, variant).get(name, expected)) > tolerance:
                expected = other
                reasons.append(reason)
                if (error := error_of(expected, actual)) <= tolerance:
                    break
        else:
            if strict:
                return None
            exact = self._in_float64.get(name, expected)
            own = max(error_of(exact, expected), error_of(expected, self._with_rounded_inputs.get(name, expected)))
            allowed = min(_ROUNDING_FACTOR * own, 1e30 if self.case.ordinary else _MAX_ROUNDING_ERROR)
            if (error := error_of(exact, actual)) > max(tolerance, allowed):
                return None
            tolerance = tolerance if error <= tolerance else allowed
            reasons.append(_ROUNDING)
        for reason in reasons:
            if reason is _FAST_PATH or self.case.ordinary is None:
                (notes.warn if reason is _FAST_PATH else notes.note)(reason.format(name))
        return error, tolerance

    def ranks_equal_values(self) -> bool:
        """Whether the model sorts values that are equal within rounding, so that its result is a matter of chance."""
        self._run(self._reference, self.case.tensors, mode := _StableTies())
        return mode.saw_ties

    @functools.cached_property
    def _reference(self) -> ReferenceModel:
        return dataclasses.replace(
            self.suite.reference, fast_path=False, redirect_cuda=not self.suite.reference.autocast
        )

    @functools.cached_property
    def _without_fast_path(self) -> Tensors:
        has_encoder = any(isinstance(layer, nn.TransformerEncoder) for layer in self._reference.module.modules())
        reference = dataclasses.replace(self.suite.reference, fast_path=False)
        return self._run(reference, self.case.tensors, contextlib.nullcontext()) if has_encoder else {}

    @functools.cached_property
    def _without_autocast(self) -> Tensors:
        on_gpu = self._reference.device.type == "cuda"
        return self._run(self._reference, self.case.tensors, contextlib.nullcontext()) if on_gpu else {}

    @functools.cached_property
    def _with_stable_ties(self) -> Tensors:
        return self._run(self._reference, self.case.tensors, _StableTies())

    @functools.cached_property
    def _with_rounded_inputs(self) -> Tensors:
        tensors = synthetic.perturbed(self.case.tensors, self._reference.dtype)
        return self._run(self._reference, tensors, _StableTies()) if tensors else {}

    @functools.cached_property
    def _in_float64(self) -> Tensors:
        reference = dataclasses.replace(self._reference, dtype=torch.float64, autocast=False)
        size = memory.weight_bytes(reference.module, torch.float64)
        if reference.device.type == "cpu" and 2 * size > memory.available_memory():  # the host would not raise
            return {}
        return self._run(reference, self.case.tensors, _StableTies())

    def _run(
        self, reference: ReferenceModel, tensors: Tensors, mode: contextlib.AbstractContextManager[Any]
    ) -> Tensors:
        """The outputs, or none if the model does not run this way. The mismatch then stands."""
        try:
            with reference.ready(), mode:
                return reference.attempt(self.suite.interface, tensors) or {}
        except Exception:
            _log.debug("The model did not run in %s on %s.", reference.dtype, self.case.label, exc_info=True)
            return {}


class _StableTies(TorchFunctionMode):
    """Makes `sort`, `argsort` and `topk` put the lowest index first among equal values, as ONNX does."""

    saw_ties = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.topk, Tensor.topk):
            return self._topk(*args, **(kwargs or {}))
        if func in (torch.sort, Tensor.sort):
            return self._sort(*args, **(kwargs or {}))
        if func in (torch.argsort, Tensor.argsort):
            return self._sort(*args, **(kwargs or {})).indices
        return func(*args, **(kwargs or {}))

    def _sort(self, input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
        result = torch.sort(input, dim=dim, descending=descending, stable=True)
        if input.is_floating_point() and input.ndim and input.shape[dim] > 1:
            ranked = result.values.movedim(dim, 0)
            self.saw_ties |= bool(torch.isclose(ranked[1:], ranked[:-1], rtol=1e-6, atol=0).any())
        return result

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        values, indices = self._sort(input, dim, largest)
        return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
