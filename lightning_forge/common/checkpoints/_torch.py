"""The private torch APIs that reading checkpoints needs. `tests/common/checkpoints` fails if one changes."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Metadata = Mapping[str, Mapping[str, Any]]


def metadata_of(state: object) -> Metadata | None:
    """The module versions that a state dict carries, by module name (see `Module._version` in torch/nn/modules)."""
    return getattr(state, "_metadata", None)


def with_metadata(state: Mapping[str, Any], metadata: Metadata | None) -> dict[str, Any]:
    """A copy of a state dict that hands `metadata` to load hooks."""
    result: Any = collections.OrderedDict(state)
    if metadata is not None:
        result._metadata = {name: dict(entry) for name, entry in metadata.items()}  # `assign=True` writes to these
    return result  # type: ignore[no-any-return]


def file_offset(tensor: Tensor) -> int | None:
    """Where in its file the storage of a tensor lies that `torch.load` put on the meta device.

    torch sets this for partial reads, in `_load` of torch/serialization.py. Without it the file is loaded whole.
    """
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def memory_identity(tensor: Tensor) -> object:
    """A value that is equal for tensors that show the same memory. `data_ptr` is 0 for every meta tensor."""
    with torch._C.DisableTorchFunction():  # a deferred tensor would be materialized to answer
        is_wrapper = hasattr(tensor, "__tensor_flatten__")
        if is_wrapper or torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            return id(tensor)
        return tensor.untyped_storage()._cdata, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def has_own_loading(module: Any, *, is_root: bool) -> bool:
    """Whether code from outside torch takes part when `load_state_dict` reaches a module."""
    hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    steps = [module._load_from_state_dict, *(getattr(hook, "hook", hook) for hook in hooks)]
    steps += [module.load_state_dict] if is_root else []
    return not all(str(getattr(step, "__module__", "")).startswith("torch.") for step in steps)
