"""Finding a run's config and checkpoints in its log folder."""

import dataclasses
import functools
import posixpath
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any, Self

from lightning_forge.callbacks.export.record import KEY, RunRecord, folder_key
from lightning_forge.callbacks.export.recovery import PREFIX
from lightning_forge.cli.run_config import RunConfig, arguments_in
from lightning_forge.common.checkpoints import WeightsError, open_weights
from lightning_forge.common.files import absolute, name_of, resolve
from lightning_forge.common.names import listing
from lightning_forge.errors import ForgeError

_CONFIG = "config.yaml"
_UNKNOWN_STEP = -1
_ENTRIES = ("global_step", "callbacks", "hyper_parameters", KEY)


def is_folder(path: str) -> bool:
    """Whether `path` is a local or remote folder."""
    filesystem, inner = resolve(path)
    return bool(filesystem.isdir(inner))


def is_checkpoint(path: str) -> bool:
    """Whether `path` stands for weights and not for a run. A distributed checkpoint is a folder."""
    return not is_folder(path) or path.rstrip("/").endswith(".ckpt") or ".metadata" in _names_in(path)


def run_of(file: str) -> str:
    """Return the log folder that an exported file or a checkpoint lies in."""
    folder = posixpath.dirname(file.rstrip("/"))
    return (posixpath.dirname(folder) if posixpath.basename(folder) == "checkpoints" else folder) or "."


def config_in(folder: str) -> str | None:
    """Return the config that LightningCLI saved in a log folder, if there is one."""
    return posixpath.join(folder, _CONFIG) if _CONFIG in _names_in(folder) else None


def single_run(folder: str) -> str:
    """Return `folder`, or the only `version_N` in it."""
    versions = list(filter(is_version, _names_in(folder)))
    if len(versions) > 1:
        raise ForgeError(f"{folder} holds several runs ({listing(versions, 5)}). Name one of them.")
    return posixpath.join(folder, versions[0]) if versions else folder


