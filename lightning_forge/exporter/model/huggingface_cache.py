"""transformers' key-value caches: which kinds a file can hold, and their tensors by name. It is never imported."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common import trees
from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter.calls import Call

PAST, PRESENT, CROSS = "past_key_values", "present", "cross_key_values"


def caches_in(tree: Any) -> Iterator[Any]:
    """Yield each cache in a call or a result."""
    if trees.is_cache(tree):
        yield tree
    elif trees.is_container(tree):
        for child in trees.children(tree).values():
            yield from caches_in(child)


def other_kinds(cache: Any, *, sliding: bool) -> list[str]:
    """Name the classes in `cache` that hold more than a layer's keys and values. `sliding` allows a sliding window."""
    parts = _parts(cache).values()
    found = [type(part).__name__ for part in parts if type(part).__name__ != "DynamicCache"]
    found = found or [type(layer).__name__ for part in parts for layer in part.layers]
    allowed = ("DynamicLayer", "DynamicSlidingWindowLayer") if sliding else ("DynamicLayer",)
    return [kind for kind in dict.fromkeys(found) if kind not in allowed]


def flattened(cache: Any) -> dict[str, Tensor]:
    """Return the tensors of a cache as `present.N.key` and `present.N.value`, and those of cross-attention likewise."""
    return {
        f"{prefix}.{index}.{kind}": tensor
        for prefix, part in _parts(cache).items()
        for index, layer in enumerate(part.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
        if tensor is not None
    }


def with_cache(function: Callable[[Call], Any], call: Call) -> Any:
    """Return `function(call)`. If the call holds a cache with tensors, the updated cache is among the outputs."""
    if not (given := [cache for cache in caches_in(call) if trees.has_tensors(cache)]):
        return function(call)
    if len(given) > 1 or (kinds := other_kinds(given[0], sliding=False)):
        raise ExportError(
            f"The example holds {'several caches' if len(given) > 1 else f'a cache with {listing(kinds)}'}, which a "
            "file cannot take in and give back. Pass one DynamicCache of full attention, or use `generate=True`."
        )
    _check_lengths(given[0], call)
    result = function(call)
    is_named = trees.is_container(result) and all(isinstance(key, str) for key in trees.children(result))
    outputs = {key: None if trees.is_cache(value) else value for key, value in trees.children(result).items()}
    if not is_named:
        outputs = {"output": tuple(outputs.values()) if isinstance(result, tuple | list) else result}
    return outputs | flattened(next(caches_in(result), given[0]))  # a call also fills its cache in place


def other_step(call: Any, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """If a call holds a cache, return its named tensors with the cache and the mask one token shorter or longer."""
    if (cache := next(filter(trees.has_tensors, caches_in(call)), None)) is None:
        return []
    parts = _parts(cache)
    cached = {id(tensor) for layer in _filled(parts[PRESENT]) for tensor in (layer.keys, layer.values)}
    mask = "decoder_attention_mask" if CROSS in parts else "attention_mask"
    axes = {name: -1 for name in tensors if name.endswith(mask)}
    axes |= {name: -2 for name, tensor in tensors.items() if id(tensor) in cached}
    first = 1 if cache.get_seq_length() > 2 else -1
    positions = {name: torch.arange(first, tensors[name].shape[axis]).clamp(min=0) for name, axis in axes.items()}
    return [{**tensors, **{name: tensors[name].index_select(axis, positions[name]) for name, axis in axes.items()}}]


def _check_lengths(cache: Any, call: Call) -> None:
    """Neither transformers nor torch's attention raises for lengths that do not fit, so they would be test cases."""
    tensors, past = call.tensors(), cache.get_seq_length()
    if not isinstance(past, int):  # a trace
        return
    sizes = [
        {tensor.shape[2] for _, tensor in trees.tensors(part) if tensor.ndim == 4} for part in _parts(cache).values()
    ]
    prefix = "decoder_" if len(sizes) > 1 else ""
    mask, ids = tensors.get(f"{prefix}attention_mask"), tensors.get(f"{prefix}input_ids", tensors.get("0"))
    if any(len(lengths) > 1 for lengths in sizes):
        raise ValueError("The cached keys and values differ in length.")
    if mask is not None and ids is not None and mask.shape[-1] != past + ids.shape[1]:
        raise ValueError("The attention mask must be as long as the cache and the new tokens together.")


def _filled(part: Any) -> list[Any]:
    layers = getattr(part, "layers", ())
    return [layer for layer in layers if getattr(layer, "keys", None) is not None and layer.keys.ndim == 4]


def _parts(cache: Any) -> dict[str, Any]:
    if type(cache).__name__ == "EncoderDecoderCache":
        return {PRESENT: cache.self_attention_cache, CROSS: cache.cross_attention_cache}
    return {PRESENT: cache}
