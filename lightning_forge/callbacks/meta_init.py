"""The `MetaInit` callback."""

import functools
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_forge.callbacks import meta_init_hooks as hooks
from lightning_forge.callbacks.base import ForgeCallback
from lightning_forge.common.arguments import choice, flag, import_object
from lightning_forge.common.files import as_path, resolve
from lightning_forge.common.weights import WeightsError
from lightning_forge.errors import ForgeWarning, MaterializeError
from lightning_forge.meta import INITS, Materialization, MetaInitReport, is_on_meta_device, materialize
from lightning_forge.strategies import support_for

_TRUE_PRECISIONS = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
_SEEN: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class MetaInit(ForgeCallback):
    """Records `configure_model` without allocating anything, then fills the model where it will run.

    A model that was built earlier under `meta_init()`, or on the meta device, is filled too. When a run resumes
    from `ckpt_path`, initialization is skipped. Finetuning, pruning and SWA callbacks are set up once the layers exist.

    Args:
        init: "exact" gives the weights of eager construction under the same seed, bit for bit. "fast" gives the
            same distributions, drawn in parallel, and the same weights for any number of threads or ranks.
        weights: A checkpoint to start from instead of initializing: a Lightning checkpoint, a state dict,
            safetensors (a file, an index or their folder) or a distributed checkpoint, as a path or an fsspec URL.
        strict: Whether the keys of `weights` must be those of the model. If not, what it lacks is initialized.
        on_tensor: A function, or its import path, that is called with the name and the tensor of each parameter,
            buffer and tensor attribute as it is filled. It may return a replacement.
    """

    def __init__(
        self,
        *,
        init: str = "exact",
        weights: str | Path | None = None,
        strict: bool = True,
        on_tensor: Callable[[str, Tensor], Tensor | None] | str | None = None,
    ) -> None:
        self.init = choice("init", init, INITS)
        self.weights = None if weights is None else as_path("weights", weights)
        self.strict = flag("strict", strict)
        self.on_tensor = import_object("on_tensor", on_tensor) if isinstance(on_tensor, str) else on_tensor
        if self.on_tensor is not None and not callable(self.on_tensor):
            raise TypeError(f"`on_tensor` must be a function of a name and a tensor, not {on_tensor!r}.")
        self._report: MetaInitReport | None = None
        self._has_built = self._is_building = False
        self._module: weakref.ref[nn.Module] | None = None
        self._plan: Materialization | None = None
        self._hooks: list[hooks.Hook] = []
        self._postponed: list[Callable[[], None]] = []

    @property
    def report(self) -> MetaInitReport | None:
        """What was filled, or None until a model has been built."""
        return self._report

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "_plan": None, "_hooks": [], "_postponed": []}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Callbacks such as WeightAveraging build or copy the model in their `setup`, so ours has to come first.
        # Handing out the module's `log` is the only thing that Lightning does with a callback before that.
        if name == "log":
            hooks.move_to_front(self, value)

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._unhook()
        support_for(trainer.strategy).check_meta_init()
        self._send_to_parent(trainer, "_report", "_has_built")
        if self._module is not None and self._module() is not pl_module:
            self._has_built = False
        self._module = weakref.ref(pl_module)
        if hooks.overrides(pl_module, "configure_model"):
            name, build = "configure_model", self._build
        elif hooks.overrides(pl_module, "setup"):
            name, build = "setup", self._build_after
        else:
            return self._build(trainer, pl_module, lambda: None)
        waiting = [other for other in trainer.callbacks if hooks.must_wait(other, name)]  # type: ignore[attr-defined]
        self._hooks = [hooks.Hook(callback, "setup", self._once_built) for callback in waiting]
        self._hooks.append(hooks.Hook(pl_module, name, functools.partial(build, trainer, pl_module)))
        self._is_building = True

    def _once_built(self, setup: Callable[[], None]) -> None:
        if self._is_building:
            self._postponed.append(setup)
        else:
            setup()

    def _build_after(self, trainer: pl.Trainer, module: pl.LightningModule, configure: Callable[[], None]) -> None:
        configure()
        self._build(trainer, module, lambda: None)

    def _build(self, trainer: pl.Trainer, module: pl.LightningModule, configure: Callable[[], None]) -> None:
        support_for(trainer.strategy).build(module, configure, functools.partial(self._make_plan, trainer, module))
        self._collect(trainer)
        self._is_building = False
        while self._postponed:
            self._postponed.pop(0)()

    def _make_plan(self, trainer: pl.Trainer, module: pl.LightningModule) -> Materialization:
        is_deferred, is_first = is_on_meta_device(module), not self._has_built
        resumed = hooks.checkpoint_of_run(trainer)
        make = functools.partial(
            Materialization,
            module,
            dtype=_TRUE_PRECISIONS.get(trainer.precision),
            init=self.init,
            on_tensor=self.on_tensor,
            progress=trainer.progress_bar_callback is not None,
        )
        if resumed is not None:
            plan = _plan_resuming(make, resumed, trainer) if is_deferred and _can_skip_init(module, resumed) else make()
        else:  # a later stage must keep what training has learned, so there `weights` only fills what is new
            plan = make(weights=self.weights if is_deferred or is_first else None, strict=self.strict, reload=is_first)
        # `configure_model` has nothing left to do after `load_from_checkpoint`, or under a second Trainer.
        is_misused = plan.is_empty and module not in _SEEN and not hooks.overrides(module, "configure_model")
        _SEEN.add(module)
        if is_misused and trainer.is_global_zero:
            warnings.warn(_nothing_to_defer(module), ForgeWarning, stacklevel=1)
        if is_first or is_deferred:
            self._plan = plan
        self._has_built = True
        return plan

    def _collect(self, trainer: pl.Trainer) -> None:
        """Take the report, once the strategy has finished filling the model."""
        if self._plan is None or self._plan.report is None:
            return
        self._report, self._plan = self._plan.report, None
        self._print(trainer, self._report)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if is_on_meta_device(copies := _holder(callback)):
                materialize(copies, init=self.init)  # type: ignore[arg-type]

    def _unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._postponed = [], []

    def _start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._unhook()
        self._collect(trainer)

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _start

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._start(trainer, pl_module)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._unhook()
        self._plan = None


