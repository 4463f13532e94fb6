"""Timing a call that has already been warmed up."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_MAX_CALLS = 5
_BUDGET_MS = 200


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
