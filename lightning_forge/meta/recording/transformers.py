"""Deferring Hugging Face's `from_pretrained`. transformers is not imported.

It builds the model on the plain meta device, then reads the files in worker threads, which no mode can see. Its
loading step also accepts a state dict, so that step is given one of deferred tensors, and is told to use no threads.
Its renamings, conversions and ties are then recorded like any other code. The step is private
(`PreTrainedModel._load_pretrained_model` in modeling_utils.py). If it changes, the files are read as in eager.
"""

import contextlib
import functools
import inspect
import logging
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from lightning_forge.common.checkpoints import WeightsError, open_weights
from lightning_forge.meta import _torch
from lightning_forge.meta.recording.dispatch_mode import OpRecorder
from lightning_forge.meta.recording.storage import checkpoint_tensor

_log = logging.getLogger(__name__)

_STEP = "_load_pretrained_model"
_PARAMETERS = ["model", "state_dict", "checkpoint_files", "load_config"]
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"

_recorders: dict[int, OpRecorder] = {}  # by thread
_lock = threading.RLock()


def can_defer() -> bool:
    """Whether transformers' models have been imported, and load as expected."""
    step = getattr(_model_class(), _STEP, None)
    return step is not None and list(inspect.signature(step).parameters)[: len(_PARAMETERS)] == _PARAMETERS


@contextlib.contextmanager
def deferring(recorder: OpRecorder) -> Iterator[None]:
    """Defer the `from_pretrained` calls of this thread. The step is wrapped for as long as any thread does so."""
    cls, thread = _model_class(), threading.get_ident()
    with _lock:
        if not _recorders:
            setattr(cls, _STEP, staticmethod(_wrapped(getattr(cls, _STEP))))
        outer, _recorders[thread] = _recorders.get(thread), recorder
    try:
        yield
    finally:
        with _lock:
            del _recorders[thread]
            _recorders.update({thread: outer} if outer else {})
            if not _recorders:
                setattr(cls, _STEP, staticmethod(getattr(cls, _STEP).__wrapped__))


def has_older_names(module: nn.Module, missing: Sequence[str], unexpected: Sequence[str]) -> bool:
    """Whether a file seems to have the layers of a transformers model under names that only `from_pretrained` knows.

    It does if one numbered layer both lacks weights and leaves others over.
    """
    cls = _model_class()
    if cls is None or not any(isinstance(part, cls) for part in module.modules()):
        return False

    def layers(keys: Sequence[str]) -> set[str]:
        return {found[1] for key in keys if (found := re.search(r"\.(\d+)\.", key))}

    return not layers(missing).isdisjoint(layers(unexpected))


def _model_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def _wrapped(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = _recorders.get(threading.get_ident())
        if recorder is None or recorder.paused:
            return step(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        if state_dict is None and checkpoint_files and _is_plain(load_config):
            state_dict = _deferred_state_dict(checkpoint_files)
        with _lock, _without_threads():
            return step(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    return load


def _is_plain(config: Any) -> bool:
    """Whether the weights only have to be put on one device: no quantizer, offloading, mesh or ZeRO-3."""
    devices = set(map(str, (config.device_map or {}).values()))
    is_zero3 = sys.modules["transformers.modeling_utils"].is_deepspeed_zero3_enabled()
    return not (config.hf_quantizer or config.device_mesh or len(devices) > 1 or devices & {"disk", "meta"} or is_zero3)


def _deferred_state_dict(paths: list[str]) -> dict[str, Any] | None:
    state: dict[str, Any] = {}
    with _torch.plain_torch():
        for path in paths:
            try:
                source = open_weights(path)
            except WeightsError:
                _log.debug("Leaving %s to transformers", path, exc_info=True)
                return None
            weakref.finalize(source, source.close_files)  # once no recording refers to it
            state |= {key: checkpoint_tensor(source, key) for key in source.shapes} | source.extra
    return state


@contextlib.contextmanager
def _without_threads() -> Iterator[None]:
    previous, os.environ[_NO_THREADS] = os.environ.get(_NO_THREADS), "1"
    try:
        yield
    finally:
        del os.environ[_NO_THREADS]
        os.environ.update({} if previous is None else {_NO_THREADS: previous})
