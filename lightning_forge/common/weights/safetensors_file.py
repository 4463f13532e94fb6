"""Locating the tensors of a safetensors file. The library's own reader takes only local files."""

import functools
import json

import safetensors.torch
import torch

from lightning_forge.common.names import listing
from lightning_forge.common.weights.raw import RawFile
from lightning_forge.common.weights.source import Contents


def is_safetensors(file: RawFile) -> bool:
    """Whether the file starts as the format does: the length of a JSON header, then the header."""
    return file.size > 8 and file.read_bytes(8, 1) == b"{" and file.read_bytes(4, 4) == bytes(4)


def read_safetensors(file: RawFile) -> Contents:
    header_bytes = int.from_bytes(file.read_bytes(0, 8), "little")
    data_start = 8 + header_bytes
    if data_start > file.size:
        raise EOFError("the file is truncated within its header")
    header = json.loads(file.read_bytes(8, header_bytes))
    header.pop("__metadata__", None)
    contents = Contents()
    cut_off = []
    for key, fields in header.items():
        layout = torch.empty(fields["shape"], dtype=_dtype(fields["dtype"]), device="meta")
        begin, end = fields["data_offsets"]
        if begin < 0 or end - begin != layout.nbytes:
            raise ValueError(f"the header gives `{key}` a size that does not fit its shape")
        if data_start + end > file.size:
            cut_off.append(key)
        contents.tensors[key] = file.entry(layout, data_start + begin)
    if cut_off:
        raise EOFError(f"the file is truncated, and lacks the data of {listing(cut_off, 10)}")
    return contents


@functools.cache
def _dtype(name: str) -> torch.dtype:
    """Ask the library what a dtype's name means, by loading an empty tensor of it."""
    header = json.dumps({"empty": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(len(header).to_bytes(8, "little") + header)["empty"].dtype
