"""Strategies by name: registering ours in both Lightning namespaces, and checking any without a Trainer."""

from typing import Any

import pytorch_lightning.strategies as standalone
from lightning.pytorch.strategies import StrategyRegistry

from lightning_forge.common.names import suggest
from lightning_forge.compiler import CompileSettings
from lightning_forge.errors import StrategyError
from lightning_forge.strategies import deepspeed, fsdp
from lightning_forge.strategies.adapter import StrategyAdapter
from lightning_forge.strategies.fsdp2.strategy import ForgeModelParallelStrategy, FSDP2Mixin


class _StandaloneModelParallel(FSDP2Mixin, standalone.ModelParallelStrategy):  # type: ignore[misc]
    pass


class _StandaloneFSDP(fsdp.FSDPMixin, standalone.FSDPStrategy):  # type: ignore[misc]
    pass


class _StandaloneDeepSpeed(deepspeed.DeepSpeedMixin, standalone.DeepSpeedStrategy):  # type: ignore[misc]
    pass


def register_strategies() -> None:
    """Make "forge_fsdp2", "forge_fsdp" and "forge_deepspeed" valid values of `Trainer(strategy=...)`."""
    for unified, other in (
        (ForgeModelParallelStrategy, _StandaloneModelParallel),
        (fsdp.ForgeFSDPStrategy, _StandaloneFSDP),
        (deepspeed.ForgeDeepSpeedStrategy, _StandaloneDeepSpeed),
    ):
        description = str(unified.__doc__).partition(".")[0]
        StrategyRegistry.register(unified.strategy_name, unified, description=description, override=True)
        standalone.StrategyRegistry.register(unified.strategy_name, other, description=description, override=True)


def check_strategy(strategy: Any, **settings: Any) -> None:
    """Raise `StrategyError` if compiling with these settings cannot work under a strategy.

    Args:
        strategy: A strategy, its class, or its name as `Trainer(strategy=...)` takes it.
        **settings: The arguments of `Compile`.
    """
    wanted = CompileSettings.from_arguments(settings)
    if isinstance(strategy, str):
        strategy = _by_name(strategy.strip().lower())
    elif isinstance(strategy, type):
        strategy = strategy()
    if not hasattr(type(strategy), "root_device"):
        raise TypeError(f"`strategy` must be a Lightning strategy or the name of one, not {strategy!r}.")
    if wanted.enabled:
        StrategyAdapter(strategy).compile_settings(wanted)


def _by_name(name: str) -> Any:
    if name != "auto" and name not in StrategyRegistry:
        names = sorted(StrategyRegistry)
        raise ValueError(f"{name!r} is not a strategy.{suggest(name, names)} Choose from {', '.join(names)}.")
    try:
        return StrategyRegistry.get("ddp" if name == "auto" else name)
    except Exception as error:  # its library is missing; Lightning raises several classes for that
        raise StrategyError(f"The strategy {name!r} cannot be used here: {error}") from error
