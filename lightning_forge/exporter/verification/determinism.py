"""Refusing a model that no file could match, because it is random or remembers its calls."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_forge.common import sandbox
from lightning_forge.errors import ExportError
from lightning_forge.exporter import compare, diagnostics
from lightning_forge.exporter.model.borrowing import watch_state
from lightning_forge.exporter.model.interface import Interface
from lightning_forge.exporter.model.memory import is_out_of_memory
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.verification.cases import TestCase
from lightning_forge.exporter.verification.latency import median_latency

_log = logging.getLogger(__name__)


def check(reference: ReferenceModel, interface: Interface, repeated: TestCase, cases: Sequence[TestCase]) -> float:
    """Raise unless the model's results depend on its inputs alone. Returns the milliseconds of the repeated call."""
    tolerance = compare.TOLERANCES[reference.accuracy]
    with sandbox.scratch(reference.module):
        changed = watch_state(reference.module)
        outputs, milliseconds = median_latency(lambda: reference.call(interface, repeated.tensors))
        if not compare.agree(repeated.expected, list(outputs.values()), tolerance):
            with _RandomOps(reference.device) as sampling:
                reference.call(interface, repeated.tensors)
            if sampling.places or not changed():
                raise ExportError(
                    f"{interface.target} gives different results for the same input in eval mode, so no file can be "
                    f"verified against it. It draws random numbers{diagnostics.at(sampling.places)}. Draw them only "
                    "when `self.training` is set (`F.dropout` needs `training=self.training`), take them as an "
                    "input, or define a deterministic `forward_for_export`."
                )
        names = changed()
        for case in [repeated, *cases] if names else ():
            try:
                outputs = reference.call(interface, case.tensors)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                _log.debug("%s raised on %s after earlier calls.", interface.target, case.label, exc_info=True)
                outputs = {}
            if not compare.agree(case.expected, list(outputs.values()), tolerance / 10):
                raise ExportError(
                    f"{interface.target} changes `{'`, `'.join(names[:4])}` when it is called in eval mode, and later "
                    "calls give other results for it, so a file would be right on its first call only. Update that "
                    "state only when `self.training` is set, or take it as an input and return it as an output."
                )
    return milliseconds


class _RandomOps(TorchFunctionMode):
    """Finds the last line of the model that draws from torch's generator."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.places: tuple[diagnostics.SourceLocation, ...] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        before = self._state()
        result = func(*args, **(kwargs or {}))
        if not torch.equal(before, self._state()):
            self.places = diagnostics.here()
        return result

    def _state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()
