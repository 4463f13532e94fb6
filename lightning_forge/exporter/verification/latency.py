"""Timing calls that have already been warmed up."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_MAX_CALLS = 5
_BUDGET_MS = 200
_ROUNDS = range(3, 26)
_TURNS_SECONDS = 1


def median_latency(call: Callable[[], T], seconds: Callable[[], float] | None = None) -> tuple[T, float]:
    """Return the first result of `call`, and its median milliseconds over as many calls as fit in a short budget.

    `seconds` returns how long the last call took, where that is known without the way to another process.
    """
    results: list[T] = []
    times: list[float] = []
    while len(times) < _MAX_CALLS and sum(times) + sum(times[-1:]) < _BUDGET_MS:
        start = time.perf_counter()
        results = [*results, call()][:1]
        times.append((seconds() if seconds else time.perf_counter() - start) * 1000)
    return results[0], statistics.median(times)


def in_turns(sides: Sequence[Callable[[], float]]) -> list[float]:
    """Return the median of the seconds that each side reports, in milliseconds. A slow moment touches them all."""
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[-1] and sum(map(sum, rounds)) < _TURNS_SECONDS):
        rounds.append([side() for side in sides])
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]
