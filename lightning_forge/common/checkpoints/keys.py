"""Pairing a checkpoint's keys with a model's when one of them was saved inside a wrapper."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable

from lightning_forge.common._torch import CHECKPOINTED_CHILD, COMPILED_CHILD, FSDP_CHILD, LIGHTNING_CHILD
from lightning_forge.common.checkpoints import peft
from lightning_forge.common.checkpoints.source import WeightsError

# Levels that torch's own wrappers add, at any depth.
_WRAPPER_LEVELS = {COMPILED_CHILD, CHECKPOINTED_CHILD, FSDP_CHILD, LIGHTNING_CHILD}
# Attributes that hold a network without saying what it is for, as `encoder` or `teacher` would.
_GENERIC_NAMES = {"module", "model", "base_model", "net", "network", "backbone"}
_MAX_PREFIX_DEPTH = 4

_ByPrefix = dict[str, dict[str, str]]


@dataclasses.dataclass(frozen=True)
class KeyMatch:
    """How a file's keys become a model's.

    Attributes:
        file_prefix: What is dropped from the file's keys.
        model_prefix: What is put in its place.
        file_keys: The file's key for each model key that has one.
        adds_peft: Whether the model is wrapped by PEFT and the file is of the model inside.
    """

    file_prefix: str
    model_prefix: str
    file_keys: dict[str, str]
    adds_peft: bool = False

    def in_file(self, name: str) -> str | None:
        """The file's name, without wrapper levels, for one of the model's modules. None if the file is for others."""
        dotted = f"{unwrapped(peft.unwrapped_key(name) if self.adds_peft else name)}.".removeprefix(".")
        if not dotted.startswith(self.model_prefix):
            return None
        return (self.file_prefix + dotted.removeprefix(self.model_prefix)).removesuffix(".")


def unwrapped(key: str) -> str:
    """A key without the levels that torch's wrappers add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_LEVELS)


def find_match(file_keys: Collection[str], model_keys: Collection[str], wrappers: Iterable[str] = ()) -> KeyMatch:
    """Drop the prefix from the file's keys (`module.`) and from the model's (`net.`) that matches the most keys.

    None is dropped if that matches as many. `wrappers` are further names that say nothing about a network's purpose.
    Raises `WeightsError` when two pairs of prefixes fit equally well.
    """
    bare = {key: peft.unwrapped_key(key) for key in model_keys}
    if any(key != name for key, name in bare.items()) and all(peft.unwrapped_key(key) == key for key in file_keys):
        match = find_match(file_keys, list(bare.values()), wrappers)
        found = {key: match.file_keys[name] for key, name in bare.items() if name in match.file_keys}
        return dataclasses.replace(match, file_keys=found, adds_peft=True)
    in_file, in_model, generic = _by_prefix(file_keys), _by_prefix(model_keys), _GENERIC_NAMES | set(wrappers)
    plain = in_file[""].keys() & in_model[""].keys()
    best, most = [("", "")], len(plain)
    if most < min(len(in_file[""]), len(in_model[""])):
        for pair in itertools.product(in_file, in_model):
            if min(len(in_file[pair[0]]), len(in_model[pair[1]])) < max(most, len(plain) + 1):
                continue
            shared = in_file[pair[0]].keys() & in_model[pair[1]].keys()
            if not _is_wrapping(*pair, shared, in_file, in_model) or _names_another_part(*pair, generic):
                continue
            if len(shared) > most:
                best, most = [pair], len(shared)
            elif len(shared) == most > len(plain):
                best.append(pair)
    readings = [
        {in_model[model][rest]: key for rest, key in in_file[file].items() if rest in in_model[model]}
        for file, model in best
    ]
    if any(reading != readings[0] for reading in readings):
        options = " or ".join(f"`{file}*` into `{model}*`" for file, model in best)
        raise WeightsError(
            f"The checkpoint's keys fit the model in more than one way: {options}. "
            "Save it with the model's own keys, or load it into the submodule that it is for."
        )
    return KeyMatch(*best[0], readings[0])


def _by_prefix(keys: Iterable[str]) -> _ByPrefix:
    """For each prefix, the keys under it, by what is left of them."""
    grouped: _ByPrefix = defaultdict(dict, {"": {}})
    for key in keys:
        parts = unwrapped(key).split(".")
        for depth in range(min(len(parts), _MAX_PREFIX_DEPTH + 1)):
            if depth and parts[depth - 1].isdigit():  # an item of a list is not a wrapper
                break
            grouped["".join(f"{part}." for part in parts[:depth])][".".join(parts[depth:])] = key
    return dict(grouped)


def _is_wrapping(file: str, model: str, shared: set[str], in_file: _ByPrefix, in_model: _ByPrefix) -> bool:
    """Whether these prefixes look like wrappers, rather than like a layer that was renamed or is missing."""
    if not (file and model):
        return True
    names_a_layer = not any("." in rest for rest in shared)
    return not names_a_layer and not (file in in_model and model in in_file)


def _names_another_part(file: str, model: str, generic: set[str]) -> bool:
    """Whether the prefixes give the network different purposes, as `encoder.` and `decoder.` do."""
    ours, theirs = ([part for part in prefix.split(".")[:-1] if part not in generic] for prefix in (model, file))
    return any(a != b for a, b in zip(reversed(ours), reversed(theirs), strict=False))
