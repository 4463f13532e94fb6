"""What an export has to say about a file: the one place where notes and warnings are collected.

Code that finds something calls `note`, `advise`, `warn` or `skip`. Code that owns a result, such as a test suite or
an attempt, opens `collected` around the work, and so the notes of an attempt that fails go with it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from lightning_forge.common.names import listing
from lightning_forge.exporter import diagnostics


@dataclasses.dataclass(frozen=True)
class Notes:
    """Notes in the order in which they were made.

    Attributes:
        texts: For each, whether it is also issued as a warning.
        skipped: For each test case that was left out, what the model raised on it.
        advice: Those of `texts` that whoever serves the file must act on, and that are therefore printed.
    """

    texts: dict[str, bool] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    advice: set[str] = dataclasses.field(default_factory=set)

    def __or__(self, other: "Notes") -> "Notes":
        return Notes(self.texts | other.texts, self.skipped | other.skipped, self.advice | other.advice)

    def for_report(self) -> dict[str, Any]:
        """Return a report's `notes`, the warnings first, and its `advice`, without this machine's folders."""
        labels: dict[str, list[str]] = {}
        for label, error in self.skipped.items():
            labels.setdefault(error, []).append(label)
        cases = "; ".join(f"{listing(same)} ({error})" for error, same in labels.items())
        skipped = [f"Test cases skipped, because the model itself raised: {cases}."] if cases else []
        texts = [*sorted(self.texts, key=lambda text: not self.texts[text]), *skipped]
        fields = {"notes": texts, "advice": [text for text in texts if text in self.advice]}
        return {name: tuple(map(diagnostics.without_folders, each)) for name, each in fields.items()}

    @property
    def warnings(self) -> list[str]:
        """The notes that the user should not miss."""
        return [text for text, is_warning in self.texts.items() if is_warning]

    def issue_warnings(self, issued: Collection[str] = ()) -> None:
        """Issue a `ForgeWarning` for each of `warnings` that has not been `issued` before."""
        for text in self.warnings:
            if text not in issued:
                diagnostics.warn(text)


_CURRENT: contextvars.ContextVar[Notes] = contextvars.ContextVar("notes")


@contextlib.contextmanager
def collected() -> Iterator[Notes]:
    """Collect the notes that the block makes, and keep them from any enclosing block."""
    token = _CURRENT.set(found := Notes())
    try:
        yield found
    finally:
        _CURRENT.reset(token)


def note(text: str) -> None:
    """Put `text` into the report."""
    add(Notes({text: False}))


def advise(text: str) -> None:
    """Put `text` into the report, and print it with the result."""
    add(Notes({text: False}, advice={text}))


def warn(text: str) -> None:
    """Put `text` into the report, and warn of it when the file is published."""
    add(Notes({text: True}))


def skip(label: str, error: str) -> None:
    """List a test case on which the model itself raised `error`."""
    add(Notes(skipped={label: diagnostics.without_folders(error)[:160]}))


def add(more: Notes) -> None:
    """Take over notes that were collected apart."""
    if (current := _CURRENT.get(None)) is not None:
        current.texts.update(more.texts)
        current.skipped.update(more.skipped)
        current.advice.update(more.advice)
