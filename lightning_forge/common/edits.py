"""Changing entries of a dict, such as a module's `__dict__`, so that the change can be undone."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_forge.common.names import qualified_name
from lightning_forge.errors import ForgeError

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


@contextlib.contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute inside the block. Raises `KeyError` if there is none, as a new one would do nothing."""
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def require(owner: object, *names: str) -> None:
    """Raise unless `owner` has these attributes. Assigning to one that its library has renamed would do nothing."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ForgeError(
            f"`{qualified_name(type(owner))}` has no `{missing[0]}` in this version, and lightning_forge relies on it. "
            "Upgrade lightning-forge, or go back to an earlier release of that library."
        )
