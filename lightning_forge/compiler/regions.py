"""Choosing which methods of which submodules to compile."""

import collections
import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_forge.common._torch import COMPILED_CALL
from lightning_forge.common.compiled import is_wrapper
from lightning_forge.common.names import child_name, suggest
from lightning_forge.common.selection import Pattern, outermost, repeated_blocks, select
from lightning_forge.compiler import _torch
from lightning_forge.compiler.settings import REGIONS, CompileSettings
from lightning_forge.errors import CompileError

STEPS = ("training_step", "validation_step", "test_step", "predict_step")
# `regions="auto"` compiles block by block from this many equal blocks, each with at least this many weights. With
# fewer, there is little to share. With smaller ones, the time that it takes to call each would show.
MIN_REPEATS, LARGE_BLOCK = 4, 1_000_000
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "lightning_fabric.")


class NoMatchError(CompileError, ValueError):
    """A setting selects nothing in this model."""


@dataclasses.dataclass(frozen=True)
class Region:
    """A method to compile. `path` is its module's name in the model, and is empty for the model itself."""

    module: nn.Module
    path: str
    method: str = "forward"


class Selection(NamedTuple):
    """What to compile, and for the report, why."""

    regions: list[Region]
    reason: str


def select_regions(model: nn.Module, settings: CompileSettings, *, needs_blocks: bool = True) -> Selection:
    """Return what `settings` ask to compile in `model`. Raises `NoMatchError` if that names something it lacks."""
    excluded = _select(model, settings.exclude, "exclude").values()
    eager = {id(inner) for module in excluded for inner in module.modules()}
    if settings.regions in ("auto", "steps"):
        return _select_methods(model, eager, wants_steps=settings.regions == "steps")
    if isinstance(settings.regions, str):
        chosen, reason = repeated_blocks(model), "each repeated block"
        if needs_blocks and not chosen:
            raise NoMatchError(
                f'`regions="blocks"` found no repeated blocks to compile in {type(model).__name__}. Use '
                f'`regions="auto"`, or list submodules. Its children are: {", ".join(model._modules) or "none"}.'
            )
    else:
        chosen, reason = outermost(_select(model, settings.regions, "regions")), "the submodules listed in `regions`"
    return Selection([one for path, module in chosen.items() for one in _regions_of(module, path, (), eager)], reason)


def _select_methods(model: nn.Module, eager: set[int], *, wants_steps: bool) -> Selection:
    if isinstance(model, torch.jit.ScriptModule) or _torch.is_disabled(model.__call__):
        return Selection([], "nothing, because the model is scripted or disabled")
    steps = step_regions(model)
    of_steps = {name for step in steps for name in used_names(getattr(model, step.method), model)}
    used = of_steps | used_names(model.forward, model)
    if not wants_steps and (blocks := _large_blocks(model)):
        around = {id(part) for part in model.modules() if not blocks.isdisjoint(map(id, part.modules()))} - blocks
        regions = [one for one in submodule_regions(model, "", used, eager, around) if not is_single_layer(one.module)]
        return Selection(regions, "block by block, because large repeated blocks hold most of the work")
    if eager:
        return Selection(submodule_regions(model, "", used, eager), "the largest submodules with nothing excluded")
    forward = [Region(model, "")] if _is_written(model, "forward") else []
    if steps and (wants_steps or _reads_own_weights(model, of_steps)):
        cause = '`regions="steps"` asks for them' if wants_steps else "they compute on the module's own weights"
        return Selection(steps + forward, f"whole steps, because {cause}")
    networks = submodule_regions(model, "", of_steps if forward else used)
    if forward:  # the others are called through it
        networks = forward + [region for region in networks if region.path.partition(".")[0] in of_steps]
    return Selection(networks, "whole networks, because large repeated blocks do not hold most of the work")


def step_regions(model: nn.Module) -> list[Region]:
    """Return the steps that a LightningModule has written."""
    is_lightnings = hasattr(type(model), "automatic_optimization")
    return [Region(model, "", name) for name in STEPS if is_lightnings and _is_written(model, name)]


def submodule_regions(
    module: nn.Module, path: str, used: Collection[str], eager: Collection[int] = (), split: Collection[int] = ()
) -> list[Region]:
    """Return the outermost submodules worth compiling on their own, for a method that itself runs eagerly.

    `used` holds the attribute names that the method reads. `eager` holds the ids of modules to keep out of graphs, and
    `split` those of modules to compile only in parts.
    """
    return [
        region
        for name, child in module.named_children()
        if not _is_metric(child) and next(child.parameters(), None) is not None
        for region in _regions_of(child, child_name(path, name), used, eager, split)
    ]


def used_names(method: Callable[..., Any], module: nn.Module) -> set[str]:
    """Return the names that `method` and the helpers that it calls mention. A name that is missed costs only speed."""
    names: set[str] = set()
    pending = [method]
    while pending:
        function = inspect.unwrap(pending.pop())
        new = _names_in(getattr(function, "__code__", None)) - names
        names |= new
        helpers = (own_member(type(module), name) or getattr(function, "__globals__", {}).get(name) for name in new)
        functions = filter(inspect.isfunction, helpers)
        pending += [helper for helper in functions if not str(helper.__module__).startswith(_FRAMEWORKS)]
    return names


def _names_in(code: object) -> set[str]:
    return set(code.co_names).union(*map(_names_in, code.co_consts)) if inspect.iscode(code) else set()


def work_of(module: nn.Module, *, recurse: bool = True) -> int:
    """Return a measure of what `module` computes: the size of its weights, other than embedding tables."""
    parts = module.modules() if recurse else [module]
    layers = (part for part in parts if not isinstance(part, nn.Embedding | nn.EmbeddingBag))
    return sum(one.numel() for layer in layers for one in layer.parameters(False) if not nn.parameter.is_lazy(one))


