"""Deciding which parameters are sharded together, and which stay whole on every rank."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_forge.strategies.fsdp2.unit import Place

LARGE = 1 << 18  # elements; sharding a parameter below this saves less than a megabyte


@dataclasses.dataclass
class UnitLayout:
    """The parameters of a unit, and the layers that it is gathered for. Any other use gathers one parameter."""

    name: str
    layers: list[nn.Module]
    parameters: list[Tensor]
    is_nested: bool = False


def places_of(module: nn.Module) -> dict[int, list[Place]]:
    """Return each layer and name under which a parameter is registered, by its id."""
    places = defaultdict(list)
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            places[id(parameter)].append((owner, name))
    return places


def lay_out(module: nn.Module, blocks: Sequence[nn.Module], taken: Collection[int], *, casts: bool) -> list[UnitLayout]:
    """Return the units in the model's order: `blocks`, which come inner ones first, and the large layers.

    Args:
        taken: The ids of the parameters that are sharded already.
        casts: Whether blocks compute in another dtype, so that they cannot use a whole parameter.
    """
    places, names = places_of(module), {id(part): name for name, part in module.named_modules()}
    free: dict[int, Tensor] = {id(p): p for p in module.parameters() if id(p) not in taken and _can_shard(p, places)}
    uses = Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))
    listed = Counter(id(part) for _, part in module.named_modules(remove_duplicate=False))
    inside = {id(part) for block in blocks for part in block.modules() if part is not block}
    units = []

    def add(name: str, layers: list[nn.Module], parameters: list[Tensor]) -> None:
        if parameters := [free.pop(id(each)) for each in _of_one_dtype(parameters)]:
            units.append(UnitLayout(name, layers, parameters, any(id(layer) in inside for layer in layers)))

    for block in blocks:
        own = Counter(id(each) for _, each in block.named_parameters(remove_duplicate=False))
        keys = [key for key, count in own.items() if key in free and uses[key] == count * listed[id(block)]]
        add(names[id(block)], [block], [free[key] for key in keys])
    for name, parameter in module.named_parameters():
        owners = list(dict.fromkeys(owner for owner, _ in places[id(parameter)]))
        is_needed = isinstance(parameter, DTensor) or (casts and any(id(owner) in inside for owner in owners))
        if id(parameter) in free and (parameter.numel() >= LARGE or is_needed):
            layers = [owner for owner in owners if owner is not module and (is_needed or _is_leaf(owner))]
            beside = {id(each): each for layer in layers for each in layer.parameters(recurse=False)}
            add(name, layers, [each for key, each in ({id(parameter): parameter} | beside).items() if key in free])
    order = {id(parameter): index for index, parameter in enumerate(module.parameters())}
    return sorted(units, key=lambda unit: order[id(unit.parameters[0])])


def _can_shard(parameter: Tensor, places: dict[int, list[Place]]) -> bool:
    """FSDP2 needs rows in contiguous memory, and dense, real gradients."""
    if nn.parameter.is_lazy(parameter) or any(
        getattr(owner, "sparse", 0) is True for owner, _ in places[id(parameter)]
    ):
        return False
    return bool(parameter.ndim and parameter.numel()) and parameter.is_contiguous() and not parameter.is_complex()


def _of_one_dtype(parameters: list[Tensor]) -> list[Tensor]:
    """FSDP2 averages a unit's gradients in one dtype."""
    sizes: Counter[object] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    return [each for each in parameters if not each.requires_grad or each.dtype == sizes.most_common(1)[0][0]]


def _is_leaf(layer: nn.Module) -> bool:
    return next(layer.children(), None) is None
