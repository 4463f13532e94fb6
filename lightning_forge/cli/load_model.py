"""Building a run's model again with its trained weights, and drawing example batches for it."""

import dataclasses
import functools
import inspect
import logging
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import nn

from lightning_forge.callbacks._lightning import (
    CLASS_PATH,
    INSTANTIATOR,
    attach_data,
    idle_trainer,
    namespace_of,
    overrides,
)
from lightning_forge.callbacks.export.construction import fingerprint, magnitude, unsaved_tensors
from lightning_forge.callbacks.export.record import TRAINER_ARGUMENTS, RunRecord
from lightning_forge.callbacks.export.sampling import Sampler
from lightning_forge.callbacks.export.task import ExportTask, progress_in
from lightning_forge.callbacks.export.validation import require_validation
from lightning_forge.cli.run_config import RunConfig, arguments_in, constructor_arguments, in_script
from lightning_forge.common import checkpoints
from lightning_forge.common.arguments import import_object
from lightning_forge.common.names import listing, suggest
from lightning_forge.errors import ForgeError, ForgeWarning, MaterializeError
from lightning_forge.exporter import (
    ExportRequest,
    Run,
    diagnostics,
    has_example,
    needs_batches,
    provenance,
    resolve_targets,
)
from lightning_forge.meta import materialize, meta_init

_LOG = logging.getLogger(__name__)

_LOADERS = {"training_step": "train_dataloader", "validation_step": "val_dataloader"}
_CHANGING_HOOKS = ("on_validation_model_eval", "on_validation_start", "on_train_end", "on_fit_end")
_ENTRY_PREFIXES = {"model": "", "data": "datamodule_"}


