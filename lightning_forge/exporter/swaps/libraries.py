"""The built-in swaps of all libraries."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_forge.exporter.swaps.rules import Factory


def built_in_swap(layer: nn.Module) -> Factory | None:
    return None


def patched_functions(module: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, Any]]:
    yield from ()
