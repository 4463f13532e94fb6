"""Messages for the user, printed above the progress bar and never onto it."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from lightning_forge.errors import ForgeWarning, without_secrets

_LOG = logging.getLogger("lightning_forge")


def print_line(text: str) -> None:
    """Log `text` at INFO, to standard error if no handler is set up. Only our own logger's level can hide it."""
    if _LOG.level <= logging.INFO and logging.root.manager.disable < logging.INFO:
        record = _LOG.makeRecord(_LOG.name, logging.INFO, __file__, 0, without_secrets(text), (), None)
        with above_progress_bar():
            (_LOG if _LOG.hasHandlers() else logging.StreamHandler()).handle(record)


def warn(message: str) -> None:
    """Issue a `ForgeWarning` from the caller's line."""
    with above_progress_bar():
        warnings.warn(message, ForgeWarning, stacklevel=2)


@contextlib.contextmanager
def above_progress_bar() -> Iterator[None]:
    """Put what the block logs or warns above a tqdm or Rich progress bar, and then draw the bar again."""
    with contextlib.ExitStack() as stack:
        # Taking tqdm's lock would fix the start method of `multiprocessing`.
        stack.enter_context(tqdm.external_write_mode(sys.stderr, nolock=True))
        # Rich replaces the standard streams while it shows a bar, but log handlers keep the original ones.
        for handler in _stream_handlers(_LOG):
            for stream in (sys.stdout, sys.stderr):
                if handler.stream is getattr(stream, "rich_proxied_file", stream) and handler.stream is not stream:
                    stack.callback(handler.setStream, handler.setStream(stream))
        yield


def _stream_handlers(logger: logging.Logger) -> Iterator["logging.StreamHandler[Any]"]:
    yield from (handler for handler in logger.handlers if isinstance(handler, logging.StreamHandler))
    if logger.propagate and logger.parent:
        yield from _stream_handlers(logger.parent)
