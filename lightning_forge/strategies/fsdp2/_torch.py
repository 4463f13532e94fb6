"""The private parts of FSDP2 and DTensor that `forge_fsdp2` relies on. `tests/strategies/test_fsdp2.py` covers them.

Paths are under `torch/distributed/` in https://github.com/pytorch/pytorch.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.utils import _apply_to_tensors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lightning_forge.common.edits import require
from lightning_forge.strategies._torch import allow_foreach, is_in_backward, untraced, without_subclasses

__all__ = ["allow_foreach", "is_in_backward", "untraced", "without_subclasses"]

D = TypeVar("D", bound=DTensor)
_C: Any = torch._C

with_subclasses: Callable[[], contextlib.AbstractContextManager[None]] = _C._EnableTorchFunction
is_wrapper: Callable[[Tensor], bool] = is_traceable_wrapper_subclass
map_outputs: Callable[[Callable[[Tensor], Tensor], Any], Any] = _apply_to_tensors  # also looks into dataclasses

# What other code reads from a parameter that it finds to be a DTensor.
DTENSOR_ATTRIBUTES = frozenset(
    {
        *("device_mesh", "placements", "_spec", "_local_tensor"),
        *("__create_write_items__", "__create_chunk_list__", "__get_tensor_shard__"),
    }
)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is an autograd view of."""
    return tensor._base


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are on one storage."""
    return bool(_C._is_alias_of(first, second))


def shard_of(tensor: Tensor) -> Tensor:
    """A DTensor's shard, outside autograd, or any other tensor itself."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def laid_out_like(like: DTensor, shard: Tensor, cls: type[D]) -> D:
    """A DTensor around `shard`, wherever that is. `DTensor.from_local` would move it to the mesh's device."""
    spec: Any = like._spec
    if spec.tensor_meta.dtype != shard.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=shard.dtype))
    return cls(shard, spec, requires_grad=False)


def put_parameter(owner: nn.Module, name: str, parameter: Tensor) -> None:
    """Set a parameter without the checks and hooks of `Module.__setattr__`."""
    owner._parameters[name] = parameter  # type: ignore[assignment]


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its buffers."""
    return module._buffers


def managed_parameters(module: nn.Module) -> list[Tensor]:
    """The parameters that `fully_shard` has taken."""
    states = [part._get_fsdp_state() for part in module.modules() if isinstance(part, FSDPModule)]
    return [each.sharded_param for state in states for group in _groups(state) for each in group.fsdp_params]


def _groups(state: Any) -> list[Any]:
    """torch 2.11 has at most one parameter group for each module."""
    return getattr(state, "_fsdp_param_groups", None) or [group for group in [state._fsdp_param_group] if group]


class Root:
    """The state that FSDP2 shares among the modules under `module` (fsdp/_fully_shard/_fsdp_state.py).

    `around` is called in place of what FSDP2 does when a backward pass ends, with that as its argument.
    """

    def __init__(self, module: Any, around: Callable[[Callable[[], None]], None]) -> None:
        self._state = module._get_fsdp_state()
        self._state._lazy_init()
        self._shared = self._state._state_ctx
        require(self._shared, "post_backward_final_callback_queued", "iter_forward_root", "post_optim_event")
        stock = self._state._root_post_backward_final_callback
        for state in self._shared.all_states:
            state._root_post_backward_final_callback = lambda: around(stock)
        self._past = self._state._device_handle.current_stream().record_event()

    def expect_end_of_backward(self) -> None:
        """Have `around` called when the backward pass that is running ends."""
        self._state._register_root_post_backward_final_callback()

    def forget_passes(self) -> None:
        """Drop what a pass has left that failed or had no backward pass."""
        self._shared.post_backward_final_callback_queued, self._shared.iter_forward_root = False, None
        self._state._comm_ctx.post_forward_order.clear()

    def gather_after_queued_work(self) -> None:
        """Let the next all-gather see what has been written to the shards so far."""
        self._state._comm_ctx.all_gather_copy_in_stream.wait_stream(self._state._device_handle.current_stream())

    def gather_beside_queued_work(self) -> None:
        """Keep the next unit from waiting for the one before, as a unit does that runs inside no other."""
        self._shared.post_optim_event = self._past


class Slot:
    """One parameter of a `Group` (fsdp/_fully_shard/_fsdp_param.py)."""

    def __init__(self, inner: Any) -> None:
        require(inner, "unsharded_accumulated_grad")
        self._inner = inner

    @property
    def sharded(self) -> DTensor:
        """The shard, with the averaged gradient."""
        return self._inner.sharded_param  # type: ignore[no-any-return]

    @property
    def gathered(self) -> Tensor | None:
        """The parameter that computations use, with this rank's gradient. None before its first use."""
        return getattr(self._inner, "_unsharded_param", None)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that it is gathered in."""
        return self._inner.param_dtype or self._inner.orig_dtype  # type: ignore[no-any-return]

    def on_switch(self, show: Callable[[Tensor], None]) -> None:
        """Call `show(parameter)` too where FSDP2 puts the sharded or the gathered parameter on its module."""
        stock = self._inner._setattr_on_modules

        def switch(parameter: Tensor) -> None:
            stock(parameter)
            show(parameter)

        self._inner._setattr_on_modules = switch

    def gather_into(self, parameter: Tensor) -> Tensor:
        """Make `parameter` the gathered one, and return the data that it must have while it is."""
        inner = self._inner
        size, ranks = inner.padded_sharded_param_size.numel(), inner.mesh_info.shard_mesh_size
        inner.init_all_gather_outputs([size], [self.dtype], ranks, inner.device)
        data: Tensor = inner.all_gather_outputs[0].as_strided(inner._orig_size, inner._contiguous_orig_stride).data
        inner._unsharded_param = parameter
        require(inner, "unsharded_param")  # the property that reads it
        inner.free_unsharded_param()
        return data

    def own_rows(self, gathered: Tensor) -> Tensor:
        """The part of a gathered tensor that is this rank's shard."""
        start = self._inner.mesh_info.shard_mesh_rank * self._inner.padded_sharded_param_size[0]
        return shard_of(gathered).data[start : start + self._inner.sharded_size[0]]

    def submit(self, gathered: Tensor) -> None:
        """Hand in this rank's gradient, or zeros, for the next `Group.post_backward`."""
        gradient = gathered.grad
        if isinstance(getattr(type(self._inner), "unsharded_accumulated_grad", None), property):  # from torch 2.16
            gathered.grad = torch.zeros_like(gathered, dtype=gathered.grad_dtype) if gradient is None else gradient
        else:
            self._inner.unsharded_accumulated_grad = torch.zeros_like(gathered) if gradient is None else gradient
            gathered.grad = None


