"""Looking up the built-in swaps. Layers are recognized by name, so none of their libraries is imported."""

import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from lightning_forge.exporter.swaps import apex, flash_attn, liger, megatron, nemo, rules, transformer_engine

BUILT_IN: dict[rules.Layer, rules.Factory] = {
    name: portable
    for library in (apex, nemo, megatron, transformer_engine, liger, flash_attn)
    for name, portable in library.SWAPS.items()
}
_PACKAGES = {str(name).partition(".")[0] for name in BUILT_IN}


class Patch(NamedTuple):
    """A function of a kernel library at `namespace[name]`, and what can stand in for it."""

    path: str
    namespace: dict[str, Any]
    name: str
    portable: Callable[..., Any]


def built_in_swap(layer: nn.Module) -> rules.Factory | None:
    """Return the built-in swap for the `forward` that `layer` really runs, which may be set on the instance."""
    forward = getattr(vars(layer).get("forward"), "__func__", vars(layer).get("forward"))
    name: rules.Layer | None = None
    if forward is None or forward is type(layer).forward:
        if any(_package(cls) in _PACKAGES for cls in type(layer).__mro__):
            name = rules.key_for(layer, BUILT_IN)
    elif _package(forward) == liger.PACKAGE:
        owner = getattr(forward, "__qualname__", "").removesuffix(".forward")
        name = next((name for name in liger.SWAPS if rules.names(name, forward.__module__, owner)), None)
    return None if name is None else BUILT_IN[name]


def patched_functions(module: nn.Module) -> Iterator[Patch]:
    """Yield what Liger has patched that no layer swap covers: other `forward`s, and functions in the model's files."""
    files: dict[str, None] = {}
    for path, layer in module.named_modules():
        files |= dict.fromkeys(cls.__module__ for cls in type(layer).__mro__)
        forward = getattr(vars(layer).get("forward"), "__func__", None)
        if _package(forward) == liger.PACKAGE and built_in_swap(layer) is None:
            yield Patch(path, vars(layer), "forward", MethodType(type(layer).forward, layer))
    for file in files:
        namespace = vars(sys.modules[file]) if file in sys.modules else {}
        for name, value in list(namespace.items()):
            if type(value) is FunctionType and _package(value) == liger.PACKAGE and value.__name__ in liger.FUNCTIONS:
                yield Patch(f"{file}.{name}", namespace, name, liger.FUNCTIONS[value.__name__])


def _package(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]
