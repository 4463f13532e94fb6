"""The questions that callbacks ask of a strategy."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")


class StrategySupport:
    """Answers for one strategy. Methods marked collective must be called on every rank."""

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy

    @property
    def is_sharded(self) -> bool:
        """Whether a rank holds only a part of the weights."""
        return False

    def check_meta_init(self) -> None:
        """Raise `StrategyError` if a deferred model cannot be built under this strategy."""

    def build(self, module: nn.Module, configure: Callable[[], None], plan: Callable[[], Any]) -> None:
        """Record `configure`, shard, and fill the model. Collective.

        `configure` runs the user's `configure_model`; the strategy calls it inside `meta_init()`. `plan` returns a
        `Materialization` of `module` as it is at that moment, with the user's settings. The strategy calls it once,
        then its `fill` once or several times, then its `finish`. That may happen after this method returns, but
        before the strategy's `setup` does.
        """
        from lightning_forge.meta import meta_init

        with meta_init():
            configure()
        materialization = plan()
        materialization.fill(device=self.strategy.root_device)
        materialization.finish()

    def compile_settings(self, settings: T) -> T:
        """Return the `CompileSettings` to use under this strategy, or raise `StrategyError`."""
        return settings

    def check_export(self) -> None:
        """Raise `StrategyError` if the full weights cannot be gathered under this strategy."""

    @contextlib.contextmanager
    def unsharded(self, module: nn.Module, *, weights: bool = True) -> Iterator[nn.Module | None]:
        """Give rank zero the model as plain PyTorch, and the other ranks None. Collective.

        Where nothing is sharded this is the live module. Otherwise its parameters are full tensors on the CPU, or
        with `weights=False` meta tensors of the full shapes, for which nothing is gathered.
        """
        yield module if self.strategy.is_global_zero else None

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank zero, and return its result or raise its error on every rank. Collective."""
        return work()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all of them. Collective; the block must not be."""
        yield

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return torch.device(self.strategy.root_device)


def support_for(strategy: Any) -> StrategySupport:
    """Return the answers for a Trainer's strategy."""
    return StrategySupport(strategy)
