"""FSDP2 for an unchanged LightningModule."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_forge.common.arguments import flag, float_dtype
from lightning_forge.common.edits import applied
from lightning_forge.common.selection import as_patterns
from lightning_forge.errors import StrategyError
from lightning_forge.strategies import _lightning
from lightning_forge.strategies.fsdp2.activation_checkpointing import apply_activation_checkpointing
from lightning_forge.strategies.fsdp2.resuming import load_full_checkpoint, without_unsaved_weights
from lightning_forge.strategies.fsdp2.root import RootUnit, root_of
from lightning_forge.strategies.mixin import NamedStrategyMixin
from lightning_forge.strategies.ranks import replication
from lightning_forge.strategies.units import choose_units


class FSDP2Mixin(NamedStrategyMixin, _lightning.ModelParallelInternals):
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
                model's repeated blocks. What is in no unit is gathered for the whole step.
            replicas: Keep this many copies of the model, each sharded over its share of the ranks (HSDP).
            activation_checkpointing: Compute each unit's activations again in the backward pass, to save memory.
            reshard_after_forward: Free a unit's full weights between its forward and backward passes.
            param_dtype: The dtype that weights are gathered and computed in, such as "bf16". The shards keep theirs.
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
        self._hooks = contextlib.ExitStack()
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
        if _is_sharded(module):
            return
        mesh, whole = self._sharding_mesh(), set(replication.scalar_parameters(module).values())
        shard = functools.partial(fully_shard, mesh=mesh, mp_policy=self._policy, ignored_params=whole)
        inside_own = {id(part) for own in module.modules() if isinstance(own, FSDPModule) for part in own.modules()}
        for unit in choose_units(module, self._units):
            if id(unit) not in inside_own:
                if self._checkpoint_activations:
                    apply_activation_checkpointing(unit)
                shard(unit, reshard_after_forward=self._reshard)
        shard(RootUnit(module), reshard_after_forward=False)

    def _forge_before_sharding(self, module: nn.Module) -> None:
        if not _is_sharded(module) and self.world_size > 1:
            replication.copy_from_rank_zero(module, self.root_device)

    def _sharding_mesh(self) -> DeviceMesh:
        if self._replicas == 1:
            return self.device_mesh["data_parallel"]
        shape = (self._replicas, self.world_size // self._replicas)
        return init_device_mesh(self.root_device.type, shape, mesh_dim_names=("replicate", "shard"))

    def setup(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        if not _is_sharded(module):
            self.precision_plugin.convert_module(module)
            self._forge_before_sharding(module)
            self.forge_shard(module)
        _lightning.clip_by_norm_with(self, _clip_by_norm)
        # The parent refuses a module without `configure_model`, where its sharding would be.
        with applied([(vars(module), "configure_model", lambda: None)]):
            super().setup(trainer)
        replication.average_scalar_gradients(module, self.device_mesh["data_parallel"].get_group(), self._hooks)

    def teardown(self) -> None:
        self._hooks.close()
        super().teardown()

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        if (rest := load_full_checkpoint(self, path, *args, **kwargs)) is not None:
            return rest
        with without_unsaved_weights(self.lightning_module, path):
            return super().load_checkpoint(path, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        root = root_of(self.lightning_module)
        if root is None:
            return super().training_step(*args, **kwargs)
        if self._is_automatic:
            return root.run(super().training_step, *args, **kwargs)
        with root.holding():
            return super().training_step(*args, **kwargs)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        root = root_of(self.lightning_module)
        if root is None or not root.is_held:
            return super().backward(closure_loss, *args, **kwargs)
        # Passing the loss through the root makes the backward pass reduce the root's gradients.
        loss = super().backward(root.run(lambda: closure_loss), *args, **kwargs)
        root.gather()
        return loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        root = root_of(self.lightning_module)
        if root is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        result = super().optimizer_step(optimizer, closure, *args, **kwargs)
        root.release()  # a gathered copy is out of date now
        if root.is_held:
            root.gather()
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, *args, **kwargs)

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        root = root_of(self.lightning_module)
        if root is None:
            return step(*args, **kwargs)
        try:
            return root.run(step, *args, **kwargs)
        finally:
            root.release()

    @property
    def _is_automatic(self) -> bool:
        return self.lightning_module is not None and self.lightning_module.automatic_optimization


class ForgeModelParallelStrategy(FSDP2Mixin, ModelParallelStrategy):
    """Shards an unchanged module with FSDP2, by its repeated blocks. Registered as "forge_fsdp2".

    Takes `ModelParallelStrategy`'s arguments as well. With none, it shards over all ranks.
    """


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) or root_of(module) is not None


def _clip_by_norm(optimizer: Optimizer, clip_val: float) -> None:
    """Clip by the norm of all gradients. torch's own function refuses parameters on more than one mesh."""
    by_mesh = defaultdict(list)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms = [nn.utils.get_total_norm([parameter.grad for parameter in group]) for group in by_mesh.values()]
    if norms:
        total = torch.stack([norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]).norm()
        for parameters in by_mesh.values():
            nn.utils.clip_grads_with_norm_(parameters, clip_val, total)
