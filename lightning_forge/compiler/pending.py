"""The result of a metric call that has been put off until the step returns."""

import collections
import gc
from typing import Any, NoReturn

from lightning_forge.compiler import internals


class Pending:
    """A value that can be logged, stored and returned.

    Any other use fails while the step is traced, before anything has run. The step is then compiled again, with its
    metrics called in place.
    """

    def _refuse(self, *args: Any) -> NoReturn:
        internals.graph_break()
        raise TypeError("The value of this metric is not known until the step returns.")

    # Operations that would otherwise succeed on any object.
    __bool__ = __eq__ = __ne__ = __format__ = __str__ = _refuse
    __hash__ = object.__hash__


def replace_everywhere(old: object, new: object) -> bool:
    """Put `new` in every container and attribute that holds `old`, and return whether any did."""
    found = False
    for holder in gc.get_referrers(old):
        if type(holder) is tuple:
            found |= replace_everywhere(holder, tuple(new if item is old else item for item in holder))
        elif isinstance(holder, list | collections.deque):
            for index in [index for index, item in enumerate(holder) if item is old]:
                holder[index], found = new, True
        elif isinstance(entries := holder if isinstance(holder, dict) else getattr(holder, "__dict__", None), dict):
            for key in [key for key, item in entries.items() if item is old]:
                entries[key], found = new, True
    return found
