"""Tracing with `torch.jit.trace`, while watching for Python code that a trace would get wrong."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common.arguments import suggest
from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnosis, internals, state, trees
from lightning_forge.exporter.formats import Job, leniency
from lightning_forge.exporter.interface import Interface, on
from lightning_forge.exporter.limits import REFUSAL

_WHOLE = "."
_READS = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__"}
_LOOPS = {"unbind", "__len__"}  # iterating over a tensor unbinds it


def positional(interface: Interface, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Return the arguments of the traced model, which takes none by name."""
    call = interface.file_call(tensors)
    return (*call.args, *call.kwargs.values())


class Watcher(TorchFunctionMode):
    """Sees each place where Python reads a traced tensor, which the trace would hold as a constant."""

    def __init__(self, job: Job, unchecked: Collection[str]) -> None:
        super().__init__()
        self.job, self.unchecked = job, unchecked
        self.branches: dict[str, tuple[diagnosis.Place, ...]] = {}
        self.error: ExportError | None = None
        with diagnosis.quiet():
            self.check = torch.jit.script(_check)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _LOOPS and any(internals.reads_input_values(args[0])):
            self.job.frozen = self.job.frozen or diagnosis.here()
        elif name in _READS:
            self._read(name, args[0], result)
        return result

    def _read(self, name: str, tensor: Tensor, result: Any) -> None:
        by_value, by_size = internals.reads_input_values(tensor)
        caller, places = sys._getframe(2), diagnosis.here()
        if not diagnosis.is_model_code(caller.f_code.co_filename):
            return  # torch checks its arguments, and records a tensor that is passed as a number
        if by_value and leniency.passing_answer(caller) is not None:
            self.job.skipped.add(diagnosis.Place.of(caller).short)
        elif by_value:
            self.error = self.error or ExportError(
                f"{self.job.interface.target} cannot be traced{diagnosis.at(places)}: Python code depends on a "
                "tensor's values there, and a trace would keep one outcome for all inputs. Name that submodule in "
                '`script=` ("." is the model itself), or use `torch.where`.'
            )
        elif by_size and name != "__bool__":
            self.job.frozen = self.job.frozen or places
        elif by_size:
            text = f"sizes for which a test at {diagnosis.Place.of(caller).short} is {result}"
            self.branches[text] = places
            if text not in self.unchecked:
                self.check(tensor, result, REFUSAL + text)


def _check(value: Tensor, expected: bool, message: str) -> Tensor:
    if bool(value) != expected:
        raise ValueError(message)
    return value


def trace(job: Job, watcher: Watcher) -> Any:
    """Return the traced model, without the weights that it does not use."""

    @contextlib.contextmanager
    def watching(tensors: list[Tensor]) -> Iterator[None]:
        with watcher, leniency.symbolic_len():
            yield

    def arrange(result: Any) -> Any:
        plain = trees.plain(result)
        return plain if _has_one_type(plain) else job.interface.outputs(result)

    arguments = positional(job.interface, on(job.tensors, job.device, job.settings.file_dtype))
    with job.portable(job.device), internals.masks_taken_as_given(), state.preserved(job.module):
        wrapper = job.interface.wrap(with_scripted(job), watching, arrange)
        try:
            traced = torch.jit.trace(wrapper, arguments, check_trace=False, strict=False)
        except (ExportError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ExportError(
                f"{job.interface.target} cannot be traced{diagnosis.at(diagnosis.origin(error))}: "
                f"{diagnosis.summary(error)}. Replace that layer with `swaps=`, or export to .pt2."
            ) from error
    if watcher.error is not None:
        raise watcher.error
    _drop_unused_state(traced)
    return traced


def _has_one_type(tree: Any) -> bool:
    """Whether each list and dict in `tree` holds tensors alone, as a trace requires."""
    if isinstance(tree, tuple):
        return all(map(_has_one_type, tree))
    return all(isinstance(child, Tensor) for child in trees.children(tree).values())


def with_scripted(job: Job) -> nn.Module:
    """Put a scripted module in the place of each one in `script`, and return the model. Use inside `preserved`."""
    root = job.module
    layers = dict(root.named_modules(remove_duplicate=False))
    for name in sorted(job.settings.script, key=lambda name: name == _WHOLE):
        if name != _WHOLE and name not in layers:
            raise ExportError(f"`script` names {name!r}, which is no submodule.{suggest(name, layers)}")
        try:
            scripted = torch.jit.script(root if name == _WHOLE else layers[name])
        except Exception as error:
            raise ExportError(
                f"`script` names {name!r}, which TorchScript cannot compile: {str(error).strip()}"
            ) from error
        if name == _WHOLE:
            return scripted
        parent, _, child = name.rpartition(".")
        layers[parent]._modules[child] = scripted
    return root


def _drop_unused_state(traced: Any) -> None:
    """A teacher network would double the file, and a queue of past batches is training data."""
    graph = traced.inlined_graph

    def path(node: Any) -> str:
        parent = node.input().node()
        return f"{path(parent)}.{node.s('name')}" if parent.kind() == "prim::GetAttr" else str(node.s("name"))

    read = {path(node) for node in graph.findAllNodes("prim::GetAttr") if node.output().uses()}
    tensors = traced.state_dict(keep_vars=True) | dict(traced.named_buffers(remove_duplicate=False))
    for name, tensor in tensors.items():
        if name not in read:
            owner, _, attribute = name.rpartition(".")
            setattr(functools.reduce(getattr, owner.split("."), traced), attribute, tensor.new_empty(0))
