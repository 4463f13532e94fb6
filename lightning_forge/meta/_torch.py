"""The private torch APIs that deferred initialization needs. `tests/meta/test_torch.py` covers each.

Paths in the docstrings are those of torch's source.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

__all__ = ["DispatchMode", "OpOverload"]

_C: Any = torch._C

PRIVATE_RESET = "_reset_parameters"  # of `nn.MultiheadAttention` and `nn.Transformer`
INITIALIZER_PREFIX = "_no_grad_"  # of the functions in torch/nn/init.py that do the work
LOADING_STEP = "_load_from_state_dict"

# The start of what `Generator.get_state` returns on the CPU (aten/src/ATen/CPUGeneratorImpl.cpp).
STATE_HEAD = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", 624)])
# Its end is a cached float32 normal sample. torch's kernels draw single samples in float64, and leave this one alone.
STATE_TAIL = np.dtype([("sample", "f4"), ("is_valid", "u4")])

# The modes must look at tensors, and compute with them, without being called again (torch/overrides.py).
no_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
no_dispatch_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableTorchDispatch
# A sparse tensor raises when asked for its storage, and `.data =` raises for an unlike tensor (`Module._apply`).
has_storage: Callable[[Tensor], bool] = _C._has_storage
can_set_data: Callable[[Tensor, Tensor], bool] = torch._has_compatible_shallow_copy_type


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that touches only its own thread. The base class also sets process-wide flags.

    See `TorchDispatchMode.__enter__` in torch/utils/_python_dispatch.py.
    """

    def __enter__(self) -> "DispatchMode":
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports Dynamo, which takes longer than recording most models


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Run ops as they are: no modes, no subclass hooks, no autocast and no autograd."""
    with no_torch_function(), no_dispatch_modes(), _C._DisableAutocast(), torch.no_grad():
        yield


def is_tracing_with_fakes() -> bool:
    """Whether a `FakeTensorMode` is active, as it is while DTensor works out an op's sharding."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def storage_id(storage: torch.UntypedStorage) -> int:
    """Identify a storage without reading its address, which a meta storage lacks."""
    return int(storage._cdata)


def generator_id(generator: torch.Generator) -> int:
    """Identify a generator. The dispatcher may wrap one generator in several Python objects."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange all but the Python side of two tensors.

    This is the last step of `swap_tensors` in torch/utils/__init__.py, which refuses weakly referenced tensors.
    """
    _C._swap_tensor_impl(first, second)


def innermost_function_mode() -> object:
    """The torch function mode that this thread has entered last (torch/overrides.py)."""
    return torch.overrides._get_current_function_mode()


def tensors_on_storage(tensor: Tensor) -> int:
    """How many tensors share the storage of this one, itself included."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


def copy_lazy_signs(source: Tensor, target: Tensor) -> None:
    """Give `target` the lazy conjugation and negation of `source`."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def reattach_hooks(tensor: Any) -> None:
    """Make autograd call the hooks that `tensor` had before `swap_contents`."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is an autograd view of."""
    return tensor._base


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The tensors inside a wrapper subclass such as DTensor, and none for any other tensor."""
    if not is_traceable_wrapper_subclass(tensor):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if isinstance(part, Tensor)]


def rewrap(tensor: Any) -> Tensor:
    """A new wrapper around the present inner tensors of `tensor`."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    wrapper: Tensor = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    return wrapper


def is_dtensor(tensor: Tensor) -> bool:
    """Whether `tensor` is a DTensor, without importing the class."""
    return hasattr(type(tensor), "_local_tensor")


def local_part(tensor: Any) -> Tensor:
    """A DTensor's shard, or any other tensor itself."""
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def local_index(tensor: Any) -> tuple[slice, ...]:
    """Where a DTensor's shard lies in the full tensor, as torch/distributed/checkpoint finds it."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    with plain_torch():
        mesh, placements, full = tensor.device_mesh, tensor.placements, tensor.shape
    _, offset = compute_local_shape_and_global_offset(full, mesh, placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, tensor._local_tensor.shape, strict=True))


def with_local_part(tensor: Any, local: Tensor) -> Tensor:
    """A DTensor laid out like `tensor`, around another shard, which may have another dtype."""
    spec = tensor._spec.shallow_copy_with_tensor_meta(tensor._spec.tensor_meta._replace(dtype=local.dtype))
    wrapper: Tensor = type(tensor)(local, spec, requires_grad=False)
    return wrapper


def set_local_part(tensor: Any, source: Any) -> None:
    """Give a DTensor the shard and the layout of another."""
    tensor._local_tensor, tensor._spec = source._local_tensor, source._spec


def wait_for_collective(result: Any) -> None:
    """Wait for the work that an op in the `c10d` namespace returned."""
    work = result[-1] if isinstance(result, tuple) else result
    if isinstance(work, torch.ScriptObject):
        _C._distributed_c10d.Work.unbox(work).wait()


@functools.cache
def argument_names(op: OpOverload) -> tuple[str, ...]:
    """The names of an op's arguments, in order."""
    return tuple(argument.name for argument in op._schema.arguments)


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[str]:
    """The arguments that an op may write. Unlike the schema, this knows that batch norm updates its statistics."""
    info = _C._SchemaInfo(op._schema)
    return frozenset(name for name in argument_names(op) if info.is_mutable(name))


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether an op is defined by other ops. A mode sees such an op only in inference mode."""
    return bool(op.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd))


@functools.cache
def is_autocast(name: str, device_type: str) -> bool:
    """Whether autocast changes the arguments of the op with this name, on a device of this type."""
    qualified, key = f"aten::{name}", f"Autocast{device_type.upper()}"
    return bool(_C._dispatch_has_kernel(qualified) and _C._dispatch_has_kernel_for_dispatch_key(qualified, key))


def run_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run the C++ definition of a composite op, as eager does."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def own_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its parameters and its buffers."""
    return module._parameters, module._buffers


def asking_frame() -> FrameType | None:
    """The frame that is asking a tensor `is_meta`, if it is torch's own.

    Some functions return at once for a meta tensor, and that question is the only hook that they offer: see
    torch/nn/init.py and torch/distributed/tensor/_collective_utils.py.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("lightning_forge.meta.") and frame.f_code.co_name != "__torch_function__":
            return frame if module.startswith("torch.") else None
        frame = frame.f_back
    return None
