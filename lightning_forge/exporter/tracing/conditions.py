"""Reading the symbolic conditions that `torch.export` records, and expressing them in a format's own operations."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

from lightning_forge.exporter import _torch
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.model.interface import identifier
from lightning_forge.exporter.tracing.constraints import ShapeConstraint, Sizes

# For each kind of sympy expression, the operation that a format has to supply.
_OPERATIONS = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floor_divide",
    "CleanDiv": "floor_divide",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "Max": "maximum",
    "Min": "minimum",
    "Equality": "eq",
    "Unequality": "ne",
    "LessThan": "le",
    "StrictLessThan": "lt",
    "GreaterThan": "ge",
    "StrictGreaterThan": "gt",
    "And": "logical_and",
    "Or": "logical_or",
    "Not": "logical_not",
}
_FAR = [(1 << power) + offset for power in range(9, 25) for offset in (0, 1, 13)]


def read_constraints(
    guards: Iterable[_torch.SizeGuard], symbols: Mapping[Any, str], axes: DynamicAxes, base: Sizes
) -> list[ShapeConstraint]:
    """Return the guards that some size breaks. `symbols` names the trace's symbols, and `base` meets every guard."""
    renamed = {symbol: _symbol(name) for symbol, name in symbols.items()}
    merged: dict[Any, _torch.SizeGuard] = {}
    for guard in guards:
        if guard.condition.free_symbols <= renamed.keys():
            condition = guard.condition.xreplace(renamed)
            if condition.free_symbols and (condition not in merged or guard.is_branch > merged[condition].is_branch):
                merged[condition] = guard
    constraints: dict[str, ShapeConstraint] = {}
    for condition, guard in merged.items():
        if (constraint := _constraint(condition, guard, axes, base)) and (
            constraint.text not in constraints or constraint.is_branch
        ):
            constraints[constraint.text] = constraint
    return list(constraints.values())


def axes_in(constraints: Iterable[ShapeConstraint], axes: DynamicAxes) -> list[str]:
    """Return the names of the axes that any of the symbolic constraints depends on."""
    conditions = [constraint.condition for constraint in constraints if constraint.condition is not None]
    return [name for name in axes.groups if any(_symbol(name) in condition.free_symbols for condition in conditions)]


def essential(constraints: Iterable[ShapeConstraint]) -> list[ShapeConstraint]:
    """Leave out the constraints on one axis that a bound among the others implies."""

    def implies(bound: Any, other: Any) -> bool:
        if not (isinstance(bound, sympy.Le | sympy.Ge) and bound.lhs.is_Symbol and other.free_symbols == {bound.lhs}):
            return False
        holds, edge = _function(other, [bound.lhs.name]), int(bound.rhs)
        if isinstance(bound, sympy.Le):
            return edge <= 1 << 13 and all(map(holds, range(1, edge + 1)))
        return all(map(holds, [*range(edge, edge + 512), *(size for size in _FAR if size > edge)]))

    kept = [constraint for constraint in constraints if constraint.condition is not None]
    for constraint in list(kept):
        if any(other is not constraint and implies(other.condition, constraint.condition) for other in kept):
            kept.remove(constraint)
    return kept


def express(condition: Any, axes: DynamicAxes, emit: Callable[..., Any]) -> Any:
    """Build `condition` from `emit("size", input, axis)`, `emit("constant", n)` and `emit(operation, *operands)`."""
    slots = {_symbol(name): group[0] for name, group in axes.groups.items()}

    def build(node: Any) -> Any:
        if node.is_Symbol:
            return emit("size", *slots[node])
        if node.is_Integer:
            return emit("constant", int(node))
        if node.is_Pow:
            return functools.reduce(functools.partial(emit, "mul"), [build(node.base)] * int(node.exp))
        operation, operands = _OPERATIONS[type(node).__name__], [build(operand) for operand in node.args]
        if len(operands) == 1:
            return emit(operation, *operands)
        return functools.reduce(functools.partial(emit, operation), operands)

    return build(condition)


