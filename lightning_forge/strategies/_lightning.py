"""The private parts of Lightning that the strategies rely on. `tests/strategies/test_lightning.py` covers each.

Paths are under `src/lightning/pytorch/` in https://github.com/Lightning-AI/pytorch-lightning.
"""

import inspect
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, ParallelStrategy
from torch import nn

from lightning_forge.common.methods import Interceptor

if TYPE_CHECKING:
    Parallel = ParallelStrategy
    _FSDP = FSDPStrategy
    _DeepSpeed = DeepSpeedStrategy
    _ModelParallel = ModelParallelStrategy
else:  # the parent class is chosen later, once for each Lightning namespace
    Parallel = _FSDP = _DeepSpeed = _ModelParallel = object


def signal_handlers() -> dict[int, Callable[..., Any]]:
    """Return the handlers that a running Trainer has installed, by signal. Only the main thread may replace them.

    No hook runs before them, so they are recognized by their class (`trainer/connectors/signal_connector.py`).
    """
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return {key: each for key, each in handlers.items() if type(inspect.unwrap(each)).__name__ == "_HandlersCompose"}


def clip_by_norm_with(strategy: Any, clip: Callable[..., None]) -> None:
    """Have `gradient_clip_val` call `clip(optimizer, value)`.

    Only the precision plugin, which is the user's, has this hook. FSDP's raises (`plugins/precision/fsdp.py`).
    """
    vars(strategy.precision_plugin)["clip_grad_by_norm"] = clip


def before_sigterm_check(trainer: Any, call: Callable[[], None]) -> Interceptor:
    """Call `call` before the one collective that `loops/training_epoch_loop.py` starts without its strategy."""

    def check(stock: Callable[[], None]) -> None:
        call()
        stock()

    return Interceptor(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", check).install()


class FSDPInternals(_FSDP):
    """`strategies/fsdp.py` wraps the model in a private method, and has no public hook there."""

    def _setup_model(self, model: nn.Module) -> nn.Module:
        return self._forge_wrap(model)

    def _forge_wrap(self, model: nn.Module) -> nn.Module:
        raise NotImplementedError

    def _forge_add_activation_checkpointing(self, wrapped: nn.Module) -> nn.Module:
        # That is all that the parent does to a wrapped model, but for warning of a policy that it cannot use.
        given = self.kwargs
        self.kwargs = {name: value for name, value in given.items() if name != "auto_wrap_policy"}
        try:
            return super()._setup_model(wrapped)
        finally:
            self.kwargs = given

    def _forge_saves_one_file(self) -> bool:
        return self._state_dict_type == "full"


class DeepSpeedInternals(_DeepSpeed):
    """`strategies/deepspeed.py` reads and completes its config, and starts its process group, in private methods."""

    def _load_config(self, config: Any) -> dict[str, Any] | None:
        loaded = super()._load_config(config)
        return None if loaded is None else self._forge_read_config(loaded)

    def _forge_read_config(self, config: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _init_optimizers(self) -> Any:
        return self._forge_configure_optimizers(super()._init_optimizers)

    def _forge_configure_optimizers(self, configure: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _forge_complete_config(self) -> dict[str, Any]:
        self._init_config_if_needed()
        assert self.config is not None
        return self.config

    def _forge_start_process_group(self) -> None:
        self._init_deepspeed_distributed()


class ModelParallelInternals(_ModelParallel):
    """`strategies/model_parallel.py` reads "auto" as tensor parallelism within a node, and keeps the sizes private."""

    @property
    def _forge_mesh_sizes(self) -> tuple[Any, Any]:
        return self._data_parallel_size, self._tensor_parallel_size

    @_forge_mesh_sizes.setter
    def _forge_mesh_sizes(self, sizes: tuple[int, int]) -> None:
        self._data_parallel_size, self._tensor_parallel_size = sizes

    @property
    def _forge_saves_shards(self) -> bool:
        return self._save_distributed_checkpoint
