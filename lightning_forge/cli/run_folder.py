"""Finding a run's config and checkpoints in its log folder."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_forge.common.checkpoints import WeightsError, open_weights
from lightning_forge.common.files import resolve
from lightning_forge.common.names import listing
from lightning_forge.errors import ForgeError

_CONFIG = "config.yaml"
_UNKNOWN_STEP = -1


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
    versions = [name for name in _names_in(folder) if re.fullmatch(r"version_\d+", name)]
    if len(versions) > 1:
        raise ForgeError(f"{folder} holds several runs ({listing(versions, 5)}). Name one of them.")
    return posixpath.join(folder, versions[0]) if versions else folder


@dataclasses.dataclass(frozen=True)
class _Checkpoint:
    path: str
    step: int
    best_names: tuple[str, ...]  # one for each `ModelCheckpoint` that monitors a metric

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


def find_checkpoint(run: str, configured: Sequence[str], wanted: str | Mapping[str, str]) -> str:
    """Return the path of one of a run's checkpoints.

    Args:
        run: The log folder.
        configured: The folders that the config has `ModelCheckpoint` write to.
        wanted: "last", "best", or the metadata of an export's report, which names a checkpoint or a step.
    """
    folders = list(dict.fromkeys(configured or [posixpath.join(run, "checkpoints"), run]))
    paths = [posixpath.join(folder, name) for folder in folders for name in _names_in(folder) if name.endswith(".ckpt")]
    found = list(map(_read, paths))
    if not found:
        raise ForgeError(f"There is no checkpoint in {' or '.join(folders)}. Give its path with --checkpoint.")
    choose = f"Choose one with --checkpoint: {listing([checkpoint.path for checkpoint in found], 5)}."
    # Of those from one step, a checkpoint that names itself the best was saved after the metric was compared.
    found.sort(key=lambda checkpoint: (checkpoint.step, checkpoint.name in checkpoint.best_names), reverse=True)
    if isinstance(wanted, Mapping):
        matching = [
            checkpoint
            for checkpoint in found
            if wanted.get("checkpoint", checkpoint.name) == checkpoint.name
            and wanted.get("global_step", str(checkpoint.step)) == str(checkpoint.step)
        ]
        if not matching:
            source = wanted.get("checkpoint") or f"the weights of step {wanted['global_step']}"
            raise ForgeError(f"The file was exported from {source}, which the run no longer has. {choose}")
        return matching[0].path
    if configured and any(re.search(r"-v\d+\.ckpt$", checkpoint.name) for checkpoint in found):
        raise ForgeError(f"Several runs may have saved checkpoints in {' and '.join(folders)}. {choose}")
    if len(found) > 1 and found[-1].step == _UNKNOWN_STEP:
        raise ForgeError(f"{found[-1].path} does not say at which step it was saved. {choose}")
    if wanted == "last":
        return found[0].path
    if not found[0].best_names:
        raise ForgeError(f"The run has no best checkpoint, since no `ModelCheckpoint` monitored a metric. {choose}")
    for checkpoint in found:
        if checkpoint.name == found[0].best_names[0]:
            return checkpoint.path
    raise ForgeError(f"The run's best checkpoint, {found[0].best_names[0]}, is gone. {choose}")


def _read(path: str) -> _Checkpoint:
    try:
        with open_weights(path) as source:
            step = source.entries.get("global_step", lambda: _UNKNOWN_STEP)()
            states: dict[str, Any] = source.entries.get("callbacks", dict)()
    except WeightsError as error:
        raise ForgeError(f"{error}\nRemove that checkpoint, or give the path of another with --checkpoint.") from error
    ranked = [state for state in states.values() if isinstance(state, dict) and state.get("monitor")]
    best = [re.split(r"[\\/]", state["best_model_path"])[-1] for state in ranked if state.get("best_model_path")]
    return _Checkpoint(path, step, tuple(best))


def _names_in(folder: str) -> list[str]:
    filesystem, inner = resolve(folder)
    paths = filesystem.ls(inner, detail=False) if filesystem.isdir(inner) else []
    return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