def _constraint(condition: Any, guard: _torch.SizeGuard, axes: DynamicAxes, base: Sizes) -> ShapeConstraint | None:
    names = [name for name in base if _symbol(name) in condition.free_symbols]
    holds = _function(condition, [_symbol(name).name for name in names])
    landmarks = {*base.values(), *(abs(int(number)) for number in condition.atoms(sympy.Integer))}
    samples = sorted({*range(1, 512), *_FAR, *(max(1, mark + step) for mark in landmarks for step in (-1, 0, 1))})
    nearest, unbounded, breaks = [], False, {}

    def along(name: str, others: Sizes) -> Callable[[int], bool]:
        return lambda size: holds(*(size if axis == name else others[axis] for axis in names))

    for name in names:
        if not (broken := list(itertools.filterfalse(along(name, base), samples))):
            continue
        unbounded |= broken[-1] > 64
        below, above = [size for size in broken if size < base[name]], [size for size in broken if size > base[name]]
        edges = [_edge(along(name, base), base[name], size) for size in (*below[-1:], *above[:1])]
        nearest += [{name: size} for size in edges]
        breaks[name] = broken
    if len(breaks) == 1:  # torch words a plain bound in many ways, and with axes that have no part in it
        ((name, broken),) = breaks.items()
        others = [dict.fromkeys(names, size) for size in (1, 2, 7, 1024) if len(names) > 1]
        if all(list(itertools.filterfalse(along(name, sizes), samples)) == broken for sizes in others):
            condition = condition.xreplace({_symbol(axis): base[axis] for axis in names if axis != name})
            edge = nearest[0][name]
            if broken == [size for size in samples if (size <= edge if edge < base[name] else size >= edge)]:
                condition = _symbol(name) >= edge + 1 if edge < base[name] else _symbol(name) <= edge - 1
    if not nearest and (guard.is_implied or not guard.is_branch):
        return None
    return ShapeConstraint(
        text=_readable(condition),
        locations=guard.locations,
        excludes=lambda tensors: not holds(*map(axes.sizes(tensors).get, names)),
        is_branch=guard.is_branch,
        is_unbounded=unbounded or len(breaks) > 1,
        nearest=nearest,
        condition=condition if _can_express(condition) else None,
    )


def _readable(condition: Any) -> str:
    """A comparison without negative terms, and with a lone axis on its left: `length == past + new`."""
    if not condition.is_Relational:
        return _torch.as_python(condition)[0]
    terms = sympy.Add.make_args(condition.lhs - condition.rhs)
    left = sympy.Add(*(term for term in terms if not term.could_extract_minus_sign()))
    right = -sympy.Add(*(term for term in terms if term.could_extract_minus_sign()))
    if left.is_number or (right.is_Symbol and not left.is_Symbol):
        left, right, condition = right, left, condition.reversed
    return f"{_torch.as_python(left)[0]} {condition.rel_op} {_torch.as_python(right)[0]}"


def _edge(holds_at: Callable[[int], bool], good: int, bad: int) -> int:
    """A size that breaks the condition, next to one that does not."""
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds_at(middle) else (good, middle)
    return bad


def _function(condition: Any, names: list[str]) -> Callable[..., bool]:
    source, functions = _torch.as_python(condition)
    function = eval(f"lambda {', '.join(names)}: {source}", functions)

    def holds(*sizes: int) -> bool:
        try:
            return bool(function(*sizes))
        except ArithmeticError:
            return False

    return holds


def _can_express(node: Any) -> bool:
    if node.is_Symbol or node.is_Integer:
        return True
    known = (node.exp.is_Integer and node.exp > 0) if node.is_Pow else type(node).__name__ in _OPERATIONS
    return bool(known) and all(map(_can_express, node.args))


def _symbol(name: str) -> Any:
    return sympy.Symbol(identifier(name), integer=True, positive=True)
