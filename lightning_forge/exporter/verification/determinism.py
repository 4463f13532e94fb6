"""Refusing a model that no file could match, because it is random or remembers its calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_forge.errors import ExportError
from lightning_forge.exporter import compare, diagnostics
from lightning_forge.exporter.model.inference import watch_state
from lightning_forge.exporter.model.interface import Interface
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.verification.cases import TestCase
from lightning_forge.exporter.verification.latency import median_latency


class StateError(ExportError):
    """The model draws random numbers or keeps state, which the end of its training may switch off."""


def check(reference: ReferenceModel, interface: Interface, repeated: TestCase, cases: Sequence[TestCase]) -> float:
    """Raise unless the model's results depend on its inputs alone. Returns the milliseconds of the repeated call."""
    tolerance = compare.TOLERANCES[reference.accuracy]
    replica = reference.replica()
    changed = watch_state(replica.module)
    run = functools.partial(reference.run, interface, repeated.tensors, replica)
    run()
    # The guard takes time. A call that has changed nothing will change nothing the next time, and needs none.
    outputs, milliseconds = median_latency(functools.partial(run, guarded=replica.guard.has_copied or bool(changed())))
    if not compare.agree(repeated.expected, list(outputs.values()), tolerance):
        with _RandomOps(reference.device) as sampling:
            run()
        if sampling.places or not changed():
            raise StateError(
                f"{interface.target} gives different results for the same input in eval mode, so no file can be "
                f"verified against it. It draws random numbers{diagnostics.at(sampling.places)}. Draw them only "
                "when `self.training` is set (`F.dropout` needs `training=self.training`), take them as an "
                "input, or define a deterministic `forward_for_export`."
            )
    if names := changed():
        for case in [repeated, *cases]:
            outputs = reference.attempt(interface, case.tensors, replica) or {}
            if not compare.agree(case.expected, list(outputs.values()), tolerance / 10):
                raise StateError(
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