def is_single_layer(module: nn.Module) -> bool:
    """Whether `module` has no submodules."""
    return next(module.children(), None) is None


def _large_blocks(model: nn.Module) -> set[int]:
    """Return the ids of the repeated blocks, if those that can share graphs and are large hold most of the work."""
    blocks = repeated_blocks(model).values()
    groups = collections.defaultdict(list)
    for block in blocks:
        # Inductor would convert the memory layout of an image on the way into and out of every block.
        has_images = any(isinstance(part, nn.Conv2d | nn.Conv3d) for part in block.modules())
        if work_of(block) >= LARGE_BLOCK and not has_images:
            groups[sharing_key(block)].append(work_of(block))
    shared = sum(sum(group) for group in groups.values() if len(group) >= MIN_REPEATS)
    return set(map(id, blocks)) if shared and 2 * shared >= work_of(model) else set()


def _reads_own_weights(model: nn.Module, of_steps: Collection[str]) -> bool:
    """Whether the weights that the steps mention are half of the work or more. So they are if there are none at all."""
    members = (model._parameters | model._modules).items()
    holders = (nn.Parameter, nn.ParameterList, nn.ParameterDict)
    own = [value for name, value in members if name in of_steps and isinstance(value, holders)]
    return 2 * sum(one.numel() if isinstance(one, nn.Parameter) else work_of(one) for one in own) >= work_of(model)


def own_member(cls: type, name: str) -> Any:
    """Return the attribute `name` of `cls`, unless it comes from torch's or Lightning's base classes."""
    owner = next((base for base in cls.__mro__[:-1] if name in vars(base)), None)
    return None if owner is None or owner.__module__.startswith(_FRAMEWORKS) else vars(owner)[name]


def _is_metric(module: nn.Module) -> bool:
    """Whether `module` is a torchmetrics `Metric` or `MetricCollection`."""
    library: Any = sys.modules.get("torchmetrics")
    return library is not None and isinstance(module, library.Metric | library.MetricCollection)


def sharing_key(module: nn.Module) -> tuple[object, ...]:
    """Return a key that is equal for modules that can share graphs: their layers, sizes and constants are the same."""
    shapes = tuple(None if nn.parameter.is_lazy(weight) else tuple(weight.shape) for weight in module.parameters())
    attributes = (item for inner in module.modules() for item in vars(inner).items())
    constants = tuple((name, value) for name, value in attributes if _is_constant(name, value))
    return tuple(type(inner).__qualname__ for inner in module.modules()), shapes, constants


def _is_constant(name: str, value: object) -> bool:
    """Whether an attribute would be fixed in a graph. An integer, such as a layer's index, can be symbolic."""
    is_sizes = type(value) is tuple and all(type(item) is int for item in value)
    return name != "training" and not name.startswith("_") and (is_sizes or isinstance(value, bool | float))


def _regions_of(
    module: nn.Module, path: str, used: Collection[str], eager: Collection[int], split: Collection[int] = ()
) -> Iterator[Region]:
    """Yield the methods of `module` that a caller who mentions `used` may call, or else those of its submodules."""
    if id(module) in eager or _is_off_limits(module):
        return
    if _torch.is_hook_wrapper(module):
        for inner in module.children():
            yield from _regions_of(inner, path, used, eager, split)
        return
    is_whole = id(module) not in split and not any(id(inner) in eager for inner in module.modules())
    methods = [name for name in ("forward", *sorted(used)) if is_whole and _is_network_method(module, name)]
    yield from (Region(module, path, name) for name in dict.fromkeys(methods))
    if "forward" not in methods or not module._modules.keys().isdisjoint(used):  # as in `self.vae.encoder(x)`
        of_forward = () if "forward" in methods else used_names(module.forward, module)
        yield from submodule_regions(module, path, {*used, *of_forward}, eager, split)


def _is_network_method(module: nn.Module, name: str) -> bool:
    """Whether `name` is `forward`, or a method such as `encode` that mentions the module's layers or weights."""
    if name == "forward":
        return _can_compile(module, name)
    function = own_member(type(module), name)
    if not inspect.isfunction(function) or inspect.isgeneratorfunction(function) or hasattr(nn.Module, name):
        return False
    parts = {*module._modules, *module._parameters}
    return name not in STEPS and _can_compile(module, name) and not parts.isdisjoint(used_names(function, module))


def _is_written(model: nn.Module, name: str) -> bool:
    """Whether `model` has a method that can be compiled, other than the placeholder of a LightningModule."""
    is_own = name in vars(model) or own_member(type(model), name) or not hasattr(type(model), "automatic_optimization")
    return bool(is_own) and _can_compile(model, name)


def _can_compile(module: nn.Module, method: str) -> bool:
    function = inspect.getattr_static(module, method)
    unbound = isinstance(function, staticmethod | classmethod)
    return function is not nn.Module.forward and not unbound and not _torch.is_disabled(function)


def _is_off_limits(module: nn.Module) -> bool:
    """Whether the user has compiled, scripted or disabled `module` already."""
    return (
        is_wrapper(module)
        or vars(module).get(COMPILED_CALL) is not None
        or isinstance(module, torch.jit.ScriptModule)
        or any(_torch.is_disabled(getattr(module, name)) for name in ("forward", "__call__"))
    )


def _select(model: nn.Module, patterns: tuple[Pattern, ...], argument: str) -> dict[str, nn.Module]:
    try:
        return select(model, patterns, argument)
    except ValueError as error:
        hint = suggest(patterns[0], REGIONS) if argument == "regions" and len(patterns) == 1 else ""
        raise NoMatchError(f"{error}{hint}") from None
