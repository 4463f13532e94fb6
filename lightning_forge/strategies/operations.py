"""What torch's functions do with their operands, by name. One that is in no table needs whole tensors."""

import functools

import torch

# These act on a tensor as autograd knows it, whatever its data.
AUTOGRAD = frozenset(
    {
        *("requires_grad.get", "requires_grad.set", "requires_grad_", "grad_fn.get", "is_leaf.get", "detach_"),
        *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "__hash__", "__dir__"),
        *("_backward_hooks.get", "_backward_hooks.set"),
        *("_post_accumulate_grad_hooks.get", "_post_accumulate_grad_hooks.set"),
    }
)
# These take parameters as the inputs of a backward pass.
BACKWARD = frozenset({"grad", "backward"})
# These return the tensor itself if it is as wanted.
CONVERSIONS = frozenset({"to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16"})
# These make a tensor like their first operand without reading it.
BLANKS = frozenset({"zeros_like", "empty_like", "full_like"})
NORMS = frozenset({"norm", "linalg_vector_norm", "_foreach_norm"})

_METADATA = frozenset(
    {
        *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "storage_offset", "__len__"),
        *("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_signed", "is_inference"),
        *("get_device", "untyped_storage", "data_ptr", "is_shared", "is_pinned", "_is_view"),
    }
)
_VIEWS = frozenset(f"{name}.get" for name in ("T", "mT", "H", "mH", "real", "imag", "data"))
_ELEMENTWISE = frozenset({"copy", "fill", "zero", "clone", "iadd", "isub", "imul", "idiv", "itruediv", "rsub", "rdiv"})
_FUSED_OPTIMIZERS = frozenset({"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"})


def is_metadata(name: str) -> bool:
    """Return whether a function only describes its first operand."""
    return name in _METADATA or (name.endswith(".get") and name not in _VIEWS)


def template_operand(name: str) -> int | None:
    """Return which operand gives a function no more than a shape, a dtype and a device, if one does."""
    if name.startswith("new_") or name.endswith("_like"):
        return 0
    return 1 if name in ("to", "type_as", "view_as", "expand_as", "reshape_as") else None


def is_in_place(name: str) -> bool:
    """Return whether an elementwise function writes to its first operand."""
    return name.startswith("__i") if name.startswith("__") else name.endswith("_")


def takes_lists(name: str) -> bool:
    """Return whether a function does its work for each index of some lists."""
    return name.startswith("_foreach_") or name in _FUSED_OPTIMIZERS


@functools.cache
def is_elementwise(name: str) -> bool:
    """Return whether each element of the result depends on that element of each operand, and on nothing else."""
    stem = name.removeprefix("_foreach_").strip("_")
    if stem in _ELEMENTWISE or name in CONVERSIONS | BLANKS | _FUSED_OPTIMIZERS:
        return True
    packet = getattr(torch.ops.aten, stem, None)
    if packet is None or stem in ("where", "max", "min", "equal") or not hasattr(packet, "overloads"):
        return False  # those that are named have other meanings too
    tags = [getattr(packet, overload).tags for overload in packet.overloads()]
    return any(torch.Tag.pointwise in each and torch.Tag.nondeterministic_seeded not in each for each in tags)
