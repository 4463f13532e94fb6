"""What a model held before it trained, beside its weights. A checkpoint is loaded into that, as into a new model."""

from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.swaps.layers.bitsandbytes import weight_count
from lightning_forge.strategies import head_counts


class InitialState:
    """The attributes and unsaved buffers of each submodule. Training may anneal those, or cache a result in them."""

    def __init__(self, trainer: Any, module: nn.Module) -> None:
        self._of_lightning = vars(pl.LightningModule()).keys()
        self._divided = {(id(each.layer), each.name) for each in head_counts.divided_attributes(module)}
        saved = [value for layer in module.modules() for value in (layer, *_buffers(layer, saved=True).values())]
        same = [(value, value) for value in (*saved, *module.parameters(), *trainer.optimizers)]
        copier = Replica(nn.Module(), lambda tensor, _: tensor.detach().clone(), stand_ins=same)
        self._layers: dict[int, tuple[Any, ...]] = {
            id(layer): (layer, *copier.copy((self._own(layer), _buffers(layer, saved=False))))
            for layer in module.modules()
            # A quantized layer's attributes hold the scales of its weight.
            if not any(nn.parameter.is_lazy(x) or weight_count(x) for x in layer.parameters(recurse=False))
        }

    def attributes(self, layer: nn.Module) -> Mapping[str, Any]:
        """Return the attributes of a layer, with those that no checkpoint holds as they were at first."""
        if id(layer) not in self._layers:
            return vars(layer)
        _, attributes, buffers = self._layers[id(layer)]
        changing = self._own(layer)
        now = {name: value for name, value in vars(layer).items() if name not in changing}
        now |= {name: value for name, value in attributes.items() if name not in (*layer._parameters, *layer._modules)}
        saved = _buffers(layer, saved=True)
        return {name: x for name, x in now.items() if name not in saved} | {"_buffers": buffers | saved}

    def _own(self, layer: nn.Module) -> dict[str, Any]:
        """Leave out what Lightning, torch and a strategy keep on a layer, its methods, and its data."""
        is_torchs = type(layer).__module__.startswith("torch.")
        return {
            name: value
            for name, value in vars(layer).items()
            if name not in self._of_lightning
            and not (is_torchs and (name.startswith("_") or name == "weight"))
            and not (callable(value) or isinstance(value, Dataset | DataLoader))
            and (id(layer), name) not in self._divided
        }


def _buffers(layer: nn.Module, *, saved: bool) -> dict[str, Any]:
    unsaved = layer._non_persistent_buffers_set
    return {name: buffer for name, buffer in layer._buffers.items() if (name not in unsaved) == saved}
