"""Running native code in a child process, so that its crash is an exception and its GPU memory goes when it ends.

The child is a new interpreter that runs this file. `multiprocessing` would run the user's script again, is not allowed
in a daemon, and cannot fork a process that has used CUDA. This file imports nothing but the standard library.
"""

import functools
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
import weakref
from collections.abc import Callable
from typing import Any, Self

# Their `__init__` imports torch and Lightning, which takes seconds. In the child they are only folders.
_BARE_PACKAGES = ("lightning_forge", "lightning_forge.exporter", "lightning_forge.exporter.formats.onnx")


class CrashError(RuntimeError):
    """The child process has ended."""


class Remote:
    """The object `build(*arguments)` in a child process. Its methods are called as if it were here."""

    def __init__(self, build: Callable[..., Any], *arguments: Any) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", __file__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self.close = weakref.finalize(self, _end, self._process, self._log, os.getpid())
        try:
            self._send(sys.path)
            self._call(build, *arguments)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _send(self, message: Any) -> None:
        assert self._process.stdin is not None
        pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()

    def _call(self, *message: Any) -> Any:
        assert self._process.stdout is not None
        try:
            self._send(message)
            result, error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            code = self._process.wait()
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise CrashError(f"its process crashed ({cause}). {said}".strip()) from None
        if error is None:
            return result
        name, text, number = error
        raise OSError(number, text) if number else type(name, (RuntimeError,), {})(text)


def _end(process: Any, log: Any, parent: int) -> None:
    if os.getpid() == parent:  # and not a data loader's worker, which is a fork
        process.kill()
        process.wait()
        for file in (process.stdin.raw, process.stdout, log):
            file.close()


def _serve() -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what native code prints must not get into the replies
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # these reach a whole job, and the parent decides what follows
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    sys.path[:] = pickle.load(requests)
    root = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
    for name in _BARE_PACKAGES:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [os.path.join(root, *name.split("."))]
    held = None
    while requests.peek(1):
        function, *arguments = pickle.load(requests)
        reply: tuple[Any, Any] = (None, None)
        try:
            if held is None:
                held = function(*arguments)
            else:
                reply = (getattr(held, function)(*arguments), None)
        except Exception as error:
            number = getattr(error, "errno", None)
            reply = (None, (type(error).__name__, os.strerror(number) if number else str(error), number))
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def remote_module(name: str) -> Remote:
    """Return a module whose functions run in a child process."""
    return Remote(importlib.import_module, name)


if __name__ == "__main__":
    _serve()
