"""Compiling a repeated block once, inside the graph of a whole step.

The step keeps its single graph, in which each block is a call to a shared subgraph. The backend accepts that only
where it is known to be sound (`why_not_shared`). Otherwise it raises before anything has run, and the step is
compiled flat.
"""

import collections
import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.common.blocks import repeated_blocks
from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs.backend import ACTIVE_CALL
from lightning_forge.compiler.regions import sharing_key

# With fewer there is little to share, because the first block often needs a subgraph of its own.
_MIN_REPEATS = 4


class SharedBlocks:
    """The blocks of one module that are worth sharing."""

    def __init__(self, module: nn.Module) -> None:
        blocks = {name: block for name, block in frequent_blocks(module).items() if _may_be_shared(block)}
        self.names = tuple(blocks)
        self._forwards = [(vars(block), _subgraph_forward(name, block)) for name, block in blocks.items()]

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        """Have Dynamo trace the blocks as subgraphs inside the block."""
        marked = [found for found, forward in self._forwards if found.setdefault("forward", forward) is forward]
        try:
            yield
        finally:
            for attributes in marked:
                attributes.pop("forward", None)


def frequent_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """Return the repeated blocks of which enough have the same layers and sizes."""
    blocks = repeated_blocks(module)
    keys = {name: sharing_key(block) for name, block in blocks.items()}
    counts = collections.Counter(keys.values())
    return {name: block for name, block in blocks.items() if counts[keys[name]] >= _MIN_REPEATS}


def _may_be_shared(block: nn.Module) -> bool:
    """Spares a trace for blocks with batch normalization, which the backend would refuse."""
    return not any(getattr(layer, "track_running_stats", False) for layer in block.modules())


def _subgraph_forward(name: str, block: nn.Module) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _admit(name):
            return _region(type(self).forward, name, self, *args, **kwargs)
        return type(self).forward(self, *args, **kwargs)

    return types.MethodType(forward, block)


@torch.compiler.nested_compile_region
def _region(forward: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces each call of this, and shares the subgraphs that come out equal.

    Without a function and a distinct name among the arguments, it would trace one block and replay that for the
    others. torch 2.13 then computes wrong results for some blocks, such as those with a tensor attribute.
    """
    return forward(*args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _admit(name: str) -> bool:
    """Decide while Dynamo traces. A recomputed subgraph would draw other random numbers, and give wrong gradients."""
    if admitted := not _torch.may_be_recomputed():
        ACTIVE_CALL.get().shared.append(name)
    return admitted
