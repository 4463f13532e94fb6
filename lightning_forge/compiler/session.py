"""Everything that the compiled methods of one model share."""

import collections
import os
from typing import Any

from lightning_forge.common.names import qualified_name
from lightning_forge.compiler.cache import CompileCache
from lightning_forge.compiler.graphs.backend import CompiledGraph
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.compiler.tracing.code import CompiledCode
from lightning_forge.compiler.tracing.events import EventRecorder, Site


class CompileSession:
    """The settings, compiled code, report and cache of one model. A copy keeps the settings and starts afresh.

    Attributes:
        is_of_a_stage: Whether a callback has compiled the model for one stage. It then saves the cache after a batch,
            and copies of the model are plain.
        closed: Whether the methods run eagerly. One that other code has wrapped cannot be taken off its module.
        counts_calls: Whether the methods count their calls. A fit's validation may take other paths than its training.
    """

    __module__ = "lightning_forge.compiler"  # the path that pickles hold

    def __init__(self, settings: CompileSettings, *, is_of_a_stage: bool = False) -> None:
        self.settings, self.is_of_a_stage, self.closed = settings, is_of_a_stage, False
        self.counts_calls = True
        backend = settings.compiler or settings.backend
        self.recorder = EventRecorder(backend if isinstance(backend, str) else qualified_name(backend))
        self._code: dict[object, CompiledCode] = {}
        self._users: dict[CompiledGraph, dict[str, None]] = collections.defaultdict(dict)
        self._cache: CompileCache | None = None
        self._saved_graphs = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return CompileSession, (self.settings,)

    def code_for(self, key: object) -> CompiledCode:
        """Return the compiled code that all methods with this key share."""
        return self._code.setdefault(key, CompiledCode(self.settings, self.recorder))

    def note_graph(self, site: Site, graph: CompiledGraph) -> None:
        """Report that a method has run `graph`."""
        self.recorder.note("compiled", site.name)
        if graph.unchecked is None:
            self.recorder.note("checked", site.name)
        else:
            self.recorder.note("unchecked", site.event(graph.unchecked))
        self._users[graph][site.name] = None
        if len(self._users[graph]) > 1:
            self.recorder.note("shared", *self._users[graph])

    def open_cache(self, local_rank: int = 0) -> None:
        """Load `cache_dir`, once. Raises `CompileError` if it can be neither read nor written."""
        if self.settings.cache_dir is not None and self._cache is None:
            cache = CompileCache(self.settings.cache_dir, local_rank or int(os.environ.get("LOCAL_RANK", 0)))
            cache.check_access()
            cache.load()
            self._cache = cache

    def save_cache(self) -> None:
        """Save `cache_dir` if a graph has been compiled since the last save."""
        if self._cache is not None and (graphs := self.recorder.report.graphs) != self._saved_graphs:
            self._saved_graphs = graphs
            self._cache.save()


Session = CompileSession  # the name in pickles of version 0.1.0
