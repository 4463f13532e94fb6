"""The settings of a compilation, checked when they are made."""

import dataclasses
import inspect
import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch

from lightning_forge.common import files
from lightning_forge.common.arguments import check_keywords, choice, flag, import_object
from lightning_forge.common.selection import Pattern, as_patterns
from lightning_forge.compiler import _torch
from lightning_forge.errors import without_secrets

REGIONS = ("auto", "steps", "blocks")
_TORCH_ARGUMENTS = ("backend", "mode", "fullgraph", "dynamic", "options")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileSettings:
    """The arguments of `Compile`, with import paths resolved and lists made tuples."""

    __module__ = "lightning_forge.compiler"  # the path that pickles hold

    enabled: bool = True
    backend: str | Callable[..., Any] = "inductor"
    mode: str | None = None
    fullgraph: bool = False
    dynamic: bool | None = None
    options: dict[str, Any] | None = None
    regions: str | tuple[Pattern, ...] = "auto"
    exclude: tuple[Pattern, ...] = ()
    compiler: Callable[..., Any] | None = None
    cache_dir: str | None = None
    check: bool | None = None
    on_unsupported: str = "error"
    measure: int = 0

    def __post_init__(self) -> None:
        for name in ("enabled", "fullgraph", "dynamic", "check"):
            if getattr(self, name) is not None or name not in ("dynamic", "check"):
                flag(name, getattr(self, name))
        if type(self.measure) is not int or self.measure < 0:
            raise ValueError(f"`measure` must be a number of steps, or 0 for none, not {self.measure!r}.")
        backend = _backend(self.backend)
        vars(self).update(
            backend=backend,
            mode=_mode(self.mode, backend),
            options=_options(self.options, backend),
            regions=_regions(self.regions),
            exclude=as_patterns("exclude", self.exclude),
            compiler=None if self.compiler is None else _function("compiler", self.compiler),
            cache_dir=None if self.cache_dir is None else files.as_path("cache_dir", self.cache_dir),
            on_unsupported=choice("on_unsupported", self.on_unsupported, ("error", "warn")),
        )
        if self.mode is not None and self.options is not None and backend != "inductor":
            raise ValueError("Only the Inductor backend takes `mode` and `options` together. Give one of them.")
        if self.compiler is not None:
            _check_signature(self.compiler, self.torch_arguments())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of the model uses the same backend object

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Make settings from keyword arguments, naming the nearest setting for one that does not exist."""
        check_keywords(arguments, cls)
        return cls(**arguments)

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | files.PathLike) -> Self:
        """Read `{"compile": {"enabled", "backend", "kwargs"}}` from a dict or a JSON file.

        `enabled` is false unless given. Other sections of the config are ignored.
        """
        section = _mapping("The `compile` section", _read(config).get("compile", {}))
        for key in section:
            choice("compile", key, ("enabled", "backend", "kwargs"))
        arguments = _mapping("`compile.kwargs`", section.pop("kwargs", None) or {})
        for key in ("backend", "enabled"):
            if key in arguments:
                raise ValueError(f"`{key}` cannot be set inside `compile.kwargs`. Set `compile.{key}` instead.")
        if flag("disable", arguments.pop("disable", False)):
            section["enabled"] = False
        return cls.from_arguments({"enabled": False} | section | arguments)

    def changed(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def over(self, other: Self | None, explicit: Collection[str] = ()) -> Self:
        """Return these settings, with those that are at their defaults and not in `explicit` taken from `other`."""
        if other is None:
            return self
        given = self.changed() | {name: getattr(self, name) for name in explicit}
        if "backend" in given and self.backend != other.backend:
            given = {"mode": None, "options": None} | given  # those belong to the other backend
        return dataclasses.replace(other, **given)

    def torch_arguments(self) -> dict[str, Any]:
        """Return the arguments for `torch.compile`. Defaults are left out, so a `compiler` keeps its own."""
        arguments = {name: value for name, value in self.changed().items() if name in _TORCH_ARGUMENTS}
        if self.options is not None:  # torch.compile refuses both at once, and edits the dict
            arguments["options"] = _torch.inductor_modes().get(arguments.pop("mode", ""), {}) | self.options
        return arguments

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether the compiled code may return memory that its next run overwrites."""
        options = _torch.inductor_modes().get(self.mode or "", {}) | (self.options or {})
        by_default = self.backend == "inductor" and _torch.has_cuda_graphs_by_default()
        return self.backend == "cudagraphs" or bool(options.get("triton.cudagraphs", by_default))


def _backend(value: object) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str):
        raise TypeError(f"`backend` must be a name, an import path or a function, not {value!r}.")
    if value == "inductor":
        return value  # listing the others imports them all
    names = torch.compiler.list_backends(exclude_tags=())
    if value not in names and ("." in value or ":" in value):
        return _function("backend", value)
    common = sorted({"eager", "aot_eager", *torch.compiler.list_backends()})
    return value if value in names else choice("backend", value, common)


def _mode(value: object, backend: object) -> str | None:
    if value is None or (callable(backend) and isinstance(value, str)):
        return value  # a custom backend may have modes of its own
    return choice("mode", value, _torch.inductor_modes())


def _options(value: object, backend: object) -> dict[str, Any] | None:
    if value is None:
        return None
    options = _mapping("`options`", value)
    if backend == "inductor":
        options = _flatten(options)
        _torch.check_inductor_options(options)
    return options or None


def _flatten(options: dict[str, Any]) -> dict[str, Any]:
    """Undo the nesting that a command line makes of a dotted name such as `triton.cudagraphs`."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping) and name not in _torch.inductor_options():
            flat |= _flatten({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name.replace("-", "_")] = value
    return flat


def _regions(value: object) -> str | tuple[Pattern, ...]:
    if isinstance(value, str) and value.strip().lower() in REGIONS:
        return value.strip().lower()
    if not (patterns := as_patterns("regions", value)):
        raise ValueError(f"`regions` is empty. Give one of {REGIONS}, or submodule names, globs or classes.")
    return patterns


def _function(argument: str, value: object) -> Any:
    function = import_object(argument, value) if isinstance(value, str) else value
    if not callable(function):
        raise TypeError(f"`{argument}` must be a function or the import path of one, not {value!r}.")
    return function


def _check_signature(compiler: Callable[..., Any], arguments: dict[str, Any]) -> None:
    try:
        inspect.signature(compiler).bind(None, **arguments)
    except TypeError as error:
        call = ", ".join(["function", *(f"{name}=..." for name in arguments)])
        raise TypeError(f"`compiler` is called as `compiler({call})`, which it does not accept: {error}.") from None
    except ValueError:
        pass  # a builtin has no signature to check


def _mapping(what: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{what} must be a dict with names as keys, not {reprlib.repr(value)}.")
    return dict(value)


def _read(config: object) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    path = files.as_path("config", config)
    filesystem, inner = files.resolve(path)
    try:
        values = json.loads(files.read_small(filesystem, inner))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{without_secrets(path)} is not valid JSON for a config: {error}.") from error
    return _mapping(without_secrets(path), values)
