"""The state that hooks put the model into for each validation and then take back, such as a mode or EMA weights.

A mode is set on the replica to export as it was seen. Only a hook that was seen to swap weights or to provide a tensor
runs again, on that replica: any other may as well empty a folder or open a file.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_forge.callbacks._lightning import CURRENT_HOOK, overrides
from lightning_forge.callbacks.export import inert
from lightning_forge.common.methods import Interceptor
from lightning_forge.exporter import Run, diagnostics, notes
from lightning_forge.exporter.inputs.capture.recording import layers_of
from lightning_forge.exporter.inputs.capture.samples import VALIDATION, Sample, State, set_state
from lightning_forge.exporter.model.replica import Replica

_WEIGHTS_READ, _VALUES_READ, _BATCHES_READ = 64, 8, 3
_OWN_PACKAGES = ("lightning", "pytorch_lightning", "lightning_forge")
_FIRST_HOOK, _HOOKS = "on_validation_model_eval", ("on_validation_start", "on_validation_epoch_start")

logger = logging.getLogger(__name__)


class Preparation:
    """Reads the model before a real validation, after the callbacks' hooks, in its first steps and at its end."""

    def __init__(self, trainer: Any, undo: contextlib.ExitStack, *, is_sharded: bool) -> None:
        self._trainer, self._module, self._is_sharded = trainer, trainer.lightning_module, is_sharded
        self._undo = undo.enter_context(contextlib.ExitStack())
        self._weights: dict[str, str] = {}
        self._before: State = {}
        self._steps: dict[tuple[int, int], State] = {}
        if trainer.is_global_zero and overrides(self._module, _FIRST_HOOK):  # which comes before any callback's
            undo.callback(Interceptor(self._module, _FIRST_HOOK, self._at_first_hook).install().uninstall)

    def start(self) -> None:
        """Call this in a callback's `on_validation_start`."""
        if not overrides(self._module, _FIRST_HOOK):
            self._at_first_hook(inert.ignore)
        self._look("start")
        self._undo.callback(Interceptor(self._module, _HOOKS[0], self._after_callbacks).install().uninstall)

    def step(self, sample: Sample) -> None:
        """Call this when a validation step begins."""
        if sample.index[0] < _BATCHES_READ:
            self._look("step")
            self._steps[sample.index] = _state(self._module)

    def end(self) -> None:
        """Call this in a callback's `on_validation_end`."""
        self._look("end")

    def added_to(self, run: Run, *, is_last: bool) -> Run:
        """Return `run` with what validation does to the model. Callbacks know only the weights that are `is_last`."""
        if not self._weights.keys() >= {"step", "end"}:
            return run
        first, now, seen = next(iter(self._steps.values())), _state(self._module), self._weights
        varying = {key for key in first if any(state.get(key) != first[key] for state in self._steps.values())}
        modes = {key: value for key, value in first.items() if self._before.get(key) == now.get(key) != value}
        fixed = {key: value for key, value in modes.items() if key not in varying and value is not Tensor}
        samples = [
            dataclasses.replace(
                x, state={key: value for key, value in state.items() if key in varying and value is not Tensor}
            )
            if x.step == VALIDATION and (state := self._steps.get(x.index))
            else x
            for x in run.samples
        ]
        swaps = run.replay is not None and len(set(seen.values())) > 1 and seen["step"] != _some_weights(self._module)
        hooks = [_FIRST_HOOK] if swaps and seen["before"] != seen["start"] else []
        if (swaps and seen.get("module") != seen["step"]) or (run.replay is not None and Tensor in modes.values()):
            hooks += [name for name in _HOOKS if overrides(self._module, name)]

        def prepare(replica: Replica) -> None:
            set_state(replica.module, fixed)
            if swaps:
                vars(replica.module)[inert.OPTIMIZERS] = replica.copy(list(self._trainer.optimizers))
            if swaps and is_last and not hooks:
                _repeat(replica.module, lambda trainer: self._run_callbacks(trainer, replica), swaps=True)

        def start_validation(module: nn.Module) -> None:
            _repeat(module, lambda _: [getattr(module, name)() for name in hooks], swaps=swaps)

        stand_ins = [pair for pair in run.stand_ins if not (swaps and pair[0] in self._trainer.optimizers)]
        changes: dict[str, Any] = {"samples": samples, "stand_ins": stand_ins, "prepare": prepare}
        return dataclasses.replace(run, **changes, start_validation=start_validation if hooks else None)

    def _look(self, moment: str) -> None:
        if moment not in self._weights:
            self._weights[moment] = "" if self._is_sharded else _some_weights(self._module)

    def _at_first_hook(self, hook: Callable[[], None]) -> None:
        self._weights, self._steps, self._before = {}, {}, _state(self._module)
        self._look("before")
        hook()

    def _after_callbacks(self, hook: Callable[[], None]) -> None:
        self._undo.close()
        self._look("module")
        hook()

    def _run_callbacks(self, trainer: Any, replica: Replica) -> None:
        for name in _HOOKS:
            for callback in self._trainer.callbacks:
                if getattr(callback, name).__module__.partition(".")[0] not in _OWN_PACKAGES:
                    getattr(replica.copy(callback), name)(trainer, replica.module)


def _repeat(module: nn.Module, hooks: Callable[[Any], object], *, swaps: bool) -> None:
    """Run hooks on a replica, and say what that did to its weights."""
    before, cause = _some_weights(module), ""
    try:
        hooks(inert.attach(module, VALIDATION))
    except Exception as error:
        logger.debug("A hook raised on the replica.", exc_info=True)
        cause = f" It raised {diagnostics.without_data(error)}."
    if _some_weights(module) != before and not cause:
        notes.warn("A hook swaps other weights in for each validation, and the file holds those.")
    elif swaps or cause:
        notes.warn(
            f"The model's state in validation is not the file's: a hook changes it, and did not on a copy.{cause} Make "
            "that change in `on_fit_end` too, and the file will have it."
        )


def _state(module: nn.Module) -> State:
    """Return the attributes that are plain values. Of a tensor, only that it is one."""
    return {
        (path, name): Tensor if isinstance(value, Tensor) else value
        for path, layer in layers_of(module).items()
        for name, value in vars(layer).items()
        if isinstance(value, str | int | float | Tensor | None) and name not in ("training", CURRENT_HOOK)
    }


def _some_weights(module: nn.Module) -> str:
    """Return a few values of the weights that train."""
    weights = [weight for weight in module.parameters() if type(weight) is nn.Parameter and weight.requires_grad]
    chosen = [weight.detach().flatten() for weight in weights[:: len(weights) // _WEIGHTS_READ + 1]]
    return repr([values[:: len(values) // _VALUES_READ + 1].tolist() for values in chosen])
