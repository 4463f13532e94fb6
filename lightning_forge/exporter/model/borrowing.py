"""Borrowing the user's model, with the weights and the methods that are to be exported."""

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from lightning_forge.common import sandbox
from lightning_forge.common.compiled import uncompiled
from lightning_forge.common.randomness import rewound
from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.checkpoint import load_weights
from lightning_forge.exporter.model.targets import Target, resolve_targets, unexported_layers
from lightning_forge.exporter.settings import ExportSettings


@dataclasses.dataclass(frozen=True)
class BorrowedModel:
    """The plain model in eval mode.

    Attributes:
        targets: The methods to export, one for each file.
        fast_path: Whether the user has the inference fast path of torch's transformer layers switched on.
        warnings: What the user must know about the weights, for each report.
        notes: Other remarks on the weights, for each report.
    """

    module: nn.Module
    targets: list[Target]
    fast_path: bool
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@contextlib.contextmanager
def borrow(module: nn.Module, settings: ExportSettings) -> Iterator[BorrowedModel]:
    """Give the model with the weights that `settings` names, and restore it afterwards."""
    if lazy := [name for name, weight in module.named_parameters() if nn.parameter.is_lazy(weight)]:
        raise ExportError(f"`{lazy[0]}` belongs to a lazy layer that has never run. Call the model once first.")
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with eager_inference(module) as plain:
        if not (targets := resolve_targets(plain, settings)):
            raise ExportError(
                f"{type(plain).__name__} has no `forward`. Define `forward_for_export`, or name the method or child "
                f"to export with `method=`. Its children are: {', '.join(plain._modules) or 'none'}."
            )
        notes: list[str] = []
        warnings: list[str] = []
        if settings.weights is not None:
            owners = [target.owner for target in targets]
            notes, warnings = load_weights(plain, settings.weights, owners, settings.file_dtype)
            targets = resolve_targets(plain, settings)  # a load hook may have replaced a layer
        yield BorrowedModel(plain, targets, fast_path, tuple(warnings), (*notes, *unexported_layers(plain, targets)))


def require_data(targets: list[Target]) -> None:
    """Raise if a weight is on the meta device, or is one rank's share of a larger one."""
    for target in targets:
        for name, tensor in itertools.chain(target.owner.named_parameters(), target.owner.named_buffers()):
            if tensor.is_meta:
                raise ExportError(f"`{name}` has no data. Call `materialize` first, or give `weights=`.")
            if hasattr(tensor, "device_mesh") or hasattr(tensor, "ds_id"):
                raise ExportError(
                    f"`{name}` is sharded. Use the Export callback, which gathers the weights, or export an "
                    "unsharded instance with `weights=`."
                )


def watch_state(module: nn.Module) -> Callable[[], list[str]]:
    """Return a function that names the state that has been set or written to since this call."""

    alive: list[torch.Tensor] = []  # so that no `id` is reused

    def version(tensor: torch.Tensor) -> tuple[int, int]:
        alive.append(tensor)
        return id(tensor), _torch.writes(tensor)

    before = sandbox.snapshot(module, version)
    return lambda: sandbox.differences(before, sandbox.snapshot(module, version))


@contextlib.contextmanager
def eager_inference(module: nn.Module) -> Iterator[nn.Module]:
    """Give the plain, eager model in eval mode, outside autocast and autograd. Restores it and the random states."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(rewound([torch.device("cuda")] if torch.cuda.is_initialized() else []))
        stack.enter_context(_old_objects_frozen())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(precision.default_dtype(torch.float32))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        # The fast path writes zeros at padded positions, which the model does not do when it trains.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        module = stack.enter_context(uncompiled(module))
        stack.enter_context(sandbox.preserved(module))
        stack.enter_context(sandbox.generators_rewound(module))
        stack.enter_context(_evaluating(module))
        for child in module.modules():
            _torch.detach_from_trainer(child)
        yield module


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Enter eval mode. A layer's own `train` may freeze weights, or merge an adapter into them."""
    modes = [(child, child.training) for child in module.modules()]
    trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    at_risk = {
        id(parameter)
        for child in module.modules()
        if type(child).train is not nn.Module.train
        for parameter in child.parameters(recurse=False)
    }
    sandbox.replace_tensors(module, lambda tensor, _: sandbox.copy_tensor(tensor) if id(tensor) in at_risk else tensor)
    try:
        if any(parameter.is_meta for parameter, _ in trainable):  # such a `train` may need the data, or its device
            for child, _ in modes:
                child.training = False
        else:
            module.eval()
        yield
    finally:
        for child, mode in modes:
            child.training = mode  # a TorchScript module keeps this where `preserved` cannot see it
        for parameter, flag in trainable:
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)


@contextlib.contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector off the objects that exist already. That took a small export from 1.6 to 0.25 s."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
