"""Building a run's model again with its trained weights, and drawing example batches for it."""

import dataclasses
import functools
import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import nn

from lightning_forge.callbacks.export.sampling import Sampler
from lightning_forge.cli.run_config import RunConfig, arguments_in, constructor_arguments
from lightning_forge.common import checkpoints
from lightning_forge.common.arguments import import_object, suggest
from lightning_forge.common.names import listing
from lightning_forge.errors import ForgeError, ForgeWarning, MaterializeError
from lightning_forge.exporter import ExportSettings, Run, has_example, resolve_targets
from lightning_forge.meta import materialize, meta_init

_LOG = logging.getLogger(__name__)

_LOADERS = {"training_step": "train_dataloader", "validation_step": "val_dataloader"}
_ENTRY_PREFIXES = {"model": "", "data": "datamodule_"}


@dataclasses.dataclass
class SavedRun:
    """A run's files, and the classes that the options name. The data is touched only if the model needs it."""

    config: RunConfig
    checkpoint: str
    class_paths: dict[str, str | None]
    _trainer: Any = None

    def load_model(self) -> nn.Module:
        """Build the model, and give it the checkpoint's weights."""
        self.class_paths = {section: self._class_path(section) for section in _ENTRY_PREFIXES}
        if self.class_paths["model"] is None:
            options = "--model my_package.MyModel" + (" --data my_package.MyDataModule" if self._lacks_data else "")
            raise ForgeError(
                f"The run's files do not say which classes it used. Give their import paths, as in `{options}`, or "
                "name the run's log folder, from the folder of its training script."
            )
        module = self._deferred_model(self.config.seed)
        if not _overrides(module, "on_load_checkpoint"):
            try:
                return materialize(module, weights=self.checkpoint)  # initializes nothing
            except MaterializeError:
                _LOG.debug("The checkpoint does not hold the whole model.", exc_info=True)
        materialize(module)
        with checkpoints.open_weights(self.checkpoint) as source:
            hook = getattr(module, "on_load_checkpoint", None)
            result = checkpoints.load_weights(module, source, on_load_checkpoint=hook)
        self._check_partial(module, result)
        return module

    def sampled(self, module: nn.Module, settings: ExportSettings, inputs: Any) -> Run:
        """Draw batches from the data module's loaders, or else from the model's own."""
        if _namespace(module):
            if self._trainer is None:
                self._set_up(module)
            sampler = Sampler(self._trainer, settings)
            for step, hook in _LOADERS.items():
                owners = [owner for owner in (self._trainer.datamodule, module) if _overrides(owner, hook)]
                if owners and _overrides(module, step):
                    sampler.draw(step, getattr(owners[0], hook)())
            if sampler.samples:
                return sampler.run(torch.device("cuda" if torch.cuda.is_available() else "cpu"), has_ended=True)
        is_given = has_example(module, inputs)
        if is_given and resolve_targets(module, settings):
            return Run()
        fix = "--method" if is_given else "--inputs, the import path of a function that returns one"
        raise ForgeError(
            f"{type(module).__name__} has {'no `forward`' if is_given else 'no example call'}, and no data loader to "
            f"run its steps on. Name the run's data module with --data, or give {fix}."
        )

    def _deferred_model(self, seed: int | None) -> nn.Module:
        cls = self._class("model", nn.Module)
        if seed is not None:  # for random tensors that are not saved
            pl.seed_everything(seed, verbose=False)
        with meta_init():
            module: Any = self._construct("model", cls)
        if _overrides(module, "setup"):
            self._set_up(module)
        if _namespace(module):
            with meta_init():
                module.configure_model()
        return module  # type: ignore[no-any-return]

    def _check_partial(self, module: nn.Module, result: checkpoints.LoadResult) -> None:
        """Accept a checkpoint of the trainable weights alone, where the constructor gives the others their values."""
        if result.unexpected and getattr(module, "strict_loading", True):
            raise result.error(self.checkpoint)
        if not (missing := result.lacking(module, tensors := _tensors(module), tensors, self.checkpoint)):
            return
        lacking = f"{self.checkpoint} lacks {listing(list(missing), 3)}"
        if not (random := self._random_tensors(missing)):
            message = f"{lacking}. They keep the values that the model's own code gives them."
        elif self.config.seed is None:
            raise ForgeError(
                f"{self.checkpoint} lacks {listing(random, 3)}, which the model initializes at random, so their values "
                "are unknown. Give the run's config with its `seed_everything`, or a checkpoint that has them."
            )
        else:
            message = (
                f"{lacking}. They were initialized again from `seed_everything: {self.config.seed}`, and equal the "
                "run's only if it had drawn the same random numbers before, on the same kind of device."
            )
        warnings.warn(message, ForgeWarning, stacklevel=1)

    def _random_tensors(self, tensors: dict[str, torch.Tensor]) -> list[str]:
        """Return those that differ in a model that is built from another seed. Only their layers get data."""
        trainer, other = self._trainer, self._deferred_model(((self.config.seed or 0) + 1) % 2**32)
        self._trainer, random = trainer, []
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            if not torch.equal(getattr(materialize(other.get_submodule(path)), attribute), tensor):
                random.append(name)
        return random

    def _class_path(self, section: str) -> str | None:
        named = self.class_paths[section] or self.config.section(section).get("class_path")
        named = named or self._hyperparameters(section).get("_class_path")
        return self.config.importable(str(named)) if named else self.config.class_in_script(section)

    @property
    def _lacks_data(self) -> bool:
        return "data" in self.config.values and self.class_paths["data"] is None

    def _class(self, section: str, base: type) -> type:
        path = str(self.class_paths[section])
        try:
            cls = import_object(section, path)
        except ValueError as error:
            raise ForgeError(
                f"{error} Run from the folder of the training script, or name the class with --{section}."
            ) from error
        if not isinstance(cls, type) or not issubclass(cls, base):
            raise ForgeError(f"--{section} must name a class derived from {base.__name__}, and {path!r} is none.")
        return cls

    @functools.cached_property
    def _entries(self) -> dict[str, Any]:
        names = [
            f"{prefix}{name}" for prefix in _ENTRY_PREFIXES.values() for name in ("hyper_parameters", "hparams_name")
        ]
        with checkpoints.open_weights(self.checkpoint) as source:
            return {name: source.entries[name](allow_refused=True) for name in names if name in source.entries}

    def _hyperparameters(self, section: str) -> dict[str, Any]:
        saved = self._entries.get(f"{_ENTRY_PREFIXES[section]}hyper_parameters")
        return dict(saved) if isinstance(saved, Mapping) else {}

    def _construct(self, section: str, cls: type) -> Any:
        """Construct `cls` from the config. The checkpoint supplies the rest, such as arguments that the CLI linked."""
        written, saved = arguments_in(self.config.section(section)), self._hyperparameters(section)
        parameters = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if (name := self._entries.get(f"{_ENTRY_PREFIXES[section]}hparams_name")) in parameters and name != "kwargs":
            saved = {str(name): saved}  # one argument holds them all
        kept = {key: value for key, value in saved.items() if key in parameters or (takes_any and key[0] != "_")}
        if unknown := [str(key)[:100] for key in written if key not in parameters and not takes_any]:
            raise ForgeError(f"{cls.__name__} has no argument `{unknown[0]}`.{suggest(unknown[0], parameters)}")
        advice = f"under `{section}:` in the file that --config names."
        for key in kept.keys() - written.keys():
            # Its default might build another model that the weights fit, and the file would then match that one.
            if checkpoints.holds_refused(kept[key]):
                raise ForgeError(
                    f"The checkpoint's hyperparameter `{key}` is an object that `weights_only=True` refuses. "
                    f"Give it {advice}"
                )
        arguments = kept | written
        if absent := [
            f"`{key}`"
            for key, parameter in parameters.items()
            if key not in arguments and parameter.default is parameter.empty and str(parameter)[0] != "*"
        ]:
            raise ForgeError(f"{cls.__name__} needs {listing(absent)}, which the checkpoint lacks. Put that {advice}")
        return cls(**constructor_arguments(cls, arguments) if written or "_instantiator" in saved else arguments)

    def _set_up(self, module: Any) -> None:
        """Attach the data module and the model to a Trainer that runs nothing, and set both up as `fit` does."""
        lightning, data = _namespace(module), None
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = self._trainer = lightning.Trainer(accelerator="cpu", devices=1, **quiet)
        if self.class_paths["data"] is not None:
            data = self._construct("data", self._class("data", lightning.LightningDataModule))
        trainer.datamodule = data
        trainer.strategy.connect(module)
        parts = [module] if data is None else [data, module]
        try:
            for part in parts:
                part.trainer = trainer
                part.prepare_data()
            for part in parts:
                part.setup("fit")
        except Exception as error:
            if not self._lacks_data:
                raise
            raise ForgeError(f"`setup` raised {error!r} without the run's data module. Name it with --data.") from error


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _namespace(owner: object) -> Any:
    """Return the Lightning package of a module or data module, or None for anything else."""
    for lightning in (pl, pytorch_lightning):
        if isinstance(owner, lightning.LightningModule | lightning.LightningDataModule):
            return lightning
    return None


def _overrides(owner: object, hook: str) -> bool:
    lightning = _namespace(owner)
    return lightning is not None and bool(lightning.utilities.model_helpers.is_overridden(hook, owner))
