"""Making further inputs from an example: other values, and other sizes.

What an input means is guessed from its name and values. Each function offers candidates, the most different first, and
the caller takes the first that the model accepts.
"""

import enum
import itertools
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lightning_forge.exporter.model.interface import Tensors

# An input's name and one of its axes.
Slot = tuple[str, int]

_MASK_NAME = re.compile(r"mask|pad", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"len(?!t)|size", re.IGNORECASE)
_FILL = 1e4  # a float this far from zero stands for minus infinity in a mask
_GARBAGE = 1e12


def resized(tensors: Tensors, sizes: Mapping[tuple[Slot, ...], int]) -> Iterator[Tensors]:
    """Yield the example with each group of axes at another size. Rows stay together, and stay in order."""
    by_slot = {slot: size for slots, size in sizes.items() for slot in slots}
    stretched = {name: _stretched(name, tensor, by_slot) for name, tensor in tensors.items()}
    yield (adjusted := _with_lengths(tensors, stretched))
    if any(adjusted[name] is not stretched[name] for name in tensors):
        yield stretched
    # Integers may be indices into an axis that has shrunk.
    clamped = dict(stretched)
    for ((owner, axis), size), name in itertools.product(by_slot.items(), tensors):
        if is_integer(tensors[name]) and size <= _top(clamped[name]) < tensors[owner].shape[axis]:
            clamped[name] = clamped[name] % size
    if any(clamped[name] is not stretched[name] for name in tensors):
        yield clamped
    # Integers that count up may be ids, and not positions.
    repeated = {name: _stretched(name, tensor, by_slot, counts_on=False) for name, tensor in tensors.items()}
    if any(_is_counting(tensor) and repeated[name] is not tensor for name, tensor in tensors.items()):
        yield repeated


def picked(old: int, new: int) -> Tensor:
    """Return which of `old` positions make up `new` ones."""
    return torch.arange(new) * old // max(new, 1)


class _Change(enum.IntEnum):
    """How far new values may be from the example's."""

    NEGLIGIBLE = 0
    SMALL = 1
    WITHIN_COLUMNS = 2
    ANYWHERE = 3


def refreshed(tensors: Tensors, generator: torch.Generator, vocabulary: int | None) -> Iterator[Tensors]:
    """Yield the example with other values. `vocabulary` bounds the token ids of an example that has only one."""
    for change in reversed(_Change):
        integers = [name for name, tensor in tensors.items() if is_integer(tensor)]
        yield {
            name: _fresh(name, tensor, generator, change, vocabulary if integers[:1] == [name] else None)
            for name, tensor in tensors.items()
        }


def negated(tensors: Tensors) -> Tensors | None:
    """Return the example with the sign of its measured values changed, or None if it has none."""
    measured = [name for name, tensor in tensors.items() if is_measured(name, tensor)]
    return tensors | {name: tensors[name] * -1.5 for name in measured} if measured else None


def perturbed(tensors: Tensors, dtype: torch.dtype) -> Tensors | None:
    """Return the inputs with each measured value off by two rounding errors of `dtype`, or None if there are none."""
    generator, step = torch.Generator().manual_seed(0), 2 * torch.finfo(dtype).eps
    changed = {
        name: tensor.to(dtype) * (1 + step * torch.randn(tensor.shape, generator=generator).sign()).to(dtype)
        for name, tensor in tensors.items()
        if is_measured(name, tensor)
    }
    return tensors | changed if changed else None


def without_garbage(tensors: Tensors, generator: torch.Generator, *, strict: bool) -> Tensors:
    """Replace what `torch.empty` may have left in an example; with `strict`, also constants, NaN and infinities."""

    def is_garbage(name: str, tensor: Tensor) -> bool:
        if not tensor.is_floating_point() or not tensor.numel() or _MASK_NAME.search(name):
            return False
        huge = bool((tensor.nan_to_num(0, 0, 0).abs() > _GARBAGE).any()) and not is_mask(name, tensor)
        return huge or (strict and (_is_constant(tensor) or not bool(tensor.isfinite().all())))

    return {
        name: torch.rand(tensor.shape, generator=generator).to(tensor.dtype) if is_garbage(name, tensor) else tensor
        for name, tensor in tensors.items()
    }


