"""Everything that the compiled methods of one model share."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from lightning_forge.common.compiled import stand_ins_of
from lightning_forge.common.names import qualified_name
from lightning_forge.compiler.cache import Cache
from lightning_forge.compiler.graphs import Graphs
from lightning_forge.compiler.method import CompiledMethod
from lightning_forge.compiler.recorder import Recorder
from lightning_forge.compiler.regions import Target
from lightning_forge.compiler.report import CompileReport
from lightning_forge.compiler.settings import CompileSettings


class Session:
    """The settings, compiled code, report and cache of one model. A copy keeps the settings and starts afresh.

    Attributes:
        closed: Whether the methods run eagerly. One that other code has wrapped cannot be taken off its module.
        checking: Whether a comparison with eager is under way.
        together: Gives a context in which an error on one rank is raised on all.
    """

    def __init__(self, settings: CompileSettings) -> None:
        self.settings = settings
        self.closed = self.checking = self._has_met = False
        self.together: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._graphs: dict[object, Graphs] = {}
        self._cache: Cache | None = None
        self._saves = self._saves_before_calls = False
        self._saved_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.settings,)

    @functools.cached_property
    def recorder(self) -> Recorder:
        backend = self.settings.compiler or self.settings.backend
        return Recorder(backend if isinstance(backend, str) else qualified_name(backend))

    def report(self) -> CompileReport:
        """Return the report so far."""
        self.recorder.catch_up()
        return self.recorder.report

    def install(self, targets: Iterable[Target]) -> None:
        """Make each target run compiled from its next call."""
        for target in targets:
            current = vars(target.module).get(target.method)
            if not (isinstance(current, CompiledMethod) and current.session is self):
                vars(target.module)[target.method] = CompiledMethod(target, self)

    def graphs_for(self, key: object) -> Graphs:
        """Return the compiled code that all methods with this key share."""
        if key not in self._graphs:
            self._graphs[key] = Graphs(self.settings)
        return self._graphs[key]

    @contextlib.contextmanager
    def check_in_progress(self) -> Iterator[None]:
        self.checking = True
        try:
            yield
        finally:
            self.checking = False

    def once_together(self) -> contextlib.AbstractContextManager[None]:
        """Return `together()` the first time. Later, the ranks may no longer compile the same things."""
        first, self._has_met = not self._has_met, True
        return self.together() if first else contextlib.nullcontext()

    def open_cache(self, *, writer: bool) -> None:
        """Load `cache_dir`, once. Raises `CompileError` if it can be neither read nor written."""
        if self.settings.cache_dir is not None and self._cache is None:
            cache = Cache(self.settings.cache_dir)
            self._saves = cache.prepare(writer=writer)
            cache.load()
            self._cache = cache

    def open_cache_without_trainer(self) -> None:
        """Load `cache_dir`, and with no Trainer to mark the end of the run, save at the latest on exit."""
        if self.settings.cache_dir is not None and self._cache is None:
            self.open_cache(writer=os.environ.get("LOCAL_RANK", "0") == "0")
            if self._cache is not None and self._saves:
                self._saves_before_calls = True
                weakref.finalize(self, self._cache.save)

    def save_cache(self) -> None:
        """Save `cache_dir` if anything has been compiled since the last save."""
        if self._cache is not None and self._saves and (seconds := self.report().compile_seconds) != self._saved_at:
            self._saved_at = seconds
            self._cache.save()

    def before_call(self) -> None:
        """Without a Trainer to mark the end of a step, save what earlier calls and their backward passes compiled."""
        self.open_cache_without_trainer()
        if self._saves_before_calls:
            self.save_cache()


def session_of(module: nn.Module) -> Session | None:
    """Return the session that `module`, or the first of its submodules that is compiled, belongs to."""
    return next((value.session for value in stand_ins_of(module) if isinstance(value, CompiledMethod)), None)
