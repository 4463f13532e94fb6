"""The private torch APIs that replaying a step needs: dispatch modes and fake tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_forge.common.pytree import tree_leaves

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")


@contextlib.contextmanager
def alone_and_undone() -> Iterator[None]:
    """Refuse collectives, which the other ranks would never join, and undo writes to tensors that existed before."""
    journal = _Journal()
    try:
        with journal:
            yield
    finally:
        for tensor, values in reversed(journal.saved):
            tensor.data.copy_(values)


class _Journal(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saved: list[tuple[Tensor, Tensor]] = []
        self._new: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (schema := getattr(func, "_schema", None)) is None:
            return func(*args, **kwargs)
        if func.namespace in _COLLECTIVES:
            raise RuntimeError(f"it calls the collective {schema.name}, and an export runs on one rank")
        for index, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = _stored(args[index] if index < len(args) else kwargs.get(argument.name))
                self.saved += [(each, each.detach().clone()) for each in written if _storage(each) not in self._new]
        result = func(*args, **kwargs)
        given = set(map(_storage, _stored((args, kwargs))))
        self._new |= set(map(_storage, _stored(result))) - given
        return result


def _stored(tree: Any) -> list[Tensor]:
    leaves = tree_leaves(tree)
    return [each for each in leaves if type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def faker() -> Callable[[Tensor], Tensor]:
    """Return a function that gives a meta tensor a CPU stand-in without data.

    The mode is never entered, so only what is computed from a stand-in is fake, and a batch keeps its values.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    return lambda tensor: FakeTensor(mode, tensor.detach(), torch.device("cpu")) if tensor.is_meta else tensor
