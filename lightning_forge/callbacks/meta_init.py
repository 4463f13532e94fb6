"""The `MetaInit` callback."""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_forge.callbacks import _lightning
from lightning_forge.callbacks.base import ForgeCallback
from lightning_forge.common.arguments import choice, flag, import_object
from lightning_forge.common.files import as_path, resolve
from lightning_forge.common.methods import Interceptor
from lightning_forge.errors import ForgeWarning, MaterializeError
from lightning_forge.meta import (
    INITS,
    InitSettings,
    Materialization,
    MetaInitReport,
    Resume,
    is_on_meta_device,
    materialize,
)
from lightning_forge.strategies import StrategyAdapter

_TRUE_PRECISIONS = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
# Modules that a MetaInit has handled. Under a second Trainer they have nothing to defer, and that is no mistake.
_SEEN: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class MetaInit(ForgeCallback):
    """Records `configure_model` without allocating anything, then materializes the model where it will run.

    A model that was built earlier under `meta_init()`, or on the meta device, is materialized too. When a run
    resumes from `ckpt_path`, initialization is skipped. Finetuning, pruning and SWA callbacks that need layers
    are set up once those exist.

    Args:
        init: "exact" gives the weights of eager construction under the same seed, bit for bit. "fast" gives the
            same distributions, drawn on the model's device, and the same weights for any number of threads or ranks.
        weights: A checkpoint to start from instead of initializing: a Lightning checkpoint, a state dict,
            safetensors (a file, an index or their folder) or a distributed checkpoint, as a path or an fsspec URL.
        strict: Whether the keys of `weights` must be those of the model. If not, what it lacks is initialized.
        on_tensor: A function, or its import path, that is called with the name and the tensor of each parameter,
            buffer and tensor attribute as it is materialized. It may return a replacement.
    """

    _materialization: Materialization | None = None  # until the strategy has finished it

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
        self._hooks: list[Interceptor] = []
        self._postponed: list[Callable[[], None]] = []

    @property
    def report(self) -> MetaInitReport | None:
        """What was materialized, or None until a model has been built."""
        return self._report

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "_materialization": None, "_hooks": [], "_postponed": []}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Callbacks such as WeightAveraging build or copy the model in their `setup`, so ours has to come first.
        # Handing out the module's `log` is the only thing that Lightning does with a callback before that.
        if name == "log":
            _lightning.move_to_front(self, value)

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._unhook()
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(map(_lightning.builds_in_setup, itertools.takewhile(lambda other: other is not self, callbacks))):
            raise MaterializeError("Put `MetaInit` before `WeightAveraging` in `callbacks`, which builds the model.")
        StrategyAdapter(trainer.strategy).prepare_meta_init()
        self._send_to_parent(trainer, "_report", "_has_built")
        if self._module is not None and self._module() is not pl_module:
            self._has_built = False
        self._module = weakref.ref(pl_module)
        build: Callable[..., None]
        if _lightning.overrides(pl_module, "configure_model"):
            name, build = "configure_model", self._build
        elif _lightning.overrides(pl_module, "setup"):
            name, build = "setup", self._build_after
        else:
            return self._build(trainer, pl_module, lambda: None)
        waiting = [other for other in callbacks if _lightning.must_wait(other, name)]
        for other in waiting:
            is_due = _lightning.freezes(other) and next(pl_module.parameters(), None) is not None
            self._hooks.append(Interceptor(other, "setup", functools.partial(self._once_built, is_due)).install())
        self._hooks.append(Interceptor(pl_module, name, functools.partial(build, trainer, pl_module)).install())
        self._is_building = True

    def _once_built(self, is_due: bool, setup: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if not self._is_building:
            return setup(*args, **kwargs)
        if is_due:  # as without this callback, so that layers which are added later are left alone
            with contextlib.suppress(AttributeError, LookupError, TypeError):  # its layers are among those
                return setup(*args, **kwargs)
        self._postponed.append(functools.partial(setup, *args, **kwargs))

    def _build_after(
        self, trainer: pl.Trainer, module: pl.LightningModule, setup: Callable[..., None], /, *args: Any, **kwargs: Any
    ) -> None:
        setup(*args, **kwargs)
        self._build(trainer, module, lambda: None)

    def _build(self, trainer: pl.Trainer, module: pl.LightningModule, configure: Callable[[], None]) -> None:
        settings = InitSettings(
            dtype=_TRUE_PRECISIONS.get(trainer.precision),
            init=self.init,
            weights=self.weights,
            strict=self.strict,
            on_tensor=self.on_tensor,
            is_first=not self._has_built,
            resume=_resume(trainer, module),
            progress=trainer.progress_bar_callback is not None,
        )
        materialization = StrategyAdapter(trainer.strategy).build(module, configure, settings)
        # `configure_model` has nothing left to do after `load_from_checkpoint`.
        is_misused = module not in _SEEN and not _lightning.overrides(module, "configure_model")
        if materialization.is_empty and is_misused and trainer.is_global_zero:
            warnings.warn(_nothing_to_defer(module), ForgeWarning, stacklevel=1)
        if settings.is_first or not materialization.is_empty:
            self._materialization = materialization
        _SEEN.add(module)
        self._has_built, self._is_building = True, False
        self._collect(trainer)
        while self._postponed:
            self._postponed.pop(0)()

    def _collect(self, trainer: pl.Trainer) -> None:
        """Take the report, once the strategy has finished materializing the model."""
        if self._materialization is None or self._materialization.report is None:
            return
        self._report, self._materialization = self._materialization.report, None
        self._print(trainer, self._report)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if is_on_meta_device(copies := _holder(callback)):
                materialize(copies, init=self.init)  # type: ignore[arg-type]

    def _unhook(self) -> None:
        for hook in self._hooks:
            hook.uninstall()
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
        self._materialization = None


def _resume(trainer: pl.Trainer, module: pl.LightningModule) -> Resume | None:
    """The run's `ckpt_path`. The model is initialized all the same if the weights cannot be taken from it first.

    That holds for a DeepSpeed checkpoint, which is loaded whole, and when `on_load_checkpoint` is overridden, since
    it may drop keys or keep some of the model's initial weights.
    """
    if (path := _lightning.checkpoint_of_run(trainer)) is None:
        return None
    filesystem, inner = resolve(path)
    if _lightning.overrides(module, "on_load_checkpoint") or filesystem.exists(f"{inner}/latest"):
        return Resume(None)
    return Resume(path, may_be_unreadable=_lightning.may_read_more(trainer))


def _holder(callback: object) -> nn.Module:
    """The modules that a callback keeps, which may be copies that it made before the model had data."""
    return nn.ModuleList(value for value in vars(callback).values() if isinstance(value, nn.Module))


def _nothing_to_defer(module: nn.Module) -> str:
    name = type(module).__name__
    return (
        f"MetaInit has nothing to defer: `{name}` created its layers in `__init__`. Build it like this:\n"
        f"    with lightning_forge.meta_init(): model = {name}(...)\n"
        "From YAML, use `lightning_forge.ForgeCLI` in place of `LightningCLI`. Or move the code that creates the "
        "layers into `configure_model(self)`, which is the only way under `ddp_spawn`."
    )
