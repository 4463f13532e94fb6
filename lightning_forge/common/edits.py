"""Changing entries of a dict, such as a module's `__dict__`, so that the change can be undone."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

ABSENT: Any = object()
# A dict, a key, and the value to give it. `ABSENT` removes the key.
Edit = tuple[dict[str, Any], str, Any]


def apply(edits: Iterable[Edit]) -> list[Edit]:
    """Make the edits, and return those that undo them. `edits` is read to its end before any is made."""
    undo = []
    for entries, name, value in list(edits):
        undo.append((entries, name, entries.get(name, ABSENT)))
        if value is ABSENT:
            entries.pop(name, None)
        else:
            entries[name] = value
    return undo[::-1]


@contextlib.contextmanager
def applied(edits: Iterable[Edit]) -> Iterator[None]:
    """Have the edits in force inside the block."""
    undo = apply(edits)
    try:
        yield
    finally:
        apply(undo)
