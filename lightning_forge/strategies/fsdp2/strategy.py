"""FSDP2 for an unchanged LightningModule."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.optim import Optimizer

from lightning_forge.common.arguments import flag, float_dtype
from lightning_forge.common.edits import applied
from lightning_forge.common.selection import as_patterns
from lightning_forge.errors import StrategyError
from lightning_forge.strategies import _lightning, gathering
from lightning_forge.strategies.fsdp2 import checkpoints
from lightning_forge.strategies.fsdp2.activation_checkpointing import apply_activation_checkpointing
from lightning_forge.strategies.fsdp2.model import ShardedModel
from lightning_forge.strategies.fsdp2.tensor import alone
from lightning_forge.strategies.mixin import Fill, NamedStrategyMixin
from lightning_forge.strategies.ranks import replication
from lightning_forge.strategies.ranks.lockstep import Event, Kind
from lightning_forge.strategies.ranks.meeting import MeetingMixin
from lightning_forge.strategies.units import choose_blocks


class FSDP2Mixin(NamedStrategyMixin, MeetingMixin, _lightning.ModelParallelInternals):
    """The behaviour of `ForgeModelParallelStrategy`, for the parent class of either Lightning namespace."""

    strategy_name = "forge_fsdp2"

    def __init__(
        self,
        *,
        units: list[type[nn.Module] | str] | type[nn.Module] | str | None = None,
        replicas: int = 1,
        activation_checkpointing: bool = False,
        reshard_after_forward: bool = True,
        param_dtype: str | torch.dtype | None = None,
        reduce_dtype: str | torch.dtype | None = None,
        data_parallel_size: Literal["auto"] | int = "auto",
        tensor_parallel_size: Literal["auto"] | int = "auto",
        **kwargs: Any,
    ) -> None:
        """Shard an unchanged module with FSDP2, by its repeated blocks.

        Args:
            units: The submodules whose weights are gathered together, as names, globs or classes. The default is the
                model's repeated blocks. A large layer outside them is a unit too, and a small one stays whole.
            replicas: Keep this many copies of the model, each sharded over its share of the ranks (HSDP).
            activation_checkpointing: Compute each unit's activations again in the backward pass, to save memory.
            reshard_after_forward: Free a unit's full weights between its forward and backward passes.
            param_dtype: The dtype that units are gathered and computed in, such as "bf16". The shards keep theirs.
            reduce_dtype: The dtype that gradients are averaged in. The default is `param_dtype`.
            data_parallel_size: The number of ranks to shard over. The default is all that tensor parallelism leaves.
            tensor_parallel_size: The number of ranks for a tensor-parallel plan that `configure_model` applies. The
                default is 1, or what `data_parallel_size` leaves.
        """
        sizes = {"data_parallel_size": data_parallel_size, "tensor_parallel_size": tensor_parallel_size}
        for name, size in {"replicas": replicas, **{k: v for k, v in sizes.items() if v != "auto"}}.items():
            if type(size) is not int or size < 1:
                raise ValueError(f"`{name}` must be a whole number of 1 or more, not {size!r}.")
        super().__init__(data_parallel_size=data_parallel_size, tensor_parallel_size=tensor_parallel_size, **kwargs)
        self._units = as_patterns("units", units)
        self._replicas = replicas
        self._checkpoint_activations = flag("activation_checkpointing", activation_checkpointing)
        self._reshard = flag("reshard_after_forward", reshard_after_forward)
        self._policy = MixedPrecisionPolicy(
            param_dtype=None if param_dtype is None else float_dtype("param_dtype", param_dtype),
            reduce_dtype=None if reduce_dtype is None else float_dtype("reduce_dtype", reduce_dtype),
        )

    def setup_environment(self) -> None:
        data, tensor = self._forge_mesh_sizes
        if tensor == "auto":
            tensor = 1 if data == "auto" else max(1, self.world_size // data)
        if data == "auto":
            data = max(1, self.world_size // tensor)
        if data * tensor != self.world_size or data % self._replicas:
            raise StrategyError(
                f"{self.world_size} ranks cannot be split into `data_parallel_size={data}` times "
                f"`tensor_parallel_size={tensor}` with `replicas={self._replicas}`. The first two must multiply to "
                "the number of ranks, and `replicas` must divide the first."
            )
        if self._replicas > 1 and tensor > 1:
            raise StrategyError("`replicas` cannot be combined with tensor parallelism. Set one of the two to 1.")
        self._forge_mesh_sizes = data, tensor
        super().setup_environment()

    def forge_shard(self, module: nn.Module) -> None:
        if ShardedModel.of(module) is not None:
            return
        inside_own = {id(part) for own in module.modules() if isinstance(own, FSDPModule) for part in own.modules()}
        blocks = [block for block in choose_blocks(module, self._units) if id(block) not in inside_own]
        for block in blocks if self._checkpoint_activations else ():
            apply_activation_checkpointing(block)
        ShardedModel(module, blocks, self._sharding_mesh(), self._policy)

    def _forge_before_sharding(self, module: nn.Module) -> None:
        if ShardedModel.of(module) is None and self.world_size > 1:
            replication.copy_from_rank_zero(module, self.root_device)

    def _forge_materialize(self, module: nn.Module, fill: Fill, finish: Callable[[], object]) -> None:
        super()._forge_materialize(module, fill, finish)
        self._shard()

    def forge_gather(self, module: nn.Module, *, weights: bool) -> contextlib.AbstractContextManager[nn.Module]:
        return gathering.gathered(module, wrapper=module, keep=self.is_global_zero, weights=weights, alone=alone)

    def _sharding_mesh(self) -> DeviceMesh:
        if self._replicas == 1:
            return self.device_mesh["data_parallel"]
        shape = (self._replicas, self.world_size // self._replicas)
        return init_device_mesh(self.root_device.type, shape, mesh_dim_names=("replicate", "shard"))

    def _shard(self) -> ShardedModel:
        """Shard the module, unless it is. Collective."""
        module = self.lightning_module
        assert module is not None
        if ShardedModel.of(module) is None:
            self.precision_plugin.convert_module(module)
            self._forge_before_sharding(module)
            self.forge_shard(module)
        model = ShardedModel.of(module)
        assert model is not None
        if not model.is_started:
            self.precision_plugin.convert_module(module)
            groups = self.device_mesh.mesh.T.tolist()
            model.start(groups, self.device_mesh["data_parallel"].get_group(), self.root_device)
        self._lockstep = model.lockstep
        return model

    def setup(self, trainer: pl.Trainer) -> None:
        model = self._shard()
        # The parent refuses a module without `configure_model`, where its sharding would be.
        with applied([(vars(trainer.lightning_module), "configure_model", lambda: None)]):
            super().setup(trainer)
        self._start_meeting(trainer, model.lockstep)
        model.average_gradients_until(self._until_teardown)
        for optimizer in self.optimizers:
            model.watch_optimizer_until(optimizer, self._until_teardown)

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        model, module = self._shard(), self.lightning_module
        assert module is not None
        with model.in_step(keeps_for_backward=not self._reshard):
            output = super().training_step(*args, **kwargs)
        if not module.automatic_optimization:
            model.release()
        return output

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        if self.lightning_module is not None and self.lightning_module.automatic_optimization:
            self._shard().release()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, *args, **kwargs)

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model = self._shard()
        with model.in_step(keeps_for_backward=False):
            output = step(*args, **kwargs)
        model.release()
        model.lockstep.meet(Event(Kind.OPTIONAL, 0, "ending a step"))  # another rank may generate more tokens
        return output

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        with self._shard().showing_shards():
            return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self.lightning_module is not None
        if self._forge_saves_shards:
            return checkpoints.named_state(self.lightning_module, optimizer)
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        saved = checkpoints.for_saving(checkpoint, distributed=self._forge_saves_shards, is_first=self.is_global_zero)
        super().save_checkpoint(saved, *args, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._shard()
        path, module = self.broadcast(checkpoint_path), self.lightning_module
        assert module is not None
        return checkpoints.read(module, path, weights_only, optimizers=module.trainer.state.fn == "fit")

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint["optimizer_states"]
        if len(saved) != len(self.optimizers):
            raise StrategyError(f"The checkpoint has {len(saved)} optimizers, and the module {len(self.optimizers)}.")
        for optimizer, state in zip(self.optimizers, saved, strict=True):
            optimizer.load_state_dict(checkpoints.own_state(optimizer, state))


class ForgeModelParallelStrategy(FSDP2Mixin, ModelParallelStrategy):
    """Shards an unchanged module with FSDP2, by its repeated blocks. Registered as "forge_fsdp2".

    Takes `ModelParallelStrategy`'s arguments as well. With none, it shards over all ranks.
    """
