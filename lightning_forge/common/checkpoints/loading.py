"""Loading a checkpoint into a module through the module's own `load_state_dict`, so that its hooks run."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_forge.common.checkpoints import _torch, bitsandbytes, peft
from lightning_forge.common.checkpoints._torch import Metadata
from lightning_forge.common.checkpoints.keys import KeyMatch, find_match, unwrapped
from lightning_forge.common.checkpoints.source import WeightsError, WeightSource
from lightning_forge.common.names import listing

_MAX_ERRORS = 20


@dataclasses.dataclass(frozen=True)
class LoadResult:
    """What `load_state_dict` made of a checkpoint.

    Attributes:
        loaded: The number of the checkpoint's keys that were used.
        missing: The model's keys that got no value, under that name or that of a tied tensor.
        new_adapters: Likewise the keys of PEFT adapters, if the checkpoint is of the model without them.
        unexpected: The checkpoint's keys that the model did not take.
        errors: What `load_state_dict` would have raised whatever its `strict`, such as a wrong shape.
        renamed: How keys were renamed, as in "`module.*` as `net.*`", or None.
    """

    loaded: int
    missing: tuple[str, ...]
    new_adapters: tuple[str, ...]
    unexpected: tuple[str, ...]
    errors: tuple[str, ...]
    renamed: str | None

    def lacking(
        self, module: nn.Module, required: Mapping[str, Tensor], saved: Iterable[str], path: str
    ) -> dict[str, Tensor]:
        """Return the `required` tensors that got no value.

        Raises:
            WeightsError: Unless each is frozen, or none is among the names `saved`, or `strict_loading` is off.
        """
        missing = {name: required[name] for name in (*self.missing, *self.new_adapters) if name in required}
        if not missing or not getattr(module, "strict_loading", True):
            return missing
        trained_layers = {name.rpartition(".")[0] for name, tensor in required.items() if tensor.requires_grad}
        are_trained = any(
            tensor.requires_grad if isinstance(tensor, nn.Parameter) else name.rpartition(".")[0] in trained_layers
            for name, tensor in missing.items()
        )
        if (are_trained or not trained_layers) and not missing.keys().isdisjoint(saved):
            raise self.error(path, "Give a checkpoint of this model.")
        return missing

    def error(self, path: str, remedy: str = "", *, keys: bool = True) -> WeightsError:
        """An error that lists the errors, and with `keys` the missing and unexpected keys."""
        lines = [f"The weights in {path} do not fit the model.", *(f"  {e}" for e in self.errors[:_MAX_ERRORS])]
        if len(self.errors) > _MAX_ERRORS:
            lines.append(f"  and {len(self.errors) - _MAX_ERRORS} more like these")
        names = {"Missing from the file": self.missing, "Not in the model": self.unexpected}
        lines += [f"  {what}: {listing(found)}" for what, found in names.items() if found and keys]
        remedy = remedy or "Check that the file is for this model and its configuration."
        return WeightsError("\n".join([*lines, remedy]))


def load_weights(
    module: nn.Module, source: WeightSource, *, on_load_checkpoint: Callable[[Any], None] | None = None
) -> LoadResult:
    """Do what `module.load_state_dict(state, strict=False)` does, in place, after renaming keys to the model's.

    Args:
        on_load_checkpoint: Called first, as Lightning calls that hook, if a Trainer wrote the checkpoint.

    Raises:
        WeightsError: If the file cannot be read, a shape is wrong, or no key fits.
    """
    state = read_state_dict(source, source.read)
    if on_load_checkpoint is not None and source.is_lightning:
        checkpoint = _LazyCheckpoint({key: _Unread(read) for key, read in source.entries.items()}, state_dict=state)
        on_load_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
    bitsandbytes.unstart(module)
    result = load_state_dict(module, state)
    if result.errors or (state and not result.loaded):
        raise result.error(source.path)
    scales = bitsandbytes.load_scales(module, {key: state[key] for key in result.unexpected if key in state})
    return dataclasses.replace(result, unexpected=tuple(key for key in result.unexpected if key not in scales))


def read_state_dict(source: WeightSource, read: Callable[[str], Tensor]) -> dict[str, Any]:
    """The checkpoint's state dict, with `read(key)` for each tensor."""
    return _torch.with_metadata({key: read(key) for key in source.shapes} | source.extra, source.metadata)


