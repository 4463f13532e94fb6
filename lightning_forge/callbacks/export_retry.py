"""Writing out the call that repeats a failed export."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_forge.common.names import dtype_name, qualified_name
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.capture import Captured


def captured_examples(captured: Captured) -> list[Any]:
    """Return the captured calls as values for `inputs=`."""

    def example(calls: Sequence[Call]) -> Any:
        written = [(*call.args, dict(call.kwargs)) for call in calls]
        return dict(zip(captured.observed, written, strict=True)) if captured.settings.submodules else written[0]

    return [example(calls) for calls in zip(*(each.calls for each in captured.observed.values()), strict=False)]


def retry_call(paths: Sequence[str], arguments: Mapping[str, Any], examples: str | None) -> str:
    """Return Python that repeats an export. `examples` is a file whose first example call is to be traced."""
    written = {name: _source(value) for name, value in arguments.items()}
    if examples is not None:
        written["inputs"] = f"torch.load({examples!r})[0]"
        written.setdefault("check_inputs", f"torch.load({examples!r})[1:]")
    listed = "".join(f", {name}={value}" for name, value in written.items())
    return f"lightning_forge.export_model(model, {paths[0] if len(paths) == 1 else list(paths)!r}{listed})"


def _source(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return repr(dtype_name(value))
    if isinstance(value, Mapping) and not is_plain(value):
        return "{" + ", ".join(f"{_source(key)}: {_source(item)}" for key, item in value.items()) + "}"
    if hasattr(value, "__qualname__") and "<" not in value.__qualname__:
        return repr(qualified_name(value))
    return repr(value) if is_plain(value) else "..."


def is_plain(value: Any) -> bool:
    """Whether `value` loads with `weights_only=True`, and its `repr` is Python that needs no import."""
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None))
