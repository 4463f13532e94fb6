"""Recognising and undoing every form that a compiled module takes."""

import contextlib
import copy
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from lightning_forge.common import _torch
from lightning_forge.common.edits import ABSENT, Edit, applied, apply
from lightning_forge.common.methods import MethodWrapper


class CompiledWrapper(MethodWrapper):
    """A method wrapper that this package's compiler has installed.

    Attributes:
        is_copied: Whether a deep copy or a pickle of its module has it too.
    """

    is_copied = False


class StateFilter(CompiledWrapper):
    """A `__getstate__` that leaves out itself, and the wrappers that a copy or a pickle should not have.

    A shallow copy shares the values in a module's `__dict__`, so a wrapper there would go on running the original.
    """

    def __call__(self) -> Any:
        caller = sys._getframe(1)
        state, is_shallow = self.original(self.twin_behind(caller))(), caller.f_code is copy.copy.__code__
        if not isinstance(state, dict):
            return state
        plain = dict(state)
        dropped = [
            one for one in state.values() if isinstance(one, CompiledWrapper) and (is_shallow or not one.is_copied)
        ]
        apply((plain, one.name, ABSENT if one.shadowed is None else one.shadowed) for one in dropped)
        return plain


def is_wrapper(module: object) -> bool:
    """Whether `module` is what `torch.compile` returns for a module. `torch.compiler.disable` uses that class too."""
    return _is_dynamos(module) and type(vars(module)["dynamo_ctx"]).__name__ != "DisableContext"


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`'s wrappers."""
    while is_wrapper(module):
        module = module.get_submodule(_torch.COMPILED_CHILD)
    return module


def has_compiled_parts(module: nn.Module) -> bool:
    """Whether `module` or one of its submodules is compiled."""
    return is_wrapper(module) or next(_all_edits(module), None) is not None


def is_compiled_method(module: nn.Module, name: str) -> bool:
    """Whether the method `name` is compiled, on the instance or by a decorator in its class."""
    method = inspect.getattr_static(module, name, None)
    return _peel(method, ours=True) is not method


def strip(module: nn.Module) -> nn.Module:
    """Make `module` and its submodules eager for good, in place, and return the plain module."""
    module = unwrap(module)
    apply(_all_edits(module))
    apply([(vars(child), mark, ABSENT) for child in module.modules() for mark in _torch.COMPILE_MARKS])
    return module


def strip_methods(module: nn.Module) -> None:
    """Undo for good what Lightning, `nn.Module.compile` and `torch.compile` did to the methods of `module` alone."""
    apply([*_method_edits(module, ours=False), *((vars(module), mark, ABSENT) for mark in _torch.COMPILE_MARKS)])


def uninstall(values: Iterable[object]) -> list[CompiledWrapper]:
    """Take the wrappers among `values` off their modules, and return those that were in place."""
    return [value for value in values if isinstance(value, CompiledWrapper) and value.uninstall()]


def reinstall(wrappers: Iterable[CompiledWrapper]) -> None:
    """Undo `uninstall`."""
    for wrapper in wrappers:
        wrapper.install()


def wrappers_of(module: nn.Module) -> list[CompiledWrapper]:
    """Return the wrappers on `module` and its submodules."""
    return [value for child in module.modules() for value in vars(child).values() if isinstance(value, CompiledWrapper)]


@contextlib.contextmanager
def uncompiled(module: nn.Module) -> Iterator[nn.Module]:
    """Make `module` and its submodules plain eager PyTorch inside the block, and give the plain module.

    Methods that their class decorates with `torch.compile` are eager too. No compiled code is lost.
    """
    module = unwrap(module)
    with applied(_all_edits(module)), applied(edit for child in module.modules() for edit in _decorator_edits(child)):
        yield module


def _is_dynamos(module: object) -> bool:
    """Whether `module` is an `OptimizedModule`. Importing that class would load all of Dynamo."""
    return isinstance(module, nn.Module) and "dynamo_ctx" in vars(module) and _torch.COMPILED_CHILD in module._modules


def _all_edits(module: nn.Module) -> Iterator[Edit]:
    for parent in module.modules():
        if _is_dynamos(parent):
            continue
        yield from _method_edits(parent, ours=True)
        for name, child in parent._modules.items():
            if child is not None and is_wrapper(child):
                yield parent._modules, name, unwrap(child)


def _method_edits(module: nn.Module, *, ours: bool) -> Iterator[Edit]:
    attributes = vars(module)
    for name, value in attributes.items():
        if name == _torch.COMPILED_CALL and value is not None:  # nn.Module.compile()
            yield attributes, name, ABSENT
        elif name == _torch.COMPILER_CONTEXT and value is not None:  # Lightning's from_compiled()
            yield attributes, name, None
        elif (plain := _peel(value, ours=ours)) is not value:
            from_class = plain is None or (
                isinstance(plain, types.MethodType)
                and plain.__self__ is module
                and plain.__func__ is getattr(type(module), name, None)
            )
            yield attributes, name, ABSENT if from_class else plain


def _decorator_edits(module: nn.Module) -> Iterator[Edit]:
    members = {name: value for cls in type(module).__mro__[::-1] for name, value in vars(cls).items()}
    for name, value in members.items():
        if _is_compiled_function(value) and name not in vars(module):
            yield vars(module), name, types.MethodType(_peel(value, ours=False), module)


def _peel(value: Any, *, ours: bool) -> Any:
    """Return the function under any layers of compilation, or None where that is the class's own method."""
    while True:
        if ours and isinstance(value, CompiledWrapper):
            value = value.shadowed
        elif _is_compiled_function(value):
            value = getattr(value, _torch.ORIGINAL_FUNCTION)
            # Dynamo puts a frame of its own around what it would otherwise skip.
            if isinstance(value, types.FunctionType) and value.__code__.co_qualname.startswith("wrap_inline."):
                value = inspect.getclosurevars(value).nonlocals["fn"]
        else:
            return value


def _is_compiled_function(value: object) -> bool:
    # The code is tested, because `functools.wraps` copies Dynamo's marks onto other people's wrappers.
    return (
        isinstance(value, types.FunctionType)
        and value.__code__.co_name == "compile_wrapper"
        and hasattr(value, _torch.ORIGINAL_FUNCTION)
    )
