"""Timing a call that has already been warmed up."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_MAX_CALLS = 5
_BUDGET_MS = 200


def median_latency(call: Callable[[], T]) -> tuple[T, float]:
    """Return the first result of `call`, and its median milliseconds over as many calls as fit in a short budget."""
    results: list[T] = []
    times: list[float] = []
    while len(times) < _MAX_CALLS and sum(times) + sum(times[-1:]) < _BUDGET_MS:
        start = time.perf_counter()
        results = [*results, call()][:1]
        times.append((time.perf_counter() - start) * 1000)
    return results[0], statistics.median(times)
