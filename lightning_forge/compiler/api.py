"""Compiling and uncompiling a module without a Trainer."""

import inspect
import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_forge.common._torch import COMPILER_CONTEXT
from lightning_forge.common.compiled import has_compiled_parts, is_wrapper, strip, uncompiled
from lightning_forge.compiler import _torch
from lightning_forge.compiler.method import install, session_of
from lightning_forge.compiler.regions import select_regions
from lightning_forge.compiler.report import CompileReport
from lightning_forge.compiler.session import CompileSession
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.compiler.toolchain import UntestedTorchError, check_toolchain
from lightning_forge.errors import CompileError, ForgeWarning

M = TypeVar("M", bound=nn.Module)


def compile_model(module: M, **settings: Any) -> M:
    """Compile `module` in place, and return it. Nothing is built until it is called.

    The module keeps its class, hooks and `state_dict` keys, and can be pickled and copied. An earlier compilation is
    replaced, whoever made it.

    The keyword arguments are those of `Compile`.

    Example:
        >>> model = compile_model(torch.nn.Linear(4, 2), backend="eager")
        >>> is_compiled(model)
        True
    """
    _require_module("compile_model", module)
    chosen = CompileSettings.from_arguments(settings)
    if chosen.measure:
        raise ValueError("`measure` times a Trainer's steps. Use the `Compile` callback for it.")
    if not chosen.enabled:
        return module
    # All that can fail comes first, so that a refusal leaves the module as it was.
    try:
        check_toolchain(chosen, next((weight.device for weight in module.parameters()), torch.get_default_device()))
    except CompileError as error:
        refuse_or_warn(chosen, error)
        return module
    with uncompiled(module) as plain:
        selection = select_regions(plain, chosen)
    session = CompileSession(chosen)
    session.open_cache()
    strip(plain)
    session.recorder.update(choice=selection.reason)
    install(selection.regions, session)
    return plain  # type: ignore[return-value]


def from_compiled(optimized: Any) -> Any:
    """Return the module inside `torch.compile`'s wrapper, compiled in place with the wrapper's settings."""
    _require_module("from_compiled", optimized)
    if not is_wrapper(optimized):
        raise ValueError(
            f"`from_compiled` takes what `torch.compile(module)` returns, not {_describe(optimized)}. "
            "To compile a plain module, use `compile_model`."
        )
    return compile_model(optimized, **_torch.context_arguments(optimized.dynamo_ctx))


def to_uncompiled(module: M) -> M:
    """Return the plain module, eager again in place, however it or its submodules were compiled.

    A module that is not compiled is returned as it is.
    """
    _require_module("to_uncompiled", module)
    return strip(module)  # type: ignore[return-value]


def is_compiled(module: nn.Module) -> bool:
    """Return whether `module` or one of its submodules is compiled, by this package, by torch or by Lightning."""
    _require_module("is_compiled", module)
    return has_compiled_parts(module)


def compile_settings(module: nn.Module) -> CompileSettings | None:
    """Return the settings that `module` is compiled with, or None if it is not compiled."""
    _require_module("compile_settings", module)
    context = module.dynamo_ctx if is_wrapper(module) else (vars(module).get(COMPILER_CONTEXT) or {}).get("dynamo_ctx")
    if context is not None:
        return CompileSettings(**_torch.context_arguments(context))
    session = session_of(module)
    return None if session is None else session.settings


def compile_report(module: nn.Module) -> CompileReport | None:
    """Return what has come of `compile_model(module)` so far, or None if this package has not compiled it."""
    _require_module("compile_report", module)
    session = session_of(module)
    return None if session is None else session.recorder.report


def refuse_or_warn(settings: CompileSettings, error: Exception) -> None:
    """Raise `error`, or issue it as a warning: under `on_unsupported="warn"`, and on an untested torch."""
    if settings.on_unsupported == "error" and not isinstance(error, UntestedTorchError):
        raise error
    warnings.warn(f"The model runs eagerly, because it cannot be compiled here. {error}", ForgeWarning, stacklevel=3)


def _require_module(function: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"`{function}` takes a `torch.nn.Module`, not {_describe(value)}.")


def _describe(value: object) -> str:
    return f"the class {value.__name__}" if inspect.isclass(value) else f"an object of type {type(value).__name__}"
