"""What a function refers to outside itself: the variables of enclosing functions, and globals."""

import contextlib
import dis
import functools
import itertools
import re
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

from lightning_forge.exporter import diagnostics

# A variable: the `id` of its cell, or the name of its Python module with its own name.
Variable = int | tuple[str, str]

_NOT_INFERENCE = re.compile(r"__init__|setup|teardown|(on|configure)_\w+|\w+_(step|dataloader)")


def global_names(function: types.FunctionType) -> dict[str, bool]:
    """Return the globals that a function of the user's own uses, each with whether it assigns to it."""
    return _global_names(function.__code__) if diagnostics.is_own_code(function.__code__.co_filename) else {}


def global_variable(function: types.FunctionType, name: str) -> Variable:
    """Return the variable that a global of `function` is, in a form that a copy of the function has too."""
    return function.__globals__.get("__name__", ""), name


def variables_of_model(module: nn.Module, *functions: Any) -> frozenset[Variable]:
    """Return the variables that the model's own methods use, or `functions`, or any function that those name."""
    classes = {cls for layer in module.modules() for cls in type(layer).__mro__}
    methods = [member for cls in classes for name, member in vars(cls).items() if not _NOT_INFERENCE.fullmatch(name)]
    pending, seen, found = [*methods, *functions], set(), set[Variable]()
    while pending:
        function = pending.pop()
        if isinstance(function, types.FunctionType) and function not in seen:
            seen.add(function)
            cells, names = function.__closure__ or (), global_names(function)
            found |= {*map(id, cells), *(global_variable(function, name) for name in names)}
            pending += [*contents(cells).values(), *map(function.__globals__.get, names)]
    return frozenset(found)


def contents(cells: Iterable[types.CellType]) -> dict[int, Any]:
    """Return what each cell holds, by its position. A variable that has no value yet is left out."""
    values = {}
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):
            values[index] = cell.cell_contents
    return values


def may_return_value(function: Any) -> bool:
    """Whether a `def` has a `return` with a value. A lambda always has, so that says nothing about it."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_name == "<lambda>":
        return False
    steps = list(dis.get_instructions(code))
    returned = [
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(steps)
        if step.opname.startswith("RETURN_")
    ]
    return any(not step.opname.endswith("CONST") or step.argval is not None for step in returned)


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> dict[str, bool]:
    steps = [step for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    names = dict.fromkeys((step.argval for step in steps), False)
    for inner in code.co_consts:
        names |= _global_names(inner) if isinstance(inner, types.CodeType) else {}
    return names | {step.argval: True for step in steps if step.opname == "STORE_GLOBAL"}
