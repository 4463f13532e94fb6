"""Settings as plain data, for a report or a checkpoint. No tensor, local folder or URL goes into that."""

import contextlib
import inspect
import linecache
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_forge.common.files import name_of
from lightning_forge.common.names import dtype_name

_MAIN_GUARD = re.compile(r"""^if\W+(__name__ *== *["']__main__|__main__["'] *== *__name__)""")


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that JSON can hold, with functions and classes as their import paths."""
    found = {}
    for name, value in settings.items():
        with contextlib.suppress(LookupError):
            found[name] = value if name == "metadata" else _plain(value)
    return found


def import_path(value: Any) -> str | None:
    """Return the path by which another process can import a class or function, if there is one."""
    module, name = value.__module__, value.__qualname__
    module = script_name() if module in ("__main__", "__mp_main__") else module
    return f"{module}.{name}" if module and "<" not in name else None


def script_name() -> str | None:
    """Return the name under which the running script can be imported. Without a main guard, that would train again."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", "")  # which a notebook or a prompt lacks
    if not any(map(_MAIN_GUARD.match, linecache.getlines(file))):
        return None
    return main.__spec__.name if main.__spec__ else Path(file).stem


def _plain(value: Any) -> Any:
    if isinstance(value, int | float | None) or (isinstance(value, str) and name_of(value) == value):
        return value
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, Mapping):
        return {str(key if isinstance(key, str) else _plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if (inspect.isclass(value) or inspect.isfunction(value)) and (path := import_path(value)):
        return path
    raise LookupError
