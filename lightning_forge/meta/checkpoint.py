"""Making a checkpoint the source of a deferred model's tensors.

The checkpoint becomes a state dict of deferred tensors, and the model's own `load_state_dict` takes it while
recording. So hooks that rename, split or transform entries work as in eager, and nothing is read until a tensor is
materialized, and then only the part that it needs.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common import sandbox
from lightning_forge.common._torch import EXTRA_STATE
from lightning_forge.common.checkpoints import LoadResult, WeightsError, WeightSource, open_weights, peft
from lightning_forge.common.checkpoints.loading import load_state_dict, plainly_loaded, read_state_dict
from lightning_forge.common.names import listing
from lightning_forge.errors import ForgeWarning
from lightning_forge.meta import _torch, conversion, plain_meta
from lightning_forge.meta.recording import discovery, transformers
from lightning_forge.meta.recording.context import deferring
from lightning_forge.meta.recording.discovery import is_on_meta_device
from lightning_forge.meta.recording.storage import checkpoint_tensor, deferred_storages
from lightning_forge.meta.settings import InitSettings


def record_checkpoints(module: nn.Module, settings: InitSettings, files: contextlib.ExitStack) -> dict[str, Any]:
    """Load `weights` and the checkpoint of a resumed run, and return the report's fields. `files` keeps them open."""
    is_deferred = is_on_meta_device(module)
    weights = settings.weights if is_deferred or settings.is_first else None
    resume, resumed = settings.resume, None
    if resume and resume.path and (is_deferred or weights):
        advice = "MetaInit initializes the model and leaves the checkpoint to Lightning."
        resumed = _open(resume.path, files, advice if resume.may_be_unreadable else None)
    if resumed and weights and not _resume(module, resumed, dry_run=True).missing:
        weights = None
    advice = "MetaInit resumes without `weights`, so whatever the run's checkpoint lacks is initialized."
    source = _open(weights, files, advice if resume else None) if weights else None

    if settings.dtype and (source or resumed):  # first, so that the file's values are not rounded on the way
        with _torch.plain_torch():
            for item in discovery.held_tensors(module, deep=False).values():
                if item.is_state and deferred_storages(item.tensor):
                    conversion.convert(item, None, settings.dtype)
    fields: dict[str, Any] = {}
    if source:
        fields = _report_fields(source, _load_weights(module, source, settings))
    if resumed and is_deferred:
        base, fields = fields, _report_fields(resumed, _resume(module, resumed))
        if base:
            missing = tuple(key for key in fields["missing"] if key in base["missing"])
            fields |= {"missing": missing, "base_weights": base["weights"]}
    return fields


def _open(path: str, files: contextlib.ExitStack, warning: str | None) -> WeightSource | None:
    """Open a checkpoint. With a `warning`, one that cannot be read is passed over."""
    try:
        return files.enter_context(open_weights(path))
    except WeightsError as error:
        if warning is None:
            raise
        warnings.warn(f"{warning} {error}", ForgeWarning, stacklevel=1)
        return None


def _resume(module: nn.Module, source: WeightSource, *, dry_run: bool = False) -> LoadResult:
    """Take from a run's checkpoint the tensors that its `load_state_dict` will just overwrite.

    That call is still to come, so none of the model's own code for loading runs here.
    """
    with deferring(), torch.no_grad():
        state = _state_dict(source)
        result = load_state_dict(module, state, rename=False, dry_run=True)
        copied = plainly_loaded(module)
        keys = [key for key in copied if key in source.shapes and source.shapes[key] == copied[key].shape]
        with _CopyMode(to_deferred=not dry_run, to_real=False):
            for key in keys:
                copied[key].copy_(state[key])
    taken, parameters = {id(copied[key]) for key in keys}, dict(module.named_parameters(remove_duplicate=False))
    left = [key for key in state if key in parameters and id(parameters[key]) not in taken]
    missing = (*(key for key in result.missing if id(parameters.get(key)) not in taken), *left)
    return dataclasses.replace(result, missing=missing, loaded=len(keys))


def _report_fields(source: WeightSource, result: LoadResult) -> dict[str, Any]:
    keys = {"missing": result.missing + result.new_adapters, "unexpected": result.unexpected}
    return {"weights": source.path, "loaded": result.loaded, "renamed": result.renamed, **keys}


