"""Filling a deferred model from a checkpoint.

The checkpoint becomes a state dict of deferred tensors, and the model's own `load_state_dict` takes it while
recording. So hooks that rename, split or transform entries work as in eager, and nothing is read until a tensor is
filled, and then only the part that it needs.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common.names import listing
from lightning_forge.common.weights import WeightSource, match_keys
from lightning_forge.errors import MaterializeError
from lightning_forge.meta import cells, discovery, internals
from lightning_forge.meta.context import meta_init, not_recording
from lightning_forge.meta.graph import Geometry, Index, Output, Stored, Version

_EXTRA_STATE = "_extra_state"


@dataclasses.dataclass(frozen=True)
class _Fit:
    missing: list[str]
    unexpected: list[str]
    problems: list[str]


class Loader:
    """Checks on construction that a checkpoint fits a model, and changes nothing until `load`.

    Args:
        strict: Whether missing and unexpected keys are errors.
        only_deferred: Whether to leave tensors that have data as they are.
        resuming: Whether the caller loads the checkpoint itself afterwards, so that misfits can be passed over, and
            keys are taken as they are.
    """

    def __init__(
        self, module: nn.Module, source: WeightSource, *, strict: bool, only_deferred: bool, resuming: bool
    ) -> None:
        self._module, self._source, self._only_deferred = module, source, only_deferred
        self._is_closed = False
        with meta_init():
            state = module.state_dict(keep_vars=True)
        with internals.plain_torch():
            shapes = {key: _shape(value) for key, value in state.items()}
            self._storages = {key: _identity(value) for key, value in state.items()}
        offered = [*source.shapes, *source.extra]
        self._keys = {key: key for key in offered} if resuming else _model_keys(offered, list(state))
        misfits = [
            key
            for key, file_key in self._keys.items()
            if file_key in source.shapes and shapes.get(key) not in (None, source.shapes[file_key])
        ]
        if resuming:
            self._keys = {key: file_key for key, file_key in self._keys.items() if key not in misfits}
        fit = _Fit([key for key in state if key not in self._keys], [key for key in self._keys if key not in state], [])
        if (self._not_tied(fit.missing) or fit.unexpected or misfits) and not resuming:
            fit = self._rehearse()
        self.missing = tuple(self._not_tied(fit.missing))
        self.unexpected = tuple(self._keys.get(key, key) for key in fit.unexpected)
        lacking = set(self.missing)
        self._given = {identity for key, identity in self._storages.items() if key not in lacking}
        self.loaded = len(self._keys) - len(self.unexpected)
        self._raise_for(fit.problems, strict, resuming)

    def has(self, tensor: Tensor) -> bool:
        """Whether the checkpoint gives a value to this tensor of the model."""
        with internals.no_torch_function():
            identity = _identity(tensor)
        return identity in self._given

    def _not_tied(self, missing: list[str]) -> list[str]:
        """Drop the keys of tensors that the file has under another name."""
        absent = set(missing)
        present = {identity for key, identity in self._storages.items() if key not in absent and identity}
        return [key for key in missing if self._storages.get(key) not in present]

    def _raise_for(self, problems: list[str], strict: bool, lenient: bool) -> None:
        lines = [f"  {problem}" for problem in problems[:20]]
        if len(problems) > 20:
            lines.append(f"  and {len(problems) - 20} more like these")
        if strict or (not self.loaded and not lenient):
            names = {"Missing from the file": self.missing, "Not in the model": self.unexpected}
            lines += [f"  {what}: {listing(keys)}" for what, keys in names.items() if keys]
        if not lines:
            return
        remedy = "Check that the file is for this model and its configuration."
        if not problems and self.loaded:
            remedy = "Pass `strict=False` to load the rest, and to initialize what the file lacks."
        raise MaterializeError("\n".join([f"The weights in {self._source.path} do not fit the model.", *lines, remedy]))

    def _rehearse(self) -> _Fit:
        """See what the model's hooks make of a checkpoint that does not fit as it is, without copying anything."""
        with _undone(self._module):
            return self._load_state_dict(_Copies(to_deferred=False, to_real=False), extra_state=False)

    def load(self) -> None:
        """Make the checkpoint the source of the model's deferred tensors, and read it into those that have data."""
        fit = self._load_state_dict(_Copies(to_deferred=True, to_real=not self._only_deferred), not self._only_deferred)
        self._raise_for(fit.problems, strict=False, lenient=True)

    def _load_state_dict(self, copies: "_Copies", extra_state: bool) -> _Fit:
        with meta_init(), copies:
            held_back = {key for key in self._keys if key.endswith(_EXTRA_STATE) and key in self._storages}
            held_back = set() if extra_state else held_back
            state = {key: self._entry(file_key) for key, file_key in self._keys.items() if key not in held_back}
            missing: list[str] = []
            unexpected: list[str] = []
            problems = []

            def collect(_: nn.Module, keys: Any) -> None:  # `load_state_dict` returns no keys if a shape is wrong
                missing.extend(keys.missing_keys)
                unexpected.extend(keys.unexpected_keys)

            hook = self._module.register_load_state_dict_post_hook(collect)
            try:
                self._module.load_state_dict(state, strict=False)
            except RuntimeError as error:
                if not str(error).startswith("Error(s) in loading state_dict"):
                    raise
                problems = [line.strip() for line in str(error).splitlines()[1:] if line.strip()]
            finally:
                hook.remove()
        return _Fit([key for key in missing if key not in held_back], unexpected, problems)

    def _entry(self, key: str) -> object:
        source = self._source
        if key in source.extra:
            return source.extra[key]
        with internals.plain_torch():
            if key.endswith(_EXTRA_STATE) or not source.shapes[key].numel():
                return self._read(key, ())
            geometry = Geometry.of(torch.empty(source.shapes[key], dtype=source.dtypes[key], device=cells.META))
            output = Output(geometry.numel * geometry.dtype.itemsize, torch.device("cpu"), geometry, None, geometry)
            return cells.deferred(Version(Stored(output, functools.partial(self._read, key))), geometry)

    def _read(self, key: str, index: Index) -> Tensor:
        source = self._source
        if self._is_closed:
            raise MaterializeError(f"Loading {source.path} was interrupted before `{key}`. Pass `weights=` again.")
        whole = all(part.stop - part.start == size for part, size in zip(index, source.shapes[key], strict=False))
        with not_recording():
            return source.read(key, None if whole else index)

    def close(self) -> None:
        """Learn that the checkpoint can no longer be read."""
        self._is_closed = True