def _stretched(name: str, tensor: Tensor, sizes: Mapping[Slot, int], *, counts_on: bool = True) -> Tensor:
    axes = [axis for axis in range(tensor.ndim) if sizes.get((name, axis), tensor.shape[axis]) != tensor.shape[axis]]
    if not axes:
        return tensor
    shape = [sizes.get((name, axis), size) for axis, size in enumerate(tensor.shape)]
    if not tensor.numel():
        return tensor.new_zeros(shape)
    new = tensor
    for axis in axes:
        new = new.index_select(axis, picked(tensor.shape[axis], shape[axis]))
    if tensor.ndim - 1 not in axes:
        return new
    if counts_on and _is_counting(tensor):
        return (tensor.flatten()[0] + torch.arange(shape[-1], dtype=tensor.dtype)).expand(shape).clone()
    if _is_causal(tensor):
        below = torch.ones(shape[-2:], dtype=torch.bool).tril()
        return torch.where(below, tensor.flatten()[0], tensor[..., 0, -1].flatten()[0]).expand(shape).clone()
    if tensor.ndim == 2 and is_mask(name, tensor):
        # A row that hides everything is often a division by zero. The longest row shows which value keeps.
        full = [row[0] for row in tensor if _is_constant(row)]
        keep = full[0] if full else tensor.flatten().mode().values
        return torch.where((new != keep).all(-1, keepdim=True), keep, new)
    return new


def _with_lengths(old: Tensors, new: Tensors) -> Tensors:
    """Keep each vector of lengths within the axis that it measures, and its longest entry as long as that axis."""
    adjusted = dict(new)
    for name, lengths in old.items():
        if lengths.ndim > 1 or not is_integer(lengths) or _is_counting(lengths) or not new[name].numel():
            continue
        axes = [
            (before, after)
            for other, tensor in old.items()
            if tensor.ndim > 1
            for before, after in zip(tensor.shape, new[other].shape, strict=True)
            if before != lengths.numel() or tensor.shape.count(before) > 1
        ]
        axes.sort(key=lambda pair: pair[0] == pair[1])
        if exact := [after for before, after in axes if before == _top(lengths)]:
            adjusted[name] = torch.where(new[name] == new[name].max(), exact[0], new[name].clamp(max=exact[0]))
        elif is_length(name) and (fits := [after for before, after in axes if before > _top(lengths)]):
            adjusted[name] = new[name].clamp(max=fits[0])
    return adjusted


def _fresh(name: str, tensor: Tensor, generator: torch.Generator, change: _Change, vocabulary: int | None) -> Tensor:
    if not tensor.numel() or _is_counting(tensor) or _is_causal(tensor):
        return tensor
    if is_mask(name, tensor):
        return _padded(tensor) if change is _Change.ANYWHERE else tensor
    if tensor.is_complex():
        return tensor + torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype) * tensor.abs().mean()
    if is_measured(name, tensor) or (tensor.is_floating_point() and _is_constant(tensor)):
        return _fresh_floats(tensor, generator, change)
    if change is _Change.NEGLIGIBLE or not bool(tensor.isfinite().all()):
        return tensor
    if _is_constant(tensor) and change > _Change.SMALL and not is_length(name):
        top = vocabulary if vocabulary and change is _Change.ANYWHERE else max(_top(tensor), 1) + 1
        return torch.randint(top, tensor.shape, generator=generator).to(tensor.dtype)
    if tensor.ndim < 2:  # lengths, offsets and labels, which go with their rows
        return tensor
    if change is _Change.ANYWHERE:  # ids may stand anywhere; categorical features only in their own column
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view(tensor.shape)
    return tensor.gather(0, torch.rand(tensor.shape, generator=generator).argsort(0))


