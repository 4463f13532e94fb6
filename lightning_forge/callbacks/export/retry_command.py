"""Writing out the `lightning-forge export` command that repeats a failed export."""

import dataclasses
import inspect
import io
import json
import logging
import pathlib
import shlex
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_forge.callbacks._lightning import overrides
from lightning_forge.callbacks.export.recovery import plain_hyperparameters
from lightning_forge.common import trees
from lightning_forge.common.files import atomic_write, resolve
from lightning_forge.common.names import dtype_name, listing
from lightning_forge.exporter import ExportRequest, ExportSettings
from lightning_forge.exporter.inputs.capture import has_example

logger = logging.getLogger(__name__)


def retry_instructions(trainer: Any, request: ExportRequest, log_dir: str, saved: str | None) -> str:
    """Say how to export again without training. `saved` is the recovery checkpoint, if there is one."""
    module, checkpoint = request.module, request.settings.weights or saved
    model, config = _import_path(type(module)), _saved_config(trainer, log_dir)
    if checkpoint is None:
        return "Call `export_model` on the model in this process to try again."
    if model is None:
        return (
            f"The command line cannot import {type(module).__name__}. To export without training again, build the "
            f"model in Python and pass it to `export_model` with an example call and `weights={checkpoint!r}`."
        )
    paths = request.paths[0] if len(request.paths) == 1 else request.paths
    options = {"checkpoint": checkpoint, "config": config, "model": model, "path": paths, "inputs": request.inputs}
    defaults = ExportSettings()
    for field in dataclasses.fields(defaults):
        value, default = getattr(request.settings, field.name), getattr(defaults, field.name)
        if field.name != "weights" and (type(value) is not type(default) or value != default):
            options[field.name] = value

    data = trainer.datamodule
    if data is not None and (config or not _unsaved_arguments(data)):
        options["data"] = _import_path(type(data))
    has_batches = options.get("data") is not None or overrides(module, "train_dataloader")
    if trees.has_tensors(request.inputs) or not (has_batches or has_example(module, request.inputs)):
        options |= _placeholder_inputs(request, saved)

    words = {name: _as_word(value) for name, value in options.items() if value is not None}
    lines = []
    if not config and (unsaved := _unsaved_arguments(module)):
        lines.append(
            f"The checkpoint does not hold the constructor's {listing(unsaved)}. Unless you used the defaults, put "
            "them under `model:` in a YAML file, and add `--config` with its path."
        )
    if lacking := [f"`--{name}`" for name, word in words.items() if word is None]:
        lines.append(f"Add {listing(lacking)} yourself, naming functions and classes by their import paths.")
    if request.checks:
        lines.append("The command line has no Trainer, and does not apply `validate`.")
    command = ["lightning-forge", "export", *(f"--{name}={word}" for name, word in words.items() if word is not None)]
    return "\n".join([*lines, "To export without training again, run:", f"    {shlex.join(command)}"])


def _placeholder_inputs(request: ExportRequest, saved: str | None) -> dict[str, object]:
    """Save example calls with the shapes of the real ones and none of their values, and return the options for them."""
    examples = [request.inputs]
    if request.inputs is None:
        examples = []
        for calls in zip(*(observed.calls for observed in request.observed.values()), strict=False):
            by_key = {key: (*call.args, dict(call.kwargs)) for key, call in zip(request.observed, calls, strict=True)}
            examples.append(by_key.get("", by_key))
    if saved is None or not examples:
        return {"inputs": ...}
    generator = torch.Generator().manual_seed(0)
    first, *others = (_without_data(example, generator) for example in examples)
    files = {"inputs": first} | ({"check_inputs": others} if others and request.settings.check_inputs is None else {})
    paths = {name: f"{saved.removesuffix('.ckpt')}-{name}.pt" for name in files}
    try:
        for name, content in files.items():
            torch.save(content, buffer := io.BytesIO())
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
            with atomic_write(paths[name]) as file:
                file.write(buffer.getbuffer())
    except Exception:
        logger.debug("No example call could be saved.", exc_info=True)
        return {"inputs": ...}
    return dict(paths)


def _without_data(node: Any, generator: torch.Generator, in_list: bool = False) -> Any:
    """Replace tensors by placeholders, and blank the lists of strings, which are a batch's texts or file names."""
    if type(node) in (list, tuple):
        return type(node)(_without_data(item, generator, in_list or type(node) is list) for item in node)
    if type(node) is dict:
        return {key: _without_data(item, generator, not isinstance(item, str)) for key, item in node.items()}

    def placeholder(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
        # One is a valid length and nearly always a valid index. A mask gets the value that most of it has.
        is_set = tensor.float().mean() > 0.5 if tensor.dtype == torch.bool else tensor.any()
        return torch.full(tensor.shape, bool(is_set), dtype=tensor.dtype)

    return "" if in_list and isinstance(node, str) else trees.map_tensors(placeholder, node)


def _as_word(value: Any) -> str | None:
    """Return an option's value as the command line takes it, or None if it cannot be written."""

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {plain(key): plain(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        if isinstance(item, torch.dtype):
            return dtype_name(item)
        if not isinstance(item, str | int | float | None) and (item := _import_path(item)) is None:
            raise TypeError("The value has no import path.")
        return item

    try:
        written = plain(value)
    except TypeError:
        logger.debug("An option cannot be written on a command line.", exc_info=True)
        return None
    return written if isinstance(written, str) else json.dumps(written)


def _import_path(definition: Any) -> str | None:
    """Return the path by which another process can import a class or function, if there is one."""
    name = getattr(definition, "__qualname__", "<")
    if "<" in name or inspect.ismethod(definition):
        return None
    if definition.__module__ != "__main__":
        return f"{definition.__module__}.{name}"
    main = sys.modules["__main__"]
    file = pathlib.Path(getattr(main, "__file__", ""))
    if not file.is_file() or b"__main__" not in file.read_bytes():  # importing a script without a guard would train
        return None
    if main.__spec__ is not None:
        return f"{main.__spec__.name}.{name}"
    folder = pathlib.Path.cwd() if file.resolve().is_relative_to(pathlib.Path.cwd()) else file.resolve().parent
    return ".".join([*file.resolve().relative_to(folder).with_suffix("").parts, name])


def _unsaved_arguments(owner: object) -> list[str]:
    """Name the constructor's arguments that are not among the saved hyperparameters."""
    saved = {*plain_hyperparameters(owner), getattr(owner, "_hparams_name", None)}
    parameters = inspect.signature(type(owner)).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [f"`{item.name}`" for item in parameters if item.name not in saved and item.kind not in variadic]


def _saved_config(trainer: Any, log_dir: str) -> str | None:
    """Return the config that LightningCLI saved for this run."""
    for name in (callback.config_filename for callback in trainer.callbacks if hasattr(callback, "config_filename")):
        filesystem, inner = resolve(path := f"{log_dir.rstrip('/')}/{name}")
        if filesystem.isfile(inner):
            return path
    return None
