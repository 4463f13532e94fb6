"""Recognising and undoing every form that a compiled module takes."""

import contextlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import DisableContext, OptimizedModule

from lightning_forge.common.edits import ABSENT, Edit, applied, apply
from lightning_forge.common.methods import MethodWrapper

_WRAPPER_MARKS = ("_is_torch_compile", "_compile_kwargs")  # set on the wrapper, which passes them on to the module


class CompiledWrapper(MethodWrapper):
    """A method wrapper that this package's compiler has installed."""


def is_wrapper(module: object) -> bool:
    """Whether `module` is what `torch.compile` returns for a module. `torch.compiler.disable` uses that class too."""
    return isinstance(module, OptimizedModule) and not isinstance(module.dynamo_ctx, DisableContext)


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`'s wrappers."""
    while is_wrapper(module):
        module = module.get_submodule("_orig_mod")
    return module


def has_compiled_parts(module: nn.Module) -> bool:
    """Whether `module` or one of its submodules is compiled."""
    return is_wrapper(module) or next(_all_edits(module), None) is not None


def runs_compiled_code(module: nn.Module) -> bool:
    """Whether `module` has compiled parts, or methods that their class decorates with `torch.compile`."""
    return has_compiled_parts(module) or any(any(_decorator_edits(child)) for child in module.modules())


def strip(module: nn.Module) -> nn.Module:
    """Make `module` and its submodules eager for good, in place, and return the plain module."""
    module = unwrap(module)
    apply(_all_edits(module))
    apply([(vars(child), mark, ABSENT) for child in module.modules() for mark in _WRAPPER_MARKS])
    return module


def strip_methods(module: nn.Module) -> None:
    """Undo for good what Lightning, `nn.Module.compile` and `torch.compile` did to the methods of `module` alone."""
    apply([*_method_edits(module, ours=False), *((vars(module), mark, ABSENT) for mark in _WRAPPER_MARKS)])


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


def _all_edits(module: nn.Module) -> Iterator[Edit]:
    for parent in module.modules():
        if isinstance(parent, OptimizedModule):
            continue
        yield from _method_edits(parent, ours=True)
        for name, child in parent._modules.items():
            if child is not None and is_wrapper(child):
                yield parent._modules, name, unwrap(child)


def _method_edits(module: nn.Module, *, ours: bool) -> Iterator[Edit]:
    attributes = vars(module)
    for name, value in attributes.items():
        if name == "_compiled_call_impl" and value is not None:  # nn.Module.compile()
            yield attributes, name, ABSENT
        elif name == "_compiler_ctx" and value is not None:  # Lightning's from_compiled()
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
            value = value._torchdynamo_orig_callable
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
        and hasattr(value, "_torchdynamo_orig_callable")
    )
