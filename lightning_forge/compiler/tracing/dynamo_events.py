"""Turning Dynamo's records into a report that speaks of the user's code."""

import contextlib
import dataclasses
import inspect
import re
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from lightning_forge.common.console import above_progress_bar
from lightning_forge.compiler import _torch
from lightning_forge.compiler.report import CompileEvent, CompileReport
from lightning_forge.compiler.tracing.side_effects import EAGER_CALL
from lightning_forge.errors import ForgeWarning

ENTRY_PREFIX = "forge_region_"
_LIBRARIES = {"torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_utilities"}
_PACKAGE = next(folder for folder in Path(__file__).parents if folder.name == __name__.partition(".")[0])


@dataclasses.dataclass(frozen=True)
class Site:
    """A compiled method: its name in the model, where it is defined, and its positional parameters."""

    name: str
    file: str
    line: int
    parameters: tuple[str, ...]
    is_submodule: bool

    @classmethod
    def of(cls, name: str, method: Callable[..., Any], *, is_submodule: bool = False) -> Self:
        code = getattr(inspect.unwrap(method), "__code__", None)
        try:
            parameters = tuple(inspect.signature(method).parameters)
        except ValueError:  # a builtin has no signature
            parameters = ()
        file, line = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
        return cls(name, file, line, parameters, is_submodule)

    def event(self, reason: str, stack: Sequence[traceback.FrameSummary] = ()) -> CompileEvent:
        """Place `reason` at the innermost line of `stack` that is the user's, or else at the method."""
        places = [(frame.filename, frame.lineno or 0) for frame in stack if not _is_library(frame.filename)]
        file, line = places[-1] if places else (self.file, self.line)
        return CompileEvent(self.name, file, line, reason)


@dataclasses.dataclass
class CallEvents:
    """What Dynamo did during one call of a compiled method.

    Attributes:
        own_break: A graph break other than for a metric or for logging.
        skipped: A graph break after which Dynamo ran layers eagerly.
        failure: An error in Dynamo or the backend, after which Dynamo ran a function eagerly.
        limit: The recompile that hit the limit.
    """

    site: Site
    recompiles: list[CompileEvent] = dataclasses.field(default_factory=list)
    graphs: int = 0
    own_break: CompileEvent | None = None
    failure: CompileEvent | None = None
    skipped: CompileEvent | None = None
    limit: CompileEvent | None = None


