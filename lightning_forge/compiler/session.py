"""Everything that the compiled methods of one model share."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from lightning_forge.common.names import qualified_name
from lightning_forge.compiler.cache import CompileCache
from lightning_forge.compiler.report import CompileReport
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.compiler.tracing.code import CompiledCode
from lightning_forge.compiler.tracing.dynamo_events import EventRecorder, Site


class CompileSession:
    """The settings, compiled code, report and cache of one model. A copy keeps the settings and starts afresh.

    Attributes:
        closed: Whether the methods run eagerly. One that other code has wrapped cannot be taken off its module.
        check_log: While a comparison with eager is under way, the function that takes the place of logging.
        sync_errors: Gives a context in which an error on one rank is raised on all.
    """

    __module__ = "lightning_forge.compiler"  # the path that pickles hold

    def __init__(self, settings: CompileSettings) -> None:
        self.settings = settings
        self.closed = self._has_checked = False
        self.check_log: Callable[..., None] | None = None
        self.sync_errors: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._code: dict[object, CompiledCode] = {}
        self._cache: CompileCache | None = None
        self._saves_before_calls = False
        self._saved_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return CompileSession, (self.settings,)

    @functools.cached_property
    def recorder(self) -> EventRecorder:
        backend = self.settings.compiler or self.settings.backend
        return EventRecorder(backend if isinstance(backend, str) else qualified_name(backend))

    def report(self) -> CompileReport:
        """Return the report so far."""
        self.recorder.catch_up()
        return self.recorder.report

    def code_for(self, key: object, site: Site) -> CompiledCode:
        """Return the compiled code that all methods with this key share."""
        if key not in self._code:
            self._code[key] = CompiledCode(self.settings, site, self.recorder)
        return self._code[key]

    @contextlib.contextmanager
    def checking(self, log: Callable[..., None]) -> Iterator[None]:
        """Mark a comparison with eager, during which logged values go to `log`."""
        self.check_log = log
        try:
            yield
        finally:
            self.check_log = None

    def sync_first_check(self) -> contextlib.AbstractContextManager[None]:
        """Synchronize errors across ranks on the first check only. Later ones may not run on every rank."""
        is_first, self._has_checked = not self._has_checked, True
        return self.sync_errors() if is_first else contextlib.nullcontext()

    def open_cache(self, local_rank: int) -> None:
        """Load `cache_dir`, once. Raises `CompileError` if it can be neither read nor written."""
        if self.settings.cache_dir is not None and self._cache is None:
            cache = CompileCache(self.settings.cache_dir, local_rank)
            cache.check_access()
            cache.load()
            self._cache = cache

    def open_cache_without_trainer(self) -> None:
        """Load `cache_dir`, and with no Trainer to mark the end of the run, save at the latest on exit."""
        if self.settings.cache_dir is not None and self._cache is None:
            self.open_cache(int(os.environ.get("LOCAL_RANK", 0)))
            self._saves_before_calls = True
            weakref.finalize(self, self._cache.save)  # type: ignore[attr-defined]

    def save_cache(self) -> None:
        """Save `cache_dir` if anything has been compiled since the last save."""
        if self._cache is not None and (seconds := self.report().compile_seconds) != self._saved_at:
            self._saved_at = seconds
            self._cache.save()

    def before_call(self) -> None:
        """Without a Trainer to mark the end of a step, save what earlier calls and their backward passes compiled."""
        self.open_cache_without_trainer()
        if self._saves_before_calls:
            self.save_cache()


Session = CompileSession  # the name in pickles of version 0.1.0
