"""Hooks that put the model into another state for each validation, as one that swaps in EMA weights does.

Such a hook runs again on the replica to export, but only if it has been seen to change the model: it may also empty a
folder or open a file.
"""

import dataclasses
from typing import Any

from torch import nn

from lightning_forge.callbacks.export import inert
from lightning_forge.exporter import Run, notes
from lightning_forge.exporter.model.replica import Replica

_WEIGHTS_READ, _VALUES_READ = 64, 8
_OWN_PACKAGES = ("lightning", "pytorch_lightning", "lightning_forge")
_HOOKS = ("on_validation_start", "on_validation_epoch_start")


class Preparation:
    """Compares the model at the start of a real validation, at its first batch, and at its end."""

    def __init__(self, trainer: Any, *, is_sharded: bool) -> None:
        self._trainer, self._module, self._is_sharded = trainer, trainer.lightning_module, is_sharded
        self._weights: dict[str, str] = {}
        self._flags: dict[str, dict[tuple[int, str], object]] = {}

    def look(self, moment: str) -> None:
        """Read the model at the "start", at a "batch" or at the "end"."""
        if moment == "start":
            self._weights, self._flags = {}, {}
        if moment not in self._weights:
            self._weights[moment] = "" if self._is_sharded else _some_weights(self._module)
            self._flags[moment] = _flags(self._module)

    def added_to(self, run: Run, *, with_callbacks: bool) -> Run:
        """Return `run` with the hooks to repeat, if there are any."""
        if self._weights.keys() != {"start", "batch", "end"}:
            return run
        swaps_weights = len(set(self._weights.values())) > 1 and self._weights["batch"] != _some_weights(self._module)
        before, after = self._flags["start"], _flags(self._module)
        # A mode is set and then taken back. A counter that starts again from zero is none.
        sets_flags = any(
            before.get(key) == after.get(key) != value and (value or type(value) is bool)
            for key, value in self._flags["batch"].items()
        )
        if swaps_weights and with_callbacks:
            run = dataclasses.replace(run, prepare=self._run_callbacks)
        return dataclasses.replace(run, start_validation=self._run_hooks) if swaps_weights or sets_flags else run

    def _run_callbacks(self, replica: Replica) -> None:
        trainer, before = inert.attach(replica.module, "validation_step"), _some_weights(replica.module)
        for callback in self._trainer.callbacks:
            for name in _HOOKS:
                if getattr(callback, name).__module__.partition(".")[0] not in _OWN_PACKAGES:
                    getattr(replica.copy(callback), name)(trainer, replica.module)
        self._note_if_swapped(replica.module, before)

    def _run_hooks(self, module: Any) -> None:
        before = _some_weights(module)
        inert.attach(module, "validation_step")
        for name in _HOOKS:
            getattr(module, name)()
        self._note_if_swapped(module, before)

    @staticmethod
    def _note_if_swapped(module: nn.Module, before: str) -> None:
        if _some_weights(module) != before:
            notes.warn("A hook swaps other weights in for each validation, and the file holds those.")


def _flags(module: nn.Module) -> dict[tuple[int, str], object]:
    return {
        (id(layer), name): value
        for layer in module.modules()
        for name, value in vars(layer).items()
        if isinstance(value, str | int | float) and name not in ("training", "_current_fx_name")
    }


def _some_weights(module: nn.Module) -> str:
    """Return a few values of the weights that train."""
    weights = [weight for weight in module.parameters() if type(weight) is nn.Parameter and weight.requires_grad]
    chosen = [weight.detach().flatten() for weight in weights[:: len(weights) // _WEIGHTS_READ + 1]]
    return repr([values[:: len(values) // _VALUES_READ + 1].tolist() for values in chosen])
