"""Reading the config that LightningCLI saved for a run."""

import dataclasses
import difflib
import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any, Self

import yaml
from jsonargparse import ArgumentError, ArgumentParser, get_loader

from lightning_forge.callbacks.export import Export
from lightning_forge.cli import yaml_limits
from lightning_forge.common.arguments import as_tuple, import_object
from lightning_forge.common.files import read_small, resolve
from lightning_forge.errors import ForgeError, ForgeWarning, safe_cause

_SECTIONS = ("model", "data", "trainer")
_ONLY_IN_A_FIT = ("preflight", "on_failure")


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """A run's config, which is empty if it has none."""

    values: dict[str, Any]
    has_header: bool = False

    @classmethod
    def read(cls, path: str) -> Self:
        """Read a config file, or raise `ForgeError`."""
        try:
            data = read_small(*resolve(path))
            text = data.decode(str(yaml.reader.Reader(data).encoding))
            yaml_limits.check_size(text)
            values = get_loader("yaml")(text)  # as LightningCLI reads it: `1e-3` is a number
        except (OSError, ImportError, ValueError, yaml.YAMLError) as error:
            raise ForgeError(f"Cannot read the config {path}: {error!s:.400}") from safe_cause(error)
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
        return cls(values, bool(re.match(r"\W*(lightning.pytorch|pytorch_lightning)==", text)))

    @property
    def seed(self) -> int | None:
        """The seed that the run started with."""
        return seed if type(seed := self.values.get("seed_everything")) is int else None

    def section(self, name: str) -> dict[str, Any]:
        """Return "model", "data" or "trainer"."""
        return dict(self.values.get(name) or {})

    @property
    def is_lightning(self) -> bool:
        """Whether LightningCLI saved it, or it names a model as such a config does."""
        return self.has_header or "class_path" in self.section("model")

    def checkpoint_folders(self) -> list[str]:
        """Return each `dirpath` that a callback was given."""
        return [str(arguments["dirpath"]) for _, arguments in self._callbacks() if arguments.get("dirpath")]

    def keeps_all_checkpoints(self) -> bool:
        """Whether a `ModelCheckpoint` has `save_top_k: -1`."""
        return any(arguments.get("save_top_k") == -1 for _, arguments in self._callbacks())

    def export_arguments(self) -> list[dict[str, Any]]:
        """Return the arguments of `Export` for each callback that is one, or is derived from it."""
        found = []
        for path, arguments in self._callbacks():
            cls = Export if path == "Export" else self._callback_class(path)
            if cls is Export:
                found.append({name: value for name, value in arguments.items() if name not in _ONLY_IN_A_FIT})
            elif isinstance(cls, type) and issubclass(cls, Export):  # its constructor decides what `Export` gets
                found.append(cls(**constructor_arguments(cls, arguments))._task.arguments)
        return found

    def _callbacks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for entry in as_tuple(self.section("trainer").get("callbacks")):
            entry = entry if isinstance(entry, dict) else {"class_path": entry}
            yield str(entry.get("class_path")), arguments_in(entry)

    def _callback_class(self, path: str) -> object:
        if "." not in path:
            return None  # a short name, which LightningCLI writes out in full when it saves a config
        try:
            return import_object("class_path", path)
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


def in_script(value: Any, script: str | None) -> Any:
    """Return plain data with each import path that starts with `__main__` pointing into the module `script`."""

    def moved(item: Any) -> Any:
        if isinstance(item, dict):
            return {moved(key): moved(each) for key, each in item.items()}
        if isinstance(item, list):
            return list(map(moved, item))
        return re.sub(r"^__main__(?=[.:])", str(script), item) if isinstance(item, str) else item

    return moved(value) if script else value
