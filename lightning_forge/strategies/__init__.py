"""What each Trainer strategy can defer, compile and gather."""

from lightning_forge.strategies.support import StrategySupport, support_for

__all__ = ["StrategySupport", "support_for"]
