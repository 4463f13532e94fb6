"""What each Trainer strategy can defer, compile and gather."""

from lightning_forge.strategies.deepspeed import ForgeDeepSpeedStrategy
from lightning_forge.strategies.fsdp import ForgeFSDPStrategy
from lightning_forge.strategies.mixin import ForgeStrategyMixin
from lightning_forge.strategies.model_parallel import ForgeModelParallelStrategy
from lightning_forge.strategies.registry import check_strategy, register_strategies
from lightning_forge.strategies.support import StrategySupport, support_for

register_strategies()

__all__ = [
    "ForgeDeepSpeedStrategy",
    "ForgeFSDPStrategy",
    "ForgeModelParallelStrategy",
    "ForgeStrategyMixin",
    "StrategySupport",
    "check_strategy",
    "support_for",
]
