"""How a deferred model is to be materialized."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

OnTensor = Callable[[str, Tensor], Tensor | None]

INITS = ("exact", "fast")


@dataclasses.dataclass(frozen=True)
class Resume:
    """A checkpoint that the caller loads itself once the model is materialized.

    Attributes:
        path: Its path, if the model may be read from it instead of being initialized.
        may_be_unreadable: Whether the caller can read files that we cannot, so that such a file is no error.
    """

    path: str | None
    may_be_unreadable: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class InitSettings:
    """The checked arguments of `materialize`, which describes them, and what a Trainer adds.

    Attributes:
        is_first: Whether the model is untrained. If not, `weights` goes only to tensors that are still deferred.
        resume: The checkpoint of a resumed run. `weights` then gives only what that lacks.
        progress: Whether long work shows a progress bar.
    """

    dtype: torch.dtype | None = None
    init: str = "exact"
    weights: str | None = None
    strict: bool = True
    on_tensor: OnTensor | None = None
    is_first: bool = True
    resume: Resume | None = None
    progress: bool = True
