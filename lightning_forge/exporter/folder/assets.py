"""The configurations, tokenizer and further files of a model folder. transformers is never imported."""

import copy
import functools
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lightning_forge.common.files import absolute, checksum
from lightning_forge.common.names import dtype_name, listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics, notes
from lightning_forge.exporter.huggingface import is_a, without_router_loss
from lightning_forge.exporter.model.targets import resolve_targets
from lightning_forge.exporter.report import DEFAULT_FILE, ExportReport
from lightning_forge.exporter.settings import ExportSettings

_PROCESSOR = "ProcessorMixin"  # which holds the others
_PREPROCESSORS = (_PROCESSOR, "PreTrainedTokenizerBase", "ImageProcessingMixin", "FeatureExtractionMixin")
_DEPTH = 3  # as far as `data.loader.collate_fn.tokenizer`
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_STOCK_MODULE = re.compile(rb'"sentence_transformers\.[\w.]+\.(Transformer|Pooling|Dense|Normalize)"')
_WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*")


def write_assets(folder: Path, module: nn.Module, holders: Sequence[Any], settings: ExportSettings, path: str) -> None:
    """Fill the empty local `folder` for the model folder `path`. `holders` are where else a tokenizer may be.

    Later files replace earlier ones: the configurations, then what is found, and then what `assets` names.
    """
    model = _exported_model(module, settings)
    given = [asset for asset in settings.assets if any(is_a(asset, name) for name in _PREPROCESSORS)]
    for pipeline in module.modules():
        if is_a(pipeline, "SentenceTransformer") and model in pipeline.modules():
            given.append(pipeline)
            _save(pipeline, folder, create_model_card=False)  # for its pooling and its prompts
            for file in [file for name in _WEIGHT_FILES for file in folder.glob(name)]:
                file.unlink()
    if model is not None:
        _write_configs(model, folder, settings)
    if not given:
        _write_found([*module.modules(), *holders], folder, settings)
    for asset in (asset for asset in settings.assets if not isinstance(asset, str)):
        _save(asset, folder)
    _respell(folder)
    named = [Path(absolute(asset)) for asset in settings.assets if isinstance(asset, str)]
    for file in named:
        if file.parent == Path(absolute(path)) and not _was_exported(file, path):  # it stays the user's own
            (folder / file.name).unlink(missing_ok=True)
        else:
            _copy(file, folder / file.name)
    if taken := [file.name for file in folder.glob(f"*{DEFAULT_FILE}*")]:
        raise ExportError(f"`assets` has a {taken[0]}, and that name is the export's own. Rename the file.")
    has_tokenizer = any(file.match(name) for file in (*folder.iterdir(), *named) for name in _TOKENIZER_FILES)
    if getattr(model, "main_input_name", None) == "input_ids" and not has_tokenizer:
        notes.warn(
            f"{type(model).__name__} reads text, but neither the module nor its data module holds a tokenizer, so the "
            "model folder has none. Give it in `assets=`."
        )


def _was_exported(file: Path, path: str) -> bool:
    """Whether the folder's earlier export wrote this file, which would then be removed unless it is written again."""
    if (earlier := ExportReport.beside(path)) is None or file.name not in earlier.side_checksums or not file.is_file():
        return False
    return checksum(file) == earlier.side_checksums[file.name]


def _exported_model(module: nn.Module, settings: ExportSettings) -> Any:
    """The outermost transformers model in what is exported. Of several, the one that trains."""
    targets = resolve_targets(module, settings)
    owner = targets[0].owner if len(targets) == 1 else module
    found: list[nn.Module] = []
    for layer in owner.modules():
        if is_a(layer, "PreTrainedModel") and not any(layer in outer.modules() for outer in found):
            found.append(layer)
    if len(found) > 1:
        found = [model for model in found if any(weight.requires_grad for weight in model.parameters())] or found
    if len(found) > 1:
        notes.warn("There is no config.json, as the module has several models. Give one's `config` in `assets=`.")
    return found[0] if len(found) == 1 else None


def _write_configs(model: Any, folder: Path, settings: ExportSettings) -> None:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)  # that of training
    config.architectures, config.dtype = [type(model).__name__], dtype_name(settings.file_dtype)
    if settings.generate:
        vars(config).update(use_cache=True, **without_router_loss(model))  # which fine-tuning often changes
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        generation.use_cache = settings.generate
        generation.to_json_file(folder / "generation_config.json")


def _write_found(holders: Sequence[Any], folder: Path, settings: ExportSettings) -> None:
    if any(isinstance(x, str) and Path(x).match(name) for x in settings.assets for name in _TOKENIZER_FILES):
        return
    found = list({id(each): each for holder in holders for each in _preprocessors_in(holder, _DEPTH)}.values())
    found = [each for each in found if is_a(each, _PROCESSOR)] or found
    tokenizers = [each for each in found if hasattr(each, "get_vocab")]
    if any(each.get_vocab() != tokenizers[0].get_vocab() for each in tokenizers[1:]):
        raise ExportError(
            f"The module and its data hold different tokenizers ({listing([type(x).__name__ for x in tokenizers])}). "
            "Give the one for the model folder in `assets=`."
        )
    for each in reversed(found):  # so that the module's own is saved last
        _save(each, folder)


def _preprocessors_in(holder: Any, depth: int) -> Iterator[Any]:
    if any(is_a(holder, name) for name in _PREPROCESSORS):
        yield holder
    elif depth and not isinstance(holder, type) and not is_a(holder, "Trainer"):
        values: Any = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        if isinstance(holder, functools.partial):
            values = dict(enumerate(holder.args)) | holder.keywords
        for name, value in list(values.items())[:1000]:
            if name != "_modules":
                yield from _preprocessors_in(value, depth - 1)


def _save(asset: Any, folder: Path, **options: Any) -> None:
    try:
        with diagnostics.quiet():
            asset.save_pretrained(str(folder), **options)
    except Exception as error:
        raise ExportError(
            f"`save_pretrained` of {type(asset).__name__} raised {diagnostics.summary(error)}. Give what the model "
            "folder should have in `assets=`."
        ) from error


def _respell(folder: Path) -> None:
    """optimum-onnx needs transformers 4 and sentence-transformers 5. Use the names that those and later ones read."""
    if (file := folder / "tokenizer_config.json").exists():
        config = json.loads(file.read_bytes())
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        file.write_text(json.dumps(config, indent=2) + "\n")
    if (file := folder / "modules.json").exists():
        file.write_bytes(_STOCK_MODULE.sub(rb'"sentence_transformers.models.\1"', file.read_bytes()))


def _copy(source: Path, target: Path) -> None:
    if not source.exists():
        raise ExportError(f"`assets` names {source}, which does not exist. Give a local file or folder.")
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)
