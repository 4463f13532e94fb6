"""DeepSpeed, with compilation and deferred initialization."""

import contextlib
import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn

from lightning_forge.common.edits import applied
from lightning_forge.common.methods import Interceptor
from lightning_forge.compiler import CompileSettings, compile_model, to_uncompiled
from lightning_forge.errors import StrategyError
from lightning_forge.strategies import _lightning, compatibility
from lightning_forge.strategies.adapter import StrategyAdapter
from lightning_forge.strategies.flat.strategy import FlatMixin
from lightning_forge.strategies.flat.zero import ZeroWatch
from lightning_forge.strategies.mixin import Fill, NamedStrategyMixin
from lightning_forge.strategies.ranks.lockstep import Event, Kind

_COMPILE_KEYS = ("enabled", "backend", "kwargs")
_AVERAGE = "averaged_state_dict"


class DeepSpeedMixin(NamedStrategyMixin, FlatMixin, _lightning.DeepSpeedInternals):
    """The behaviour of `ForgeDeepSpeedStrategy`, for the parent class of either Lightning namespace."""

    strategy_name = "forge_deepspeed"

    _configured: CompileSettings | None = None
    _callback_compiles = False
    _compiled_here = False
    _deferring = False
    _linear: Any = None
    _watch: ZeroWatch | None = None
    _engine = "DeepSpeed's ZeRO"

    def _forge_read_config(self, config: dict[str, Any]) -> dict[str, Any]:
        config = copy.deepcopy(config)
        section = config.pop("compile", {})
        if not isinstance(section, dict):
            raise ValueError(f'The DeepSpeed config\'s "compile" must be a section with keys, not {section!r}.')
        ours = {key: section.pop(key) for key in _COMPILE_KEYS if key in section}
        settings = CompileSettings.from_config({"compile": ours})
        self._configured = settings if settings.enabled else None
        return config | ({"compile": section} if section else {})  # what is left are DeepSpeed's own keys

    def _forge_abilities(self) -> compatibility.Abilities:
        return compatibility.FORGE_ZERO_3 if self.zero_stage_3 else compatibility.FORGE_ZERO

    def _forge_compile_settings(self, settings: CompileSettings) -> CompileSettings:
        self._callback_compiles = True
        return settings if self._configured is None else dataclasses.replace(self._configured, **settings.changed())

    def _forge_expect_deferred(self) -> None:
        self._deferring = True

    def forge_fill(self, module: nn.Module, fill: Fill) -> None:
        if not self.zero_stage_3:
            return super().forge_fill(module, fill)
        import deepspeed

        config = self._forge_complete_config()
        halves = {"fp16": torch.float16, "bf16": torch.bfloat16}
        dtype = next((half for key, half in halves.items() if config.get(key, {}).get("enabled")), None)

        def filled(parameters: Callable[..., Iterator[nn.Parameter]], **options: Any) -> Iterator[nn.Parameter]:
            one_by_one.uninstall()
            for parameter in parameters(**options):
                if not hasattr(parameter, "ds_id"):
                    fill([parameter], device=self.root_device)
                    if dtype is not None and parameter.is_floating_point():
                        parameter.data = parameter.data.to(dtype)
                yield parameter

        if all(hasattr(parameter, "ds_id") for parameter in module.parameters()):
            return None
        # `Init` partitions each parameter before it asks for the next. There must be only one: it makes the process
        # groups of ZeRO++, and empties the folder that weights are offloaded to.
        one_by_one = Interceptor(module, "parameters", filled).install()
        try:
            deepspeed.zero.Init(module=module, remote_device=self.remote_device, config_dict_or_path=config)
        finally:
            one_by_one.uninstall()
        ZeroWatch.guard_partitioned(module, self._until_teardown)

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        # `zero.Init` would initialize each layer in order to partition it.
        with contextlib.nullcontext() if self._deferring else super().model_sharded_context():
            yield

    def setup_environment(self) -> None:
        from deepspeed.accelerator import get_accelerator

        found, wanted = get_accelerator().device_name(), self.root_device.type
        if found != wanted:
            raise StrategyError(
                f"The Trainer runs on {wanted}, but DeepSpeed has chosen {found}. "
                f"Set DS_ACCELERATOR={wanted} in the environment, or change `accelerator=`."
            )
        self._callback_compiles = self._deferring = False
        self._linear = nn.functional.linear
        if wanted != "cpu":
            return super().setup_environment()
        # The parent refuses any other device than CUDA.
        assert self.accelerator is not None
        self.accelerator.setup_device(self.root_device)
        reset_seed()
        self.set_world_ranks()
        with _without_shared_memory_kernels():
            self._forge_start_process_group()

    def setup(self, trainer: pl.Trainer) -> None:
        settings = None
        if self._configured is not None and not self._callback_compiles:
            settings = StrategyAdapter(self).compile_settings(self._configured)
        self._watch = None
        with self._indexed_devices():
            super().setup(trainer)
        self._start_watching(trainer)
        once = Interceptor(self.deepspeed_engine, "backward", _without_scaling).install()
        self._until_teardown.callback(once.uninstall)
        if settings is not None:
            compile_model(trainer.lightning_module, **settings.changed())
            self._compiled_here = True

    def _forge_configure_optimizers(self, configure: Callable[[], Any]) -> Any:
        assert self.lightning_module is not None
        with contextlib.ExitStack() as stack:  # parameter groups are often chosen by shape
            ZeroWatch.guard_partitioned(self.lightning_module, stack)
            optimizer, scheduler = configure()
        if self._stage and optimizer is not None:
            self._check_optimizers([optimizer])
        return optimizer, scheduler

    @property
    def handles_gradient_accumulation(self) -> bool:
        """Lightning says when to step. DeepSpeed's own count would run on over the end of an epoch."""
        return False

    def block_backward_sync(self) -> Any:
        """The parent would call the engine's `no_sync`, which ZeRO does not allow."""
        return applied([(vars(self), "_is_accumulating", True)])

    @property
    def _stage(self) -> int:
        return int(self._forge_complete_config().get("zero_optimization", {}).get("stage", 0))

    def _start_watching(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        layers = {name: part for name, part in module.named_modules() if list(part.parameters(recurse=False))}
        self._start_checking(trainer, {"": module, **layers} if self.zero_stage_3 else {}, module.parameters())
        if self.zero_stage_3:  # which communicates when a call of the model ends
            leaving = functools.partial(self._before_call, Event(Kind.JOINT, -1, "leaving the model"))
            self._until_teardown.enter_context(module.register_forward_hook(leaving, prepend=True))
        ZeroWatch.guard_partitioned(module, self._until_teardown)
        if trainer.state.fn == "fit" and self._stage:
            self._watch = ZeroWatch(self.deepspeed_engine, self._until_teardown)

    def _before_gradient(self, passes: Iterator[int], *_: object) -> None:
        super()._before_gradient(passes)
        if next(passes):
            raise self._refuse("a graph cannot have a second backward pass", "Add the losses up first.")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._watch is not None:
            self._watch.allow_gradients()
        return super().training_step(*args, **kwargs)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        self._check_graph(closure_loss)
        self.deepspeed_engine.set_gradient_accumulation_boundary(not self._is_accumulating)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        if self._watch is not None:
            self._watch.guard_gradients()

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._watch is not None:
            self._watch.keep_writes()
        if "current_model_state" in checkpoint:  # `WeightAveraging` has put its average where the parent drops it
            checkpoint = {**checkpoint, _AVERAGE: checkpoint["state_dict"]}
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if _AVERAGE in checkpoint:
            checkpoint["state_dict"] = checkpoint.pop(_AVERAGE)
        return checkpoint

    def teardown(self) -> None:
        if self._compiled_here and self.lightning_module is not None:
            to_uncompiled(self.lightning_module)
            self._compiled_here = False
        if self._linear is not None:  # ZeRO-3 replaces it for the whole process, with one that breaks graphs
            nn.functional.linear, self._linear = self._linear, None
        super().teardown()

    @contextlib.contextmanager
    def _indexed_devices(self) -> Iterator[None]:
        """The parent hands DeepSpeed the index of its device, which a CPU does not have."""
        devices = self.parallel_devices
        assert devices is not None
        self.parallel_devices = [torch.device(device.type, device.index or 0) for device in devices]
        try:
            yield
        finally:
            self.parallel_devices = devices


class ForgeDeepSpeedStrategy(DeepSpeedMixin, DeepSpeedStrategy):
    """DeepSpeed that works with all three callbacks. Registered as "forge_deepspeed".

    Takes `DeepSpeedStrategy`'s arguments. Its `config` may have a section
    `"compile": {"enabled": true, "backend": "inductor", "kwargs": {}}`, which needs no `Compile` callback.
    """


def _without_scaling(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lightning has already divided the loss by `accumulate_grad_batches`."""
    return backward(*args, **{"scale_wrt_gas": False, **kwargs})


@contextlib.contextmanager
def _without_shared_memory_kernels() -> Iterator[None]:
    """On a CPU, DeepSpeed builds C++ collectives for inference as it starts. Training uses gloo's."""
    backend: Any = importlib.import_module("deepspeed.comm.torch")  # the attribute of that name is torch itself
    build = backend.build_shm_op
    backend.build_shm_op = lambda: None
    try:
        yield
    finally:
        backend.build_shm_op = build
