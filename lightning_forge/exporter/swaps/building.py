"""Turning what the user mapped a layer to, be it a module, a class or a function, into the replacement."""

import inspect
from typing import Any

import torch
from torch import nn

from lightning_forge.common.names import qualified_name
from lightning_forge.errors import ExportError
from lightning_forge.exporter.swaps.rules import Factory

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def build(factory: Factory, layer: nn.Module, path: str) -> nn.Module | None:
    """Return the replacement for `layer`, or None to keep it. No random numbers are used up."""
    if isinstance(factory, nn.Module):
        return factory
    where = f"`{path}` ({qualified_name(layer)})" if path else qualified_name(layer)
    try:
        with torch.random.fork_rng(devices=[]):
            replacement = _from_class(factory, layer) if isinstance(factory, type) else factory(layer)
    except ExportError as error:
        raise ExportError(f"{where} cannot be swapped: {error}") from error
    except Exception as error:
        raise ExportError(
            f"The swap {qualified_name(factory)} failed on {where}: {type(error).__name__}: {error}\n"
            "Give `swaps=` a function that takes this layer and returns its replacement, or None to keep it."
        ) from error
    if replacement is not None and not isinstance(replacement, nn.Module):
        raise ExportError(
            f"The swap {qualified_name(factory)} returned {replacement!r} for {where}. "
            "It must return an nn.Module, or None to keep the layer."
        )
    return None if replacement is layer else replacement


def _from_class(cls: type[nn.Module], layer: nn.Module) -> nn.Module:
    """Build `cls` from the layer's attributes if they cover its arguments, and otherwise from the layer itself."""
    arguments = [item for item in inspect.signature(cls).parameters.values() if item.kind in _NAMED]
    settings = _settings(arguments, layer)
    missing = [item.name for item in arguments if item.default is item.empty and item.name not in settings]
    if not missing:
        return _share_weights(cls(**settings), layer)
    if missing == [arguments[0].name] and arguments[0].annotation not in (int, "int"):
        return cls(layer)
    raise ExportError(
        f"{cls.__name__} needs {', '.join(missing)}, and the layer has no attribute of that name. "
        "Map the layer to a function that builds the replacement from it."
    )


def _settings(arguments: list[inspect.Parameter], layer: nn.Module) -> dict[str, Any]:
    settings = {}
    for argument in arguments:
        if not hasattr(layer, argument.name):
            continue
        value = getattr(layer, argument.name)
        if isinstance(argument.default, bool) and (value is None or isinstance(value, torch.Tensor)):
            settings[argument.name] = value is not None  # as in `bias=True`
        elif not callable(value) or isinstance(argument.default, type(value)):
            settings[argument.name] = value
    return settings


def _share_weights(replacement: nn.Module, layer: nn.Module) -> nn.Module:
    owned = dict(layer.named_parameters(remove_duplicate=False)) | dict(layer.named_buffers(remove_duplicate=False))
    parameters = dict(replacement.named_parameters(remove_duplicate=False))
    for name, tensor in (parameters | dict(replacement.named_buffers(remove_duplicate=False))).items():
        if name in owned and owned[name].shape == tensor.shape:
            holder, _, attribute = name.rpartition(".")
            setattr(replacement.get_submodule(holder), attribute, owned[name])
        elif name in parameters:
            raise ExportError(
                f"{type(replacement).__name__} has a parameter `{name}` of shape {tuple(tensor.shape)}, and the layer "
                "has none like it. Map the layer to a function that builds the replacement from it."
            )
    return replacement
