"""Telling checkpoint formats apart, and turning a fault in one into a single clear error."""

import contextlib
import json
import os
import pickle
import posixpath
from collections.abc import Iterator

from lightning_forge.common.files import PathLike, join_inside, resolve
from lightning_forge.common.weights.raw import RawFile
from lightning_forge.common.weights.safetensors_file import is_safetensors, read_safetensors
from lightning_forge.common.weights.source import Contents, WeightsError, WeightSource
from lightning_forge.common.weights.torch_file import read_torch_file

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


def _read_file(path: str, files: contextlib.ExitStack) -> Contents:
    file = RawFile(path)
    files.callback(file.close)
    return read_safetensors(file) if is_safetensors(file) else read_torch_file(file)


def _read_folder(folder: str, files: contextlib.ExitStack) -> Contents:
    filesystem, inner = resolve(folder)
    names = sorted(posixpath.basename(name.rstrip("/")) for name in filesystem.ls(inner, detail=False))
    if ".metadata" in names or "latest" in names:
        from lightning_forge.common.weights import distributed  # slow to import

        read = (
            distributed.read_distributed_checkpoint if ".metadata" in names else distributed.read_deepspeed_checkpoint
        )
        return read(folder)
    for ending in _FOLDER_FILES:
        found = [name for name in names if name.lower().endswith(ending)]
        if len(found) > 1:
            raise ValueError(f"the folder holds several candidates ({', '.join(found)}) and no index; name one file")
        if found:
            return _read(join_inside(folder, found[0]), files)
    raise FileNotFoundError(f"the folder holds no checkpoint, only: {', '.join(names[:10]) or 'nothing'}")


def _read_index(path: str, files: contextlib.ExitStack) -> Contents:
    filesystem, inner = resolve(path)
    index = json.loads(filesystem.cat_file(inner).decode("utf-8-sig"))
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise ValueError('it is not an index of shards, which has a "weight_map"')
    folder = posixpath.dirname(path if "://" in path else inner)
    paths = {name: join_inside(folder, name) for name in index["weight_map"].values()}
    if missing := [name for name, shard in paths.items() if not filesystem.exists(resolve(shard)[1])]:
        raise FileNotFoundError(f"its shards {', '.join(missing)} do not exist")
    shards = {}
    for name, shard in paths.items():
        with _explained(shard):
            shards[name] = _read_file(shard, files)
    contents = Contents()
    for key, name in index["weight_map"].items():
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
        ) from error
    except Exception as error:  # a damaged file can make a parser raise anything
        cause = str(error).rstrip(".") if isinstance(error, OSError | EOFError | ValueError) else repr(error)
        raise WeightsError(
            f"Cannot read weights from {path}: {cause}. Check the path, and that the file was written or copied whole."
        ) from error
