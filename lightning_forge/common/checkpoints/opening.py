"""Telling checkpoint formats apart, and turning a fault in one into a single clear error."""

import contextlib
import json
import os
import pickle
import posixpath
import warnings
from collections.abc import Iterator

from lightning_forge.common.checkpoints.raw import RawFile, open_without_read_ahead
from lightning_forge.common.checkpoints.safetensors_file import MAX_JSON_BYTES, is_safetensors, read_safetensors
from lightning_forge.common.checkpoints.source import Contents, WeightsError, WeightSource
from lightning_forge.common.checkpoints.torch_file import read_entries, read_torch_file
from lightning_forge.common.files import PathLike, absolute, join_inside, resolve
from lightning_forge.common.names import listing
from lightning_forge.errors import ForgeWarning, safe_cause, without_secrets

_INDEX = ".index.json"
# What to look for in a folder, best first.
_FOLDER_FILES = (".safetensors.index.json", ".safetensors", ".bin.index.json", "pytorch_model.bin", ".ckpt", ".pt")


def open_weights(path: PathLike) -> WeightSource:
    """Open a checkpoint, local or remote, without reading its tensors.

    `path` is a Lightning checkpoint, a `torch.save` state dict, a safetensors file, an index of shards, a folder with
    one of those, or a distributed or DeepSpeed checkpoint folder. Raises `WeightsError` for anything wrong with it.
    """
    text = os.fspath(path)
    with contextlib.ExitStack() as files:
        with _explained(text):
            contents = _read(text, files)
        return WeightSource(text, contents, files.pop_all().close)


def _read(path: str, files: contextlib.ExitStack) -> Contents:
    filesystem, inner = resolve(path)
    if filesystem.isdir(inner):
        return _read_folder(path, files)
    if not filesystem.exists(inner):
        raise FileNotFoundError("it does not exist")
    if path.lower().endswith(".json"):
        return _read_index(path, files)
    return _read_file(path, files)


def _open_file(path: str, files: contextlib.ExitStack) -> RawFile:
    return RawFile(path, files.enter_context(open_without_read_ahead(path)))


def _read_file(path: str, files: contextlib.ExitStack) -> Contents:
    file = _open_file(path, files)
    return read_safetensors(file) if is_safetensors(file) else read_torch_file(file)


def _read_folder(folder: str, files: contextlib.ExitStack) -> Contents:
    filesystem, inner = resolve(folder)
    names = sorted(posixpath.basename(name.rstrip("/")) for name in filesystem.ls(inner, detail=False))
    if ".metadata" in names or "latest" in names:
        from lightning_forge.common.checkpoints import distributed

        if ".metadata" not in names:
            return distributed.read_deepspeed_checkpoint(folder)
        contents = distributed.read_distributed_checkpoint(folder)
        if "meta.pt" in names:  # where Lightning keeps all but the weights and the optimizers
            contents.entries = read_entries(_open_file(join_inside(folder, "meta.pt"), files))
        return contents
    for ending in _FOLDER_FILES:
        found = [name for name in names if name.lower().endswith(ending) and not _is_superseded(folder, name, names)]
        if len(found) > 1 and "model.safetensors" in found:
            found = ["model.safetensors"]
        if len(found) > 1:
            raise ValueError(f"the folder holds several candidates ({listing(found, 5)}) and no index; name one file")
        if found:
            return _read(join_inside(folder, found[0]), files)
    raise FileNotFoundError(f"the folder holds no checkpoint, only: {listing(names, 10) or 'nothing'}")


def _is_superseded(folder: str, name: str, names: list[str]) -> bool:
    """Whether `name` is an index that an earlier save left beside a single file, which `from_pretrained` prefers."""
    single = name.removesuffix(_INDEX)
    if single == name or single not in names:
        return False
    if any(other.startswith(f"{posixpath.splitext(single)[0]}-") for other in names):
        message = f"{folder} holds both {single} and shards. Reading {single}; name {name} to read the shards."
        warnings.warn(message, ForgeWarning, stacklevel=1)
    return True


def _read_index(path: str, files: contextlib.ExitStack) -> Contents:
    filesystem, inner = resolve(path)
    if (size := filesystem.size(inner)) > MAX_JSON_BYTES:
        raise ValueError(f"at {size:,} bytes it is too large for an index of shards")
    index = json.loads(filesystem.cat_file(inner))
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError('it is not an index of shards, which has a "weight_map" from keys to file names')
    folder = posixpath.dirname(absolute(path))
    shards = {}
    for name in dict.fromkeys(places.values()):
        shard = join_inside(folder, name)
        if not filesystem.exists(resolve(shard)[1]):
            raise FileNotFoundError(f"its shard {name} does not exist")
        with _explained(shard):
            shards[name] = _read_file(shard, files)
    contents = Contents()
    for key, name in places.items():
        if key in shards[name].tensors:
            contents.tensors[key] = shards[name].tensors[key]
        elif key in shards[name].extra:
            contents.extra[key] = shards[name].extra[key]
        else:
            raise ValueError(f"it places `{key}` in {name}, which does not hold it")
    return contents


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except WeightsError:
        raise
    except pickle.UnpicklingError as error:
        raise WeightsError(
            f"Cannot read weights from {path}: it is not a checkpoint, or it holds objects that `weights_only=True` "
            "refuses. If you trust the file, load it yourself and save its state dict alone."
        ) from safe_cause(error)
    except Exception as error:  # a damaged file can make a parser raise anything
        cause = str(error).rstrip(".") if isinstance(error, OSError | EOFError | ValueError) else repr(error)
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else cause
        cause = without_secrets(cause)
        cause = cause if len(cause) <= 500 else f"{cause[:400]} ... {cause[-80:]}"
        raise WeightsError(
            f"Cannot read weights from {path}: {cause}. Check the path, and that the file was written or copied whole."
        ) from safe_cause(error)
