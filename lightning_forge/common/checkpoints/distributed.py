"""Reading sharded checkpoints from one process. Both formats hold pickles, so they are trusted input."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lightning_forge.common.checkpoints.raw import open_without_read_ahead
from lightning_forge.common.checkpoints.source import Contents, Index, StoredTensor
from lightning_forge.common.checkpoints.torch_file import in_memory
from lightning_forge.common.files import is_local, join_inside, resolve


def read_distributed_checkpoint(folder: str) -> Contents:
    """Read a `torch.distributed.checkpoint` folder, whatever number of ranks wrote it."""
    reader = FileSystemReader(folder)
    reader.fs, reader.path = _AnyFileSystem(), folder
    metadata = reader.read_metadata()
    _check_files(folder, metadata.storage_data)
    reader.set_up_storage_reader(metadata, True)
    stored = metadata.state_dict_metadata
    paths = metadata.planner_data or {}
    # Lightning keeps the weights under "state_dict" or "model", beside the optimizers.
    sections = {path[0] for path in paths.values() if len(path) > 1}
    prefix = next((f"{name}." for name in ("state_dict", "model") if name in sections), "")
    contents = Contents()
    for name, item in stored.items():
        if not name.startswith(prefix):
            continue
        if isinstance(item, TensorStorageMetadata):
            read = functools.partial(_read_slice, reader, name, item)
            contents.tensors[name.removeprefix(prefix)] = StoredTensor(item.size, item.properties.dtype, read)
        else:
            *parents, last = paths[name][bool(prefix) :] if name in paths else [name]
            place: Any = contents.extra
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = _read_object(reader, name)
    return contents


def read_deepspeed_checkpoint(folder: str) -> Contents:
    """Read a ZeRO checkpoint folder with DeepSpeed's own converter, which loads it whole."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    if not is_local(folder):
        raise ValueError("DeepSpeed reads its checkpoints only from a local folder")
    return in_memory(get_fp32_state_dict_from_zero_checkpoint(resolve(folder)[1]))


class _AnyFileSystem(FileSystem):
    """Reads local paths and fsspec URLs. torch's own reader for URLs is private, and reads far ahead."""

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with open_without_read_ahead(path) as file:
            yield file

    def concat_path(self, path: Any, suffix: str) -> str:
        return join_inside(path, os.fspath(suffix))


def _check_files(folder: str, locations: dict[Any, Any]) -> None:
    filesystem, inner = resolve(folder)
    ends: dict[str, int] = {}
    for location in locations.values():
        ends[location.relative_path] = max(ends.get(location.relative_path, 0), location.offset + location.length)
    for name, end in ends.items():
        path = join_inside(inner, os.fspath(name))
        if not filesystem.exists(path) or filesystem.size(path) < end:
            raise EOFError(f"its shard {name} is missing or truncated")


class _Destination(DefaultLoadPlanner):
    """Takes what the reader reads, without the collectives of `dcp.load`."""

    value: Any

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        window = (slice(at, at + size) for at, size in zip(read_item.dest_offsets, read_item.lengths, strict=True))
        part: torch.Tensor = self.value[tuple(window)]
        return part

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.value = torch.load(value, weights_only=True)


def _read_slice(
    reader: FileSystemReader, name: str, item: TensorStorageMetadata, index: Index, out: torch.Tensor | None
) -> torch.Tensor:
    padded: Sequence[slice] = [*index, *[slice(None)] * (len(item.size) - len(index))]
    ranges = [range(size)[part] for part, size in zip(padded, item.size, strict=True)]
    sizes = torch.Size(map(len, ranges))
    result = torch.empty(sizes, dtype=item.properties.dtype, device="cpu") if out is None else out
    if sizes.numel():
        destination = _Destination()
        destination.value = result
        wanted = ChunkStorageMetadata(torch.Size(part.start for part in ranges), sizes)
        reader.read_data(LoadPlan(create_read_items_for_chunk_list(name, item, [wanted])), destination).wait()
    return result


def _read_object(reader: FileSystemReader, name: str) -> object:
    origin, where = torch.Size([0]), MetadataIndex(name)
    destination = _Destination()
    reader.read_data(
        LoadPlan([ReadItem(LoadItemType.BYTE_IO, where, origin, where, origin, origin)]), destination
    ).wait()
    return destination.value
