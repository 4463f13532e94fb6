"""Remembering that a model has passed the preflight, so that a resumed run need not repeat it.

The marker is an empty file, named by a fingerprint of the model. A change that the fingerprint misses costs only the
early warning, because the export itself is always verified.
"""

import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import files, trees
from lightning_forge.common.names import qualified_name

logger = logging.getLogger(__name__)

_FOLDER = ".lightning_forge"
_PLAIN = (str, int, float, type(None), torch.dtype, Path)
_MAX_DEPTH, _MAX_ITEMS = 4, 256  # enough for settings and configs, and too little for a data set or a vocabulary


class PreflightMarker:
    """The marker of one fingerprint under a Trainer's `default_root_dir`. No fault in it ends a run."""

    def __init__(self, root: str, fingerprint: str) -> None:
        self.path = f"{root.rstrip('/')}/{_FOLDER}/preflight-passed-{fingerprint}"

    def exists(self) -> bool:
        try:
            filesystem, inner = files.resolve(self.path)
            return bool(filesystem.exists(inner))
        except Exception:  # a remote filesystem raises errors of many kinds
            logger.debug("%s could not be looked up.", self.path, exc_info=True)
            return False

    def write(self) -> None:
        try:
            with files.atomic_write(self.path):
                pass
        except Exception:
            logger.debug("%s could not be written.", self.path, exc_info=True)


def fingerprint(module: nn.Module, batch: Any, *settings: object) -> str:
    """Hash the installed packages, the layers with their source files and attributes, a batch's form and `settings`."""
    source = functools.cache(_source_digest)

    def describe(value: Any, depth: int = 0) -> Iterator[object]:
        if isinstance(value, _PLAIN):
            yield value
        elif isinstance(value, Tensor):
            yield value.dtype, None if nn.parameter.is_lazy(value) else tuple(value.shape)
        elif inspect.isfunction(value) or inspect.isclass(value):
            yield qualified_name(value), source(value.__module__)
        else:
            yield qualified_name(type(value))
            children = _public(trees.children(value)) if depth < _MAX_DEPTH else {}
            for key, child in children.items() if len(children) <= _MAX_ITEMS else ():
                yield from (*describe(key, _MAX_DEPTH), *describe(child, depth + 1))

    parts: list[object] = [sorted(path.name for entry in sys.path for path in Path(entry).glob("*.dist-info"))]
    for name, layer in module.named_modules():
        parts += [name, *describe(type(layer).__mro__), *describe(_public(vars(layer)))]
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        parts += [name, *describe(tensor)]
    parts += [(path, tensor.dtype, tensor.dim()) for path, tensor in trees.tensors(batch)]
    parts += [part for value in (getattr(module, "hparams", None), *settings) for part in describe(value)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _public(attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    """Leave out private attributes, which hold counters, caches and hashes that differ in each process."""
    return {key: value for key, value in attributes.items() if not (isinstance(key, str) and key.startswith("_"))}


def _source_digest(module_name: str) -> str:
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
