"""Locating the tensors of a safetensors file. The library's own reader takes only local files."""

import functools
import json

import safetensors.torch
import torch

from lightning_forge.common.checkpoints.raw import RawFile
from lightning_forge.common.checkpoints.source import Contents
from lightning_forge.common.names import listing

MAX_JSON_BYTES = 100_000_000  # the format's limit for a header


def is_safetensors(file: RawFile) -> bool:
    """Whether the file starts as the format does: the length of a JSON header, then the header."""
    return file.size > 8 and file.read_bytes(4, 5) == b"\0\0\0\0{"


def read_safetensors(file: RawFile) -> Contents:
    header_bytes = int.from_bytes(file.read_bytes(0, 8), "little")
    data_start = 8 + header_bytes
    if data_start > file.size:
        raise EOFError("the file is truncated within its header")
    if header_bytes > MAX_JSON_BYTES:
        raise ValueError(f"its header takes {header_bytes:,} bytes, which is more than the format allows")
    header = json.loads(file.read_bytes(8, header_bytes))
    header.pop("__metadata__", None)
    contents = Contents()
    cut_off = []
    for key, fields in header.items():
        layout = _layout(fields["dtype"], fields["shape"])
        begin, end = fields["data_offsets"]
        if begin < 0 or end - begin != layout.nbytes:
            raise ValueError(f"the header gives `{key}` a size that does not fit its shape")
        if data_start + end > file.size:
            cut_off.append(key)
        contents.tensors[key] = file.tensor(layout, data_start + begin)
    if cut_off:
        raise EOFError(f"the file is truncated, and lacks the data of {listing(cut_off, 10)}")
    return contents


def _layout(dtype: str, shape: list[int]) -> torch.Tensor:
    if dtype == "F4":  # the header counts values, and torch counts pairs of them
        return torch.empty([*shape[:-1], shape[-1] // 2], dtype=torch.float4_e2m1fn_x2, device="meta")
    return torch.empty(shape, dtype=_dtype(dtype), device="meta")


@functools.cache
def _dtype(name: str) -> torch.dtype:
    """Ask the library what a dtype's name means, by loading an empty tensor of it."""
    if name == "F8_E8M0":  # only the library's reader for files knows this one
        return torch.float8_e8m0fnu
    header = json.dumps({"empty": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    try:
        return safetensors.torch.load(len(header).to_bytes(8, "little") + header)["empty"].dtype
    except (KeyError, safetensors.SafetensorError) as error:
        raise ValueError(f"it holds a tensor of dtype {name}, which torch does not have") from error