class Group:
    """The parameters of a module that `fully_shard` was applied to (fsdp/_fully_shard/_fsdp_param_group.py).

    FSDP2 calls the methods that a subclass overrides, and `super()` does what FSDP2 would have done.
    """

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        (self._group,) = _groups(self._state)
        self._stock: Any = type(self._group)
        self.slots = [Slot(inner) for inner in self._group.fsdp_params]
        overridden = ("pre_forward", "post_forward", "unshard", "reshard", "post_backward")
        require(self._group, *overridden, "_training_state")
        require(self._state, "_register_pre_backward_hook", "_training_state")
        for name in overridden:
            setattr(self._group, name, getattr(self, name))
        self._state._register_pre_backward_hook = self.watch_outputs

    @property
    def is_gathered(self) -> bool:
        """Whether the whole weights are in memory."""
        return bool(self._group.is_unsharded)

    @property
    def is_gathering(self) -> bool:
        """Whether they are on their way."""
        return self._group._all_gather_result is not None

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """FSDP2's forward pre-hook."""
        return self._state._pre_forward(module, args, kwargs)

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        """FSDP2's forward hook."""
        return self._state._post_forward(module, args, output)

    def pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Gather the weights for a forward pass."""
        return self._stock.pre_forward(self._group, module, args, kwargs)

    def post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        """End a forward pass."""
        return self._stock.post_forward(self._group, module, args, output)

    def watch_outputs(self, output: Any) -> Any:
        """See that `pre_backward` is called when the gradient of an output is known."""
        raise NotImplementedError

    def pre_backward(self, gradient: Tensor) -> None:
        """Gather the weights for a backward pass, and start on those that come next."""
        self._state._pre_backward(gradient)

    def unshard(self, async_op: bool = False) -> None:
        """Start to gather the weights."""
        self._stock.unshard(self._group, async_op)

    def reshard(self) -> None:
        """Free them."""
        self._group._to_sharded()

    def post_backward(self, *unused: Any) -> None:
        """Average the gradients that have been submitted into those of the shards, and call `reshard`."""
        # Everything was frozen when FSDP2 looked. From torch 2.16 on, it goes by the gradients themselves.
        if getattr(self._group, "_orig_dtype", True) is None:
            self._group._init_mp_dtypes()
        self._stock.post_backward(self._group)

    def leave_backward(self) -> None:
        """Do the same, but leave the gradients as they are."""
        self._group._training_state = type(self._group._training_state).POST_BACKWARD
        self.reshard()

    def wait(self) -> None:
        """Wait for the gathering that is under way, if any."""
        self._group.wait_for_unshard()

    def set_idle(self) -> None:
        """Forget the pass that the group is in. The end of a backward pass then calls `post_backward`."""
        self._state._training_state = self._group._training_state = type(self._group._training_state).IDLE

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the pass that the group is in for a while."""
        states = self._state._training_state, self._group._training_state
        self.set_idle()
        try:
            yield
        finally:
            self._state._training_state, self._group._training_state = states
