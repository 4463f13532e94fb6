"""Watching a run's real steps: which batches they get, and which calls they make."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset

from lightning_forge.callbacks._lightning import data_holders, overrides
from lightning_forge.callbacks.export import inert
from lightning_forge.common import trees
from lightning_forge.common._torch import LOADER_ITERATOR
from lightning_forge.common.compiled import is_compiled_method
from lightning_forge.common.methods import Interceptor
from lightning_forge.common.randomness import GENERATORS, rewound
from lightning_forge.exporter import ExportSettings, Run, notes
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture import Sample, Source
from lightning_forge.exporter.inputs.capture.recording import CallRecorder, MethodPath, copied, methods_of
from lightning_forge.exporter.inputs.capture.samples import PREDICTION, TRAINING, VALIDATION
from lightning_forge.exporter.model.targets import resolve_targets

_BATCHES_DRAWN = 16
_UNHOOKED_BATCHES = 8  # that are also kept as they were loaded, for a quantizer
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Sampler:
    """Keeps a few batches of each data loader, with the calls that the real step made. It runs none of their code."""

    def __init__(
        self, trainer: Any, settings: ExportSettings, on_validation_step: Callable[[Sample], None] = inert.ignore
    ) -> None:
        self._on_validation_step = on_validation_step
        self._trainer, self._settings, self._module = trainer, settings, trainer.lightning_module
        self._sources: dict[tuple[str, int], Source] = {}
        # For each source, the methods to wrap: all for the first batch of an epoch, and then those that it called.
        self._methods: dict[tuple[str, int], dict[MethodPath, torch.nn.Module]] = {}
        self._fresh: set[tuple[str, int]] = set()
        self._loaded: Call | None = None
        self._undo, self._unwatch = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks = [name for name in _BATCH_HOOKS if _owner_of_hook(trainer, name) is not None]
        self.targets: list[MethodPath] = []
        with contextlib.suppress(ValueError):  # a wrong name, which the preflight or the export reports
            self.targets = list(map(MethodPath.of, resolve_targets(self._module, settings)))
        self.has_seen_target, self._batch_index = False, 0

    @property
    def samples(self) -> list[Sample]:
        """The batches that were kept."""
        return [sample for source in self._sources.values() for sample in source.samples]

    def start_loop(self, step: str) -> None:
        """Begin an epoch or a validation. Only the latest validation counts."""
        self._fresh = {key for key in self._fresh if key[0] != step}
        if step == VALIDATION:
            self._sources = {key: source for key, source in self._sources.items() if key[0] != step}
        self._unwatch.close()
        if self._hooks and not any(key[0] == step for key in self._sources):
            hook = Interceptor(_owner_of_hook(self._trainer, self._hooks[0]), self._hooks[0], self._before_hooks)
            self._unwatch.callback(hook.install().uninstall)

    def begin(self, step: str, batch: Any, index: tuple[int, int], *, record: bool = True) -> None:
        """Take the batch that a step is about to get, and record the step's calls until `end`."""
        self._batch_index = index[0]
        self.end()
        key = (step, index[1])
        if key not in self._sources:
            self._sources[key] = Source(step, self.targets, calibrates=self._settings.quantize is not None)
        source = self._sources[key]
        sample = source.begin(batch, index, self._trainer.current_epoch)
        sample.loaded, sample.hooks, self._loaded = self._loaded, tuple(self._hooks), None
        self._undo.callback(source.end)
        if key not in self._fresh:
            self._fresh.add(key)
            is_visible = record and not is_compiled_method(self._module, step)
            self._methods[key] = methods_of(self._module, self.targets) if is_visible else {}
            self._undo.callback(self._narrow, key, sample)

        def before(where: MethodPath, call: Call) -> None:
            self.has_seen_target |= where in self.targets
            source.add(where, call)

        def recorded(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            """The wrappers are on for the step alone, so that no other callback meets them."""
            around_step.uninstall()
            if step == VALIDATION:
                self._on_validation_step(sample)
            recorder.start()
            try:
                return method(*args, **kwargs)
            finally:
                recorder.stop()

        if self._methods[key]:
            recorder, around_step = CallRecorder(self._methods[key], before), Interceptor(self._module, step, recorded)
            self._undo.callback(recorder.stop)
            self._undo.callback(around_step.install().uninstall)
        elif record and step == VALIDATION:
            self._on_validation_step(sample)

    def end(self) -> None:
        """End the recording, if there is one."""
        self._undo.close()
        if self._settings.quantize is None or self._batch_index >= _UNHOOKED_BATCHES - 1:
            self._unwatch.close()

    def draw(self, step: str, loaders: Any) -> None:
        """Take batches from the data loaders of `step`, through the hooks that they would pass in a run."""
        combined = CombinedLoader(own_loaders(loaders), "min_size" if step == TRAINING else "sequential")
        with rewound((), generators_in(combined.flattened)):
            for batch, batch_idx, dataloader_idx in itertools.islice(combined, _BATCHES_DRAWN):
                batch = self._trainer.precision_plugin.convert_input(batch)
                self._loaded = copied(Call((batch,))) if self._hooks and batch_idx < _UNHOOKED_BATCHES else None
                for name in self._hooks:
                    device = [torch.device("cpu")] if name == "transfer_batch_to_device" else []
                    batch = getattr(_owner_of_hook(self._trainer, name), name)(batch, *device, dataloader_idx)
                self.begin(step, batch, (batch_idx, dataloader_idx), record=False)
        self.end()
        combined.reset()

    def run(self, device: torch.device, *, has_ended: bool, **progress: int) -> Run:
        """Return what was seen. Steps may be replayed only once the run `has_ended`, at the epoch and step given."""
        samples = self.samples
        with notes.collected() as found:
            if not any(sample.step == VALIDATION and sample.counts for sample in samples):
                for where, path, value in (each for source in self._sources.values() for each in source.scheduled()):
                    if isinstance(value, int | float) and (where in self.targets or not self.targets):
                        name = self._argument_name(where, path)
                        notes.warn(f"`{name}` of `{where}` changed during training. Its last value was {value}.")
        return Run(
            samples,
            device,
            [step for step in (TRAINING, VALIDATION, PREDICTION) if overrides(self._module, step)],
            inert.run_step if has_ended else None,
            stand_ins=inert.stand_ins(self._trainer, **progress),
            data=data_holders(self._trainer),
            notes=found,
        )

    def _argument_name(self, where: MethodPath, path: tuple[Any, ...]) -> str:
        owner = methods_of(self._module, self.targets)[where]
        names = dict(enumerate(inspect.signature(getattr(owner, where.method)).parameters))
        return ".".join(map(str, (names.get(path[0], path[0]), *path[1:])))

    def _before_hooks(self, hook: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._loaded = copied(Call((batch,)))
        return hook(batch, *args, **kwargs)

    def _narrow(self, key: tuple[str, int], sample: Sample) -> None:
        wanted = {*sample.counts, *self.targets, MethodPath("")}
        self._methods[key] = {where: owner for where, owner in self._methods[key].items() if where in wanted}


def own_loaders(value: Any) -> Any:
    """Return data loaders with shallow copies of their data sets, so that what those count is left as it was."""
    if type(value) in (list, tuple) and all(isinstance(item, DataLoader | Dataset) for item in value):
        return type(value)(map(own_loaders, value))
    if not isinstance(value, DataLoader | Dataset) or hasattr(value, "__del__") or isinstance(value, list | dict):
        return value
    twin = object.__new__(type(value))
    vars(twin).update({name: own_loaders(item) for name, item in vars(value).items()})
    vars(twin).update({LOADER_ITERATOR: None} if isinstance(value, DataLoader) else {})
    return twin


def generators_in(loaders: list[Any]) -> list[Any]:
    """Return the random generators that the loaders, their samplers and their data sets hold."""
    found = [leaf for loader in loaders for _, leaf in trees.leaves(trees.children(loader), opaque=GENERATORS)]
    return [leaf for leaf in found if isinstance(leaf, GENERATORS)]


def _owner_of_hook(trainer: Any, name: str) -> Any:
    """Return the data module if it has its own batch hook, else the model if that has, else None."""
    for owner in (trainer.datamodule, trainer.lightning_module):
        hook = getattr(owner, name, None)
        if hook is not None and getattr(hook, "__qualname__", "") != f"DataHooks.{name}":
            return owner
    return None
