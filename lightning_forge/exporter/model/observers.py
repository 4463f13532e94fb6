"""Taking off the forward hooks that only watch the model, such as a callback's. A file has no part of them.

No rule tells all of these from the hooks that a model computes with, so most are tried. It has variables of its own in
the replica, and so what it collects in that trial never reaches the run.
"""

import ast
import builtins
import functools
import inspect
import logging
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from torch import nn

from lightning_forge.common import trees
from lightning_forge.common.names import qualified_name
from lightning_forge.exporter import _torch, compare
from lightning_forge.exporter.model import closures
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.model.replica import Replica

# A submodule's path, the name of one of its tables of hooks, and a key in that.
Hook = tuple[str, str, int]

_log = logging.getLogger(__name__)


def remove_callbacks_observers(module: nn.Module) -> None:
    """Remove, without a trial, each hook of a Lightning callback whose source neither returns nor writes a result."""
    for layer in module.modules():
        for table in _torch.forward_hooks(layer).values():
            for key, hook in list(table.items()):
                if _only_watches_for_callback(getattr(hook, "func", hook)):
                    del table[key]


def _only_watches_for_callback(hook: Any) -> bool:
    holder = getattr(hook, "__self__", None)
    owners = [holder, *closures.contents(getattr(hook, "__closure__", None) or ()).values()]
    if not any(cls.__name__ == "Callback" for owner in owners for cls in type(owner).__mro__):
        return False
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(hook))).body[0]
    except (OSError, TypeError, SyntaxError):
        _log.debug("A hook has no source of its own.", exc_info=True)
        return False
    if not isinstance(function, ast.FunctionDef) or function.decorator_list or closures.may_return_value(hook):
        return False
    own = "self" if holder is None else function.args.args[0].arg
    return not any(_may_change_the_model(node, own) for node in ast.walk(function))


def _may_change_the_model(node: ast.AST, own: str) -> bool:
    """Whether it works in place, writes to anything but the callback `own`, or calls a helper that might."""
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name == "setattr" or name not in vars(builtins)
        case ast.Call(func=ast.Attribute(value=holder, attr=name)):
            return name.endswith("_") or (ast.unparse(holder) == own and name != "log")
        case ast.keyword(arg="out" | "inplace") | ast.Global() | ast.Nonlocal():
            return True
        case ast.AugAssign() | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return not re.fullmatch(rf"{own}\.\w+(\[.*\])*", ast.unparse(getattr(node, "target", node)))
    return False


def remove_observers(reference: ReferenceModel, interface: Interface, others: Iterable[Tensors]) -> None:
    """Remove the hooks without which it gives the same result. `others` are other inputs."""
    hooks = [
        (path, table, key)
        for path, layer in reference.module.named_modules()
        for table, entries in _torch.forward_hooks(layer).items()
        for key, hook in entries.items()
        if not qualified_name(hook).startswith("torch.") and not closures.may_return_value(hook)
    ]
    if not hooks:
        return
    replica, passive = reference.replica(), dict[Hook, bool]()
    for hook in hooks:
        table = _table(replica.module, hook)
        table[hook[2]] = functools.partial(_watched, reference, replica, passive, hook, table[hook[2]])
    expected = reference.attempt(interface, interface.tensors, replica)
    if expected is None or not (candidates := [hook for hook in passive if passive[hook]]):
        return
    # A hook may store a tensor that `forward` reads. After other inputs, the stored one would be the wrong one.
    replicas = ((tensors, reference.replica()) for tensors in ([] if reference.fake else others))
    used = next((each for tensors, each in replicas if reference.attempt(interface, tensors, each)), None)

    def is_unneeded(group: list[Hook]) -> bool:
        without = Replica(used.module) if used else reference.replica()
        _remove(without.module, group)
        actual = reference.attempt(interface, interface.tensors, without)
        return actual is not None and (bool(reference.fake) or compare.agree(expected, list(actual.values()), 1e-7))

    if not is_unneeded(candidates):
        candidates = [hook for hook in candidates if is_unneeded([hook])]
    if (used or reference.fake) and is_unneeded(candidates):
        for module in (reference.module, *reference.copies):
            _remove(module, candidates)


def _watched(
    reference: ReferenceModel, replica: Replica, passive: dict[Hook, bool], key: Hook, hook: Any, *arguments: Any
) -> Any:
    """Call a hook, and record whether it has neither returned anything nor written to what it was given."""
    given = {_torch.storage_of(tensor) for _, tensor in trees.tensors((arguments, list(arguments[0].parameters())))}
    replica.guard.written.clear()
    try:
        result = hook(*arguments)
    except Exception:
        if reference.fake is None:
            raise
        _log.debug("A hook needs values, which fake tensors lack.", exc_info=True)
        result = None
    passive[key] = passive.get(key, True) and result is None and given.isdisjoint(replica.guard.written - {None})
    return result


def _table(module: nn.Module, hook: Hook) -> dict[int, Any]:
    return _torch.forward_hooks(module.get_submodule(hook[0]))[hook[1]]


def _remove(module: nn.Module, hooks: list[Hook]) -> None:
    for hook in hooks:
        del _table(module, hook)[hook[2]]
