"""The private parts of torch that the strategies rely on. `tests/strategies/test_torch.py` covers each.

Paths are under `torch/` in https://github.com/pytorch/pytorch.
"""

import collections
import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _lazy_init

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks", "_state_dict_hooks")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_FLAT_PARAMETER = "_flat_param"
_C: Any = torch._C

without_subclasses: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
untraced: Callable[[Any], Any] = _disable_dynamo  # `torch.compiler.disable` imports Dynamo at once


def is_in_backward() -> bool:
    """Whether autograd is running this code."""
    return bool(_C._current_graph_task_id() != -1)


@functools.cache
def allow_foreach(cls: type) -> None:
    """Let optimizers and clipping use their multi-tensor kernels on a class, as tensor/__init__.py does for DTensor."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.append(cls)


def start(root: FullyShardedDataParallel) -> None:
    """Make this FSDP1 unit the root. Otherwise that is the first whose `forward` or `state_dict` is called."""
    _lazy_init(root, root)


def gradient_hooks(parameter: Any) -> tuple[list[Any], list[Any]]:
    """Return a parameter's hooks on its gradient, and those that run once that has been accumulated."""
    return [*(parameter._backward_hooks or {}).values()], [*(parameter._post_accumulate_grad_hooks or {}).values()]


def flat_parameter(unit: FullyShardedDataParallel) -> Any:
    """Return the one parameter that an FSDP1 unit trains, or None if the unit is empty."""
    return getattr(unit, _FLAT_PARAMETER)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside FSDP1's and activation checkpointing's wrappers.

    The latter has no public name (`distributed/algorithms/_checkpoint/checkpoint_wrapper.py`).
    """
    while isinstance(module, FullyShardedDataParallel | ActivationWrapper):
        module = next(module.children())
    return module


def class_before_sharding(module: nn.Module) -> type[nn.Module]:
    """Return the module's own class.

    FSDP2 replaces it with one that inherits from `FSDPModule` and the original (`distributed/fsdp/_fully_shard/`).
    """
    cls: type[nn.Module] = type(module).__bases__[1] if isinstance(module, FSDPModule) else type(module)
    return cls


def flattened_parameters(unit: FullyShardedDataParallel) -> Iterator[tuple[nn.Module, str, torch.Size, nn.Module, str]]:
    """For each parameter in an FSDP1 unit: its module, name and full shape, and those of the one it is tied to.

    Without gathering the weights, only the flat parameter knows them (`distributed/fsdp/_flat_param.py`).
    """
    flat: Any = getattr(unit, _FLAT_PARAMETER)
    if flat is None:
        return
    shapes = {}
    for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
        shapes[id(info.module), info.param_name] = shape
        yield info.module, info.param_name, shape, info.module, info.param_name
    for tie in flat._shared_param_infos:
        shape = shapes[id(tie.prim_module), tie.prim_param_name]
        yield tie.module, tie.param_name, shape, tie.prim_module, tie.prim_param_name


def rebuilt_attributes(
    module: nn.Module, parameters: dict[str, nn.Parameter], keep_hook: Callable[[Any], bool]
) -> dict[str, Any]:
    """Return a `__dict__` for `module` with these parameters, its children unwrapped, and only some of its hooks.

    A hook cannot be listed or removed without its handle, other than through the dicts of `nn/modules/module.py`.
    """
    attributes = {name: value for name, value in vars(module).items() if name not in parameters}
    attributes["_parameters"] = {**module._parameters, **parameters}
    attributes["_parameters"].pop(_FLAT_PARAMETER, None)
    attributes["_buffers"] = {name: value for name, value in module._buffers.items() if name not in parameters}
    attributes["_modules"] = {
        name: None if child is None else unwrapped(child) for name, child in module._modules.items()
    }
    for kind in (*_HOOKS, *_LOAD_HOOKS):
        hooks = attributes[kind].items()
        attributes[kind] = collections.OrderedDict((key, hook) for key, hook in hooks if keep_hook(hook))
    return attributes


def leaves_by_first_use(loss: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors that `loss` gives gradients to. A backward pass finishes them in the reverse order."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen, first_use = set(nodes), dict[Any, tuple[int, int]]()
    for node in nodes:
        for index, (source, _) in enumerate(node.next_functions):
            if isinstance(source, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                use = node._sequence_nr(), index
                first_use[source] = min(use, first_use.get(source, use))
            elif source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)
    return [node.variable for node in sorted(first_use, key=first_use.__getitem__)]
