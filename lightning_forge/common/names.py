"""How things are named in messages and reports."""

from collections.abc import Sequence
from typing import Any

import torch


def qualified_name(obj: Any) -> str:
    """Return `module.Name` for a class or function, and for anything else that of its class."""
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{named.__module__}.{named.__qualname__}"


def dtype_name(dtype: torch.dtype) -> str:
    """Return `float16` for `torch.float16`."""
    return str(dtype).removeprefix("torch.")


def child_name(prefix: str, name: str) -> str:
    """Return the name of something inside the submodule `prefix`, which is empty for the model itself."""
    return f"{prefix}.{name}" if prefix else name


def listing(items: Sequence[object], limit: int = 20) -> str:
    """Return up to `limit` items, and how many more there are."""
    return ", ".join(map(str, items[:limit])) + (f" and {len(items) - limit} more" if len(items) > limit else "")
