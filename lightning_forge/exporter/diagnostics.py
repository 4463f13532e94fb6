"""Saying where in the user's code something happened, and keeping the exporters' own chatter out of the way."""

import contextlib
import dataclasses
import dis
import io
import linecache
import logging
import os
import re
import sys
import sysconfig
import traceback
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Self

import torch

from lightning_forge.errors import ForgeError, ForgeWarning, without_secrets

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MACHINERY = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CALLER = os.path.join(os.path.dirname(__file__), "model", "targets.py")
_INSTALLED = re.compile(r"[\\/](?:site|dist)-packages[\\/](\w+)")
_TOOLS = {"onnxscript", "onnx_ir", "onnx", "onnxruntime", "sympy", "lightning", "pytorch_lightning"}
_NOISY_LOGGERS = ("torch", "onnxscript", "onnx_ir")


@dataclasses.dataclass(frozen=True)
class SourceLocation:
    """A line of source."""

    file: str
    line: int

    @classmethod
    def of(cls, frame: types.FrameType) -> Self:
        """Return the line that `frame` is running."""
        return cls(frame.f_code.co_filename, frame.f_lineno)

    @property
    def short(self) -> str:
        """The place without its folder, which is all that may go into an exported file."""
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f" (`{source}`)" if source else "")


def is_model_code(file: str) -> bool:
    """Whether `file` belongs to the user or to a model library, rather than to torch or an exporter."""
    if file.startswith(_MACHINERY) or file.startswith(("<frozen", "<eval_with_key")):
        return False
    installed = _INSTALLED.search(file)
    return installed[1] not in _TOOLS if installed else not file.startswith(_STANDARD_LIBRARY)


def is_own_code(file: str) -> bool:
    """Whether `file` is the user's own, and not that of an installed package."""
    return is_model_code(file) and not _INSTALLED.search(file) and not file.startswith(_PACKAGE)


def _model_frames(stack: Iterable[SourceLocation]) -> tuple[SourceLocation, ...]:
    """From a stack, outermost first, pick the model's innermost line, and the user's own that led there."""
    inside = [place for place in stack if is_model_code(place.file)]
    own = [place for place in inside if not _INSTALLED.search(place.file)]
    return tuple(dict.fromkeys([*inside[-1:], *own[-1:]]))


def _in_model(frames: Iterable[tuple[types.FrameType, int]]) -> tuple[SourceLocation, ...]:
    """Like `_model_frames`, for the part of a live stack that is below our call of the model."""
    stack = [SourceLocation(frame.f_code.co_filename, line) for frame, line in frames if not is_generated(frame)]
    entries = [index for index, place in enumerate(stack) if place.file == _CALLER]
    return _model_frames(stack[entries[-1] :]) if entries else ()


def is_generated(frame: types.FrameType) -> bool:
    """Whether `frame` runs code that torch made with `exec`."""
    return (
        frame.f_code.co_filename.startswith("<")
        and frame.f_globals.get("__name__", "torch").partition(".")[0] == "torch"
    )


def here() -> tuple[SourceLocation, ...]:
    """Return the model's lines that are running now."""
    return _in_model(list(traceback.walk_stack(sys._getframe()))[::-1])


def in_trace(text: str) -> tuple[SourceLocation, ...]:
    """Return the model's lines in a formatted stack trace."""
    return _model_frames(
        SourceLocation(file, int(line)) for file, line in re.findall(r'File "(.+?)", line (\d+)', text)
    )


def without_folders(text: str) -> str:
    """Return `text` with each absolute path cut down to its last part, as a report may hold it."""
    return re.sub(r"(?<![\w.])(?:[A-Za-z]:)?(?:[\\/][^\s\\/:'\"]+)+[\\/]", "", without_secrets(text))


def at(places: Iterable[SourceLocation], *, short: bool = False) -> str:
    """Return " at file:line (`source`)", or "" for no place. A report takes the `short` form, " at file:line"."""
    listed = ", called from ".join(place.short if short else str(place) for place in places)
    return f" at {listed}" if listed else ""


def causes(error: BaseException) -> list[BaseException]:
    """Return `error` and what it was raised from, the root cause last."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def clear_frames(error: BaseException) -> None:
    """Drop the local variables that `error` and its causes keep alive, so that keeping it holds no tensors."""
    for cause in causes(error):
        traceback.clear_frames(cause.__traceback__)


def origin(error: BaseException) -> tuple[SourceLocation, ...]:
    """Return the model's lines at which `error` was raised."""
    for cause in causes(error)[::-1]:
        if places := _in_model(traceback.walk_tb(cause.__traceback__)):
            return places
    return ()


def summary(error: BaseException) -> str:
    """Return the root cause of `error` on one line."""
    cause = causes(error)[-1]
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()] or [""]
    if "TorchScript" in lines[0]:  # which puts a traceback first, and names the error itself
        return lines[-1].removeprefix("builtins.")[:400].rstrip(".")
    return f"{type(cause).__name__}: {without_secrets(lines[0])[:400].rstrip('.')}"


def without_data(error: BaseException) -> str:
    """Like `summary`, for a report. The model's own message may quote its input, so only its fixed words are kept."""
    cause = causes(error)[-1]
    if (last := cause.__traceback__) is None or isinstance(cause, ForgeError):
        return summary(cause)
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_own = code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    if not is_model_code(code.co_filename) or not (is_own or isinstance(cause, LookupError | ValueError)):
        return summary(cause)
    text = str(cause).strip().partition("\n")[0][:400]
    fixed = sorted((each for each in code.co_consts if isinstance(each, str) and len(each) > 3), key=len, reverse=True)
    words = re.findall("|".join(re.escape(each.strip(" .")) for each in fixed), text) if fixed and is_own else []
    said = f": {' ... '.join(filter(None, words))}" if any(words) else ""
    return f"{type(cause).__name__}{said} at {SourceLocation(code.co_filename, last.tb_lineno).short}"


def warn(message: str) -> None:
    """Issue a `ForgeWarning` at the line that called the exporter."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = (*_MACHINERY, contextlib.__file__)
    level = next((level for level, file in enumerate(files, 1) if not file.startswith(ours)), 1)
    warnings.warn(message, ForgeWarning, stacklevel=level)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the warnings, logs and graph dumps of torch's exporters. What matters in them is checked directly."""
    loggers = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger) and name.partition(".")[0] in _NOISY_LOGGERS and logger.level
    ]
    with contextlib.ExitStack() as stack:
        for logger in {*loggers, *map(logging.getLogger, _NOISY_LOGGERS)}:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield
