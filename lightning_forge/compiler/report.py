"""What came of compiling a model."""

import collections
import dataclasses

_SHOWN = 3
_EVENTS = {"graph_breaks": "graph break", "recompiles": "recompile", "fallbacks": "fallback", "unchecked": "unchecked"}


@dataclasses.dataclass(frozen=True)
class CompileEvent:
    """A graph break, a recompile, a fallback or an unchecked graph, at a line of the user's code."""

    region: str
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.region}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class CompileReport:
    """What was compiled, what that cost, and what stood in the way.

    Attributes:
        backend: The backend's name.
        choice: What was chosen for compiling, and why.
        compiled: The methods and submodules that ran as compiled graphs.
        shared: Those of them that ran the same graph as another, as repeated blocks do.
        compiled_share: The part of the training step's weights that compiled graphs compute with, as a measure of its
            work. Embedding tables do not count. None until a training step has run.
        graphs: How many graphs were compiled.
        compile_seconds: Time spent compiling and checking, backward passes included.
        graph_breaks: Each line that a graph could not hold.
        recompiles: Each time that a function was compiled again, with the assumption that no longer held.
        fallbacks: Each region that ran eagerly, wholly or around its compiled submodules, and why.
        recompile_limit_hit: Whether a function was recompiled so often that new inputs run eagerly.
        cache_hits: Graphs that Inductor found in its cache.
        cache_misses: Graphs that Inductor had to build.
        checked: The regions whose graphs were compared with eager, and matched it.
        unchecked: Each region with a graph that could not be compared, and why.
        speedup: With `measure=N`, the median time of an eager training step over that of a compiled one.
        break_even_step: The step by which compiling has paid for itself. None if it never will, or is not measured.
        optimizer_share: The part of a compiled training step that the optimizer takes.
    """

    backend: str
    compiled: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    graphs: int = 0
    compile_seconds: float = 0.0
    graph_breaks: tuple[CompileEvent, ...] = ()
    recompiles: tuple[CompileEvent, ...] = ()
    fallbacks: tuple[CompileEvent, ...] = ()
    recompile_limit_hit: bool = False
    cache_hits: int = 0
    cache_misses: int = 0
    checked: tuple[str, ...] = ()
    speedup: float | None = None
    break_even_step: int | None = None
    optimizer_share: float | None = None
    choice: str = ""
    compiled_share: float | None = None
    unchecked: tuple[CompileEvent, ...] = ()

    def scalars(self) -> dict[str, float]:
        """Return the figures that go to the Trainer's logger."""
        return {
            "compile/seconds": self.compile_seconds,
            "compile/graphs": self.graphs,
            "compile/graph_breaks": len(self.graph_breaks),
            "compile/recompiles": len(self.recompiles),
            "compile/cache_hits": self.cache_hits,
            "compile/cache_misses": self.cache_misses,
        }

    def __str__(self) -> str:
        figures = [
            f"{_count(self.graphs, 'graph')} in {self.compile_seconds:.1f} s",
            _count(len(self.graph_breaks), "graph break"),
            _count(len(self.recompiles), "recompile"),
        ]
        if self.cache_hits or self.cache_misses:
            figures.append(f"{self.cache_hits} of {self.cache_hits + self.cache_misses} cache hits")
        lines = [f"Compile ({self.backend}): {_fold(self.compiled) or 'nothing'}", f"  {', '.join(figures)}"]
        if self.choice:
            share = "" if self.compiled_share is None else f"; {self.compiled_share:.0%} of the work is compiled"
            lines.append(f"  chosen: {self.choice}{share}")
        if self.shared:
            lines.append(f"  sharing graphs: {_fold(self.shared)}")
        if self.checked:
            is_complete = self.checked == self.compiled and not self.unchecked
            lines.append(f"  matches eager: {'every graph in use' if is_complete else _fold(self.checked)}")
        if self.speedup is not None:
            pays = f"pays off at step {self.break_even_step}" if self.break_even_step else "never pays off"
            lines.append(f"  {self.speedup:.2f}x eager's speed, {pays}; the optimizer takes {self.optimizer_share:.0%}")
        for field, label in _EVENTS.items():
            groups = _grouped(getattr(self, field))
            lines += [f"  {label} at {text}" for text in groups[:_SHOWN]]
            if len(groups) > _SHOWN:
                lines.append(f"  and {len(groups) - _SHOWN} more in `report.{field}`")
        if sum("size mismatch" in event.reason or ".size()" in event.reason for event in self.recompiles) > 1:
            lines.append("  Sizes change from batch to batch: `dynamic=True` would spare these recompiles.")
        return "\n".join(lines)


def _grouped(events: tuple[CompileEvent, ...]) -> list[str]:
    """Describe the first event at each line with the number of repeats, and the user's files before libraries."""
    groups = collections.defaultdict(list)
    for event in sorted(events, key=lambda event: "-packages" in event.file):
        groups[event.file, event.line].append(event)
    return [f"{first} ({len(more) + 1} times)" if more else str(first) for first, *more in groups.values()]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _fold(names: tuple[str, ...]) -> str:
    """List names, with `blocks.0` to `blocks.11` as `blocks.* (12)`."""
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for parts in (name.split(".") for name in names):
        groups.setdefault(tuple("*" if part.isdigit() else part for part in parts), []).append(parts)
    return ", ".join(
        ".".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*group, strict=True))
        + (f" ({len(group)})" if len(group) > 1 else "")
        for group in groups.values()
    )
