"""The questions that callbacks ask of a strategy, and the order in which a model is built under it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lightning_forge.compiler import CompileSettings
from lightning_forge.errors import ForgeWarning, StrategyError
from lightning_forge.meta import Materialization, meta_init
from lightning_forge.strategies import compatibility, head_counts, ranks
from lightning_forge.strategies.mixin import ForgeStrategyMixin

T = TypeVar("T")

_MANY_PARAMETERS = 1_000_000_000


class _Stock(ForgeStrategyMixin):
    """The mixin's answers on behalf of a strategy that lacks it."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def _forge_abilities(self) -> compatibility.Abilities:
        return compatibility.stock_abilities(self._strategy)


class StrategySupport:
    """Answers for one strategy. Methods marked collective must be called on every rank."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._answers = strategy if isinstance(strategy, ForgeStrategyMixin) else _Stock(strategy)
        self._abilities = self._answers._forge_abilities()

    @property
    def is_sharded(self) -> bool:
        """Whether a rank holds only a part of the weights."""
        return self._answers.forge_is_sharded()

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return torch.device(self._strategy.root_device)

    def check_meta_init(self) -> None:
        """Raise `StrategyError` if a deferred model cannot be built under this strategy."""
        if not self._abilities.meta_init:
            raise self._refusal("MetaInit")
        self._answers._forge_expect_deferred()

    def build(self, module: nn.Module, configure: Callable[[], None], plan: Callable[[], Materialization]) -> None:
        """Record `configure`, shard, and fill the model. Collective.

        `plan` returns the `Materialization` of `module` as it is at that moment. It is finished at the latest when
        the strategy's `setup` returns.
        """
        # DDP copies rank zero's model to the others. Anywhere else, all ranks have to draw the same one.
        as_one = self._has_peers and not self._is_replicated
        with ranks.one_random_state(self.device) if as_one else contextlib.nullcontext():
            with self.together(), meta_init():
                configure()
            self._answers._forge_before_sharding(module)
            with self.together():
                with meta_init():
                    self._answers.forge_shard(module)
                materialization = plan()
            if as_one:  # a model that was recorded before the run remembers each rank's own seed
                materialization.random_start = self.on_rank_zero(lambda: materialization.random_start)
                self._advise_fast(materialization)
            with self.together():
                self._answers._forge_materialize(module, materialization.fill, materialization.finish)

    def _advise_fast(self, plan: Materialization) -> None:
        is_slow = self.is_sharded and plan.init == "exact" and plan.draws and plan.parameters > _MANY_PARAMETERS
        if is_slow and self._strategy.is_global_zero:
            warnings.warn(
                f'`init="exact"` is slow for {plan.parameters / 1e9:.1f}B parameters: a rank draws on one thread, and '
                "draws whole tensors for any initializer but `normal_` and `uniform_`. "
                '`MetaInit(init="fast")` draws its share on all threads, from the same distributions.',
                ForgeWarning,
                stacklevel=1,
            )

    def compile_settings(self, settings: CompileSettings) -> CompileSettings:
        """Return the settings to use under this strategy, or raise `StrategyError`."""
        compatibility.check_arguments_for_compile(self._strategy)
        settings = self._answers._forge_compile_settings(settings)
        regions = self._answers.forge_regions()
        if not regions:
            raise self._refusal("Compile")
        if settings.regions == "auto" and regions != compatibility.REPLICATED.regions:
            settings = dataclasses.replace(settings, regions=regions[0])
        kind = settings.regions if isinstance(settings.regions, str) else "blocks"
        if kind not in ("auto", *regions):
            raise self._refusal(f"Compile(regions={settings.regions!r})", f'Use `regions="{regions[0]}"`.')
        if not self._is_replicated and settings.check:
            advice = 'Its gradients cannot be computed on one rank alone. Run the check once on one device or on "ddp".'
            raise self._refusal("Compile(check=True)", advice)
        if not self._is_replicated and settings.fullgraph and kind == "steps":
            advice = 'Its hooks break the graph of a whole step. Use `regions="blocks"`.'
            raise self._refusal('Compile(regions="steps", fullgraph=True)', advice)
        return settings

    def check_export(self) -> None:
        """Raise `StrategyError` if the full weights cannot be gathered. Call it before `configure_model`."""
        if not self._abilities.export:
            raise self._refusal("Export")
        if self.is_sharded:
            head_counts.note_next_build(self._strategy)

    @contextlib.contextmanager
    def unsharded(self, module: nn.Module, *, weights: bool = True) -> Iterator[nn.Module | None]:
        """Give rank zero the model as plain PyTorch, and the other ranks None. Collective.

        Where nothing is sharded this is the live module. Otherwise its parameters are full tensors on the CPU, or
        with `weights=False` meta tensors of the full shapes, for which nothing is gathered.
        """
        with contextlib.ExitStack() as stack:
            if self.is_sharded:
                with self.together():
                    module = stack.enter_context(self._answers.forge_gather(module, weights=weights))
            yield module if self._strategy.is_global_zero else None

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank zero, and return its result or raise its error on every rank. Collective."""
        return ranks.on_rank_zero(work) if self._has_peers else work()

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If the block raises on any rank, raise on all of them. Collective."""
        return ranks.together() if self._has_peers else contextlib.nullcontext()

    @property
    def _is_replicated(self) -> bool:
        return self._abilities.plain_backward and not self.is_sharded

    @property
    def _has_peers(self) -> bool:
        return getattr(self._strategy, "world_size", 1) > 1 and dist.is_available() and dist.is_initialized()

    def _refusal(self, feature: str, advice: str = "") -> StrategyError:
        advice = advice or self._abilities.instead or "Its `forge_regions` names nothing that can be compiled."
        return StrategyError(f"`{feature}` does not work with `{type(self._strategy).__name__}`. {advice}")


def support_for(strategy: Any) -> StrategySupport:
    """Return the answers for a Trainer's strategy."""
    return StrategySupport(strategy)