@dataclasses.dataclass
class SavedRun:
    """A run's files, and the classes that the options name."""

    config: RunConfig
    checkpoint: str
    record: RunRecord
    class_paths: dict[str, str | None]
    _trainer: Any = None
    _data_error: Exception | None = None
    _guessed: tuple[str, ...] = ()  # the model's arguments that no file holds

    def load_model(self) -> nn.Module:
        """Build the model, and give it the checkpoint's weights."""
        module, started = self._loaded_model(), self.record.built.get("tensors", {})
        may_restore_them = overrides(module, "on_load_checkpoint")
        if self._guessed and "model" not in self.config.values and not may_restore_them:
            tensors = {name: tensor for name, tensor in unsaved_tensors(module).items() if name in started}
            other = {
                x: each for x, each in tensors.items() if not math.isclose(magnitude(each), started[x], rel_tol=0.01)
            }
            if different := other and sorted(other.keys() - self._random_tensors(other)):
                raise _differs("model", type(module), self._guessed, different)
        return module

    def _loaded_model(self) -> nn.Module:
        if self.class_paths["data"] is not None:  # a slip in an option is an error, also where no data is needed
            self._class("data", pl.LightningDataModule, pytorch_lightning.LightningDataModule)
        self.class_paths = {section: self._class_path(section) for section in _ENTRY_PREFIXES}
        if self.class_paths["model"] is None:
            options = "--model my_package.MyModel" + (" --data my_package.MyDataModule" if self._lacks_data else "")
            raise ForgeError(
                f"The run's files do not say which classes it used. Give their import paths, as in `{options}`. "
                'A class in the training script can be imported only with an `if __name__ == "__main__":` guard.'
            )
        module = self._deferred_model(self._seed)
        if not overrides(module, "on_load_checkpoint"):
            try:
                return materialize(module, weights=self.checkpoint)  # initializes nothing
            except MaterializeError:
                _LOG.debug("The checkpoint does not hold the whole model.", exc_info=True)
                module = self._deferred_model(self._seed)  # a layer's own way of loading may have changed it
        materialize(module)
        with checkpoints.open_weights(self.checkpoint) as source:
            hook = getattr(module, "on_load_checkpoint", None)
            result = checkpoints.load_weights(module, source, on_load_checkpoint=hook)
        self._check_partial(module, result)
        return module

    def request(self, task: ExportTask, module: nn.Module, *, is_last: bool) -> ExportRequest:
        """Return the request that the callback makes of `task`, on the run's data as far as that can be had.

        The `is_last` checkpoint stands for the finished model, whose epoch is one past the last.
        """
        source = provenance(self.checkpoint)
        run = Run(device=run_device())
        sampler, problem = self._sampled(task, module) if namespace_of(module) else (None, None)
        if sampler is not None:
            run = self._at(progress_in(source), sampler.run(run_device(), has_ended=True), is_last=is_last)
        else:
            self._require_no_data(task, module, problem)
            if problem is not None or self.record.run:
                cause = diagnostics.without_data(problem) if problem else "give its data module with --data"
                run.notes.texts[f"The run's data was not at hand ({cause}), so only the example was used."] = bool(
                    problem
                )
        if task.limits is not None:
            require_validation(self._trainer)
        if has_example(module, task.inputs) and sampler is not None:
            run = dataclasses.replace(run, notes=Run().notes)
        if hooks := [f"`{hook}`" for hook in _CHANGING_HOOKS if overrides(module, hook)]:
            run.notes.texts[f"The file is the checkpoint's model, without any change by {listing(hooks)}."] = False
        return task.request(module, task.paths, dataclasses.replace(run, provenance=source), self._trainer, {})

    def _at(self, progress: Mapping[str, int], run: Run, *, is_last: bool) -> Run:
        """Set the Trainer's counters. No training step has ever seen the epoch of the finished model."""
        counters, epoch, replay = type(self._trainer), progress.get("current_epoch", 0), run.replay
        counters.global_step, counters.current_epoch = progress.get("global_step", 0), epoch + is_last

        def replay_in_its_epoch(step: str, *args: Any) -> object:
            counters.current_epoch = epoch + (is_last and step != "training_step")
            try:
                return replay and replay(step, *args)
            finally:
                counters.current_epoch = epoch + is_last

        return dataclasses.replace(run, replay=replay_in_its_epoch)

    def _sampled(self, task: ExportTask, module: nn.Module) -> tuple[Sampler | None, Exception | None]:
        """Draw batches from the data module's loaders, or else from the model's own."""
        try:
            if self._trainer is None:
                self._set_up(module)
            if self._data_error is not None:  # the model's own loaders are not what the run used
                return None, self._data_error
            sampler = Sampler(self._trainer, task.settings)
            for step, hook in _LOADERS.items():
                owners = [owner for owner in (self._trainer.datamodule, module) if overrides(owner, hook)]
                is_used = step == "training_step" or self._trainer.limit_val_batches
                if owners and is_used and overrides(module, step):
                    sampler.draw(step, getattr(owners[0], hook)())
        except Exception as error:
            return None, self._data_error or error
        return sampler if sampler.samples else None, None

    def _require_no_data(self, task: ExportTask, module: nn.Module, problem: Exception | None) -> None:
        """Raise unless the task can be done with its example alone."""
        is_given, fix = has_example(module, task.inputs), ""
        if task.limits is not None:
            need, fix = "The run's `validate` needs its validation data", "pass `--validate false`"
        elif task.settings.generate or not needs_batches(module, task.settings, task.inputs):
            return
        elif not is_given or not resolve_targets(module, task.settings):
            need = f"{type(module).__name__} has {'no `forward`' if is_given else 'no example call'}"
            fix = "give --method" if is_given else "give --inputs, the import path of a function that returns one"
        elif problem is not None or (self.record.run and task.inputs is None):
            need, fix = "`quantize` is calibrated on the run's data", "give real batches as --inputs and --check_inputs"
        if fix:
            cause = (
                f"Getting the data raised {problem!r:.400}." if problem else "There is no data loader to run steps on."
            )
            raise ForgeError(f"{need}. {cause} Name the run's data module with --data, or {fix}.") from problem

    def _deferred_model(self, seed: int | None) -> nn.Module:
        def build(constructor: Callable[[], Any]) -> Any:
            if seed is not None:  # for random tensors that are not saved
                pl.seed_everything(seed, verbose=False)
            with meta_init():
                return constructor()

        module = self._construct("model", self._class("model", nn.Module), build)
        if overrides(module, "setup"):
            self._set_up(module)
        if namespace_of(module):
            with meta_init():
                module.configure_model()
                if self._trainer_arguments.get("precision") in ("64-true", "64", 64):
                    module.double()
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
        elif self._seed is None:
            raise ForgeError(
                f"{self.checkpoint} lacks {listing(random, 3)}, which the model initializes at random, so their values "
                "are unknown. Give the run's config with its `seed_everything`, or a checkpoint that has them."
            )
        else:
            message = (
                f"{lacking}. They were initialized again from `seed_everything: {self._seed}`, and equal the "
                "run's only if it had drawn the same random numbers before, on the same kind of device."
            )
        warnings.warn(message, ForgeWarning, stacklevel=1)

    def _random_tensors(self, tensors: dict[str, torch.Tensor]) -> list[str]:
        """Return those that differ in a model that is built from another seed. Only their layers get data."""
        trainer, other = self._trainer, self._deferred_model(((self._seed or 0) + 1) % 2**32)
        self._trainer, random = trainer, []
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            if not torch.equal(getattr(materialize(other.get_submodule(path)), attribute), tensor):
                random.append(name)
        return random

    def _class_path(self, section: str) -> str | None:
        named = self.class_paths[section] or self.config.section(section).get("class_path")
        named = named or self.record.classes.get(section) or self._hyperparameters(section).get(CLASS_PATH)
        return None if not named or str(named).startswith("__main__.") else str(named)

    @property
    def _seed(self) -> int | None:
        return self.record.seed if self.config.seed is None else self.config.seed

    @property
    def _lacks_data(self) -> bool:
        has_data = bool(self.config.values.get("data")) or "data" in self.record.classes
        return has_data and self.class_paths["data"] is None

    @property
    def _trainer_arguments(self) -> dict[str, Any]:
        given = self.config.section("trainer")
        return self.record.trainer | {name: given[name] for name in TRAINER_ARGUMENTS if given.get(name) is not None}

    def _class(self, section: str, *bases: type) -> type:
        path = str(self.class_paths[section])
        try:
            cls = import_object(section, path)
        except ValueError as error:
            raise ForgeError(
                f"{error} Run from the folder of the training script, or name the class with --{section}."
            ) from error
        if not isinstance(cls, type) or not issubclass(cls, bases):
            raise ForgeError(f"--{section} must name a class derived from {bases[0].__name__}, and {path!r} is none.")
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
        return in_script(dict(saved), self.record.script) if isinstance(saved, Mapping) else {}

    def _construct(self, section: str, cls: type, build: Callable[[Callable[[], Any]], Any]) -> Any:
        """Have `build` construct `cls`. Arguments that no file holds are guessed, and the record checks the guess."""
        arguments, needs_parsing = self._arguments(section, cls)
        is_recorded = self.record.classes.get(section) in (None, self.class_paths[section])
        built: dict[str, Any] = self.record.built if is_recorded else {}
        numbers, expected = built.get(section) or [{}, {}]
        parameters = inspect.signature(cls).parameters
        unknown = [key for key, each in parameters.items() if key not in arguments and str(each)[0] != "*"]
        required = [key for key in unknown if parameters[key].default is inspect.Parameter.empty]
        if absent := [f"`{key}`" for key in required if key not in numbers]:
            raise ForgeError(
                f"{cls.__name__} needs {listing(absent)}, which the checkpoint lacks. Put that {_in_config(section)}."
            )
        if unknown and not expected and not self.config.values:
            print(f"The run's files do not have {cls.__name__}'s {listing(unknown, 5)}, so the defaults are used.")
        different: list[str] = []
        for is_retry in (False, True):  # an attribute may also be computed from the argument of its name
            computed = {name.lstrip("_") for name in different} - {*required}
            guessed = {name: numbers[name] for name in unknown if name in numbers and name not in computed}
            instance = build(functools.partial(_instance, cls, arguments | guessed, needs_parsing=needs_parsing))
            different = [name for name, x in fingerprint(instance).items() if unknown and expected.get(name, x) != x]
            if not different or (is_retry and section in self.config.values):
                self._guessed = tuple(unknown) if section == "model" and built else self._guessed
                return instance
        raise _differs(section, cls, unknown, different)

    def _arguments(self, section: str, cls: type) -> tuple[dict[str, Any], bool]:
        """Return the config's arguments, the rest from the checkpoint, and whether they are in LightningCLI's form."""
        written, saved = arguments_in(self.config.section(section)), self._hyperparameters(section)
        parameters = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if (name := self._entries.get(f"{_ENTRY_PREFIXES[section]}hparams_name")) in parameters and name != "kwargs":
            saved = {str(name): saved}  # one argument holds them all
        kept = {key: value for key, value in saved.items() if key in parameters or (takes_any and key[0] != "_")}
        if unknown := [str(key)[:100] for key in written if key not in parameters and not takes_any]:
            raise ForgeError(f"{cls.__name__} has no argument `{unknown[0]}`.{suggest(unknown[0], parameters)}")
        for key in kept.keys() - written.keys():
            # Its default might build another model that the weights fit, and the file would then match that one.
            if checkpoints.holds_refused(kept[key]):
                raise ForgeError(
                    f"The checkpoint's hyperparameter `{key}` is an object that `weights_only=True` refuses. "
                    f"Give it {_in_config(section)}."
                )
        return kept | written, bool(written) or INSTANTIATOR in saved

    def _set_up(self, module: Any) -> None:
        """Attach the data module and the model to a Trainer that runs nothing, and set both up as `fit` does."""
        lightning, data = namespace_of(module), None
        arguments = dict(self._trainer_arguments)
        if not re.fullmatch(r"(bf)?\d+(-true|-mixed)?", str(arguments.get("precision"))):
            arguments["precision"] = None  # one that needs a plugin's own layers, which the file does not have
        trainer = idle_trainer(lightning, run_device(), **arguments)

        def build(constructor: Callable[[], Any]) -> Any:
            built = constructor()
            built.trainer = trainer
            built.prepare_data()
            built.setup("fit")
            return built

        try:
            if self.class_paths["data"] is not None:
                data = self._construct("data", self._class("data", lightning.LightningDataModule), build)
        except Exception as error:  # which matters only if the data turns out to be needed
            data, self._data_error = None, error
        attach_data(trainer, module, data)
        self._trainer = trainer
        try:
            module.prepare_data()
            module.setup("fit")
        except Exception as error:
            if self._data_error is not None:
                raise self._data_error from None
            if not self._lacks_data:
                raise
            raise ForgeError(f"`setup` raised {error!r} without the run's data module. Name it with --data.") from error


def _differs(section: str, cls: type, unknown: Sequence[str], different: Sequence[str]) -> ForgeError:
    return ForgeError(
        f"The run's files do not have {cls.__name__}'s {listing(unknown, 5)}, and without them it differs from the "
        f"run's in {listing([f'`{name}`' for name in different], 3)}. Give the run's config.yaml as --config, or put "
        f"those that the run set {_in_config(section)} (`{section}: {{}}` if it set none)."
    )


def _in_config(section: str) -> str:
    return f"under `{section}:` in the file that --config names"


def _instance(cls: type, arguments: dict[str, Any], *, needs_parsing: bool) -> Any:
    return cls(**constructor_arguments(cls, arguments) if needs_parsing else arguments)


def run_device() -> torch.device:
    """Fused layers run only on a GPU. The model stays on the CPU, and the export moves a replica."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
