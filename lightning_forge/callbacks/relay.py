"""Carrying attributes from a spawned or forked worker back to the process that launched it.

No hook runs in the parent. But the launcher pickles a dict of extra results from rank zero to the parent, and
unpickling ours there sets the attributes.
"""

import weakref
from collections.abc import Iterable
from typing import Any

_RECIPIENTS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(address: str, recipient: object) -> None:
    """Make `recipient` reachable at `address` for as long as it lives."""
    _RECIPIENTS[address] = recipient


def is_registered(address: str) -> bool:
    """Whether an object in this process has that address."""
    return address in _RECIPIENTS


def send_at_exit(strategy: Any, address: str, source: object, attributes: Iterable[str]) -> None:
    """When this worker ends, copy `attributes` of `source` to the parent's object at `address`."""
    launcher = getattr(strategy, "launcher", None)
    if launcher is None or not hasattr(launcher, "get_extra_results"):
        return  # the run is in the user's own process
    collect = launcher.get_extra_results
    parcel = _Parcel(address, source, tuple(attributes))
    launcher.get_extra_results = lambda trainer: {**collect(trainer), f"lightning_forge.{address}": parcel}


class _Parcel:
    def __init__(self, address: str, source: object, attributes: tuple[str, ...]) -> None:
        self.address, self.source, self.attributes = address, source, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self.address, {name: getattr(self.source, name) for name in self.attributes})


def _deliver(address: str, values: dict[str, Any]) -> None:
    if (recipient := _RECIPIENTS.get(address)) is not None:
        for name, value in values.items():
            setattr(recipient, name, value)
