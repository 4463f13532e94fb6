"""`ForgeCLI`, for modules that create their layers in `__init__`."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import nn
from typing_extensions import override

from lightning_forge.callbacks.meta_init import MetaInit
from lightning_forge.common import trees
from lightning_forge.common.arguments import as_tuple, import_object
from lightning_forge.common.methods import Interceptor
from lightning_forge.meta import materialize, meta_init


class ForgeCLI(LightningCLI):
    """A `LightningCLI` that builds the model under `meta_init()` when the Trainer has a `MetaInit` callback.

    It takes `LightningCLI`'s arguments. The networks that the config passes to the model are deferred too, and the
    data module is built as usual.

    Example:
        ```python
        ForgeCLI(Model, Data)  # python train.py fit --trainer.callbacks+=lightning_forge.MetaInit
        ```
    """

    _deferred_classes: tuple[type, ...] = ()

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        # Lightning is about to add the function that builds the model, which takes precedence over any later one.
        self._interceptor = Interceptor(parser, "add_instantiator", self._add_instantiator).install()

    def _add_instantiator(self, add: Callable[..., None], build: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        add(functools.wraps(build)(functools.partial(self._instantiate, build)), *args, **kwargs)

    def _instantiate(self, build: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(cls, self._deferred_classes):
            return build(cls, *args, **kwargs)
        with meta_init():
            module = build(cls, *args, **kwargs)
        self._deferred.append(module)
        return module

    @override
    def instantiate_classes(self) -> None:
        config = (self.config[self.subcommand] if self.subcommand else self.config).as_dict()
        self._deferred: list[nn.Module] = []
        if self._has_meta_init(config):
            named = (cls for cls in _classes_in(config.get("model")) if issubclass(cls, nn.Module))
            self._deferred_classes = (LightningModule, *named)
            self.parser.add_instantiator(lambda cls, /, *args, **kwargs: cls(*args, **kwargs), nn.Module)
        try:
            super().instantiate_classes()
        finally:
            self._interceptor.uninstall()
            self._deferred_classes = ()  # a factory that the model calls later builds real layers
        in_model = set(self.model.modules())
        while self._deferred:
            if (module := self._deferred.pop()) not in in_model:  # a class that the data or a callback uses too
                materialize(module)

    def _has_meta_init(self, config: dict[str, Any]) -> bool:
        configured = _classes_in((config.get("trainer") or {}).get("callbacks"))
        defaults = map(type, as_tuple(self.trainer_defaults.get("callbacks")))
        return any(issubclass(cls, MetaInit) for cls in (*configured, *defaults))


def _classes_in(config: Any) -> Iterator[type]:
    """The classes that a part of a config names by `class_path`, at any depth."""
    parts = trees.children(config)
    if isinstance(path := parts.get("class_path"), str) and isinstance(cls := import_object("class_path", path), type):
        yield cls
    for part in parts.values():
        if isinstance(part, dict | list | tuple | Namespace):
            yield from _classes_in(part)
