"""Reading what a run left behind: its LightningCLI config, and the hyperparameters in its checkpoint."""

import codecs
import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentError, ArgumentParser, get_loader

from lightning_forge.common.arguments import as_tuple, import_object, suggest
from lightning_forge.common.files import is_local, resolve
from lightning_forge.common.weights import open_weights
from lightning_forge.common.weights.refused import holds_refused, skipping_refused
from lightning_forge.errors import ForgeError

_ZIP = b"PK\x03\x04"
_SECTIONS = ("model", "data", "trainer")
_HYPERPARAMETERS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
_NAMES = {"model": "hparams_name", "data": "datamodule_hparams_name"}


class SavedRun:
    """A config, which may be empty, and a checkpoint."""

    def __init__(self, config: str | None, checkpoint: str) -> None:
        self.config = {} if config is None else _read_config(config)
        open_weights(checkpoint).close()  # a missing or damaged file is reported before a model is built for it
        self.checkpoint = checkpoint
        self._saved = _read_checkpoint(checkpoint)

    def export_arguments(self) -> list[dict[str, Any]]:
        """Return the arguments of each `Export` callback in the config."""
        callbacks = [
            each for each in as_tuple((self.config.get("trainer") or {}).get("callbacks")) if isinstance(each, dict)
        ]
        ours = [each for each in callbacks if str(each.get("class_path")).rpartition(".")[2] == "Export"]
        return [dict(each.get("init_args") or {}) for each in ours]

    def class_of(self, section: str, given: str | None, base: type) -> type | None:
        """Return the class of "model" or "data": that `given`, else the config's, else the checkpoint's."""
        written = self._section(section).get("class_path") or self._hyperparameters(section).get("_class_path")
        if (path := given or written) is None:
            return None
        try:
            cls = import_object(section, path)
        except ValueError as error:
            raise ForgeError(
                f"{error} Run from the folder of the training script, or name the class with --{section}."
            ) from error
        if not isinstance(cls, type) or not issubclass(cls, base):
            raise ForgeError(f"--{section} must name a class derived from {base.__name__}, and {path!r} is none.")
        return cls

    def build(self, section: str, cls: type) -> Any:
        """Construct `cls` from the config. The checkpoint supplies the rest, such as arguments that the CLI linked."""
        written, saved = self._section(section), self._hyperparameters(section)
        if "class_path" in written:
            written = (written.get("init_args") or {}) | (written.get("dict_kwargs") or {})
        parameters = inspect.signature(cls).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if (name := self._saved.get(_NAMES[section])) in parameters and name != "kwargs":
            saved = {str(name): saved}  # one argument holds them all
        kept = {key: value for key, value in saved.items() if key in parameters or (takes_any and key[0] != "_")}
        if unknown := [key for key in written if key not in parameters and not takes_any]:
            raise ForgeError(f"{cls.__name__} has no argument `{unknown[0]}`.{suggest(unknown[0], parameters)}")
        for key in (key for key in kept if key not in written):
            # Its default might build another model that the weights fit, and the file would then match that one.
            if holds_refused(kept[key]):
                raise ForgeError(
                    f"The checkpoint's hyperparameter `{key}` is an object that `weights_only=True` refuses. "
                    f"Give it under `{section}:` in the file that --config names."
                )
        try:
            # As LightningCLI does it, so that nested `class_path` entries become objects.
            arguments = _instantiated(cls, kept | written) if written or "_instantiator" in saved else kept
            inspect.signature(cls).bind(**arguments)
        except (ArgumentError, TypeError) as error:
            raise ForgeError(
                f"{cls.__name__} cannot be built from the config and the checkpoint's hyperparameters: {error}\n"
                f"Give its arguments under `{section}:` in the file that --config names."
            ) from error
        return cls(**arguments)

    def _section(self, section: str) -> dict[str, Any]:
        return dict(self.config.get(section) or {})

    def _hyperparameters(self, section: str) -> dict[str, Any]:
        saved = self._saved.get(_HYPERPARAMETERS[section])
        return dict(saved) if isinstance(saved, Mapping) else {}


def _instantiated(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    parser = ArgumentParser(exit_on_error=False)
    declared = {key.partition(".")[0] for key in parser.add_class_arguments(cls, fail_untyped=False)}
    parsed = parser.parse_object({key: value for key, value in arguments.items() if key in declared})
    return arguments | {key: value for key, value in vars(parser.instantiate(parsed)).items() if key in arguments}


def _read_config(path: str) -> dict[str, Any]:
    try:
        filesystem, inner = resolve(path)
        data = filesystem.cat_file(inner)
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        config = get_loader("yaml")(text)  # as LightningCLI reads it: `1e-3` is a number
    except (OSError, ImportError, ValueError, yaml.YAMLError) as error:
        raise ForgeError(f"Cannot read the config {path}: {error}") from error
    config = config.get("fit", config) if isinstance(config, dict) else config
    if not isinstance(config, dict) or config.keys().isdisjoint(_SECTIONS):
        raise ForgeError(f"{path} is not a LightningCLI config, which has `model`, `data` and `trainer` sections.")
    for section in _SECTIONS:
        if section not in config and (near := difflib.get_close_matches(section, list(map(str, config)), cutoff=0.75)):
            raise ForgeError(f"{path} has a section `{near[0]}`. Did you mean {section!r}?")
        if isinstance(config.get(section), str):
            config[section] = {"class_path": config[section]}
        if not isinstance(config.get(section), dict | None):
            raise ForgeError(f"In {path}, `{section}:` must hold names and values, not {config[section]!r}.")
    return config


def _read_checkpoint(path: str) -> Mapping[str, Any]:
    """Return a Lightning checkpoint without reading its tensors, and nothing for weights in any other form."""
    filesystem, inner = resolve(path)
    inner = f"{inner}/meta.pt" if filesystem.isdir(inner) else inner
    if not filesystem.isfile(inner) or filesystem.cat_file(inner, 0, len(_ZIP)) != _ZIP:
        return {}
    with filesystem.open(inner, "rb") as file, skipping_refused(file):
        if is_local(path):
            loaded = torch.load(inner, map_location="cpu", mmap=True, weights_only=True)
        else:
            loaded = torch.load(file, map_location="meta", weights_only=True)
    return loaded if isinstance(loaded, Mapping) else {}
