"""Locating the tensors of a `torch.save` file: a state dict, or a checkpoint that holds one."""

import struct
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from lightning_forge.common.pytree import tree_leaves, tree_map_only
from lightning_forge.common.weights.raw import RawFile
from lightning_forge.common.weights.refused import holds_refused, skipping_refused
from lightning_forge.common.weights.source import Contents, Entry

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")


def read_torch_file(file: RawFile) -> Contents:
    if file.size < 4:
        raise EOFError("the file is empty or truncated")
    if file.read_bytes(0, 2) != b"PK":  # the format of torch 1.5 and earlier has no index, so it is loaded whole
        return in_memory(_state_dict(_load(file, "cpu")))
    offsets = _record_offsets(file)
    with skipping_refused(file.file):
        return _read_archive(file, offsets)


def _read_archive(file: RawFile, offsets: set[int]) -> Contents:
    try:
        state = _state_dict(_load(file, "meta"))
    except (NotImplementedError, AssertionError):  # quantized tensors, or an archive that was packed again
        return in_memory(_state_dict(_load(file, "cpu")))
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    if not all(_is_plain(tensor) and _offset(tensor) in offsets for tensor in tensors):
        return in_memory(_state_dict(_load(file, "cpu")))

    def entry(tensor: torch.Tensor) -> Entry:
        return file.entry(tensor.detach(), _offset(tensor))

    contents = Contents()
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            contents.tensors[key] = entry(value)
        else:
            contents.extra[key] = tree_map_only(torch.Tensor, lambda tensor: entry(tensor).read(()), value)
    return contents


def in_memory(state: Mapping[str, Any]) -> Contents:
    return Contents(
        {key: Entry.in_memory(value) for key, value in state.items() if isinstance(value, torch.Tensor)},
        {key: value for key, value in state.items() if not isinstance(value, torch.Tensor)},
    )


def _load(file: RawFile, device: str) -> Any:
    file.file.seek(0)
    return torch.load(file.file, map_location=device, weights_only=True)


def _state_dict(loaded: Any) -> dict[str, Any]:
    if isinstance(loaded, Mapping):
        loaded = next((loaded[key] for key in _STATE_KEYS if isinstance(loaded.get(key), Mapping)), loaded)
    if not isinstance(loaded, Mapping) or not any(isinstance(value, torch.Tensor) for value in loaded.values()):
        raise ValueError("it holds no state dict; save `module.state_dict()`, not the module")
    refused = [key for key, value in loaded.items() if holds_refused(value)]
    if refused:
        raise ValueError(
            f"{', '.join(refused)} hold objects that `weights_only=True` refuses; if you trust the file, allow their "
            "classes with `torch.serialization.add_safe_globals`"
        )
    return dict(loaded)


def _is_plain(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_conj() or tensor.is_neg())


def _offset(tensor: torch.Tensor) -> int:
    # Private: `torch.load` notes where each meta storage's data lies. Without it, the file is loaded whole.
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None) or -1


def _record_offsets(file: RawFile) -> set[int]:
    """Where the data of each storage that can be copied as it is begins. torch only calculates these offsets."""
    try:
        archive = zipfile.ZipFile(file.file)
    except zipfile.BadZipFile as error:
        raise EOFError("the file is truncated or damaged") from error
    offsets = set()
    with archive:
        for record in archive.infolist():
            if record.filename.endswith("/byteorder") and archive.read(record).decode() != sys.byteorder:
                return set()
            if "/data/" in record.filename and record.compress_type == zipfile.ZIP_STORED:
                lengths = struct.unpack("<HH", file.read_bytes(record.header_offset + 26, 4))
                offsets.add(record.header_offset + 30 + sum(lengths))
    return offsets
