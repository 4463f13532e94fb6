"""How things are named in messages and reports. The command line's parser uses this, so nothing here imports torch."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


def qualified_name(obj: Any) -> str:
    """Return `module.Name` for a class or function, and for anything else that of its class."""
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{named.__module__}.{named.__qualname__}"


def dtype_name(dtype: object) -> str:
    """Return `float16` for `torch.float16`."""
    return str(dtype).removeprefix("torch.")


def child_name(prefix: str, name: str) -> str:
    """Return the name of something inside the submodule `prefix`, which is empty for the model itself."""
    return f"{prefix}.{name}" if prefix else name


def listing(items: Sequence[object], limit: int = 20) -> str:
    """Return up to `limit` items, and how many more there are."""
    return ", ".join(map(str, items[:limit])) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def suggest(value: object, valid: Iterable[str], cutoff: float = 0.5) -> str:
    """Return " Did you mean 'x'?" for the valid name nearest to `value`, or "" when none is near."""
    nearest = difflib.get_close_matches(str(value).strip().lower(), list(valid), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def function_name(function: Any) -> str:
    """Return the name of a function that `__torch_function__` is given. A property gives `name.get` or `name.set`."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        owner = function.__self__
        return f"{getattr(owner, '__name__', None) or owner.fget.__name__}.{name.strip('_')}"
    return name
