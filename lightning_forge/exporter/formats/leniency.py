"""Letting a tracer follow ordinary Python that it would otherwise turn into a constant."""

import ast
import builtins
import contextlib
import functools
import linecache
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_forge.exporter import diagnosis


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    """Make `len(x)` in model code mean `x.shape[0]`. Python's own `len` can return nothing but an int."""
    stock = builtins.len

    def length(value: Any, /) -> Any:
        is_traced = (
            isinstance(value, Tensor) and value.ndim and diagnosis.is_model_code(sys._getframe(1).f_code.co_filename)
        )
        return value.shape[0] if is_traced else stock(value)

    with mock.patch.object(builtins, "len", length):
        yield


class PassingAssertions(TorchFunctionMode):
    """Answers an assertion on a tensor's values as if it held. `skipped` collects the lines."""

    def __init__(self, skipped: set[str]) -> None:
        super().__init__()
        self.skipped = skipped

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__bool__ and (answer := passing_answer(sys._getframe(1))) is not None:
            self.skipped.add(diagnosis.Place.of(sys._getframe(1)).short)
            return answer
        return func(*args, **(kwargs or {}))


def passing_answer(frame: types.FrameType) -> bool | None:
    """If `frame` is testing an `assert`, or an `if` that only raises, return the truth value that lets it go on."""
    return _assertions("".join(linecache.getlines(frame.f_code.co_filename))).get(frame.f_lineno)


@functools.lru_cache(maxsize=16)
def _assertions(source: str) -> dict[int, bool]:
    def answers(test: ast.expr, wanted: bool) -> set[bool | None]:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return answers(test.operand, not wanted)
        if isinstance(test, ast.BoolOp):
            return {answer for each in test.values for answer in answers(each, wanted)}
        # Inside a larger expression, the truth of a tensor may mean anything.
        nested = (ast.Not, ast.BoolOp, ast.IfExp, ast.comprehension)
        is_opaque = any(isinstance(each, nested) or getattr(each, "id", "") == "bool" for each in ast.walk(test))
        return {None if is_opaque else wanted}

    found: dict[int, bool] = {}
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)):
                answer, *others = answers(node.test, isinstance(node, ast.Assert))
                if answer is not None and not others:
                    found |= dict.fromkeys(range(node.lineno, (node.test.end_lineno or node.lineno) + 1), answer)
    return found
