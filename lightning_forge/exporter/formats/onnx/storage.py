"""Writing ONNX files one weight at a time. Child processes import this, so it does not import torch.

For a single file, `onnx_ir.save` holds the weights twice more: once in the message, and once serialized. On 256 MiB of
weights its peak is 528 MiB, and this writer's 2 MiB. A data file is named after its checksum, which writing it here
gives without reading gigabytes again.
"""

import glob
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from onnxscript import ir

from lightning_forge.exporter.formats.data_files import data_name

ONE_FILE_BYTES = 2**31 - 2**20  # protobuf's limit, with a margin

_SMALL = 1024  # shape inference has to be able to read the smallest tensors
_PAGE = 1 << 16  # data at such an offset can be mapped into memory on every system
_IR_WITH_DEFAULTS = 4  # from which an initializer need not be an input
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto

Weights = list[tuple[onnx.TensorProto, Any]]


def save(model: ir.Model, file: str) -> tuple[str, dict[str, str]]:
    """Write one file if the model fits, and else a data file too. Returns the checksums of both. Empties `model`."""
    weights: Weights = []
    for name, value in list(model.graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.nbytes > _SMALL and not value.is_graph_input():
            weights.append(
                (onnx.TensorProto(name=name, data_type=int(tensor.dtype), dims=tensor.shape.numpy()), tensor)
            )
            del model.graph.initializers[name]
            value.const_value = None  # onnxscript's rewrite rules keep the last graph that they saw alive
    proto = ir.to_proto(model)
    # The exporter declares its own IR version, which older runtimes refuse even if they know the opset.
    proto.ir_version = max(_IR_WITH_DEFAULTS, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
    for earlier in glob.glob(os.path.join(glob.escape(os.path.dirname(file)), "*.data")):
        os.remove(earlier)
    if proto.ByteSize() + sum(header.ByteSize() + tensor.nbytes + 16 for header, tensor in weights) <= ONE_FILE_BYTES:
        return _write(file, _with_weights(proto, weights)), {}
    unnamed = f"{file}.data"
    sha256 = _write(unnamed, _as_data(weights))
    name = data_name(file, sha256)
    os.replace(unnamed, os.path.join(os.path.dirname(file), name))
    for header, _ in weights:
        header.external_data.add(key="location", value=name)
        proto.graph.initializer.append(header)
    return _write(file, [proto.SerializeToString()]), {name: sha256}


def _write(file: str, chunks: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    with open(file, "wb") as writer:
        for chunk in chunks:
            writer.write(chunk)
            digest.update(chunk)
    return digest.hexdigest()


def _with_weights(proto: onnx.ModelProto, weights: Weights) -> Iterator[Any]:
    """The bytes of the model with the weights as further initializers of its graph."""
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    heads = [header.SerializeToString() + _field(_RAW_DATA, tensor.nbytes) for header, tensor in weights]
    heads = [
        _field(_INITIALIZER, len(head) + tensor.nbytes) + head for head, (_, tensor) in zip(heads, weights, strict=True)
    ]
    size = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for _, tensor in weights)
    yield proto.SerializeToString() + _field(_GRAPH, size) + graph
    for head, (_, tensor) in zip(heads, weights, strict=True):
        yield head
        yield _bytes(tensor)


def _as_data(weights: Weights) -> Iterator[Any]:
    """The bytes of a data file. Notes in each header where its tensor is."""
    offset = 0
    for header, tensor in weights:
        padding = -offset % (_PAGE if tensor.nbytes > 16 * _PAGE else 64)
        header.data_location = onnx.TensorProto.EXTERNAL
        header.external_data.add(key="offset", value=str(offset + padding))
        header.external_data.add(key="length", value=str(tensor.nbytes))
        yield bytes(padding)
        yield _bytes(tensor)
        offset += padding + tensor.nbytes


def _bytes(tensor: Any) -> Any:
    array = tensor.numpy()
    in_place = array.flags.c_contiguous and array.nbytes == tensor.nbytes and sys.byteorder == "little"
    return array.reshape(-1).view("uint8") if in_place else tensor.tobytes()


def _field(number: int, length: int) -> bytes:
    """The tag and the length, as a varint, that come before a message or a string of bytes."""
    encoded = [number << 3 | 2]
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
