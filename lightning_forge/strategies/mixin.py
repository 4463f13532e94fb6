"""The mixin through which a strategy says how its model is materialized, compiled and gathered."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn

from lightning_forge.compiler import CompileSettings
from lightning_forge.strategies import compatibility, gathering


class Fill(Protocol):
    """Materializes deferred tensors in place: the given ones, or all that are left."""

    def __call__(self, tensors: Iterable[torch.Tensor] | None = None, *, device: torch.device) -> object: ...


class ForgeStrategyMixin:
    """Lets a strategy tell `MetaInit`, `Compile` and `Export` how to work with it.

    Put it first among the bases, and override what differs. The defaults are those of the Lightning strategy that
    the class inherits from, and otherwise describe a whole copy of the model on each rank.

    A run goes: record `configure_model`, `forge_shard`, `forge_fill`, the strategy's own `setup` wraps the model,
    compile the `forge_regions`, train, `forge_gather`, export.

    Example:
        ```python
        class MyStrategy(ForgeStrategyMixin, ThirdPartyStrategy):
            def forge_regions(self):
                return ("blocks",)
        ```
    """

    def forge_regions(self) -> tuple[str, ...]:
        """Return which of "steps" and "blocks" can be compiled, best first. With neither, `Compile` is refused."""
        return self._forge_abilities().regions

    def forge_is_sharded(self) -> bool:
        """Return whether a rank holds only a part of the weights."""
        return self._forge_abilities().sharded

    def forge_shard(self, module: nn.Module) -> None:
        """Shard the model while its tensors have no data. `MetaInit` calls this inside `meta_init()`, on every rank."""

    def forge_fill(self, module: nn.Module, fill: Fill) -> None:
        """Give the deferred tensors their values, by calling `fill(tensors, device=...)` once or several times.

        Whatever is left afterwards is materialized on the device last named.
        """
        strategy: Any = self
        fill(device=strategy.root_device)

    def forge_gather(self, module: nn.Module, *, weights: bool) -> contextlib.AbstractContextManager[nn.Module]:
        """Return a context in which, on rank zero, the module is plain PyTorch with its full weights on the CPU.

        It is entered on every rank, and only if `forge_is_sharded()`. With `weights=False`, meta tensors of the full
        shapes will do. The default knows DTensors, FSDP and ZeRO-3.
        """
        strategy: Any = self
        return gathering.gathered(module, wrapper=strategy.model, keep=strategy.is_global_zero, weights=weights)

    def _forge_abilities(self) -> compatibility.Abilities:
        abilities = compatibility.stock_abilities(self)
        return compatibility.REPLICATED if abilities is compatibility.UNKNOWN else abilities

    def _forge_expect_deferred(self) -> None:
        """Learn, before `configure_model`, that `MetaInit` will build the model in this stage."""

    def _forge_before_sharding(self, module: nn.Module) -> None:
        """Act on the recorded model outside `meta_init()`, where deferred tensors can be told from real ones."""

    def _forge_materialize(self, module: nn.Module, fill: Fill, finish: Callable[[], object]) -> None:
        """Materialize the model and call `finish`, now or at the latest in `setup`."""
        self.forge_fill(module, fill)
        finish()

    def _forge_compile_settings(self, settings: CompileSettings) -> CompileSettings:
        """Add the strategy's own settings to the user's."""
        return settings


class NamedStrategyMixin(ForgeStrategyMixin):
    """A strategy of ours, which is built on the parent class of each Lightning namespace and registered in both."""

    strategy_name: str

    def __repr__(self) -> str:
        # A Trainer of the other namespace shows nothing but this when it refuses the strategy.
        return (
            f"<{type(self).__name__}: an instance works with one of `lightning.pytorch` and `pytorch_lightning`, "
            f"and strategy={self.strategy_name!r} with both>"
        )
