"""Locating the tensors of a `torch.save` file: a state dict, or a checkpoint that holds one."""

import bisect
import functools
import logging
import struct
import sys
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common._torch import EXTRA_STATE, tree_leaves, tree_map_only
from lightning_forge.common.checkpoints import _torch
from lightning_forge.common.checkpoints.raw import RawFile
from lightning_forge.common.checkpoints.refused import holds_refused, skipping_refused
from lightning_forge.common.checkpoints.source import Contents, StoredTensor, WeightsError
from lightning_forge.common.names import listing

_log = logging.getLogger(__name__)

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")
_MAX_NESTING = 4
_ZIP_HEADER_BYTES = 30
_ALLOW = "if you trust the file, allow their classes with `torch.serialization.add_safe_globals`"


def read_torch_file(file: RawFile) -> Contents:
    state, entries, is_loaded = _open(file)
    contents = in_memory(state) if is_loaded else _on_disk(file, state)
    contents.entries = {key: functools.partial(_read_entry, file, key, value) for key, value in entries.items()}
    return contents


def read_entries(file: RawFile) -> dict[str, Callable[..., Any]]:
    """A function that reads each entry of a saved dict."""
    with skipping_refused(file.file):
        entries = _load_whole(file)
    return {key: functools.partial(_read_entry, file, key, value) for key, value in entries.items()}


def in_memory(state: Mapping[str, Any]) -> Contents:
    return Contents(
        {key: StoredTensor.in_memory(value) for key, value in state.items() if isinstance(value, Tensor)},
        {key: value for key, value in state.items() if not isinstance(value, Tensor)},
        _torch.metadata_of(state),
    )


def _on_disk(file: RawFile, state: Mapping[str, Any]) -> Contents:
    return Contents(
        {key: _locate(file, value) for key, value in state.items() if isinstance(value, Tensor)},
        {key: _with_data(file, value) for key, value in state.items() if not isinstance(value, Tensor)},
        _torch.metadata_of(state),
    )


def _open(file: RawFile) -> tuple[Mapping[str, Any], dict[str, Any], bool]:
    """The state dict, the other entries, and whether the file had to be loaded whole. If not, the tensors are meta."""
    if file.size < 4:
        raise EOFError("the file is empty or truncated")
    if file.read_bytes(0, 2) != b"PK":  # the format of torch 1.5 and earlier has no index
        return *_split(_load_whole(file)), True
    records = _records(file)
    with skipping_refused(file.file):
        try:
            state, entries = _split(torch.load(file.file, map_location="meta", weights_only=True))
            if _can_locate(file, records, state):
                return state, entries, False
        except (NotImplementedError, AssertionError):  # quantized tensors, or an archive that was packed again
            _log.debug("Loading the checkpoint whole", exc_info=True)
        return *_split(_load_whole(file)), True


def _load_whole(file: RawFile) -> Any:
    return torch.load(file.rewound(), map_location="cpu", weights_only=True)


def _read_entry(file: RawFile, key: str, value: Any, *, allow_refused: bool = False) -> Any:
    if holds_refused(value) and not allow_refused:
        raise WeightsError(f"The checkpoint's entry `{key}` holds objects that `weights_only=True` refuses; {_ALLOW}.")
    if not any(tensor.is_meta for tensor in _tensors(value)):
        return value
    if _can_locate(file, _records(file), value):
        return _with_data(file, value)
    with skipping_refused(file.file):
        return _load_whole(file)[key]


def _split(loaded: Any) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The state dict in what was saved, and the entries beside it."""
    path = _path_to_state(loaded, _MAX_NESTING)
    if path is None:
        raise ValueError("it holds no state dict; save `module.state_dict()`, not the module")
    state = functools.reduce(lambda inner, key: inner[key], path, loaded)
    if refused := [key for key, value in state.items() if holds_refused(value)]:
        raise ValueError(f"{listing(refused, 5)} hold objects that `weights_only=True` refuses; {_ALLOW}")
    return state, {key: value for key, value in loaded.items() if key != path[0]} if path else {}


def _path_to_state(value: Any, depth: int) -> list[str] | None:
    """The keys that lead to the state dict: under a usual name, under the only key that has one, or none at all."""
    if not isinstance(value, Mapping) or not depth or not all(isinstance(key, str) for key in value):
        return None
    inner = {key: _path_to_state(item, depth - 1) for key, item in value.items() if not key.endswith(EXTRA_STATE)}
    paths = {key: [key, *path] for key, path in inner.items() if path is not None}
    if usual := next((key for key in _STATE_KEYS if key in paths), None):
        return paths[usual]
    own = sum(isinstance(item, Tensor) for item in value.values())
    if own and all(len(_tensors(value[key])) <= own for key in paths):
        return []
    if len(paths) > 1 and depth == _MAX_NESTING:
        raise ValueError(f"it holds several state dicts ({listing(list(paths), 5)}); save the one that you want alone")
    return next(iter(paths.values())) if len(paths) == 1 else None


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(dict(value) if isinstance(value, Mapping) else value) if torch.is_tensor(leaf)]


def _locate(file: RawFile, tensor: Tensor) -> StoredTensor:
    return file.tensor(tensor.detach(), _torch.file_offset(tensor) or 0)


def _with_data(file: RawFile, value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: _locate(file, tensor).read((), None), value)


def _records(file: RawFile) -> list[int]:
    """Where the header of each storage that can be copied as it is begins, in rising order."""
    try:
        archive = zipfile.ZipFile(file.file)
    except zipfile.BadZipFile as error:
        raise EOFError("the file is truncated or damaged") from error
    with archive:
        records = archive.infolist()
        if any(r.filename.endswith("/byteorder") and archive.read(r).decode() != sys.byteorder for r in records):
            return []
    return sorted(r.header_offset for r in records if "/data/" in r.filename and r.compress_type == zipfile.ZIP_STORED)


def _can_locate(file: RawFile, records: list[int], value: Any) -> bool:
    """Whether the tensors in `value` are plain, and their data is where torch, which only calculates that, says."""
    tensors = _tensors(value)
    if not records or not all(map(_is_plain, tensors)):
        return False
    offsets = sorted({_torch.file_offset(tensor) or 0 for tensor in tensors})
    headers = [records[bisect.bisect(records, offset) - 1] for offset in offsets]
    lengths = file.read_ranges([(header + _ZIP_HEADER_BYTES - 4, 4) for header in headers])  # of its name and padding
    found = (at + _ZIP_HEADER_BYTES + sum(struct.unpack("<HH", two)) for at, two in zip(headers, lengths, strict=True))
    return list(found) == offsets


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_conj() or tensor.is_neg())
