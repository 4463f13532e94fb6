"""Letting the layers of a Hugging Face decoder share a graph.

Each layer reads `cache.layers[self.layer_idx]`, and Dynamo compiles again for each index into a list. While a block
runs, its own entry is offered under one name instead.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

DYNAMIC_SOURCE = r".*\.layer_idx$"


class _View:
    """The list `layers`, in which the entry at `layer_idx` is reached without indexing."""

    def __init__(self, layers: list[Any], layer_idx: int) -> None:
        self.layers, self.layer_idx, self.own = layers, layer_idx, layers[layer_idx]

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def append(self, layer: Any) -> None:
        self.layers.append(layer)


def layer_index(block: nn.Module) -> int | None:
    """Return the one `layer_idx` that the parts of `block` have, if there is just one."""
    indices = {index for inner in block.modules() if isinstance(index := vars(inner).get("layer_idx"), int)}
    return indices.pop() if len(indices) == 1 else None


@contextlib.contextmanager
def own_layer_first(arguments: Iterable[Any], index: int) -> Iterator[None]:
    """Put a view in place of the `layers` of each key-value cache among `arguments`."""
    caches = [(cache, cache.layers) for value in arguments for cache in _caches(value, index)]
    try:
        for cache, layers in caches:
            cache.layers = _View(layers, index)
        yield
    finally:
        for cache, layers in caches:
            cache.layers = layers


def _caches(argument: Any, index: int) -> Iterator[Any]:
    if not type(argument).__module__.startswith("transformers."):
        return
    attributes = getattr(argument, "__dict__", {})
    for name in ("self_attention_cache", "cross_attention_cache"):
        yield from _caches(attributes.get(name), index)
    if isinstance(layers := attributes.get("layers"), list):
        if (make := attributes.get("layer_class_to_replicate")) and len(layers) == index:
            layers.append(make())  # as the cache is about to do
        if index < len(layers):
            yield argument
