"""Undoing what a tensor-parallel plan does to a layer's own numbers.

Such plans divide attributes like `n_heads` by the number of ranks. With the full weights back and those numbers still
divided, attention would run with too few heads, often without an error, and the export would match that wrong model.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

_AS_BUILT: Any = WeakIdKeyDictionary()  # by identity, because a torchmetrics `Metric` overloads `==`


def note_next_build(strategy: Any) -> None:
    """Have the strategy's next `configure_model` run under `noting`."""

    @contextlib.contextmanager
    def once() -> Iterator[None]:
        del strategy.model_sharded_context
        with strategy.model_sharded_context(), noting(strategy.lightning_module):
            yield

    strategy.model_sharded_context = once


@contextlib.contextmanager
def noting(module: nn.Module) -> Iterator[None]:
    """Note the integer attributes of the module's layers, and of each layer as it is attached to a parent."""

    def note(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        for part in () if layer is None else layer.modules():
            if part not in _AS_BUILT:
                _AS_BUILT[part] = {key: value for key, value in vars(part).items() if type(value) is int}

    note(module, "", module)
    with register_module_module_registration_hook(note):
        yield


def before_splitting(module: nn.Module) -> dict[int, dict[str, int]]:
    """Return, by each layer's `id`, the noted numbers that have since been divided by the size of a mesh axis."""
    sizes = {size for p in module.parameters() if isinstance(p, DTensor) for size in p.device_mesh.shape if size > 1}
    return {
        id(part): {
            name: whole
            for name, whole in _AS_BUILT.get(part, {}).items()
            if type(now := vars(part).get(name)) is int and now != whole and any(now * size == whole for size in sizes)
        }
        for part in module.modules()
    }
