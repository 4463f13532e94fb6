"""Compiling a repeated block once, inside the graph of a whole step.

The step keeps its single graph, in which each block is a call to a shared subgraph. Where torch cannot do that, it
raises before anything has run, and the step is compiled flat.
"""

import collections
import contextlib
import contextvars
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_forge.common.blocks import repeated_blocks
from lightning_forge.compiler import internals
from lightning_forge.compiler.regions import likeness

# With fewer there is little to share, because the first block often needs a subgraph of its own.
_MIN_REPEATS = 4
_ADMITTED: contextvars.ContextVar[list[str]] = contextvars.ContextVar("admitted")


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
    if admitted := not internals.may_be_recomputed():
        _ADMITTED.get().append(name)
    return admitted


def _nested_forward(name: str, block: nn.Module) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _admit(name):
            return _region(type(self).forward, name, self, *args, **kwargs)
        return type(self).forward(self, *args, **kwargs)

    return types.MethodType(forward, block)


class Nesting:
    """The blocks of one module that are worth sharing."""

    def __init__(self, module: nn.Module) -> None:
        blocks = {name: block for name, block in repeated_blocks(module).items() if _can_nest(block)}
        keys = {name: likeness(block) for name, block in blocks.items()}
        counts = collections.Counter(keys.values())
        self.names = tuple(name for name in blocks if counts[keys[name]] >= _MIN_REPEATS)
        self._forwards = [(vars(blocks[name]), _nested_forward(name, blocks[name])) for name in self.names]

    @contextlib.contextmanager
    def active(self) -> Iterator[list[str]]:
        """Mark the blocks as regions for a while, and give a list of those that Dynamo traces as such meanwhile."""
        token = _ADMITTED.set([])
        marked = [each for each, forward in self._forwards if each.setdefault("forward", forward) is forward]
        try:
            yield _ADMITTED.get()
        finally:
            _ADMITTED.reset(token)
            for attributes in marked:
                attributes.pop("forward", None)


def _can_nest(block: nn.Module) -> bool:
    """A subgraph cannot update a buffer in training, as batch normalization does."""
    keeps_statistics = any(getattr(inner, "track_running_stats", False) for inner in block.modules())
    return not keeps_statistics and "forward" not in vars(block)
