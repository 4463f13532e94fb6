"""Refusing a model that no file could match, because it is random or remembers its calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_forge.errors import ExportError
from lightning_forge.exporter import compare, diagnosis, state
from lightning_forge.exporter.eager import Eager
from lightning_forge.exporter.interface import Interface

if TYPE_CHECKING:
    from lightning_forge.exporter.probes import Probe


def check(eager: Eager, interface: Interface, repeated: "Probe", probes: Sequence["Probe"]) -> float:
    """Raise unless the model's results depend on its inputs alone. Returns the milliseconds of the repeated call."""
    tolerance = compare.TOLERANCES[eager.accuracy]
    with state.scratch(eager.module):
        changed = state.watch(eager.module)
        outputs, milliseconds = eager.call(interface, repeated.tensors)
        if compare.has_nan(repeated.expected):
            return milliseconds  # which verification reports
        if not compare.agree(repeated.expected, list(outputs.values()), tolerance):
            with _RandomOps(eager.device) as drawn:
                eager.call(interface, repeated.tensors)
            raise ExportError(
                f"{interface.target} gives different results for the same input in eval mode, so no file can be "
                f"verified against it. It draws random numbers{diagnosis.at(drawn.places)}. Draw them only when "
                "`self.training` is set (`F.dropout` needs `training=self.training`), take them as an input, or "
                "define a deterministic `forward_for_export`."
            )
        names = changed()
        for probe in [repeated, *probes] if names else ():
            try:
                outputs = eager.call(interface, probe.tensors)[0]
            except Exception:
                outputs = {}
            if not compare.agree(probe.expected, list(outputs.values()), tolerance / 10):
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
        self.places: tuple[diagnosis.Place, ...] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        before = self._state()
        result = func(*args, **(kwargs or {}))
        if not torch.equal(before, self._state()):
            self.places = diagnosis.here()
        return result

    def _state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()
