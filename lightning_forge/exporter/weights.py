"""Giving a borrowed model the weights of a checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common.weights import WeightsError, WeightSource, match_keys, open_weights
from lightning_forge.errors import ExportError
from lightning_forge.exporter import state


def load_weights(module: nn.Module, path: str, needed: list[nn.Module], dtype: torch.dtype) -> None:
    """Put a checkpoint's tensors in the place of the model's, without writing to those. Use inside `preserved`.

    Each weight of the modules `needed` must be in the file. Floats are read no narrower than `dtype`.
    """
    try:
        with open_weights(path) as source:
            _load(module, source, needed, dtype)
    except WeightsError as error:
        raise ExportError(f"`weights={path!r}` could not be loaded. {error}") from error


def _load(module: nn.Module, source: WeightSource, needed: list[nn.Module], dtype: torch.dtype) -> None:
    entries: dict[str, Any] = module.state_dict(keep_vars=True)
    keys = match_keys([*source.shapes, *source.extra], entries)
    tensors = {name: each for name, each in entries.items() if isinstance(each, Tensor) and not _is_extra(name)}
    found = {id(tensors[name]): keys[name] for name in tensors if keys.get(name) in source.shapes}
    required = {id(each) for owner in needed for each in (*owner.parameters(), *owner.buffers())}
    if missing := [name for name, each in tensors.items() if id(each) in required and id(each) not in found]:
        raise WeightsError(
            f"It lacks {len(missing)} of the model's weights, such as {missing[:3]}; its own keys are "
            f"{list(source.shapes)[:3]} and so on. Give a checkpoint of this model."
        )
    for name, tensor in tensors.items():
        if id(tensor) in found and source.shapes[found[id(tensor)]] != tensor.shape:
            shape = tuple(source.shapes[found[id(tensor)]])
            raise WeightsError(f"`{name}` has shape {shape} there, but {tuple(tensor.shape)} in the model.")

    def read(tensor: Tensor, owner: nn.Module) -> Tensor:
        if id(tensor) not in found:
            return tensor
        wanted = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else tensor.dtype
        return source.read(found[id(tensor)]).to(wanted)

    state.replace_tensors(module, read)
    for name in filter(_is_extra, keys):
        extra = source.extra[keys[name]] if keys[name] in source.extra else source.read(keys[name])
        module.get_submodule(name.rpartition(".")[0]).set_extra_state(extra)


def _is_extra(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"
