"""Pairing a checkpoint's keys with a model's when one of them was saved inside a wrapper."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from lightning_forge.common.weights.source import WeightsError

# Levels that torch's own wrappers add, at any depth.
_WRAPPER_LEVELS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
_MAX_PREFIX_DEPTH = 4


def match_keys(file_keys: Iterable[str], model_keys: Iterable[str]) -> dict[str, str]:
    """Return the file's key for each model key that has one.

    One prefix may be dropped from the file's keys (`module.`) and one from the model's (`net.`): the pair that
    matches the most keys, and none if that matches as many. Raises `WeightsError` when two pairs fit equally well.
    """
    in_file, in_model = _by_prefix(file_keys), _by_prefix(model_keys)
    plain = in_file[""].keys() & in_model[""].keys()
    best, most = [("", "")], len(plain)
    if most < min(len(in_file[""]), len(in_model[""])):
        for pair in itertools.product(in_file, in_model):
            if min(len(in_file[pair[0]]), len(in_model[pair[1]])) < max(most, len(plain) + 1):
                continue
            shared = in_file[pair[0]].keys() & in_model[pair[1]].keys()
            if not _is_wrapping(*pair, shared, in_file, in_model):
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
    return readings[0]


_Keys = dict[str, dict[str, str]]


def _by_prefix(keys: Iterable[str]) -> _Keys:
    """For each prefix, the keys under it, by what is left of them."""
    grouped: _Keys = defaultdict(dict, {"": {}})
    for key in keys:
        parts = [part for part in key.split(".") if part not in _WRAPPER_LEVELS]
        for depth in range(min(len(parts), _MAX_PREFIX_DEPTH + 1)):
            if depth and parts[depth - 1].isdigit():  # an item of a list is not a wrapper
                break
            grouped["".join(f"{part}." for part in parts[:depth])][".".join(parts[depth:])] = key
    return dict(grouped)


def _is_wrapping(file: str, model: str, shared: set[str], in_file: _Keys, in_model: _Keys) -> bool:
    """Whether these prefixes look like wrappers, rather than like a layer that was renamed or is missing."""
    if not (file and model):
        return True
    names_a_layer = not any("." in rest for rest in shared)
    return not names_a_layer and not (file in in_model and model in in_file)
