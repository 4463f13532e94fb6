"""Taking off the forward hooks that only watch the model, such as a callback's. A file has no part of them.

No rule tells these from the hooks that a model computes with, so each is tried once. It has variables of its own in
the replica, and so what it collects in that trial never reaches the run.
"""

import functools
import logging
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
