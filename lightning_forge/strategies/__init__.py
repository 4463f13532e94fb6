"""What each Trainer strategy can defer, compile and gather."""

from lightning_forge.strategies.adapter import StrategyAdapter
from lightning_forge.strategies.deepspeed import ForgeDeepSpeedStrategy
from lightning_forge.strategies.fsdp import ForgeFSDPStrategy
from lightning_forge.strategies.fsdp2.strategy import ForgeModelParallelStrategy
from lightning_forge.strategies.mixin import ForgeStrategyMixin
from lightning_forge.strategies.registry import check_strategy, register_strategies

register_strategies()

__all__ = [
    "ForgeDeepSpeedStrategy",
    "ForgeFSDPStrategy",
    "ForgeModelParallelStrategy",
    "ForgeStrategyMixin",
    "StrategyAdapter",
    "check_strategy",
]