def is_version(folder: str) -> bool:
    """Whether a logger made `folder` for one run."""
    return bool(re.fullmatch(r"version_\d+", name_of(absolute(folder))))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint tells of its run.

    Attributes:
        best_names: The best checkpoint's name, for each `ModelCheckpoint` that monitors a metric.
        known_names: The names of all checkpoints that the `ModelCheckpoint` callbacks kept when it was saved.
    """

    path: str
    step: int
    best_names: tuple[str, ...]
    known_names: frozenset[str]
    hyperparameters: Mapping[str, Any]
    record: RunRecord

    @classmethod
    def read(cls, path: str) -> Self:
        """Read all but the weights."""
        with open_weights(path) as source:
            entry = {name: source.entries[name](allow_refused=True) for name in _ENTRIES if name in source.entries}
        states = [state for state in entry.get("callbacks", {}).values() if isinstance(state, dict)]
        best = [state["best_model_path"] for state in states if state.get("monitor") and state.get("best_model_path")]
        known = [each for state in states for each in state.get("best_k_models", ())]
        known += [state.get(key) or "" for state in states for key in ("best_model_path", "last_model_path")]
        saved = entry.get("hyper_parameters")
        return cls(
            path,
            entry.get("global_step", _UNKNOWN_STEP),
            tuple(PureWindowsPath(each).name for each in best),
            frozenset(PureWindowsPath(each).name for each in known),
            saved if isinstance(saved, Mapping) else {},
            RunRecord.parse(entry.get(KEY)),
        )

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def is_recovery(self) -> bool:
        return self.name.startswith(PREFIX)


class RunFolder:
    """A run's folder, and the checkpoints that are the run's own."""

    def __init__(self, path: str, config: RunConfig) -> None:
        self.path, self._config = path, config
        self._inside = [posixpath.join(path, "checkpoints"), path]
        self._folders = list(dict.fromkeys(config.checkpoint_folders() or self._inside))

    def record(self) -> RunRecord:
        """Return the record in the run's latest checkpoint that has one."""
        return next((each.record for each in self._own if each.record.run), RunRecord())

    def find(self, wanted: str) -> Checkpoint:
        """Return the "last" or the "best" checkpoint, or the one of that name. Raises unless it is surely the run's."""
        own = self._require_own()
        if self._may_be_mixed():
            raise ForgeError(
                f"Several runs may have saved checkpoints in {' and '.join(self._folders)}. {self._choose}"
            )
        if len(own) > 1 and own[-1].step == _UNKNOWN_STEP:
            raise ForgeError(f"{own[-1].path} does not say at which step it was saved. {self._choose}")
        if wanted == "last":
            return own[0]
        name = next((each.best_names[0] for each in own if each.best_names), None) if wanted == "best" else wanted
        if name is None:
            raise ForgeError(f"The run has no best checkpoint: no `ModelCheckpoint` monitored a metric. {self._choose}")
        # The best may be from the run that this one resumed.
        related = (each for each in self._all if each in own or each.record.run == own[0].record.run != "")
        if found := next((each for each in related if each.name == name), None):
            return found
        raise ForgeError(f"The run's {'best ' * (wanted == 'best')}checkpoint, {name}, is gone. {self._choose}")

    def source_of(self, metadata: Mapping[str, str]) -> Checkpoint:
        """Return the checkpoint with the name or the step that an export's report gives."""
        self._require_own()
        for each in (*self._own, *self._all):
            is_named = metadata.get("checkpoint", each.name) == each.name
            if is_named and metadata.get("global_step", str(each.step)) == str(each.step):
                return each
        source = metadata.get("checkpoint") or f"the weights of step {metadata['global_step']}"
        raise ForgeError(f"The file was exported from {source}, which the run no longer has. {self._choose}")

    @functools.cached_property
    def _all(self) -> list[Checkpoint]:
        """The latest first. Of one step, that is a recovery checkpoint, and then one that names itself the best."""
        places = [(folder, name) for folder in self._folders for name in _names_in(folder)]
        places += [(self.path, name) for name in _names_in(self.path) if name.startswith(PREFIX)]
        try:
            found = [Checkpoint.read(posixpath.join(*at)) for at in dict.fromkeys(places) if at[1].endswith(".ckpt")]
        except WeightsError as error:
            raise ForgeError(
                f"{error}\nRemove that checkpoint, or give the path of another with --checkpoint."
            ) from error
        return sorted(found, key=lambda x: (x.step, x.is_recovery, x.name in x.best_names), reverse=True)

    @functools.cached_property
    def _own(self) -> list[Checkpoint]:
        """A checkpoint outside the folder is another run's if its record says so, or if this run's have a record."""
        key = folder_key(self.path)
        wanted = key if any(each.record.folder == key for each in self._all) else ""
        return [each for each in self._all if self._is_inside(each) or each.record.folder == wanted]

    def _is_inside(self, checkpoint: Checkpoint) -> bool:
        return absolute(posixpath.dirname(checkpoint.path)) in map(absolute, self._inside)

    def _may_be_mixed(self) -> bool:
        """Checkpoints without a record count as the run's only while nothing speaks for another run."""
        own, runs = self._own, {each.record.run for each in self._own}
        if is_version(self.path) and all(map(self._is_inside, own)):
            return len(runs - {""}) > 1
        if runs != {""}:
            return len(runs) > 1
        saved = [each for each in own if not each.is_recovery]
        known = {name for each in saved if each.step == saved[0].step for name in (each.name, *each.known_names)}
        given, stored = arguments_in(self._config.section("model")), own[0].hyperparameters
        is_shared = bool(self._config.checkpoint_folders())
        return (
            any(re.search(r"-v\d+\.ckpt$", each.name) for each in saved)
            or (is_shared and not self._config.keeps_all_checkpoints() and any(x.name not in known for x in saved))
            or any(type(x) in (int, float) and stored.get(name, x) != x for name, x in given.items() if is_shared)
            or (is_shared and any(map(self._shares_a_folder, self._other_versions())))
        )

    def _other_versions(self) -> list[str]:
        parent, name = posixpath.split(absolute(self.path).rstrip("/"))
        return [posixpath.join(parent, other) for other in _names_in(parent) if other != name and is_version(other)]

    def _shares_a_folder(self, other: str) -> bool:
        if (path := config_in(other)) is None:
            return False
        return not {*map(absolute, RunConfig.read(path).checkpoint_folders())}.isdisjoint(map(absolute, self._folders))

    def _require_own(self) -> list[Checkpoint]:
        if not self._all:
            raise ForgeError(
                f"There is no checkpoint in {' or '.join(self._folders)}. Give its path with --checkpoint."
            )
        if not self._own:
            raise ForgeError(f"The checkpoints in {' and '.join(self._folders)} are of other runs. {self._choose}")
        return self._own

    @property
    def _choose(self) -> str:
        return f"Choose one with --checkpoint: {listing([checkpoint.path for checkpoint in self._all], 5)}."


def _names_in(folder: str) -> list[str]:
    filesystem, inner = resolve(folder)
    paths = filesystem.ls(inner, detail=False) if filesystem.isdir(inner) else []
    return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
