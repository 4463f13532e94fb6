"""Loading with `weights_only=True` a file that also holds objects which that refuses."""

import contextlib
from typing import IO

import torch

from lightning_forge.common._torch import tree_leaves


class _Refused:
    """A stub for such an object, as for a config among the hyperparameters. None of its own code runs."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def skipping_refused(file: IO[bytes]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the refused objects of this `torch.save` archive load as stubs. Rewinds `file`."""
    file.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    return torch.serialization.safe_globals([(_Refused, name) for name in names])


def holds_refused(value: object) -> bool:
    """Whether a stub is somewhere in `value`."""
    return any(isinstance(leaf, _Refused) for leaf in tree_leaves(value))
