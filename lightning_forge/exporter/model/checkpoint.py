"""Giving a replica the weights of a checkpoint, as `load_from_checkpoint` would give them to a new one."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import checkpoints
from lightning_forge.common.checkpoints import LoadResult, WeightsError
from lightning_forge.common.files import name_of
from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError, safe_cause
from lightning_forge.exporter import diagnostics, notes
from lightning_forge.exporter.model.precision import is_registered
from lightning_forge.exporter.model.replica import Replica


def with_weights(module: nn.Module, path: str, needed: list[nn.Module], dtype: torch.dtype) -> nn.Module:
    """Return a replica with the weights of a checkpoint. Floats are read no narrower than `dtype`.

    The module's `on_load_checkpoint`, `load_state_dict` and load hooks run. A weight of the modules `needed` may be
    absent only if it is frozen, or the module does not save it.
    """
    wanted = {id(tensor) for owner in needed for tensor in (*owner.parameters(), *owner.buffers())}
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    required = {name: tensor for name, tensor in named if id(tensor) in wanted}
    module = Replica(module, lambda tensor, owner: _writable_copy(tensor, owner, dtype)).module
    try:
        with checkpoints.open_weights(path) as source:
            module.train()  # as a new model is. Some layers merge an adapter into their weight in eval mode.
            _load_hyperparameters(module, source)
            hook = getattr(module, "on_load_checkpoint", None)
            result = checkpoints.load_weights(module, source, on_load_checkpoint=hook)
            module.eval()
        _note_missing(module, path, required, result)
    except WeightsError as error:
        raise ExportError(f"`weights={path!r}` could not be loaded. {error}") from error
    except Exception as error:
        raise ExportError(
            f"Loading `weights={path!r}` into the model raised {diagnostics.summary(error)}."
        ) from safe_cause(error)
    if result.renamed:
        notes.note(f"The checkpoint's keys were read with another prefix: {result.renamed}.")
    if result.unexpected:
        notes.note(f"The model did not take these entries of the checkpoint: {listing(result.unexpected, 3)}.")
    return module


def provenance(path: str) -> dict[str, str]:
    """Return the checkpoint's name without its folder, and the step and epoch at which a Trainer saved it."""
    try:
        with checkpoints.open_weights(path) as source:
            progress: dict[str, str] = {
                key: str(source.entries[key]()) for key in ("global_step", "epoch") if key in source.entries
            }
    except WeightsError as error:
        raise ExportError(f"`weights={path!r}` could not be loaded. {error}") from error
    return {"checkpoint": name_of(path), **progress}


def _load_hyperparameters(module: nn.Module, source: Any) -> None:
    """A new model is built with the saved hyperparameters, of which training may have changed a number."""
    own = getattr(module, "hparams", None)
    if isinstance(own, dict) and "hyper_parameters" in source.entries:
        saved = source.entries["hyper_parameters"](allow_refused=True)
        for name, value in saved.items() if isinstance(saved, dict) else ():
            if isinstance(value, str | int | float) and name in own and own[name] != value:
                if isinstance(kept := vars(module).get(name), str | int | float) and kept == own[name]:
                    vars(module)[name] = value
                own[name] = value


def _has_data(tensor: Tensor) -> bool:
    return not tensor.is_meta and not hasattr(tensor, "device_mesh")


def _writable_copy(tensor: Tensor, owner: nn.Module, dtype: torch.dtype) -> Tensor:
    """Weights are copied to the CPU, so that a GPU need not hold the model twice."""
    if not is_registered(tensor, owner):
        return tensor.clone() if _has_data(tensor) else tensor
    dtype = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else tensor.dtype
    if _has_data(tensor):
        return tensor.detach().to("cpu", dtype, copy=True)
    never_saved = any(owner._buffers.get(name) is tensor for name in owner._non_persistent_buffers_set)
    return tensor if never_saved else torch.zeros(tensor.shape, dtype=dtype)


def _note_missing(module: nn.Module, path: str, required: dict[str, Tensor], result: LoadResult) -> None:
    """Raise, or note or warn of weights that the checkpoint lacks. They keep their live values."""
    if not (missing := result.lacking(module, required, saved := module.state_dict(), path)):
        return
    if len(missing) == len(required) or not all(map(_has_data, missing.values())):
        raise result.error(path, "Give a checkpoint of this model.")
    unexplained = getattr(module, "strict_loading", True) and not missing.keys().isdisjoint(saved)
    message = f"The checkpoint lacks {listing(list(missing), 3)}, so the live model's values were exported for those."
    if unexplained or not all(isinstance(x, nn.Parameter) and not x.requires_grad for x in missing.values()):
        notes.warn(f"{message} They may not be the values that the model had when the checkpoint was saved.")
    else:
        notes.note(message)
