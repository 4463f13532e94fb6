"""Reading the config that LightningCLI saved for a run."""

import codecs
import dataclasses
import difflib
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, Self

import yaml
from jsonargparse import ArgumentError, ArgumentParser, get_loader

from lightning_forge.callbacks.export import Export
from lightning_forge.cli import yaml_limits
from lightning_forge.cli.training_script import TrainingScript, find_training_scripts
from lightning_forge.common.arguments import as_tuple, import_object
from lightning_forge.common.files import resolve
from lightning_forge.errors import ForgeError, ForgeWarning

_SECTIONS = ("model", "data", "trainer")


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """A run's config, which is empty if it has none."""

    values: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> Self:
        """Read a config file, or raise `ForgeError`."""
        try:
            filesystem, inner = resolve(path)
            with filesystem.open(inner, "rb") as file:
                data = file.read(yaml_limits.MAX_BYTES + 1)
            if len(data) > yaml_limits.MAX_BYTES:
                raise ValueError(f"it is larger than {yaml_limits.MAX_BYTES >> 20} MiB")
            text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
            yaml_limits.check_size(text)
            values = get_loader("yaml")(text)  # as LightningCLI reads it: `1e-3` is a number
        except (OSError, ImportError, ValueError, yaml.YAMLError) as error:
            raise ForgeError(f"Cannot read the config {path}: {error!s:.400}") from error
        values = values.get("fit", values) if isinstance(values, dict) else values
        if not isinstance(values, dict) or values.keys().isdisjoint(_SECTIONS):
            raise ForgeError(f"{path} is not a LightningCLI config, which has `model`, `data` and `trainer` sections.")
        for name in _SECTIONS:
            if name not in values and (near := difflib.get_close_matches(name, list(map(str, values)), cutoff=0.75)):
                raise ForgeError(f"{path} has a section `{near[0]}`. Did you mean {name!r}?")
            if isinstance(values.get(name), str):
                values[name] = {"class_path": values[name]}
            if not isinstance(values.get(name), dict | None):
                raise ForgeError(f"In {path}, `{name}:` must hold names and values, not {values[name]!r:.100}.")
        return cls(values)

    @property
    def seed(self) -> int | None:
        """The seed that the run started with."""
        return seed if type(seed := self.values.get("seed_everything")) is int else None

    def section(self, name: str) -> dict[str, Any]:
        """Return "model", "data" or "trainer"."""
        return dict(self.values.get(name) or {})

    def checkpoint_folders(self) -> list[str]:
        """Return each `dirpath` that a callback was given."""
        return [str(arguments["dirpath"]) for _, arguments in self._callbacks() if arguments.get("dirpath")]

    def export_arguments(self) -> list[dict[str, Any]]:
        """Return the arguments of `Export` for each callback that is one, or is derived from it."""
        found = []
        for path, arguments in self._callbacks():
            cls = Export if path == "Export" else self._callback_class(path)
            if cls is Export:
                found.append(arguments)
            elif isinstance(cls, type) and issubclass(cls, Export):  # its constructor decides what `Export` gets
                found.append(_export_arguments_of(cls(**constructor_arguments(cls, arguments))))
        return found

    def class_in_script(self, section: str) -> str | None:
        """Return the import path that the training script gives for "model" or "data", if there is only one."""
        candidates = {path: script for script in self._scripts for path in script.classes(section)}
        return self._only(candidates, f"the {section} class") if section in self.values else None

    def importable(self, path: str) -> str:
        """Return a class path with `__main__` replaced by the training script that defines the class."""
        if not path.startswith("__main__."):
            return path
        candidates = {script.import_path(path.removeprefix("__main__.")): script for script in self._scripts}
        return self._only({found: script for found, script in candidates.items() if found}, path) or path

    @staticmethod
    def _only(candidates: dict[Any, TrainingScript], what: str) -> str | None:
        if len(candidates) != 1 or None in candidates:
            return None
        ((path, script),) = candidates.items()
        script.make_importable()
        print(f"Taking {path} for {what}, as {script.path} does.")
        return str(path)

    @functools.cached_property
    def _scripts(self) -> list[TrainingScript]:
        return find_training_scripts()

    def _callbacks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for entry in as_tuple(self.section("trainer").get("callbacks")):
            entry = entry if isinstance(entry, dict) else {"class_path": entry}
            yield str(entry.get("class_path")), arguments_in(entry)

    def _callback_class(self, path: str) -> object:
        if "." not in path:
            return None  # a short name, which LightningCLI writes out in full when it saves a config
        try:
            return import_object("class_path", self.importable(path))
        except ValueError as error:
            message = f"The callback {path} is ignored, even if it is an `Export`: {error.__cause__}."
            warnings.warn(message, ForgeWarning, stacklevel=1)
            return None


def arguments_in(section: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments in a section of a config, with or without a `class_path`."""
    if "class_path" not in section:
        return section
    parts = [section.get(name) or {} for name in ("init_args", "dict_kwargs")]
    if not all(isinstance(part, dict) for part in parts):
        raise ForgeError(f"The `init_args` of {section['class_path']!s:.100} must hold names and values.")
    return {name: value for part in parts for name, value in part.items()}


def constructor_arguments(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Check arguments and turn nested `class_path` entries into objects, as LightningCLI does."""
    parser = ArgumentParser(exit_on_error=False)
    try:
        declared = {key.partition(".")[0] for key in parser.add_class_arguments(cls, fail_untyped=False)}
        parsed = parser.parse_object({key: value for key, value in arguments.items() if key in declared})
        built = arguments | {key: value for key, value in vars(parser.instantiate(parsed)).items() if key in arguments}
        inspect.signature(cls).bind(**built)
    except (ArgumentError, TypeError) as error:
        raise ForgeError(f"{cls.__name__} cannot be built from the config: {error!s:.600}") from error
    return built


def _export_arguments_of(callback: Export) -> dict[str, Any]:
    weights = "best" if callback._best else callback._settings.weights
    return vars(callback._settings) | {"path": list(callback._paths), "inputs": callback._inputs, "weights": weights}
