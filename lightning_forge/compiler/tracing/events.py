"""Keeping the report, in words that speak of the user's code."""

import dataclasses
import inspect
import re
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from lightning_forge.common.console import warn
from lightning_forge.compiler.obstacle import Obstacle
from lightning_forge.compiler.report import CompileEvent, CompileReport

_BOOKKEEPING = {"torchmetrics", "lightning", "pytorch_lightning", "lightning_utilities"}
_PACKAGE = next(folder for folder in Path(__file__).parents if folder.name == __name__.partition(".")[0])


@dataclasses.dataclass(frozen=True)
class Site:
    """A compiled method: its name in the model, where it is defined, and its positional parameters."""

    name: str
    file: str
    line: int
    parameters: tuple[str, ...]

    @classmethod
    def of(cls, name: str, method: Callable[..., Any]) -> Self:
        code = getattr(inspect.unwrap(method), "__code__", None)
        try:
            parameters = tuple(inspect.signature(method).parameters)
        except ValueError:  # a builtin has no signature
            parameters = ()
        file, line = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
        return cls(name, file, line, parameters)

    def event(self, reason: str, stack: Sequence[traceback.FrameSummary] = ()) -> CompileEvent:
        """Place `reason` at the innermost line of `stack` that is the user's, or else at the method."""
        places = [(frame.filename, frame.lineno or 0) for frame in stack if not is_library(frame.filename)]
        file, line = places[-1] if places else (self.file, self.line)
        return CompileEvent(self.name, file, line, reason)

    def readable(self, source: str) -> str:
        """Rewrite Dynamo's expression for a value, or a guard on it, with the names that the user gave."""

        def parameter(match: re.Match[str]) -> str:
            return self.parameters[int(match[1])] if int(match[1]) < len(self.parameters) else match[0]

        text = re.sub(r"^\S+/\S+: ", "", source.strip().partition("\n")[0]).partition("  #")[0]
        text = re.sub(r"\bL\['(\w+)'\]", r"\1", text)
        text = re.sub(r"(?<![\w.])args\[(\d+)\]", parameter, text)
        text = re.sub(r"(?<![\w.])kwargs\['(\w+)'\]", r"\1", text)
        text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
        return _shorten(text.replace(".forward.owner", "").replace("method.owner", "self"))


class EventRecorder:
    """Adds up what happens to the compiled methods of one model.

    Attributes:
        warned: The causes that the user has been warned of.
    """

    def __init__(self, backend: str) -> None:
        self.report = CompileReport(backend)
        self.warned: set[str] = set()

    def update(self, **values: object) -> None:
        """Set fields of the report."""
        self.report = dataclasses.replace(self.report, **values)  # type: ignore[arg-type]

    def add(self, **amounts: Any) -> None:
        """Add to figures and lists of the report."""
        self.update(**{name: getattr(self.report, name) + amount for name, amount in amounts.items()})

    def note(self, field: str, *items: object) -> None:
        """Add `items` to a list in the report, each once."""
        if new := tuple(item for item in items if item not in getattr(self.report, field)):
            self.add(**{field: new})

    def note_break(self, event: CompileEvent) -> None:
        """Add a graph break, which Dynamo meets again in every method on the way down to it."""
        if not any((known.file, known.line) == (event.file, event.line) for known in self.report.graph_breaks):
            self.add(graph_breaks=(event,))

    def note_fallback(self, site: Site, obstacle: Obstacle) -> None:
        """Add a fallback. If it comes with advice, also warn, once for each kind of cause."""
        around = "" if obstacle.in_submodules else " around its compiled submodules"
        self.note("fallbacks", event := site.event(f"{obstacle.reason}, so it runs eagerly{around}", obstacle.stack))
        if obstacle.advice is not None and obstacle.kind not in self.warned:
            self.warned.add(obstacle.kind)
            warn(f"`{event.region}` {event.reason} ({event.file}:{event.line}). {obstacle.advice}".strip())


def summary(message: str) -> str:
    """Cut one of Dynamo's messages down to its title and explanation, or the details where it has none."""
    title = message.strip().partition("\n")[0]
    explanation = re.search(r"(?:Explanation|Developer debug context): (\S.*)", message)
    return _shorten(f"{title}: {explanation[1]}" if explanation else title)


def is_bookkeeping(stack: Sequence[traceback.FrameSummary]) -> bool:
    """Whether `stack` leads into logging, the Trainer or a metric."""
    return any(not _BOOKKEEPING.isdisjoint(_packages(frame.filename)) for frame in stack)


def _shorten(text: str, limit: int = 200) -> str:
    return text.strip() if len(text) <= limit else f"{text[:limit]}..."


def _packages(file: str) -> list[str]:
    parts = Path(file).parts
    return [parts[index + 1] for index, part in enumerate(parts[:-1]) if part.endswith("-packages")]


def is_library(file: str) -> bool:
    """Whether `file` belongs to Python, torch, Lightning or this package."""
    is_pythons = not _packages(file) and Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return is_pythons or Path(file).is_relative_to(_PACKAGE) or not {"torch", *_BOOKKEEPING}.isdisjoint(_packages(file))
