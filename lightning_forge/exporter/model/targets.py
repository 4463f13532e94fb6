"""Choosing the methods to export."""

import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from lightning_forge.common.arguments import import_object
from lightning_forge.common.compiled import unwrap
from lightning_forge.common.names import child_name, listing, suggest
from lightning_forge.exporter import notes
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.settings import ExportSettings

# On a replica: its copy of the `method=` function, which may name the model instead of using its argument.
OWN_FUNCTION = "_forge_function"


@dataclasses.dataclass(frozen=True)
class Target:
    """One method to export.

    Attributes:
        key: The entry of `submodules` that this is, or "" when there are none.
        owner: The module that has the method.
        owner_name: The path from the model to `owner`.
        method: The name of the method, or of `function`.
        function: A function of the module and the inputs, which is exported in the place of a method.
    """

    key: str
    owner: nn.Module
    owner_name: str
    method: str
    function: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return self.method if self.function else f"{self.owner_name or type(self.owner).__name__}.{self.method}"

    def signature(self) -> inspect.Signature:
        """Return the method's signature."""
        method = getattr(self.owner, self.method) if self.function is None else MethodType(self.function, self.owner)
        if (schema := getattr(method, "schema", None)) is None:
            return inspect.signature(method)
        kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return inspect.Signature(  # a TorchScript method
            [
                inspect.Parameter(item.name, kind, default=item.default_value if item.has_default_value() else required)
                for item in schema.arguments[1:]
            ]
        )

    def invoke(self, owner: nn.Module, call: Call) -> Any:
        """Call the method on `owner`, which may stand in for ours. `forward` is called with its hooks."""
        if self.function is not None:
            return vars(owner).get(OWN_FUNCTION, self.function)(owner, *call.args, **call.kwargs)
        function = owner if self.method == "forward" else getattr(owner, self.method)
        return function(*call.args, **call.kwargs)


def resolve_method(module: nn.Module, method: str | Callable[..., Any] | None = None) -> Target | None:
    """Return `method`, else `forward_for_export`, else `forward`, else None. Raises `ValueError` for a wrong name.

    `method` may also be a dotted path to a submodule or to a submodule's method, a function of the module and the
    inputs, or the import path of such a function.
    """
    module = unwrap(module)
    if method is None:
        return _default(module, "", "")
    if isinstance(method, str):
        if not _is_import_path(module, method):
            return _named(module, method, "method", "")
        method = import_object("method", method)
    paths = {id(child): path for path, child in module.named_modules()}
    if path := paths.get(id(method)):
        return _named(module, path, "method", "")
    if isinstance(method, MethodType) and id(method.__self__) in paths:
        return _named(module, child_name(paths[id(method.__self__)], method.__name__), "method", "")
    if not callable(method) or isinstance(method, type | nn.Module) or len(inspect.signature(method).parameters) < 2:
        raise ValueError(f"`method={method!r}` is no function of the module and the inputs, such as `f(module, x)`.")
    return Target("", module, "", getattr(method, "__name__", type(method).__name__).strip("<>"), method)


def with_named_method(module: nn.Module, settings: ExportSettings) -> ExportSettings:
    """Return the settings with a `method` that is one of the model's own methods or children as its name."""
    if callable(settings.method) and (target := resolve_method(module, settings.method)) and not target.function:
        return dataclasses.replace(settings, method=child_name(target.owner_name, target.method))
    return settings


def resolve_targets(module: nn.Module, settings: ExportSettings) -> list[Target]:
    """Return one target for each of `settings.submodules`, or else that of `resolve_method` if there is one."""
    if settings.submodules:
        return [_named(module, name, "submodules", name) for name in settings.submodules]
    target = resolve_method(module, settings.method)
    return [] if target is None else [target]


def note_unexported_layers(module: nn.Module, targets: list[Target]) -> None:
    """Name the layers with weights that are outside every target, such as a decoder's output layer."""
    inside = {id(layer): layer for target in targets for layer in target.owner.modules()}
    # A second layer of one class around the same weight, such as a shared embedding, adds nothing.
    covered = {(type(layer), id(weight)) for layer in inside.values() for weight in layer.parameters(recurse=False)}
    ancestors = {id(layer) for layer in module.modules() if any(id(part) in inside for part in layer.modules())}
    names = []
    for path, parent in module.named_modules():
        if id(parent) in ancestors and id(parent) not in inside:
            names += [child_name(path, name) for name, _ in parent.named_parameters(recurse=False)]
            for name, child in parent.named_children():
                weights = {(type(layer), id(w)) for layer in child.modules() for w in layer.parameters(recurse=False)}
                names += [child_name(path, name)] if id(child) not in ancestors and weights - covered else []
    text = f"No exported file holds {listing([f'`{name}`' for name in names], 8)}, or the code that runs outside the"
    if names and any(target.key for target in targets):
        notes.advise(f"{text} exported submodules. If the prediction needs that, add it to `submodules`.")
    elif names:  # such as the network of which the target is an average
        notes.note(f"{text} exported child.")


def _is_import_path(module: nn.Module, text: str) -> bool:
    """Whether `text` starts with the name of a package, and not with that of a submodule."""
    first, dot, _ = text.partition(".")
    if ":" in text or not dot or not first.isidentifier() or hasattr(module, first):
        return ":" in text
    return first in sys.modules or importlib.util.find_spec(first) is not None


def _default(owner: nn.Module, owner_name: str, key: str) -> Target | None:
    if callable(getattr(owner, "forward_for_export", None)):
        return Target(key, owner, owner_name, "forward_for_export")
    return Target(key, owner, owner_name, "forward") if has_forward(owner) else None


def has_forward(module: nn.Module) -> bool:
    """Whether `module` has a `forward` of its own."""
    # Under DDP and its like, Lightning leaves the class's own method on the instance.
    if "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward:
        return True
    definer = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return definer is not nn.Module and definer.__name__ != "LightningModule"  # which only hands on to nn.Module


def _named(module: nn.Module, path: str, argument: str, key: str) -> Target:
    owner, parts = unwrap(module), path.split(".")
    for depth, part in enumerate(parts):
        found = owner._modules.get(part)
        if found is not None:
            owner = unwrap(found)
        elif depth == len(parts) - 1 and part in dir(owner) and callable(getattr(owner, part)):
            if part == "forward" and not has_forward(owner):
                break
            return Target(key, owner, ".".join(parts[:-1]), part)
        else:
            names = [*owner._modules, *(name for name in vars(type(owner)) if not name.startswith("_"))]
            raise ValueError(
                f"`{argument}={path!r}`: {type(owner).__name__} has no method or submodule {part!r}."
                f"{suggest(part, names)} It has: {', '.join(names) or 'none of its own'}."
            )
    if (target := _default(owner, path, key)) is None or parts[-1] == "forward":
        raise ValueError(
            f"`{argument}={path!r}`: {type(owner).__name__} has no `forward`. Name one of its methods or submodules."
        )
    return target
