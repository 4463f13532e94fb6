"""Finding, from real activations, the layers whose own operations half precision cannot hold."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common import trees
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ReferenceModel

_PERIODIC = (torch.sin, torch.cos, torch.Tensor.sin, torch.Tensor.cos)
_LARGEST_ANGLE = 4  # beyond which a rounding error of the angle exceeds that of the result, and grows with the position
_PLACEHOLDER = 1e30  # as the largest float32 is, for which a narrower model takes its own


def layers_in_need(
    reference: ReferenceModel, interface: Interface, calls: Iterable[Tensors], dtype: torch.dtype
) -> frozenset[str]:
    """Return the paths of the modules that compute a large angle or a huge value, or whose epsilon would be zero."""
    watch = _Watch(torch.finfo(dtype), interface.target.owner_name)
    with reference.ready():
        for tensors in calls:
            replica = reference.replica()
            for path, layer in replica.module.named_modules():
                watch.follow(path, layer)
            with watch:
                reference.attempt(interface, tensors, replica)
    return frozenset(watch.found)


class _Watch(TorchFunctionMode):
    def __init__(self, dtype: torch.finfo, owner: str) -> None:
        super().__init__()
        self._limit, self._least = dtype.max / 2, dtype.tiny * dtype.eps
        self._running, self.found = [owner], set[str]()

    def follow(self, path: str, layer: nn.Module) -> None:
        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            self._running.append(path)
            self._look_at((args, kwargs))

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            self._running.pop()
            self._look_at(output)

        layer.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
        layer.register_forward_hook(leave, always_call=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _PERIODIC and args and args[0].numel() and args[0].abs().max() > _LARGEST_ANGLE:
            self.found.add(self._running[-1])
        numbers = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, float)]
        if any(0 < abs(x) < self._least for x in numbers) and not getattr(func, "__name__", "").endswith("_norm"):
            self.found.add(self._running[-1])
        self._look_at(result)
        return result

    def _look_at(self, value: Any) -> None:
        """Only at the positive side, since masks are filled with huge negative numbers."""
        for _, tensor in trees.tensors(value):
            with contextlib.suppress(RuntimeError):  # it is empty, or of a kind that has no maximum
                if tensor.is_floating_point() and self._limit < float(tensor.detach().max()) < _PLACEHOLDER:
                    self.found.add(self._running[-1])
