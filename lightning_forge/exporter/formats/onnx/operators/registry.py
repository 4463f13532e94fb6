"""The table of our decompositions, and how it combines with the exporter's.

A decomposition takes the operator's arguments, and returns its result, computed with other PyTorch operators. For a
call that it does not cover it returns `NotImplemented`, which leaves the call to the exporter, or `DECOMPOSE`, which
picks torch's own decomposition over the exporter's translation. It may call its own operator, and raises
`NotImplementedError` for a call that must be refused.
"""

import collections
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

Decomposition = Callable[..., Any]
F = TypeVar("F", bound=Decomposition)

DECOMPOSE: Any = object()

_DECOMPOSITIONS: dict[Any, list[Decomposition]] = collections.defaultdict(list)


def decomposes(*overloads: Any) -> Callable[[F], F]:
    """Register a function for these ATen overloads. Several may share one, each for its own dtypes."""

    def register(function: F) -> F:
        for overload in overloads:
            _DECOMPOSITIONS[overload].append(function)
        return function

    return register


def decomposition_table(torchs: Mapping[Any, Decomposition], translated: Collection[Any]) -> dict[Any, Decomposition]:
    """Return the table to export with, given torch's decompositions and the operators with a translation."""
    table = {overload: function for overload, function in torchs.items() if overload not in translated}
    running: set[Any] = set()

    def decompose(overload: Any, stock: Decomposition | None, *args: Any, **kwargs: Any) -> Any:
        for function in () if overload in running else _DECOMPOSITIONS[overload]:
            running.add(overload)
            try:
                result = function(*args, **kwargs)
            finally:
                running.remove(overload)
            if result is not NotImplemented:
                return torchs[overload](*args, **kwargs) if result is DECOMPOSE else result
        return NotImplemented if stock is None else stock(*args, **kwargs)

    ours = {overload: functools.partial(decompose, overload, table.get(overload)) for overload in _DECOMPOSITIONS}
    return table | ours
