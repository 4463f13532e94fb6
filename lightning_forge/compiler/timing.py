"""Timing eager and compiled training steps, for `Compile(measure=N)`."""

import math
import statistics
import time
from typing import Any

import torch


class StepTimer:
    """Times `count` eager steps, and then as many compiled ones. The caller marks each step's phases."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        self._eager: list[float] = []
        self._compiled: list[tuple[float, float]] = []  # each step's seconds, and those of its optimizer
        self._start = self._optimizer_start = math.nan

    @property
    def wants_eager(self) -> bool:
        """Whether the next step should run eagerly."""
        return len(self._eager) < self._count

    @property
    def is_done(self) -> bool:
        """Whether both kinds of step have been timed."""
        return len(self._compiled) >= self._count

    def start_step(self) -> None:
        self._start, self._optimizer_start = self._now(), math.inf

    def start_optimizer(self) -> None:
        self._optimizer_start = self._now()

    def end_step(self, *, has_compiled: bool) -> None:
        """End a step. One during which something was compiled does not count."""
        now = self._now()
        if self.wants_eager:
            self._eager.append(now - self._start)
        elif not has_compiled:
            self._compiled.append((now - self._start, max(0.0, now - self._optimizer_start)))

    def figures(self, compile_seconds: float) -> dict[str, Any]:
        """Return the measured fields of a `CompileReport`."""
        steps, optimizer_steps = zip(*self._compiled, strict=True)
        # The very first step also allocates memory and the optimizer's state.
        eager, compiled = statistics.median(self._eager[1:] or self._eager), statistics.median(steps)
        saved = eager - compiled
        return {
            "speedup": eager / compiled,
            "break_even_step": self._count + math.ceil(compile_seconds / saved) if saved > 0 else None,
            "optimizer_share": sum(optimizer_steps) / sum(steps),
        }

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter()


def could_be_fused(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer has a `fused` option that is not in use."""
    return "fused" in optimizer.defaults and not any(group.get("fused") for group in optimizer.param_groups)
