"""Running one of Dynamo's graphs with plain PyTorch."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from lightning_forge.common.randomness import accelerators, rewound, set_torch_states, torch_states


class EagerGraph:
    """A copy of a graph that the backend cannot edit. Make it under the gradient and autocast modes of its calls.

    Attributes:
        devices: The accelerators whose generators the graph may draw from.
        may_draw: False once a run has shown that it draws no random numbers.
    """

    def __init__(self, graph: fx.GraphModule, inputs: list[Any]) -> None:
        self._graph = _plain_copy(graph)
        self.devices = accelerators({value.device for value in inputs if isinstance(value, Tensor)})
        self.may_draw = True
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in self.devices)})
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._grad_mode, self._autocast_depth = torch.is_grad_enabled(), _autocast_depth()

    def __call__(self, *args: Any) -> Any:
        before = torch_states(self.devices)
        outputs = self._graph.forward(*args)
        self.may_draw = not all(map(torch.equal, before, torch_states(self.devices)))
        return outputs

    def random_states(self) -> list[Tensor]:
        """Before a call: return what `repeat` and `restore` need."""
        return torch_states(self.devices) if self.may_draw else []

    def repeat(self, args: Sequence[Any], random_states: list[Tensor]) -> Any:
        """Make an earlier call again, with its modes and its random numbers."""
        with rewound(self.devices), torch.set_grad_enabled(self._grad_mode), contextlib.ExitStack() as stack:
            set_torch_states(self.devices, random_states or torch_states(self.devices))
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            return self(*args)

    def restore(self, random_states: list[Tensor] | None = None) -> None:
        """After a call has raised: undo its draws, and leave its `with` blocks, which are pairs of operations."""
        if random_states:
            set_torch_states(self.devices, random_states)
        torch.set_grad_enabled(self._grad_mode)
        for kind, dtype, enabled in self._autocast:
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_enabled(kind, enabled)
        while _autocast_depth() > self._autocast_depth:
            torch.autocast_decrement_nesting()


def _plain_copy(graph: fx.GraphModule) -> fx.GraphModule:
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        node.meta.clear()  # the fake tensors
        if str(node.target) == "tag_activation_checkpoint":  # run eagerly, it draws other numbers when it recomputes
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
    plain = fx.GraphModule(graph, nodes)
    for name, part in plain.named_children():
        setattr(plain, name, _plain_copy(part) if isinstance(part, fx.GraphModule) else part)
    return plain


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