def _fresh_floats(tensor: Tensor, generator: torch.Generator, change: _Change) -> Tensor:
    noise = torch.rand(tensor.shape, generator=generator)
    if _is_constant(tensor):
        centre = tensor.nan_to_num(0, 0, 0)
        new = centre + torch.randn(tensor.shape, generator=generator) if change is _Change.ANYWHERE else noise
        return new.to(tensor.dtype) if change else tensor
    if change <= _Change.SMALL:  # which keeps signs, zeros and nearly all orderings
        return (tensor * (1 - noise * (0.1 if change else 0.001))).to(tensor.dtype)
    others = tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view(tensor.shape)
    if change is _Change.WITHIN_COLUMNS and tensor.ndim:
        others = tensor.roll(1, 0)
    mixed = tensor + (others - tensor) * noise
    return torch.where(mixed.isfinite() & (others.abs() < _GARBAGE), mixed, tensor).to(tensor.dtype)


def _padded(mask: Tensor) -> Tensor:
    """Hide the end of the last row, in a mask that hides nothing."""
    additive = mask.is_floating_point() and not mask.any()
    if mask.ndim != 2 or min(mask.shape) < 2 or additive or not _is_constant(mask):
        return mask
    padded = mask.clone()
    padded[-1, mask.shape[1] - max(mask.shape[1] // 3, 1) :] = not mask.any()
    return padded


def is_integer(tensor: Tensor) -> bool:
    """Whether `tensor` holds integers, and at least one."""
    return bool(tensor.numel()) and not (
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    )


def is_length(name: str) -> bool:
    """Whether an input's name is that of a vector of lengths."""
    return bool(_LENGTH_NAME.search(name))


def _top(tensor: Tensor) -> int:
    return int(tensor.max()) if tensor.numel() else 0


def _is_constant(tensor: Tensor) -> bool:
    tensor = tensor.flatten()
    first = tensor[:1]
    return bool(((tensor - first).abs() < 1e-30).all() if tensor.is_floating_point() else (tensor == first).all())


def is_mask(name: str, tensor: Tensor) -> bool:
    """Whether an input's name and values are those of a mask."""
    if tensor.dtype == torch.bool:
        return True
    if tensor.is_complex():
        return False
    hidden = tensor <= -_FILL if tensor.is_floating_point() else tensor == 0
    if not bool(((tensor == 0) | (tensor == 1) | hidden).all()):
        return False
    return bool(_MASK_NAME.search(name)) or not _is_constant(tensor)


def is_measured(name: str, tensor: Tensor) -> bool:
    """Whether `tensor` holds real numbers, rather than a mask or whole numbers stored as floats."""
    return tensor.is_floating_point() and not is_mask(name, tensor) and not bool((tensor == tensor.round()).all())


def _is_counting(tensor: Tensor) -> bool:
    """Whether every row counts up from 0 or 1, as positions do."""
    if not is_integer(tensor) or not tensor.ndim or tensor.shape[-1] < 2 or tensor.flatten()[0] not in (0, 1):
        return False
    return bool((tensor == tensor.flatten()[0] + torch.arange(tensor.shape[-1])).all())


def _is_causal(tensor: Tensor) -> bool:
    """Whether `tensor` has one value on and below the diagonal, and another above it."""
    if tensor.ndim < 2 or tensor.shape[-1] != tensor.shape[-2] or tensor.shape[-1] < 2:
        return False
    shown, hidden = tensor.flatten()[0], tensor[..., 0, -1].flatten()[0]
    below = torch.ones(tensor.shape[-2:], dtype=torch.bool).tril()
    return bool(shown != hidden) and bool((tensor == torch.where(below, shown, hidden)).all())
