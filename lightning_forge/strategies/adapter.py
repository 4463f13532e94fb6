"""What the callbacks need from a strategy, and the order in which a model is built under it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lightning_forge.common.console import print_line
from lightning_forge.compiler import CompileSettings
from lightning_forge.errors import ForgeWarning, StrategyError
from lightning_forge.meta import InitSettings, Materialization, deferring, prepare
from lightning_forge.strategies import compatibility, head_counts
from lightning_forge.strategies.mixin import ForgeStrategyMixin
from lightning_forge.strategies.ranks import replication, signals, store

T = TypeVar("T")

_MANY_PARAMETERS = 1_000_000_000


class _StockStrategy(ForgeStrategyMixin):
    """Gives the mixin's default hooks to a strategy that lacks the mixin."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def _forge_abilities(self) -> compatibility.Abilities:
        return compatibility.stock_abilities(self._strategy)


class StrategyAdapter:
    """One interface to any strategy. Methods marked collective must be called on every rank."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._hooks = strategy if isinstance(strategy, ForgeStrategyMixin) else _StockStrategy(strategy)
        self._abilities = self._hooks._forge_abilities()

    @property
    def is_sharded(self) -> bool:
        """Whether a rank holds only a part of the weights."""
        return self._hooks.forge_is_sharded()

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return torch.device(self._strategy.root_device)

    def prepare_meta_init(self) -> None:
        """Tell the strategy that the model will be deferred, or raise `StrategyError` if it cannot build one."""
        if not self._abilities.meta_init:
            raise self._unsupported("MetaInit")
        self._hooks._forge_expect_deferred()

    def build(self, module: nn.Module, configure: Callable[[], None], settings: InitSettings) -> Materialization:
        """Record `configure`, then shard and materialize the model. Collective.

        The returned `Materialization` is finished at the latest when the strategy's `setup` returns.
        """
        # DDP copies rank zero's model to the others. Anywhere else, all ranks have to sample the same weights.
        same_weights = self._has_peers and not self._is_replicated
        with replication.random_state_of_rank_zero(self.device) if same_weights else contextlib.nullcontext():
            with self.sync_errors(), deferring():
                configure()
            self._hooks._forge_before_sharding(module)
            with self.sync_errors():
                with deferring():
                    self._hooks.forge_shard(module)
                materialization = prepare(module, settings)
            if same_weights:  # a model that was recorded before the run remembers each rank's own seed
                materialization.random_start = self.on_rank_zero(lambda: materialization.random_start)
                self._advise_fast(materialization)
            with self.sync_errors():
                self._hooks._forge_materialize(module, materialization.fill, materialization.finish)
        return materialization

    def _advise_fast(self, plan: Materialization) -> None:
        is_slow = self.is_sharded and plan.init == "exact" and plan.draws and plan.parameters > _MANY_PARAMETERS
        if is_slow and self._strategy.is_global_zero:
            warnings.warn(
                f'`init="exact"` is slow for {plan.parameters / 1e9:.1f}B parameters: a rank samples on one thread, '
                "and samples whole tensors for any initializer but `normal_` and `uniform_`. "
                '`MetaInit(init="fast")` samples only its shard, from the same distributions.',
                ForgeWarning,
                stacklevel=1,
            )

    def compile_settings(self, settings: CompileSettings) -> CompileSettings:
        """Return the settings to use under this strategy, or raise `StrategyError`."""
        compatibility.check_arguments_for_compile(self._strategy)
        settings = self._hooks._forge_compile_settings(settings)
        regions = self._hooks.forge_regions()
        if not regions:
            raise self._unsupported("Compile")
        if settings.regions == "auto" and regions != compatibility.REPLICATED.regions:
            settings = dataclasses.replace(settings, regions=regions[0])
        kind = settings.regions if isinstance(settings.regions, str) else "blocks"
        if kind not in ("auto", *regions):
            raise self._unsupported(f"Compile(regions={settings.regions!r})", f'Use `regions="{regions[0]}"`.')
        if not self._is_replicated and settings.fullgraph and kind == "steps":
            advice = 'Its hooks break the graph of a whole step. Use `regions="blocks"`.'
            raise self._unsupported('Compile(regions="steps", fullgraph=True)', advice)
        return settings

    def prepare_export(self) -> None:
        """Prepare to gather the full weights, or raise `StrategyError`. Call it before `configure_model`."""
        if not self._abilities.export:
            raise self._unsupported("Export")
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
                with self.sync_errors():
                    module = stack.enter_context(self._hooks.forge_gather(module, weights=weights))
            yield module if self._strategy.is_global_zero else None

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank zero, and return its result or raise its error on every rank. Collective."""
        work = signals.interruptible()(work)
        return store.on_rank_zero(work) if self._has_peers else work()

    def sync_errors(self) -> contextlib.AbstractContextManager[None]:
        """If the block raises on any rank, raise on all of them. Collective."""
        return store.sync_errors() if self._has_peers else contextlib.nullcontext()

    def keep_signal_handlers_untraced(self) -> None:
        """Let a job that is preempted while it compiles end or requeue as usual. Call inside the stage's loop."""
        signals.keep_handlers_untraced()

    @contextlib.contextmanager
    def preemptible(self) -> Iterator[None]:
        """Run work that can be left out or repeated, for which rank zero changes the module. Collective.

        On SIGTERM or SLURM's requeue signal, `on_rank_zero` ends early and the rest of the block is skipped on every
        rank. Lightning's handler runs once the module is restored, so that a checkpoint that it saves is whole.
        """
        is_rank_zero = self._strategy.is_global_zero
        with contextlib.nullcontext() if is_rank_zero else signals.one_sigterm():
            with signals.postponed() if is_rank_zero else contextlib.nullcontext():
                try:
                    yield
                except signals.Preempted:
                    if is_rank_zero:
                        print_line(
                            "The job is being preempted, so the export or check that was under way was cut short."
                        )
            with self.sync_errors():
                pass  # no rank starts another collective until all have run their handlers

    @property
    def _is_replicated(self) -> bool:
        return self._abilities.plain_backward and not self.is_sharded

    @property
    def _has_peers(self) -> bool:
        return getattr(self._strategy, "world_size", 1) > 1 and dist.is_available() and dist.is_initialized()

    def _unsupported(self, feature: str, advice: str = "") -> StrategyError:
        advice = advice or self._abilities.instead or "Its `forge_regions` names nothing that can be compiled."
        return StrategyError(f"`{feature}` does not work with `{type(self._strategy).__name__}`. {advice}")
