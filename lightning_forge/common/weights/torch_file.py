"""Locating the tensors of a `torch.save` file: a state dict, or a checkpoint that holds one."""

import struct
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from lightning_forge.common.pytree import tree_leaves, tree_map_only
from lightning_forge.common.weights.raw import RawFile
from lightning_forge.common.weights.source import Contents, Entry

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")


def read_torch_file(file: RawFile) -> Contents:
    if file.size < 4:
        raise EOFError("the file is empty or truncated")
    if file.read_bytes(0, 2) != b"PK":  # the format of torch 1.5 and earlier has no index, so it is loaded whole
        return in_memory(_state_dict(_load(file, "cpu", skip=[])))
    offsets = _record_offsets(file)
    file.file.seek(0)
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(file.file)
    try:
        state = _state_dict(_load(file, "meta", unknown))
    except (NotImplementedError, AssertionError):  # quantized tensors, or an archive that was packed again
        return in_memory(_state_dict(_load(file, "cpu", unknown)))
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    if not all(_is_plain(tensor) and _offset(tensor) in offsets for tensor in tensors):
        return in_memory(_state_dict(_load(file, "cpu", unknown)))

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


class _Skipped:
    """Stands in for an object that `weights_only=True` refuses, such as a config among the hyperparameters."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _load(file: RawFile, device: str, skip: list[str]) -> Any:
    file.file.seek(0)
    with torch.serialization.safe_globals([(_Skipped, name) for name in skip]):
        return torch.load(file.file, map_location=device, weights_only=True)


def _state_dict(loaded: Any) -> dict[str, Any]:
    if isinstance(loaded, Mapping):
        loaded = next((loaded[key] for key in _STATE_KEYS if isinstance(loaded.get(key), Mapping)), loaded)
    if not isinstance(loaded, Mapping) or not any(isinstance(value, torch.Tensor) for value in loaded.values()):
        raise ValueError("it holds no state dict; save `module.state_dict()`, not the module")
    refused = [key for key, value in loaded.items() if any(isinstance(leaf, _Skipped) for leaf in tree_leaves(value))]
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
