"""Refusing a use of a parameter that would go wrong, because the engine keeps its data or its gradient elsewhere."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_forge.common._torch import tree_leaves
from lightning_forge.common.names import function_name
from lightning_forge.errors import StrategyError
from lightning_forge.strategies import _torch, operations

_RULE = "_forge_rule"
_ENGINES = ("torch.distributed.fsdp.", "torch.distributed.checkpoint.", "deepspeed.", "lightning_forge.")
_SHAPE = ("shape.get", "ndim.get", "size", "dim", "ndimension", "numel", "nelement")
_ALIASES = ("data.get", "detach")


def refusal(engine: str, problem: str, way_out: str = "") -> StrategyError:
    """Return the error for something that works under DDP and not under `engine`."""
    return StrategyError(
        f'Under {engine}, {problem}. {way_out}{" Or use" if way_out else "Use"} `strategy="forge_fsdp2"`.'
    )


@dataclasses.dataclass(frozen=True)
class Rule:
    """What may be done with one parameter.

    Attributes:
        shape: Its shape in the model.
        can_read: Whether it has the whole weight just now.
        can_write: Whether a write to that would last.
        is_piece: Whether it otherwise has this rank's piece of the weight and of the gradient, and not nothing.
    """

    engine: str
    name: str
    shape: torch.Size
    can_read: Callable[[], bool]
    can_write: Callable[[], bool]
    is_piece: bool = False


class _Guarded:
    __slots__ = ()

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(each, Tensor) for each in types):  # such as a tensor that is still in its file
            return NotImplemented
        name, kwargs = function_name(function), kwargs or {}
        if name in operations.BACKWARD:
            tensor = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, _Guarded))
            raise _refusal(tensor, "a gradient cannot be taken with respect to `{}`")
        with _torch.without_subclasses():
            if name in operations.AUTOGRAD or not _is_users(sys._getframe(1)):
                return function(*args, **kwargs)
            return _checked(name, function, args, kwargs)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if not _rule(self).can_read() or hasattr(self, "ds_id"):
            raise _refusal(self, "`{}` cannot be copied or saved, since this rank does not hold it")
        return torch.nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class _GuardedAlias(_Guarded, Tensor):
    pass


@functools.cache
def _guarded_class(cls: Any) -> type:
    guarded: type = type(cls)(cls.__name__, (_Guarded, cls), {"__slots__": (), "__module__": cls.__module__})
    _torch.allow_foreach(guarded)
    return guarded


def put_on(parameter: Tensor, rule: Rule) -> None:
    """Check each use of a parameter by code that is not the engine's."""
    if not isinstance(parameter, _Guarded):
        parameter.__class__ = _guarded_class(type(parameter))
        vars(parameter)[_RULE] = rule


def take_off(parameter: Tensor) -> None:
    """Stop checking."""
    if isinstance(parameter, _Guarded):
        parameter.__class__ = type(parameter).__bases__[1]
        del vars(parameter)[_RULE]


def _rule(tensor: Any) -> Rule:
    rule: Rule = vars(tensor)[_RULE]
    return rule


def _refusal(tensor: Any, problem: str) -> StrategyError:
    return refusal(_rule(tensor).engine, problem.format(_rule(tensor).name))


def _is_users(frame: FrameType | None) -> bool:
    """Whether a call comes from a step or a hook, and not from the engine, Lightning's plumbing or an optimizer."""
    found = False
    while frame is not None:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if name == "zero_grad" or (name == "step" and isinstance(frame.f_locals.get("self"), Optimizer)):
            return False
        is_in_between = module in (__name__, "deepspeed.runtime.zero.linear")  # which stands in for `F.linear`
        if not is_in_between and (module.startswith(_ENGINES) or _is_plumbing(module)):
            return found
        found = found or not (module.startswith("torch.") or is_in_between)
        frame = frame.f_back
    return found


def _is_plumbing(module: str) -> bool:
    is_lightnings = module.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric."))
    works_on_values = (".callbacks." in module and not module.endswith(".finetuning")) or module.endswith(".grads")
    return is_lightnings and not works_on_values


def _checked(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    guarded = [each for each in tensors if isinstance(each, _Guarded)]
    rule = _rule(guarded[0])
    if name in _SHAPE and not rule.can_read():
        return function(torch.empty(rule.shape, device="meta"), *args[1:], **kwargs)
    if name.startswith("grad.") and not rule.is_piece:
        raise _refusal(guarded[0], "the gradient of `{}` is not in `.grad`, so it cannot be read, clipped or changed")
    if name in (*_ALIASES, "grad.get"):
        if (alias := function(*args)) is not None and not rule.can_write():
            alias = alias.as_subclass(_GuardedAlias)
            vars(alias)[_RULE] = rule
        return alias
    template = operations.template_operand(name)
    lends_type = template is not None and template < len(args) and len(guarded) == 1 and args[template] is guarded[0]
    if operations.is_metadata(name) or name == "grad.set" or (lends_type and name.startswith(("new_", "to", "type"))):
        return function(*args, **kwargs)
    writes = operations.is_in_place(name) or name in ("__setitem__", "data.set")
    is_alone = args and len(tensors) == len(tree_leaves(args[0]))  # two weights are cut up differently
    if writes and rule.is_piece and is_alone and operations.is_elementwise(name):
        function(*args, **kwargs)
        return args[0]
    for target in tree_leaves(args[:1] or kwargs) if writes else ():
        if isinstance(target, _Guarded) and not _rule(target).can_write():
            raise _refusal(target, f"what `{name}` writes to `{{}}` would be lost or misplaced")
    for tensor in guarded:
        if not _rule(tensor).can_read():
            raise _refusal(tensor, f"`{name}` cannot use `{{}}` here, since this rank does not hold all of it")
    return function(*args, **kwargs)
