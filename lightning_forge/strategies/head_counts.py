"""Undoing what a tensor-parallel plan does to a layer's own numbers.

Such plans divide attributes like `n_heads` by the number of ranks. With the full weights back and those numbers still
divided, attention would run with too few heads, often without an error, and the export would match that wrong model.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from lightning_forge.common.names import child_name

_DATA_PARALLEL = re.compile(r"data|dp|fsdp|ddp|replica|shard")  # how such an axis of a mesh is named
# For each layer, what `configure_model` changed: `{name: (before, after)}`. A torchmetrics `Metric` overloads `==`.
_CHANGED: Any = WeakIdKeyDictionary()


class DividedAttribute(NamedTuple):
    """An integer attribute that `configure_model` divided by the number of tensor-parallel ranks."""

    layer: nn.Module
    path: str
    name: str
    whole: int
    divided: int

    def __str__(self) -> str:
        return f"`{child_name(self.path, self.name)}` from {self.divided} to {self.whole}"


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
    """Note which integer attributes the block changes after their layer has been attached to a parent."""
    as_built: dict[int, tuple[nn.Module, dict[str, int]]] = {}

    def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        for layer in () if child is None else child.modules():
            if id(layer) not in as_built:
                as_built[id(layer)] = layer, {key: value for key, value in vars(layer).items() if type(value) is int}

    note(module, "", module)
    with register_module_module_registration_hook(note):
        yield
    for layer, numbers in as_built.values():
        for name, before in numbers.items():
            if type(after := vars(layer).get(name)) is int and after != before:
                _CHANGED.setdefault(layer, {})[name] = before, after


def divided_attributes(module: nn.Module) -> list[DividedAttribute]:
    """Return the attributes of a sharded model that are still as a tensor-parallel plan left them."""
    meshes = {parameter.device_mesh for parameter in module.parameters() if isinstance(parameter, DTensor)}
    sizes = {
        size
        for mesh in meshes
        for size, axis in zip(mesh.shape, mesh.mesh_dim_names or [""] * mesh.ndim, strict=True)
        if not _DATA_PARALLEL.match(axis)
    }
    return [
        DividedAttribute(layer, path, name, before, after)
        for path, layer in module.named_modules()
        for name, (before, after) in _CHANGED.get(layer, {}).items()
        if vars(layer).get(name) == after and any(after * size == before for size in sizes)
    ]
