"""Choosing which methods of which submodules to compile."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.common.arguments import suggest
from lightning_forge.common.blocks import repeated_blocks
from lightning_forge.common.compiled import is_wrapper
from lightning_forge.common.names import child_name
from lightning_forge.common.selection import Pattern, outermost, select
from lightning_forge.compiler import _torch
from lightning_forge.compiler.settings import REGIONS, CompileSettings
from lightning_forge.errors import CompileError

STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "lightning_fabric.")


class NoMatchError(CompileError, ValueError):
    """A setting selects nothing in this model."""


@dataclasses.dataclass(frozen=True)
class Region:
    """A method to compile. `path` is its module's name in the model, and is empty for the model itself."""

    module: nn.Module
    path: str
    method: str = "forward"


def select_regions(model: nn.Module, settings: CompileSettings) -> list[Region]:
    """Return what `settings` ask to compile in `model`. Raises `NoMatchError` for a pattern that matches nothing."""
    excluded = _select(model, settings.exclude, "exclude").values()
    eager = {id(inner) for module in excluded for inner in module.modules()}
    if settings.regions in ("auto", "steps"):
        written = _own_methods(model)
        methods = [name for name in written if _can_compile(model, name)]
        if any(_torch.is_disabled(getattr(model, name)) for name in (*written, "__call__")):
            methods = [name for name in methods if name != "forward"]  # or a disabled step would run it compiled
            if not methods:
                return []
        if eager or not methods:
            used = {name for method in methods for name in used_names(getattr(model, method), model)}
            return submodule_regions(model, "", used, eager)
        return [Region(model, "", method) for method in methods]
    if isinstance(settings.regions, str):
        chosen = repeated_blocks(model)
    else:
        chosen = outermost(_select(model, settings.regions, "regions"))
    return [region for path, module in chosen.items() for region in _whole_or_parts(module, path, (), eager)]


def submodule_regions(module: nn.Module, path: str, used: Collection[str], eager: Collection[int] = ()) -> list[Region]:
    """Return the outermost submodules worth compiling on their own, for a method that itself runs eagerly.

    `used` holds the attribute names that the method reads. `eager` holds the ids of modules to keep out of graphs.
    """
    return [
        region
        for name, child in module.named_children()
        if not is_metric(child) and next(child.parameters(), None) is not None
        for region in _whole_or_parts(child, child_name(path, name), used, eager)
    ]


def block_regions(module: nn.Module, path: str) -> list[Region]:
    """Return the repeated blocks of `module`, which is at `path` in the model."""
    blocks = repeated_blocks(module).items()
    return [region for name, block in blocks for region in _whole_or_parts(block, child_name(path, name), (), ())]


def used_names(method: Callable[..., Any], module: nn.Module) -> set[str]:
    """Return the names that `method` and its helpers on the class mention. A name that is missed costs only speed."""
    names: set[str] = set()
    pending = [method]
    while pending:
        function = inspect.unwrap(pending.pop())
        new = set(getattr(getattr(function, "__code__", None), "co_names", ())) - names
        names |= new
        pending += filter(inspect.isfunction, (own_member(type(module), name) for name in new))
    return names


def own_member(cls: type, name: str) -> Any:
    """Return the attribute `name` of `cls`, unless it comes from torch's or Lightning's base classes."""
    owner = next((base for base in cls.__mro__[:-1] if name in vars(base)), None)
    return None if owner is None or owner.__module__.startswith(_FRAMEWORKS) else vars(owner)[name]


def is_lightning_module(module: nn.Module) -> bool:
    """Whether `module` has a LightningModule's steps and logging."""
    return all(hasattr(type(module), name) for name in (*STEPS, "log", "log_dict", "automatic_optimization"))


def is_metric(module: nn.Module) -> bool:
    """Whether `module` is a torchmetrics `Metric` or `MetricCollection`."""
    library: Any = sys.modules.get("torchmetrics")
    return library is not None and isinstance(module, library.Metric | library.MetricCollection)


def sharing_key(module: nn.Module) -> tuple[object, ...]:
    """Return a key that is equal for modules that can share graphs without their sizes becoming dynamic."""
    shapes = tuple(None if nn.parameter.is_lazy(weight) else tuple(weight.shape) for weight in module.parameters())
    return tuple(type(inner).__qualname__ for inner in module.modules()), shapes


def _whole_or_parts(module: nn.Module, path: str, used: Collection[str], eager: Collection[int]) -> Iterator[Region]:
    if id(module) in eager or _is_off_limits(module):
        return
    if _torch.is_hook_wrapper(module):
        for inner in module.children():
            yield from _whole_or_parts(inner, path, used, eager)
        return
    whole = _can_compile(module, "forward") and not any(id(inner) in eager for inner in module.modules())
    if whole:
        yield Region(module, path)
    # `self.vae.encode(x)` and `self.vae.encoder(x)` go past `self.vae.forward`.
    if not whole or any(name in module._modules or callable(own_member(type(module), name)) for name in used):
        yield from submodule_regions(module, path, used, eager)


def _own_methods(model: nn.Module) -> list[str]:
    if not is_lightning_module(model):
        return [] if isinstance(model, torch.jit.ScriptModule) else ["forward"]
    return [name for name in (*STEPS, "forward") if name in vars(model) or own_member(type(model), name)]


def _can_compile(module: nn.Module, method: str) -> bool:
    function = inspect.getattr_static(module, method)
    unbound = isinstance(function, staticmethod | classmethod)
    return function is not nn.Module.forward and not unbound and not _torch.is_disabled(function)


def _is_off_limits(module: nn.Module) -> bool:
    """Whether the user has compiled, scripted or disabled `module` already."""
    return (
        is_wrapper(module)
        or vars(module).get("_compiled_call_impl") is not None
        or isinstance(module, torch.jit.ScriptModule)
        or any(_torch.is_disabled(getattr(module, name)) for name in ("forward", "__call__"))
    )


def _select(model: nn.Module, patterns: tuple[Pattern, ...], argument: str) -> dict[str, nn.Module]:
    try:
        return select(model, patterns, argument)
    except ValueError as error:
        hint = suggest(patterns[0], REGIONS) if argument == "regions" and len(patterns) == 1 else ""
        raise NoMatchError(f"{error}{hint}") from None
