"""Which layer is replaced by what: the user's `swaps=`, registered swaps, and the built-in ones.

Layers are recognized by name, so none of their libraries is imported.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn

from lightning_forge.common.arguments import import_object
from lightning_forge.exporter.swaps.layers import (
    apex,
    bitsandbytes,
    experts,
    flash_attn,
    liger,
    megatron,
    nemo,
    torchao,
    transformer_engine,
    transformers,
)
from lightning_forge.exporter.swaps.layers.base import Patch

Layer = str | type[nn.Module]
Factory = Callable[[Any], nn.Module | None]
Swaps = Mapping[Any, Any]
FactoryT = TypeVar("FactoryT", bound=Callable[..., Any])

REGISTERED: dict[Layer, Factory] = {}
BUILT_IN: dict[Layer, Factory] = {
    name: portable
    for library in (apex, nemo, megatron, transformer_engine, liger, flash_attn, bitsandbytes, torchao, experts)
    for name, portable in library.SWAPS.items()
}
# The swaps of layers that round too coarsely to be the reference for a file.
INEXACT = (*bitsandbytes.SWAPS.values(), *torchao.SWAPS.values())
_PACKAGES = {str(name).partition(".")[0] for name in BUILT_IN}


def register_swap(layer: str | type[nn.Module]) -> Callable[[FactoryT], FactoryT]:
    """Register the decorated function or class as the replacement for a layer in every export.

    It is called with the layer, and returns a module with the same call signature, which may wrap the layer, or None
    to keep it. A later registration replaces an earlier one, and takes precedence over a built-in swap.

    Args:
        layer: A module class, or its qualified name, which is never imported.

    Example:
        >>> @register_swap("my_kernels.FusedGelu")
        ... def plain_gelu(layer):
        ...     return nn.GELU()
    """
    key = _checked_layer("register_swap", layer)

    def register(factory: FactoryT) -> FactoryT:
        if isinstance(factory, nn.Module) or not _is_factory(factory):
            raise TypeError(f"`register_swap` decorates a function or an nn.Module class, not {factory!r}.")
        REGISTERED.pop(key, None)
        REGISTERED[key] = factory
        return factory

    return register


def check_swaps(swaps: object) -> dict[Layer, Factory]:
    """Return `swaps=` as a dict with its import paths resolved, or raise `TypeError` or `ValueError`."""
    if swaps is None:
        return {}
    if not isinstance(swaps, Mapping):
        raise TypeError(f"`swaps` must map a layer's class, name or path to its replacement, not {swaps!r}.")
    checked: dict[Layer, Factory] = {}
    for layer, given in swaps.items():
        key = _checked_layer("swaps", layer)
        replacement = import_object("swaps", given) if isinstance(given, str) else given
        if not _is_factory(replacement):
            raise TypeError(
                f"`swaps` maps {layer!r} to {given!r}. Give an nn.Module class, a function of the layer, "
                "the import path of either, or for a submodule's path a module."
            )
        if isinstance(replacement, nn.Module) and not isinstance(key, str):
            raise TypeError(
                f"`swaps` maps the class {key.__name__} to one module, whose weights all such layers would share. "
                "Map the class to a class or a function, or a submodule's path to the module."
            )
        checked[key] = replacement
    return checked


def _matches_class(layer: Layer, cls: type) -> bool:
    """Whether `layer` is `cls`, or its name alone, with its module, or with a package that holds that module."""
    if not isinstance(layer, str):
        return layer is cls
    return _matches_name(layer, cls.__module__, cls.__qualname__) or _matches_name(layer, cls.__module__, cls.__name__)


def _matches_name(text: str, module: str, name: str) -> bool:
    """Whether `text` is a way to write the class `name` that is defined in `module`."""
    package = text.removesuffix(f".{name}")
    return text == name or (package != text and f"{module}.".startswith(f"{package}."))


def key_for(module: nn.Module, table: Mapping[Layer, Factory]) -> Layer | None:
    """Return the last key of `table` that names the module's class, or a base class whose `forward` it inherits."""
    for cls in type(module).__mro__:
        for layer in reversed(list(table)):
            if _matches_class(layer, cls) and not isinstance(table[layer], nn.Module):
                return layer
        if "forward" in vars(cls):
            break
    return None


def built_in_swap(layer: nn.Module) -> Factory | None:
    """Return the built-in swap for the `forward` that `layer` really runs, which may be set on the instance."""
    forward = getattr(vars(layer).get("forward"), "__func__", vars(layer).get("forward"))
    name: Layer | None = None
    if transformers.is_experts(layer):
        return transformers.TransformersExperts
    if forward is None or forward is type(layer).forward:
        if any(_package(cls) in _PACKAGES for cls in type(layer).__mro__):
            name = key_for(layer, BUILT_IN)
    elif _package(forward) == liger.PACKAGE:
        owner = getattr(forward, "__qualname__", "").removesuffix(".forward")
        name = next((name for name in liger.SWAPS if _matches_name(name, forward.__module__, owner)), None)
    return None if name is None else BUILT_IN[name]


def tf32_layers(module: nn.Module) -> list[str]:
    """Return the paths of the layers that compute float32 matrix products in TF32 on a GPU, whatever torch's flags."""
    return [path for path, layer in module.named_modules() if transformer_engine.computes_in_tf32(layer)]


def patched_functions(module: nn.Module) -> Iterator[Patch]:
    """Yield the patches that no layer swap covers: other `forward`s, and Liger's functions in the model's files."""
    yield from transformers.hub_kernels(module)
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


def _checked_layer(argument: str, layer: object) -> Layer:
    if isinstance(layer, type) and issubclass(layer, nn.Module):
        return layer
    if isinstance(layer, str) and layer.strip():
        return layer.strip().replace(":", ".")
    raise TypeError(f"`{argument}` names a layer by its nn.Module class or by a string, not by {layer!r}.")


def _is_factory(value: object) -> bool:
    return issubclass(value, nn.Module) if isinstance(value, type) else callable(value)
