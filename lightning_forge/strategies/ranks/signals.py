"""SIGTERM and SLURM's requeue signal, while ranks are inside our code.

Lightning's handlers for them are collective: one broadcasts, and the other saves a checkpoint. So every rank must run
each handler exactly once, and rank zero must not run it while the module is prepared for an export. Python
runs a handler wherever the main thread happens to be, which may be inside a tracer.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_forge.common._torch import without_modes
from lightning_forge.strategies import _lightning

_postponed: list[int] = []
_interruptible = threading.Event()


class Preempted(BaseException):
    """Ends optional work because the job is being preempted. Not an `Exception`, so that no fallback handles it."""


def _untraced(handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(handler, updated=())
    def run(number: int, frame: object) -> None:
        with without_modes():
            handler(number, frame)

    untraced: Callable[..., Any] = torch.compiler.disable(run)
    return untraced


def keep_handlers_untraced() -> None:
    """Have Lightning's handlers work on real tensors, also while compiling, until the Trainer removes them."""
    for number, handler in _lightning.signal_handlers().items():
        signal.signal(number, _untraced(handler))


def any_postponed() -> bool:
    """Whether a signal has arrived whose handler this rank has yet to run."""
    return bool(_postponed)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Run Lightning's handlers after the block. Once a signal has arrived, `interruptible` work ends early."""
    handlers = _lightning.signal_handlers()
    try:
        with contextlib.ExitStack() as stack:

            def postpone(number: int, frame: object) -> None:
                if not _postponed:
                    # Raising right here could cut short the code that restores the module. A forward pass cannot.
                    stack.enter_context(register_module_forward_pre_hook(_interrupt))
                _postponed.append(number)

            for number, handler in handlers.items():
                stack.callback(signal.signal, number, handler)
                signal.signal(number, postpone)
            yield
    finally:
        arrived = dict.fromkeys(_postponed)
        _postponed.clear()
        for number in arrived:
            signal.raise_signal(number)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Preempted` from the next call of any module, once a signal has been postponed."""
    _interruptible.set()
    try:
        _interrupt()
        yield
    finally:
        _interruptible.clear()


def _interrupt(*_: object) -> None:
    if _postponed and _interruptible.is_set() and threading.current_thread() is threading.main_thread():
        raise Preempted


@contextlib.contextmanager
def one_sigterm() -> Iterator[None]:
    """If SIGTERM arrives in the block, ignore repeats of it until Lightning ends the run.

    A scheduler signals every rank, and Lightning's launcher on rank zero then signals the others again. A second run of
    their handler would broadcast with no partner.
    """
    handler: Callable[..., Any] | None = _lightning.signal_handlers().get(signal.SIGTERM)
    if handler is None:
        yield
        return

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def once(number: int, frame: object) -> None:
        signal.signal(number, torch.compiler.disable(lambda *_: None))
        handler(number, frame)

    signal.signal(signal.SIGTERM, once)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is once:
            signal.signal(signal.SIGTERM, handler)