class EventRecorder:
    """Adds up the calls of one model's compiled methods. Compilations of other code are left out."""

    def __init__(self, backend: str) -> None:
        self.report = CompileReport(backend)
        self._activity = _torch.Activity()
        self._calls: list[CallEvents] = []
        self._compile_ids: set[str] = set()
        self.warned: set[str] = set()

    @contextlib.contextmanager
    def watch(self, site: Site) -> Iterator[CallEvents]:
        """Attribute to `site` what is compiled inside the block."""
        self.catch_up()
        self._calls.append(call := CallEvents(site))
        try:
            yield call
        finally:
            self.catch_up()
            self._calls.remove(call)

    def note(self, field: str, *items: object) -> None:
        """Add `items` to a list in the report, each once."""
        known = getattr(self.report, field)
        if new := [item for item in dict.fromkeys(items) if item not in known]:
            self.update(**{field: (*known, *new)})

    def note_fallback(self, event: CompileEvent, advice: str | None, *, cause: str) -> None:
        """Add a fallback to the report. With `advice`, also warn, once for each cause."""
        self.note("fallbacks", event)
        if advice is not None and cause not in self.warned:
            self.warned.add(cause)
            with above_progress_bar():
                message = f"`{event.region}` {event.reason} ({event.file}:{event.line}). {advice}"
                warnings.warn(message.strip(), ForgeWarning, stacklevel=2)

    def catch_up(self) -> None:
        """Read Dynamo's new records. Between calls, only the backward passes of our graphs count."""
        if not self._activity.is_new():
            return
        attempts, breaks, (graphs, hits, misses) = self._activity.read()
        if self._calls:
            call = self._calls[-1]
            call.graphs += graphs
            self._add(graphs=graphs)
            for reason, stack in breaks:
                self._graph_break(call, reason, stack)
            for attempt in attempts:
                self._attempt(call, attempt)
        if seconds := sum(attempt.seconds for attempt in attempts if attempt.compile_id in self._compile_ids):
            self._add(compile_seconds=seconds, cache_hits=hits, cache_misses=misses)

    def _graph_break(self, call: CallEvents, reason: str, stack: list[traceback.FrameSummary]) -> None:
        event = call.site.event(EAGER_CALL if EAGER_CALL in reason else summary(reason), stack)
        # torch 2.11 breaks again at `outputs.append(metric(...))`, because of the break for the metric.
        if EAGER_CALL not in reason and not re.search(r"the builtin `[^`]*\blist\.(append|extend)", reason):
            call.own_break = call.own_break or event
        # Dynamo meets one break again in every function on the way down to it.
        if not any((known.file, known.line) == (event.file, event.line) for known in self.report.graph_breaks):
            self.note("graph_breaks", event)
        # It cannot resume inside torch.nn's own containers, whose other layers then run eagerly.
        if any(re.search(r"torch.nn.modules.(container|transformer)\.py$", frame.filename) for frame in stack):
            call.skipped = event

    def _attempt(self, call: CallEvents, attempt: _torch.FrameRecord) -> None:
        self._compile_ids.add(attempt.compile_id)
        is_users = attempt.function and not attempt.function.startswith(ENTRY_PREFIX)
        frame = [_frame(attempt.file, attempt.line)] if is_users else []
        if attempt.recompile_reason:
            places = re.findall(r'File "(.+?)", line (\d+)', attempt.recompile_reason)
            stack = frame + [_frame(file, int(line)) for file, line in places]
            event = call.site.event(_readable(attempt.recompile_reason, call.site), stack)
            if not attempt.function:  # Dynamo stopped before it had begun
                call.limit = event
                self.update(recompile_limit_hit=True)
                return
            if not attempt.failure:
                call.recompiles.append(event)
                self.update(recompiles=(*self.report.recompiles, event))
        if attempt.failure and frame:  # as after a break in a loop: the whole function runs eagerly
            stack = frame + ([_frame(*attempt.failed_at)] if attempt.failed_at else [])
            if not attempt.is_graph_break:
                call.failure = call.site.event(attempt.failure, stack)
                return
            self._graph_break(call, attempt.failure, stack)
            if re.search("forward|_step", attempt.function) or not self.report.graphs:
                call.skipped = call.site.event(summary(attempt.failure), stack)

    def _add(self, **amounts: float) -> None:
        self.update(**{name: getattr(self.report, name) + amount for name, amount in amounts.items()})

    def update(self, **values: object) -> None:
        """Set fields of the report."""
        self.report = dataclasses.replace(self.report, **values)  # type: ignore[arg-type]


def summary(message: str) -> str:
    """Cut one of Dynamo's messages down to its title and explanation."""
    title = message.strip().partition("\n")[0]
    explanation = re.search(r"Explanation: (.*)", message)
    return _shorten(f"{title}: {explanation[1]}" if explanation else title)


def _readable(reason: str, site: Site) -> str:
    """Rewrite a failed guard with the names that the user gave."""

    def parameter(match: re.Match[str]) -> str:
        return site.parameters[int(match[1])] if int(match[1]) < len(site.parameters) else match[0]

    text = re.sub(r"^\S+/\S+: ", "", reason.strip().partition("\n")[0]).partition("  #")[0]
    text = re.sub(r"(?<![\w.])args\[(\d+)\]", parameter, text)
    text = re.sub(r"(?<![\w.])kwargs\['(\w+)'\]", r"\1", text)
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    return _shorten(re.sub(r"(?<![\w.])module(?=\.)", "self", text))


def _shorten(text: str, limit: int = 200) -> str:
    return text.strip() if len(text) <= limit else f"{text[:limit]}..."


def _frame(file: str, line: int) -> traceback.FrameSummary:
    return traceback.FrameSummary(file, line, "", lookup_line=False)


def _is_library(file: str) -> bool:
    parts = Path(file).parts
    installed = [parts[index + 1] for index, part in enumerate(parts[:-1]) if part.endswith("-packages")]
    is_pythons = not installed and Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return is_pythons or Path(file).is_relative_to(_PACKAGE) or not _LIBRARIES.isdisjoint(installed)
