"""The root FSDP2 unit of a LightningModule, which holds every parameter that is in no block.

FSDP2 gathers a unit's parameters when its `forward` is called, but a step may call a child, another method, or use a
weight directly. So the root is a module around the LightningModule, and its `forward` is whatever runs inside it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

_ATTRIBUTE = "_forge_fsdp_root"


class RootUnit(nn.Module):
    """Runs functions of `module` with its parameters gathered, once `fully_shard` has been applied to it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._depth = 0
        self.is_held = False
        vars(module)[_ATTRIBUTE] = self  # not as a submodule; a later Trainer finds it here
        for entry in (module, *module.children()):
            if not isinstance(entry, FSDPModule):
                entry.register_forward_pre_hook(self._enter)
                entry.register_forward_hook(self._leave, always_call=True)

    def forward(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` as the root's forward pass. Collective."""
        self._depth += 1
        try:
            return self(function, *args, **kwargs)
        finally:
            self._depth -= 1

    def gather(self) -> None:
        """Put the full parameters in place until `release`, a backward pass or a `state_dict` call. Collective."""
        with torch.no_grad():
            self.run(lambda: None)

    def release(self) -> None:
        """Put the shards back."""
        assert isinstance(self, FSDPModule)
        self.reshard()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the parameters gathered for a step that runs backward passes itself, and so cannot be a forward pass."""
        self._enter()
        self.is_held = True
        try:
            yield
        finally:
            self.is_held = False
            self._depth -= 1
            self.release()

    # Callbacks and epoch hooks call the model outside any step.

    def _enter(self, *_: object) -> None:
        if self._depth == 0:
            self.gather()
        self._depth += 1

    def _leave(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0 and not torch.is_grad_enabled():
            self.release()


def root_of(module: nn.Module | None) -> RootUnit | None:
    """Return the root unit that was built around `module`, if one was."""
    return None if module is None else vars(module).get(_ATTRIBUTE)
