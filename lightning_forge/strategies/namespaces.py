"""Living with both `lightning.pytorch` and `pytorch_lightning`, whose Trainers refuse each other's strategies."""

from lightning_forge.strategies.mixin import ForgeStrategyMixin


class ForEitherNamespace(ForgeStrategyMixin):
    """A strategy of ours, built once on each namespace's parent class and registered there by name."""

    strategy_name: str

    def __repr__(self) -> str:
        # A Trainer of the other namespace shows nothing but this when it refuses the strategy.
        return (
            f"<{type(self).__name__}: an instance works with one of `lightning.pytorch` and `pytorch_lightning`, "
            f"and strategy={self.strategy_name!r} with both>"
        )
