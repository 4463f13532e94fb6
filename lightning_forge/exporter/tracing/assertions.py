"""Telling an assertion on a tensor's values from a branch, by reading the model's source.

A trace may assume that an assertion holds, because the model gives no result otherwise. That is not so if the model
catches the error: then the assertion is a branch like any other.
"""

import ast
import dataclasses
import functools
import itertools
import linecache
import traceback
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_forge.exporter import diagnostics
from lightning_forge.exporter.diagnostics import SourceLocation

_DISPATCH_FILES = (torch.overrides.__file__, Tensor.__len__.__code__.co_filename)
_TRACERS = ("lightning_forge.exporter.tracing", "lightning_forge.exporter.torchscript")
_TRACING_TESTS = ("is_tracing()", "is_in_onnx_export()")


class PassingAssertions(TorchFunctionMode):
    """Answers an assertion on a tensor's values as if it held. `skipped` collects the lines."""

    def __init__(self, skipped: set[str]) -> None:
        super().__init__()
        self.skipped = skipped

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__bool__ and (answer := passing_answer(frame := calling_frame())) is not None:
            self.skipped.add(SourceLocation.of(frame).short)
            return answer
        return func(*args, **(kwargs or {}))


class FailingAssertion(TorchFunctionMode):
    """Raises what the assertion at `line` would raise. `has_failed` says whether the model came to it."""

    def __init__(self, line: str) -> None:
        super().__init__()
        self.line, self.has_failed = line, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, bool) and SourceLocation.of(frame := calling_frame()).short == self.line:
            name = _parse_file(frame.f_code.co_filename).errors.get(frame.f_lineno, "")
            error = (frame.f_builtins | frame.f_globals).get(name)
            kind = error if isinstance(error, type) and issubclass(error, Exception) else AssertionError
            self.has_failed = True
            raise kind.__new__(kind)
        return result


def calling_frame() -> types.FrameType:
    """From inside a torch function mode, return the frame that called the torch function."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inside = itertools.dropwhile(lambda frame: frame.f_code.co_name != "__torch_function__", frames)
    return next(
        frame
        for frame in inside
        if frame.f_code.co_name != "__torch_function__" and frame.f_code.co_filename not in _DISPATCH_FILES
    )


def passing_answer(frame: types.FrameType) -> bool | None:
    """If `frame` tests an `assert`, or an `if` that raises, and nothing catches it, return the answer that passes."""
    answer = _parse_file(frame.f_code.co_filename).answers.get(frame.f_lineno)
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    in_trace = itertools.takewhile(lambda caller: caller.f_globals.get("__package__") not in _TRACERS, callers)
    return None if answer is None or may_be_caught(map(SourceLocation.of, in_trace)) else answer


def may_be_caught(stack: Iterable[SourceLocation]) -> bool:
    """Whether the model's code on a stack would carry on after an exception."""
    return any(
        diagnostics.is_model_code(location.file) and location.line in _parse_file(location.file).protected
        for location in stack
    )


def is_off_while_tracing(frame: types.FrameType) -> bool:
    """Whether `frame` tests `... and not torch.jit.is_tracing()`, which is false whatever comes first."""
    return frame.f_lineno in _parse_file(frame.f_code.co_filename).off_while_tracing


@dataclasses.dataclass
class _Lines:
    """The lines of one source file that matter here.

    Attributes:
        answers: For the test of each assertion, the truth value of a tensor that lets it pass.
        errors: For the test of each `if` that raises, the name of the error.
        protected: Those under an `except` that does not end by raising, or under `contextlib.suppress`.
    """

    answers: dict[int, bool] = dataclasses.field(default_factory=dict)
    errors: dict[int, str] = dataclasses.field(default_factory=dict)
    protected: set[int] = dataclasses.field(default_factory=set)
    off_while_tracing: set[int] = dataclasses.field(default_factory=set)


def _parse_file(file: str) -> _Lines:
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> _Lines:
    lines = _Lines()
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # a notebook's cell, or a file that has changed since it was imported
        return lines
    for node in nodes:
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)):
            answer, *others = _answers(node.test, isinstance(node, ast.Assert))
            if answer is not None and not others:
                lines.answers |= dict.fromkeys(_span(node.test), answer)
            if isinstance(node, ast.If):
                error = ast.unparse(node.body[0]).removeprefix("raise ").partition("(")[0]
                lines.errors |= dict.fromkeys(_span(node.test), error)
        elif isinstance(node, ast.Try | ast.TryStar | ast.With) and _swallows(node):
            lines.protected.update(*map(_span, node.body))
        elif isinstance(node, ast.If) and isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And):
            last = ast.unparse(node.test.values[-1])
            if last.startswith("not ") and last.endswith(_TRACING_TESTS):
                lines.off_while_tracing.update(_span(node.test))
    return lines


def _answers(test: ast.expr, wanted: bool) -> set[bool | None]:
    """The truth values that the tensors in `test` need for it to be `wanted`. None stands for unknown."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _answers(test.operand, not wanted)
    if isinstance(test, ast.BoolOp):
        return {answer for operand in test.values for answer in _answers(operand, wanted)}
    # Inside a larger expression, the truth of a tensor may mean anything.
    nested = (ast.Not, ast.BoolOp, ast.IfExp, ast.comprehension)
    is_opaque = any(isinstance(node, nested) or getattr(node, "id", "") == "bool" for node in ast.walk(test))
    return {None if is_opaque else wanted}


def _swallows(node: ast.Try | ast.TryStar | ast.With) -> bool:
    if isinstance(node, ast.With):
        return any("suppress" in ast.unparse(item.context_expr) for item in node.items)
    exits = (child for handler in node.handlers for child in ast.walk(handler))
    ends_by_raising = all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
    return not ends_by_raising or any(isinstance(child, ast.Return | ast.Continue | ast.Break) for child in exits)


def _span(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
