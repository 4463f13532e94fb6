"""Recognising and undoing every form that a compiled module takes."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import DisableContext, OptimizedModule

from lightning_forge.common.edits import ABSENT, Edit, applied, apply

_WRAPPER_MARKS = ("_is_torch_compile", "_compile_kwargs")  # set on the wrapper, which passes them on to the module


class StandIn:
    """An instance attribute that takes the place of a module's method, and remembers what it covers."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.covered = vars(module).get(name)

    def plain(self) -> Callable[..., Any]:
        """Return the method as the module would have it without this object."""
        if self.covered is not None:
            return self.covered  # type: ignore[no-any-return]
        return inspect.getattr_static(type(self.module), self.name).__get__(self.module)  # type: ignore[no-any-return]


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
    apply([*_method_edits(module, stand_ins=False), *((vars(module), mark, ABSENT) for mark in _WRAPPER_MARKS)])


def lift(stand_ins: Iterable[object]) -> list[StandIn]:
    """Take those of `stand_ins` that are in place off their modules, and return them."""
    candidates = [each for each in stand_ins if isinstance(each, StandIn)]
    placed = [each for each in candidates if id(vars(each.module).get(each.name)) == id(each)]
    apply([(vars(each.module), each.name, ABSENT if each.covered is None else each.covered) for each in placed])
    return placed


def put_back(stand_ins: Iterable[StandIn]) -> None:
    """Undo `lift`."""
    apply([(vars(each.module), each.name, each) for each in stand_ins])


def stand_ins_of(module: nn.Module) -> list[StandIn]:
    """Return the stand-ins on `module` and its submodules."""
    return [value for child in module.modules() for value in vars(child).values() if isinstance(value, StandIn)]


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
        yield from _method_edits(parent, stand_ins=True)
        for name, child in parent._modules.items():
            if child is not None and is_wrapper(child):
                yield parent._modules, name, unwrap(child)


def _method_edits(module: nn.Module, *, stand_ins: bool) -> Iterator[Edit]:
    attributes = vars(module)
    for name, value in attributes.items():
        if name == "_compiled_call_impl" and value is not None:  # nn.Module.compile()
            yield attributes, name, ABSENT
        elif name == "_compiler_ctx" and value is not None:  # Lightning's from_compiled()
            yield attributes, name, None
        elif (plain := _peel(value, stand_ins=stand_ins)) is not value:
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
            yield vars(module), name, types.MethodType(_peel(value, stand_ins=False), module)


def _peel(value: Any, *, stand_ins: bool) -> Any:
    """Return the function under any layers of compilation, or None where that is the class's own method."""
    while True:
        if stand_ins and isinstance(value, StandIn):
            value = value.covered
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
