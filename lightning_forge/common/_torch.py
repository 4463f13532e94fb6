"""The private names of torch and Lightning that several packages need. `tests/common/test_torch.py` covers them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

# The public `torch.utils.pytree` is not in every supported release.
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

# The child under which each wrapper keeps its module, and which therefore appears in the keys of a state dict.
COMPILED_CHILD, FSDP_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
LIGHTNING_CHILD = "_forward_module"
EXTRA_STATE = "_extra_state"  # the end of the key for `get_extra_state`

# `Module.__call__` runs the hooks and `forward` in the first, or in the second once `Module.compile` has set that.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
CALLERS_OF_FORWARD = ("Module._call_impl", "Module._call_impl.<locals>.inner", "Module._slow_forward")
# Set on `torch.compile`'s wrapper, which passes them on to the module.
COMPILE_MARKS = ("_is_torch_compile", "_compile_kwargs")
ORIGINAL_FUNCTION = "_torchdynamo_orig_callable"
CAN_SET_DATA = "_has_compatible_shallow_copy_type"  # which `Module.to` asks of each parameter
LOADER_ITERATOR = "_iterator"  # that of a DataLoader's persistent workers

# Attributes of a LightningModule.
RUNNERS = ("_trainer", "_fabric")
COMPILER_CONTEXT, DEVICE, DTYPE = "_compiler_ctx", "_device", "_dtype"
IS_SCRIPTING = "_jit_is_scripting"  # while it is set, `self.trainer` does not raise
TRAINER_METRICS = "_logger_connector"  # of a Trainer


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor or its views have been written in place, where torch counts that."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Compute with real tensors in the middle of a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def cpp_compiler() -> str | None:
    """Return the C++ compiler that Inductor will call, or None if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return get_cpp_compiler()
    except (RuntimeError, OSError):
        return None


def has_triton() -> bool:
    """Whether Triton is installed and supports this machine's GPU."""
    from torch.utils import _triton

    return _triton.has_triton()