def _can_skip_init(module: pl.LightningModule, checkpoint: str) -> bool:
    """Whether reading the weights from a checkpoint first is lean, and changes nothing once Lightning has loaded it."""
    filesystem, path = resolve(checkpoint)
    is_read_whole = filesystem.exists(f"{path}/latest")  # DeepSpeed's format
    may_drop_keys = not module.strict_loading and hooks.overrides(module, "on_load_checkpoint")
    return not is_read_whole and not may_drop_keys


def _plan_resuming(make: Callable[..., Materialization], checkpoint: str, trainer: pl.Trainer) -> Materialization:
    try:
        return make(weights=checkpoint, reload=False, resuming=True)
    except MaterializeError as error:
        if not isinstance(error.__cause__, WeightsError) or not hooks.may_read_more(trainer):
            raise
        message = f"MetaInit initializes the model and leaves the checkpoint to Lightning. {error}"
        warnings.warn(message, ForgeWarning, stacklevel=1)
        return make()


def _holder(callback: object) -> nn.Module:
    """The modules that a callback keeps, which may be copies that it made before the model had data."""
    return nn.ModuleList(value for value in vars(callback).values() if isinstance(value, nn.Module))


def _nothing_to_defer(module: nn.Module) -> str:
    return (
        f"MetaInit has nothing to defer: `{type(module).__name__}` already has all its weights. Move the code that "
        "creates its layers from `__init__` into `configure_model(self)`, or build it under "
        "`with lightning_forge.meta_init():`. Under `ddp_spawn` only the first way defers anything."
    )
