"""Finding the layers to replace, putting the replacements in, and taking them out again."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lightning_forge.common.edits import applied
from lightning_forge.common.names import qualified_name, suggest
from lightning_forge.errors import ExportError, ForgeWarning
from lightning_forge.exporter.swaps import registry
from lightning_forge.exporter.swaps.layers import transformers
from lightning_forge.exporter.swaps.layers.base import Patch
from lightning_forge.exporter.swaps.registry import Factory, Layer, Swaps

_ROOT_CHILD = "portable"
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclasses.dataclass(frozen=True)
class Swap:
    """One replaced layer or function.

    Attributes:
        path: The submodule's name, which is empty for the model itself, or a patched function's qualified name.
        original: The qualified name of what was there.
        replacement: The qualified name of what stands in for it.
    """

    path: str
    original: str
    replacement: str

    def __str__(self) -> str:
        return f"`{self.path or 'the model'}` ({self.original} -> {self.replacement})"


@contextlib.contextmanager
def portable_layers(module: nn.Module, swaps: Swaps | None = None) -> Iterator[tuple[Swap, ...]]:
    """Replace the fused layers of `module` in place by plain PyTorch that shares their weights, and restore on exit.

    Args:
        module: The model, which may itself be a fused layer.
        swaps: Replacements beyond the built-in and registered ones, over which they take precedence. A class, a
            class's name or a submodule's path maps to a class or to a function of the layer; a path may also map to
            a module.

    Yields:
        A record of each swap that was made.
    """
    checked = registry.check_swaps(swaps)
    _check_used(module, checked)
    with swapped(module, checked) as made:
        yield made


@contextlib.contextmanager
def swapped(
    module: nn.Module, swaps: Mapping[Layer, Factory], wanted: Callable[[str], bool] = lambda path: True
) -> Iterator[tuple[Swap, ...]]:
    """Make the swaps whose path is `wanted`."""
    with contextlib.ExitStack() as undo:
        swapper = _Swapper(module, swaps, wanted, undo)
        swapper.patch([*transformers.attention_kernels(module), *registry.patched_functions(module)])
        swapper.swap_children(module, "")
        swapper.swap_root()
        yield tuple(swapper.made)


def inexact_paths(module: nn.Module, swaps: Swaps | None) -> set[str]:
    """Return where built-in swaps replace quantized layers or attention kernels, and so change the result a little."""
    own = registry.check_swaps(swaps) | registry.REGISTERED
    return {patch.path for patch in transformers.attention_kernels(module)} | {
        path
        for path, layer in module.named_modules(remove_duplicate=False)
        if registry.built_in_swap(layer) in registry.INEXACT and path not in own and not registry.key_for(layer, own)
    }


class _Swapper:
    def __init__(
        self, root: nn.Module, swaps: Mapping[Layer, Factory], wanted: Callable[[str], bool], undo: contextlib.ExitStack
    ) -> None:
        self.root, self.wanted, self.undo = root, wanted, undo
        self.made: list[Swap] = []
        paths = dict(root.named_modules(remove_duplicate=False))
        self.by_class = {layer: factory for layer, factory in swaps.items() if layer not in paths}
        self.by_slot = {
            (id(paths[path.rpartition(".")[0]]), path.rpartition(".")[2]): swaps[path]
            for path in paths
            if path in swaps
        }
        self.originals = {id(layer) for layer in paths.values()}
        self.visited: set[int] = set()
        self.replacements: dict[tuple[int, int], nn.Module | None] = {}

    def patch(self, patches: list[Patch]) -> None:
        for path, namespace, name, portable in patches:
            if self.wanted(path):
                names = [
                    each if isinstance(each, str) else qualified_name(each) for each in (namespace[name], portable)
                ]
                self._set(namespace, name, portable)
                self.made.append(Swap(path, *names))

    def swap_children(self, parent: nn.Module, prefix: str) -> None:
        """Swap from the leaves up, so that a replacement takes over children that are already portable."""
        if id(parent) in self.visited:
            return
        self.visited.add(id(parent))
        for name, child in list(parent._modules.items()):
            if child is None:
                continue
            factory = self.by_slot.get((id(parent), name), self._factory(child))
            if not isinstance(factory, nn.Module):
                self.swap_children(child, f"{prefix}{name}.")
            if factory is not None and (replacement := self._replace(factory, child, prefix + name)) is not None:
                self._set(parent._modules, name, replacement)

    def swap_root(self) -> None:
        """The root has no parent to hold its replacement, so it holds that itself and hands its calls on."""
        if (factory := self._factory(self.root)) is None:
            return
        # A replacement may wrap the layer that it is given, which therefore must not be the root.
        twin = object.__new__(type(self.root))
        nn.Module.__init__(twin)
        for name, value in vars(self.root).items():
            if "_hook" not in name:
                vars(twin)[name] = copy.copy(value) if name in ("_parameters", "_buffers", "_modules") else value
        if (replacement := self._replace(factory, twin, "")) is not None:
            self._set(self.root._modules, _ROOT_CHILD, replacement)
            self._set(vars(self.root), "forward", replacement.forward)

    def _factory(self, layer: nn.Module) -> Factory | None:
        for table in (self.by_class, registry.REGISTERED):
            if (key := registry.key_for(layer, table)) is not None:
                return table[key]
        return registry.built_in_swap(layer)

    def _replace(self, factory: Factory, layer: nn.Module, path: str) -> nn.Module | None:
        key = (id(layer), id(factory))  # a layer that is used in two places gets one replacement
        if key not in self.replacements:
            replacement = self.replacements[key] = _build(factory, layer, path) if self.wanted(path) else None
            if replacement is not None:
                self.made.append(Swap(path, qualified_name(layer), qualified_name(replacement)))
                for part in replacement.modules():
                    if id(part) not in self.originals:
                        self._set(vars(part), "training", layer.training)
        return self.replacements[key]

    def _set(self, namespace: dict[str, Any], name: str, value: object) -> None:
        self.undo.enter_context(applied([(namespace, name, value)]))


def _check_used(module: nn.Module, swaps: Mapping[Layer, Factory]) -> None:
    layers = dict(module.named_modules(remove_duplicate=False))
    for key, factory in swaps.items():
        if key in layers or any(registry.key_for(layer, {key: factory}) for layer in layers.values()):
            continue
        if not isinstance(key, str):
            message = f"`swaps` names {qualified_name(key)}, but no layer of the model runs that class's `forward`."
            warnings.warn(message, ForgeWarning, stacklevel=4)
        elif isinstance(factory, nn.Module):
            raise ValueError(f"`swaps` maps {key!r} to a module, but no submodule has that path.{suggest(key, layers)}")
        else:
            classes = dict.fromkeys(map(qualified_name, layers.values()))
            known = [*layers, *classes, *(type(layer).__name__ for layer in layers.values())]
            raise ValueError(
                f"`swaps`: {key!r} is neither a submodule's path nor a layer's class.{suggest(key, known)} "
                f"The model's classes are {', '.join(classes)}."
            )


def _build(factory: Factory, layer: nn.Module, path: str) -> nn.Module | None:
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
