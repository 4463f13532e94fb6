"""Which layer is replaced by what: the user's `swaps=`, registered swaps, and how a name matches a class."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from lightning_forge.common.arguments import import_object

Layer = str | type[nn.Module]
Factory = Callable[[Any], nn.Module | None]
Swaps = Mapping[Any, Any]
FactoryT = TypeVar("FactoryT", bound=Callable[..., Any])

REGISTERED: dict[Layer, Factory] = {}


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


def names_class(layer: Layer, cls: type) -> bool:
    """Whether `layer` is `cls`, or its name alone, with its module, or with a package that holds that module."""
    if not isinstance(layer, str):
        return layer is cls
    return names(layer, cls.__module__, cls.__qualname__) or names(layer, cls.__module__, cls.__name__)


def names(text: str, module: str, name: str) -> bool:
    """Whether `text` is a way to write the class `name` that is defined in `module`."""
    package = text.removesuffix(f".{name}")
    return text == name or (package != text and f"{module}.".startswith(f"{package}."))


def key_for(module: nn.Module, table: Mapping[Layer, Factory]) -> Layer | None:
    """Return the last key of `table` that names the module's class, or a base class whose `forward` it inherits."""
    for cls in type(module).__mro__:
        for layer in reversed(list(table)):
            if names_class(layer, cls) and not isinstance(table[layer], nn.Module):
                return layer
        if "forward" in vars(cls):
            break
    return None


def _checked_layer(argument: str, layer: object) -> Layer:
    if isinstance(layer, type) and issubclass(layer, nn.Module):
        return layer
    if isinstance(layer, str) and layer.strip():
        return layer.strip().replace(":", ".")
    raise TypeError(f"`{argument}` names a layer by its nn.Module class or by a string, not by {layer!r}.")


def _is_factory(value: object) -> bool:
    return issubclass(value, nn.Module) if isinstance(value, type) else callable(value)