class _Copies(TorchFunctionMode):
    """Handles the `copy_` calls of `load_state_dict`: a DTensor takes its own part of a full tensor."""

    def __init__(self, *, to_deferred: bool, to_real: bool) -> None:
        super().__init__()
        self._to_deferred, self._to_real = to_deferred, to_real

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (Tensor.copy_, Tensor.module_load) or not isinstance(args[1], Tensor):
            return function(*args, **(kwargs or {}))
        target, source = args[:2]
        with internals.no_torch_function():
            wanted = self._to_deferred if target.is_meta else self._to_real
        if wanted and internals.is_dtensor(target) and not internals.is_dtensor(source):
            internals.local_part(target).copy_(source[internals.local_index(target)])
        elif wanted:
            target.copy_(source)
        return target if function is Tensor.copy_ else target.detach()


@contextlib.contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    """Forget what the block writes to a module's deferred tensors."""
    with internals.no_torch_function():
        held = discovery.held_tensors(module).values()
        versions = {cell: cell.version for item in held for cell in cells.cells_in(item.tensor)}
    try:
        yield
    finally:
        for cell, version in versions.items():
            cell.version = version


def _model_keys(file_keys: list[str], model_keys: list[str]) -> dict[str, str]:
    """The file's key for each key that the model is offered. One that matches nothing is renamed like the others."""
    matched = match_keys(file_keys, model_keys)
    ours, theirs = next(iter(matched.items()), ("", ""))
    endings = zip(ours.split(".")[::-1], theirs.split(".")[::-1], strict=False)
    shared = len(list(itertools.takewhile(lambda parts: parts[0] == parts[1], endings)))
    new, old = ("".join(f"{part}." for part in key.split(".")[:-shared]) for key in (ours, theirs))
    used = set(matched.values())
    for key in file_keys:
        if key not in used:
            renamed = new + key.removeprefix(old)
            is_ours = key.startswith(old) and renamed not in matched
            matched[renamed if is_ours else f"<outside>.{key}"] = key
    return matched


def _shape(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def _identity(value: object) -> object:
    """Something that is equal for tied tensors."""
    if not isinstance(value, Tensor):
        return None
    local = internals.local_part(value)
    if not internals.has_storage(local) or internals.inner_tensors(local) or nn.parameter.is_lazy(local):
        return id(value)
    return internals.storage_id(local.untyped_storage()), Geometry.of(local)
