"""FSDP1, materialized one unit at a time."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, OptimStateKeyType, StateDictType
from torch.distributed.fsdp.wrap import CustomPolicy, enable_wrap
from torch.optim import Optimizer

from lightning_forge.common._torch import FSDP_CHILD
from lightning_forge.errors import StrategyError
from lightning_forge.strategies import _lightning, _torch, compatibility
from lightning_forge.strategies.adapter import StrategyAdapter
from lightning_forge.strategies.flat.fsdp_units import UnitWatch
from lightning_forge.strategies.flat.strategy import FlatMixin
from lightning_forge.strategies.mixin import Fill, NamedStrategyMixin
from lightning_forge.strategies.ranks import replication
from lightning_forge.strategies.ranks.lockstep import Event, Kind
from lightning_forge.strategies.units import choose_units

_WRAPPER = "_forge_fsdp_wrapper"


class FSDPMixin(NamedStrategyMixin, FlatMixin, _lightning.FSDPInternals):
    """The behaviour of `ForgeFSDPStrategy`, for the parent class of either Lightning namespace."""

    strategy_name = "forge_fsdp"

    _engine = "FSDP1"
    _deferred: tuple[Fill, Callable[[], object]] | None = None

    def _forge_abilities(self) -> compatibility.Abilities:
        return compatibility.FORGE_FSDP

    def _forge_materialize(self, module: nn.Module, fill: Fill, finish: Callable[[], object]) -> None:
        self._deferred = (fill, finish)

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with enable_wrap(wrapper_cls=FullyShardedDataParallel, **self._wrapping_arguments()):
            yield

    def _wrapping_arguments(self) -> dict[str, Any]:
        return {
            "cpu_offload": self.cpu_offload,
            "mixed_precision": self.mixed_precision_config,
            "sharding_strategy": self.sharding_strategy,
            "device_id": self.root_device,  # the parent passes its index, which a CPU does not have
            **self.kwargs,
        }

    def _forge_wrap(self, model: nn.Module) -> nn.Module:
        deferred, self._deferred = self._deferred, None
        # A module stays sharded when a stage ends, also for the next Trainer.
        wrapped = model if isinstance(model, FullyShardedDataParallel) else vars(model).get(_WRAPPER)
        with StrategyAdapter(self).sync_errors():
            if wrapped is None:
                wrapped = vars(model)[_WRAPPER] = self._wrap(model, deferred[0] if deferred else None)
            if deferred:
                fill, finish = deferred
                fill(device=self.root_device)
                finish()
        _lightning.clip_by_norm_with(self, self._clip_by_norm)
        assert isinstance(wrapped, FullyShardedDataParallel)
        _torch.start(wrapped)
        self._watch = UnitWatch(wrapped, self._until_teardown)
        return wrapped

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        units = {name.replace(f"{FSDP_CHILD}.", ""): unit for name, unit in self._watch.units.items()}
        self._start_checking(trainer, dict(units), map(_torch.flat_parameter, units.values()))
        self._check_optimizers(self.optimizers)
        saving = Event(Kind.JOINT, -1, "gathering a state dict")
        hook = trainer.lightning_module.register_state_dict_pre_hook(partial(self._before_call, saving))
        self._until_teardown.enter_context(hook)
        if trainer.state.fn == "fit" and not trainer.lightning_module.automatic_optimization and "" in units:
            raise self._refuse("manual optimization fails, since the whole step is one forward pass")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().training_step(*args, **kwargs)
        except RuntimeError as error:
            if "Such functions do not allow the output views to be modified" not in str(error):
                raise
            raise self._refuse("a step or a layer cannot write to its weights") from error

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        self._watch.check_writes()
        self._watch.forget_cleared_gradients()
        self._check_graph(closure_loss)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        assert self._lockstep is not None
        if not self._is_accumulating:
            self._watch.drop_unused_gradients(self._lockstep)

    def on_validation_end(self) -> None:
        self._watch.check_writes()
        super().on_validation_end()

    def _wrap(self, model: nn.Module, fill: Fill | None) -> nn.Module:
        arguments = self._wrapping_arguments()
        if "ignored_states" not in arguments and (names := [n for n, p in model.named_parameters() if not p.ndim]):
            raise StrategyError(
                f"FSDP1 cannot shard a parameter with no axes: {', '.join(names)}. "
                'Give it the shape (1,), or use `strategy="forge_fsdp2"`.'
            )
        policy = arguments.pop("auto_wrap_policy", None)
        if not FullyShardedDataParallel.fsdp_modules(model):  # else `configure_model` has chosen the units
            if self.world_size > 1:
                replication.copy_from_rank_zero(model, self.root_device)
            units = {id(unit) for unit in choose_units(model)}
            arguments["auto_wrap_policy"] = policy or CustomPolicy(lambda part: id(part) in units)
        if fill is not None:
            arguments["param_init_fn"] = lambda part: fill(
                [*part.parameters(recurse=False), *part.buffers(recurse=False)], device=self.root_device
            )
        return self._forge_add_activation_checkpointing(FullyShardedDataParallel(model, **arguments))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self.root_device.type != "cpu" or not self._forge_saves_one_file():
            return super().lightning_module_state_dict()
        # The parent has FSDP move the full weights to the CPU and free the originals, which here are the same memory.
        assert self.model is not None
        with FullyShardedDataParallel.state_dict_type(self.model, StateDictType.FULL_STATE_DICT):
            return self.model.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self.model is not None
        assert self._lockstep is not None
        self._meet()
        trained = [each for each in self.model.parameters() if each.requires_grad]
        has_state = self._lockstep.highest([0, *(int(bool(optimizer.state.get(each))) for each in trained)])[1:]
        if not any(has_state):  # the parent cannot resume from a state without entries
            optimizer.state.setdefault(optimizer.param_groups[0]["params"][0], {})
        with contextlib.ExitStack() as stack:
            for parameter, flag in zip(trained, has_state, strict=True):
                if not flag:  # FSDP1 allows only a frozen parameter to have none
                    stack.callback(parameter.requires_grad_(False).requires_grad_)
            if self.root_device.type != "cpu" or not self._forge_saves_one_file():
                return super().optimizer_state(optimizer)
            # FSDP1 gathers each kind of state into one buffer, and counts on the move to the CPU to copy it.
            with FullyShardedDataParallel.state_dict_type(
                self.model, StateDictType.FULL_STATE_DICT, None, FullOptimStateDictConfig(offload_to_cpu=False)
            ):
                state = FullyShardedDataParallel.optim_state_dict(self.model, optimizer)
            return FullyShardedDataParallel.rekey_optim_state_dict(state, OptimStateKeyType.PARAM_ID, self.model)

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if len(self.optimizers) > 1:
            raise StrategyError('FSDP1 clips the whole model at once. With several optimizers use "forge_fsdp2".')
        assert isinstance(self.model, FullyShardedDataParallel)
        self.model.clip_grad_norm_(clip_val)


class ForgeFSDPStrategy(FSDPMixin, FSDPStrategy):
    """FSDP1 whose units are materialized one at a time and compiled one by one. Registered as "forge_fsdp".

    Takes `FSDPStrategy`'s arguments. Without an `auto_wrap_policy`, the units are the model's repeated blocks.
    """
