"""Reading settings as people type them, in Python, in YAML or on the command line."""

import dataclasses
import pkgutil
from collections.abc import Iterable
from typing import Any

import torch

from lightning_forge.common.names import suggest
from lightning_forge.errors import safe_cause, without_secrets

_DTYPES = {
    torch.float16: ("float16", "fp16", "half", "16"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32", "float", "32"),
    torch.float64: ("float64", "fp64", "double", "64"),
}


def choice(argument: str, value: object, valid: Iterable[str]) -> str:
    """Return the one of `valid` that `value` spells, in any letter case, or raise `ValueError`."""
    names = list(valid)
    if isinstance(value, str):
        for name in names:
            if name.lower() == value.strip().lower():
                return name
    listed = ", ".join(map(repr, names))
    raise ValueError(f"`{argument}={value!r}` is not valid.{suggest(value, names)} Choose from {listed}.")


def check_keywords(keywords: Iterable[str], settings: type[Any]) -> None:
    """Raise `TypeError` for a keyword that is no field of the dataclass `settings`."""
    names = [field.name for field in dataclasses.fields(settings)]
    for name in keywords:
        if name not in names:
            raise TypeError(f"`{name}` is not a setting.{suggest(name, names)} Choose from {', '.join(names)}.")


def flag(argument: str, value: object) -> bool:
    """Return `value` if it is a bool. A string is refused, because "false" would count as true."""
    if not isinstance(value, bool):
        raise TypeError(f"`{argument}` must be True or False, not {value!r}.")
    return value


def number(argument: str, value: object) -> float:
    """Return `value` as a float. Strings are accepted, because YAML 1.1 reads `1e-3` as one."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            return float(value)
        except ValueError:
            pass
    raise ValueError(f"`{argument}` must be a number, not {value!r}.")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return a list's items, nothing for None, and anything else (a string, a class) as one item."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


def float_dtype(argument: str, value: object) -> torch.dtype:
    """Return the floating-point dtype that `value` names: `float16`, `fp16` and `torch.float16` are one."""
    by_name = {name: dtype for dtype, names in _DTYPES.items() for name in names}
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in by_name:
        listed = ", ".join(repr(names[0]) for names in _DTYPES.values())
        raise ValueError(f"`{argument}={value!r}` is not a float dtype.{suggest(name, by_name)} Choose from {listed}.")
    return by_name[name]


def import_object(argument: str, path: str) -> Any:
    """Import `package.module.name` or `package.module:name`, or raise `ValueError`."""
    try:
        return pkgutil.resolve_name(path.strip())
    except (ImportError, AttributeError, ValueError) as error:
        problem = without_secrets(f"`{argument}={path!r}` cannot be imported ({error})")
        raise ValueError(f"{problem}. Give a path such as `my_package.my_module.name`.") from safe_cause(error)
