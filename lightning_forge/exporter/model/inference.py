"""The replica of the user's model that an export works on, and torch's settings while it does."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lightning_forge.common import sandbox
from lightning_forge.common._torch import write_count
from lightning_forge.common.compiled import uncompiled
from lightning_forge.common.names import child_name
from lightning_forge.common.randomness import rewound
from lightning_forge.errors import ExportError
from lightning_forge.exporter import _torch, notes
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.checkpoint import with_weights
from lightning_forge.exporter.model.replica import Replica
from lightning_forge.exporter.model.targets import OWN_FUNCTION, Target, resolve_targets
from lightning_forge.exporter.settings import ExportSettings


@contextlib.contextmanager
def eager_inference() -> Iterator[bool]:
    """Compute eagerly, outside autocast and autograd, and restore the random states.

    Gives whether the user has the inference fast path of torch's transformer layers switched on.
    """
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(rewound([torch.device("cuda")] if torch.cuda.is_initialized() else []))
        stack.enter_context(_old_objects_frozen())
        stack.enter_context(_torch.no_global_hooks())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(precision.default_dtype(torch.float32))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        # The fast path writes zeros at padded positions, which the model does not do when it trains.
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        torch.backends.mha.set_fastpath_enabled(False)
        yield fast_path


def plain_replica(
    module: nn.Module,
    settings: ExportSettings,
    stand_ins: Iterable[tuple[Any, Any]] = (),
    attributes: Callable[[nn.Module], Mapping[str, Any]] = vars,
    prepare: Callable[[Replica], None] = lambda replica: None,
) -> nn.Module:
    """Return an uncompiled replica in eval mode, with the weights that `settings` names.

    `stand_ins` and `attributes` are as for `Replica`. `prepare` may change the replica, under its guard.
    """
    if lazy := [name for name, weight in module.named_parameters() if nn.parameter.is_lazy(weight)]:
        raise ExportError(f"`{lazy[0]}` belongs to a lazy layer that has never run. Call the model once first.")
    with uncompiled(module) as plain:
        replica = Replica(plain, stand_ins=stand_ins, attributes=attributes, function=settings.method)
    model = replica.module
    if callable(settings.method):
        vars(model)[OWN_FUNCTION] = replica.copy(settings.method)
    for layer in model.modules():
        _torch.detach_from_trainer(layer)
    with replica.guard:  # a layer's own `train` may merge an adapter into its weight, or need the weight's data
        prepare(replica)
        if not any(parameter.is_meta for parameter in model.parameters()):
            model.eval()
        else:
            for layer in model.modules():
                layer.training = False
    if settings.weights is None:
        return model
    if attributes is vars and (kept := _tensor_attributes(model)):
        notes.advise(
            f"No checkpoint holds `{kept[0]}`, so it has its live value. If it is a cache, export a new model."
        )
    owners = [target.owner for target in resolve_targets(model, settings)] or [model]
    return with_weights(model, settings.weights, owners, settings.file_dtype)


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
    """Return a function that names the state of a replica that has been set or written to since this call."""
    return sandbox.watch(module, lambda tensor: (id(tensor), write_count(tensor), _torch.storage_of(tensor)))


def _tensor_attributes(model: nn.Module) -> list[str]:
    return [
        child_name(path, name)
        for path, layer in model.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and not hasattr(layer, "compute")
    ]


@contextlib.contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector off the objects that exist already. That took a small export from 1.6 to 0.25 s."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