def load_state_dict(
    module: nn.Module, state: Mapping[str, Any], *, rename: bool = True, dry_run: bool = False
) -> LoadResult:
    """Give `state` to the module's `load_state_dict`, and return what that would have raised.

    With `dry_run` only keys and shapes are compared: nothing is loaded, and no load hook runs.
    """
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    memory = {name: _torch.memory_identity(tensor) for name, tensor in tensors}
    match, file_keys, metadata = KeyMatch("", "", {}), {key: key for key in state}, _torch.metadata_of(state)
    if rename and not state.keys() <= memory.keys():
        own = module.state_dict()  # without arguments, as Lightning calls it
        wrappers = (getattr(child, "base_model_prefix", "") for child in module.modules())  # Hugging Face's `bert.`
        match = find_match(state.keys(), [*memory, *own], [name for name in wrappers if isinstance(name, str)])
        file_keys = _offered_keys(match, state)
        if any(key != file_key for key, file_key in file_keys.items()):
            metadata = _renamed_metadata(match, module, metadata or {}, _torch.metadata_of(own) or {})
        del own
    offered = _torch.with_metadata({key: state[file_key] for key, file_key in file_keys.items()}, metadata)
    missing, unexpected, errors = (_compare if dry_run else _call_load_state_dict)(module, offered)

    absent = set(missing)
    given = {identity for name, identity in memory.items() if name in file_keys and name not in absent}
    missing = [key for key in missing if memory.get(key) not in given]
    prefixes = match.file_prefix, match.model_prefix
    adapters = peft.adapter_prefixes(module) if match.adds_peft else ()
    unused = (set(state) - set(file_keys.values())) | {file_keys.get(key, key) for key in unexpected}
    return LoadResult(
        loaded=max(0, len(state) - len(unused)),
        missing=tuple(key for key in missing if not key.startswith(adapters)),
        new_adapters=tuple(key for key in missing if key.startswith(adapters)),
        unexpected=(*(key for key in state if key in unused), *sorted(unused - set(state))),
        errors=tuple(errors),
        renamed="`{}*` as `{}*`".format(*prefixes) if any(prefixes) else None,
    )


def plainly_loaded(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the parameters and buffers whose loading is left to torch, by their keys."""
    if _torch.has_own_loading(module, is_root=not prefix):
        return {}
    options = {"prefix": prefix.removesuffix("."), "recurse": False, "remove_duplicate": False}
    found: dict[str, Tensor] = dict([*module.named_parameters(**options), *module.named_buffers(**options)])  # type: ignore[arg-type]
    for name, child in module.named_children():
        found |= plainly_loaded(child, f"{prefix}{name}.")
    return found


def _offered_keys(match: KeyMatch, state: Mapping[str, Any]) -> dict[str, str]:
    """The file's key for each key that the model is offered. A hook may want one that matches nothing."""
    offered, used = dict(match.file_keys), set(match.file_keys.values())
    for key in state:
        if key not in used and (name := unwrapped(key)).startswith(match.file_prefix):
            offered.setdefault(match.model_prefix + name.removeprefix(match.file_prefix), key)
    return offered


def _renamed_metadata(match: KeyMatch, module: nn.Module, saved: Metadata, current: Metadata) -> Metadata:
    """The saved versions under the model's names. A module that the file is not for keeps its own."""
    in_file = {unwrapped(name): entry for name, entry in saved.items()}
    names = {name: match.in_file(name) for name in (*current, *dict(module.named_modules(remove_duplicate=False)))}
    return {name: current.get(name, {}) if old is None else in_file.get(old, {}) for name, old in names.items()}


def _compare(module: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str], list[str]]:
    """Return the missing keys, the unexpected keys and the keys of another shape."""
    # An override of `state_dict` may leave out the frozen parameters.
    own = {unwrapped(name): value for name, value in module.named_parameters()} | module.state_dict()
    given = {*state, *map(unwrapped, state)}
    tensors = [(key, own[key], value) for key, value in state.items() if _has_shape(own.get(key)) and _has_shape(value)]
    misfits = [f"size mismatch for {key}" for key, ours, theirs in tensors if ours.shape != theirs.shape]
    return [key for key in own if key not in given], [key for key in state if key not in own], misfits


def _has_shape(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _call_load_state_dict(module: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str], list[str]]:
    """Return the missing keys, the unexpected keys and the errors."""
    # The hook learns the keys if a shape is wrong, or if an override of `load_state_dict` returns nothing.
    seen: list[Any] = []
    errors = []
    with module.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys)):
        try:
            keys = module.load_state_dict(state, strict=False)
            seen += [keys] if hasattr(keys, "missing_keys") else []
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            errors = [line.strip() for line in str(error).splitlines()[1:] if line.strip()]
    return (list(seen[-1].missing_keys), list(seen[-1].unexpected_keys), errors) if seen else ([], [], errors)


@dataclasses.dataclass(frozen=True)
class _Unread:
    read: Callable[[], Any]


class _LazyCheckpoint(collections.UserDict[str, Any]):
    """A checkpoint whose entries are read when they are first used, since those of the optimizers are large."""

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := super().__getitem__(key), _Unread):
            value = self[key] = value.read()
        return value