def _load_weights(module: nn.Module, source: WeightSource, settings: InitSettings) -> LoadResult:
    """Check that the checkpoint fits before anything changes, then load it."""
    result = _predict(module, source)
    if result.missing or result.unexpected or result.errors:  # the model's hooks may yet make it fit
        with _undone(module):
            result = _load(module, source, to_deferred=False, to_real=False)
    _check(module, source, result, settings.strict)
    result = _load(module, source, to_real=settings.is_first)
    if risk := _check(module, source, result, settings.strict):
        warnings.warn(f"Loaded {source.path} with `strict=False`. {risk}", ForgeWarning, stacklevel=1)
    return result


def _check(module: nn.Module, source: WeightSource, result: LoadResult, strict: bool) -> str:
    """Raise if the checkpoint does not fit. Otherwise return what is wrong with the weights that it leaves, if any."""
    if result.errors or not result.loaded:
        raise result.error(source.path, keys=strict or not result.loaded)
    if transformers.has_older_names(module, result.missing, result.unexpected):
        advice = (
            "transformers renames such keys as it loads. Build the model with `from_pretrained`, which is deferred too."
        )
        raise result.error(source.path, advice)
    risk = ""
    if frozen := _frozen_and_random(module, result.missing):
        risk = (
            f"These frozen weights are not in the file, so they would stay random for the whole run: "
            f"{listing(frozen, 5)}. Give a file that has them, or load them in the constructor."
        )
    elif result.new_adapters and peft.initializes_from_base(module):
        risk = (
            "The PEFT adapters are initialized from the base weights, which were not loaded yet when they were made. "
            "Build the base model with `from_pretrained`, which is deferred too, instead of passing `weights`."
        )
    if strict and (result.missing or result.unexpected or risk):
        advice = "Pass `strict=False` to load the rest, and to initialize what the file lacks."
        raise result.error(source.path, risk or advice)
    return risk


def _frozen_and_random(module: nn.Module, keys: tuple[str, ...]) -> list[str]:
    parameters = dict(module.named_parameters(remove_duplicate=False)) if keys else {}
    with _torch.no_torch_function():
        frozen = [key for key in keys if key in parameters and not parameters[key].requires_grad]
        versions = {key: [deferred.version for deferred in deferred_storages(parameters[key])] for key in frozen}
    return [key for key in frozen if any(v.node.last_draw >= 0 or plain_meta.is_blank(v) for v in versions[key])]


def _predict(module: nn.Module, source: WeightSource) -> LoadResult:
    with deferring():
        return load_state_dict(module, _state_dict(source), dry_run=True)


def _load(module: nn.Module, source: WeightSource, *, to_deferred: bool = True, to_real: bool) -> LoadResult:
    """Run `load_state_dict`. Extra state, which cannot be deferred, is treated like the tensors that have data."""
    with deferring():
        state = _state_dict(source)
        held_back = [] if to_real else [state.pop(key) for key in list(state) if key.endswith(EXTRA_STATE)]
        with _CopyMode(to_deferred=to_deferred, to_real=to_real):
            result = load_state_dict(module, state)
    missing = tuple(key for key in result.missing if not (held_back and key.endswith(EXTRA_STATE)))
    return dataclasses.replace(result, missing=missing, loaded=result.loaded + len(held_back))


def _state_dict(source: WeightSource) -> dict[str, Any]:
    with _torch.plain_torch():
        return read_state_dict(source, functools.partial(checkpoint_tensor, source))


class _CopyMode(TorchFunctionMode):
    """Handles the `copy_` calls of `load_state_dict`: a DTensor takes its own part of a full tensor."""

    def __init__(self, *, to_deferred: bool, to_real: bool) -> None:
        super().__init__()
        self._to_deferred, self._to_real = to_deferred, to_real

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (Tensor.copy_, Tensor.module_load) or not isinstance(args[1], Tensor):
            return function(*args, **(kwargs or {}))
        target, source = args[:2]
        with _torch.no_torch_function():
            wanted = self._to_deferred if target.is_meta else self._to_real
        if wanted and _torch.is_dtensor(target) and not _torch.is_dtensor(source):
            _torch.local_part(target).copy_(source[_torch.local_index(target)])
        elif wanted:
            target.copy_(source)
        return target if function is Tensor.copy_ else target.detach()


@contextlib.contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    """Forget what the block writes to a module's deferred tensors, and the attributes that it sets."""
    with _torch.no_torch_function():
        held = discovery.held_tensors(module).values()
        versions = {deferred: deferred.version for item in held for deferred in deferred_storages(item.tensor)}
    try:
        with sandbox.preserved(module):
            yield
    finally:
        for deferred, version in versions.items():
            deferred.version = version
