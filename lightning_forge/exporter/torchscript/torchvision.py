"""What a TorchScript trace needs to know about torchvision."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common import edits

_RESIZE = "_resize_image_and_masks"


def exact_resizing() -> contextlib.AbstractContextManager[None]:
    """Make a traced detector resize images as an eager one does.

    torchvision computes the new size in float32 while it is traced, which is a pixel off for some image sizes.
    """
    transform = sys.modules.get("torchvision.models.detection.transform")
    if transform is None:
        return contextlib.nullcontext()
    return edits.applied([(vars(transform), _RESIZE, functools.partial(_resize, getattr(transform, _RESIZE)))])


def _resize(
    resize: Callable[..., Any], image: Tensor, min_size: int, max_size: int, target: Any = None, fixed_size: Any = None
) -> Any:
    if fixed_size is None:
        sides = torch.stack([image.size(-1), image.size(-2)]).double()  # type: ignore[list-item]  # traced sizes
        limits = torch.tensor([min_size, max_size], dtype=torch.float64)
        scale = (limits / torch.stack([sides.min(), sides.max()])).min()
        scaled = (sides * scale).long()
        fixed_size = (scaled[0], scaled[1])
    return resize(image, min_size, max_size, target, fixed_size)
