"""Choosing the methods to export."""

import dataclasses
import inspect
from typing import Any

from torch import nn

from lightning_forge.common.arguments import suggest
from lightning_forge.common.compiled import unwrap
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.settings import ExportSettings


@dataclasses.dataclass(frozen=True)
class Target:
    """One method to export.

    Attributes:
        key: The entry of `submodules` that this is, or "" when there are none.
        owner: The module that has the method.
        owner_name: The path from the model to `owner`.
        method: The method's name.
    """

    key: str
    owner: nn.Module
    owner_name: str
    method: str

    def __str__(self) -> str:
        return f"{self.owner_name or type(self.owner).__name__}.{self.method}"

    def signature(self) -> inspect.Signature:
        """Return the method's signature."""
        method = getattr(self.owner, self.method)
        if (schema := getattr(method, "schema", None)) is None:
            return inspect.signature(method)
        kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return inspect.Signature(  # a TorchScript method
            [
                inspect.Parameter(each.name, kind, default=each.default_value if each.has_default_value() else required)
                for each in schema.arguments[1:]
            ]
        )

    def invoke(self, owner: nn.Module, call: Call) -> Any:
        """Call the method on `owner`, which may stand in for ours. `forward` is called with its hooks."""
        function = owner if self.method == "forward" else getattr(owner, self.method)
        return function(*call.args, **call.kwargs)


def resolve_method(module: nn.Module, method: str | None = None) -> Target | None:
    """Return `method`, else `forward_for_export`, else `forward`, else None. Raises `ValueError` for a wrong name.

    `method` may also be a dotted path to a submodule, or to a submodule's method.
    """
    return _default(unwrap(module), "", "") if method is None else _named(module, method, "method", "")


def resolve_targets(module: nn.Module, settings: ExportSettings) -> list[Target]:
    """Return one target for each of `settings.submodules`, or else that of `resolve_method` if there is one."""
    if settings.submodules:
        return [_named(module, name, "submodules", name) for name in settings.submodules]
    target = resolve_method(module, settings.method)
    return [] if target is None else [target]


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
