"""The module that strict `torch.export` traces. Dynamo reads its bytecode too, so it does nothing but index leaves."""

import contextlib
import inspect
from typing import Any

from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.common._torch import tree_flatten, tree_leaves, tree_unflatten
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.model.interface import copy_to
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.tracing.base import TraceRequest


def wrap(request: TraceRequest, module: nn.Module) -> tuple[nn.Module, list[str]]:
    """Return a module with the arguments and result of `Interface.wrap`'s, and the names of its outputs."""
    interface, target = request.interface, request.interface.target
    plain = interface.wrap(module, lambda inputs: contextlib.nullcontext(), trees.plain)
    inputs = copy_to(request.tensors, devices.CPU, request.settings.file_dtype)
    call = interface.bind(inputs)
    arguments, argument_spec = tree_flatten((call.args, call.kwargs))
    input_places = _places(inputs, arguments)
    constants = [None if isinstance(leaf, Tensor) else leaf for leaf in arguments]
    names, output_places, output_spec = list[str](), list[int](), None
    if not request.fake:  # a plain call shows which leaves of the result go into the file
        with (replica := Replica(module)).guard:
            result = target.invoke(replica.module.get_submodule(target.owner_name), call)
        selected = interface.select(result)
        outputs, output_spec = tree_flatten(trees.plain(selected))
        names, output_places = list(interface.outputs(selected)), _places(outputs, tree_leaves(result))

    def forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        leaves = list(constants)
        for place, tensor in zip(input_places, tree_leaves((args, kwargs)), strict=True):
            leaves[place] = tensor
        results = tree_leaves(target.invoke(wrapper.model, Call(*tree_unflatten(leaves, argument_spec))))
        if output_spec is None:
            return [leaf for leaf in results if isinstance(leaf, Tensor)]
        return tree_unflatten([results[place] for place in output_places], output_spec)

    forward.__signature__ = inspect.signature(type(plain).forward)  # type: ignore[attr-defined]
    wrapper: nn.Module = type("Exported", (nn.Module,), {"forward": forward})()
    wrapper.training = False
    wrapper.add_module("model", plain.get_submodule("model"))
    return wrapper, names


def _places(tensors: list[Tensor], leaves: list[Any]) -> list[int]:
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    if not all(id(tensor) in places for tensor in tensors):
        raise ExportError("Strict `torch.export` takes and returns tensors only in containers that pytree knows.")
    return [places[id(tensor)] for tensor in tensors]
