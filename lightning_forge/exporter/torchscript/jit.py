"""Tracing with `torch.jit.trace`."""

import dataclasses
import functools
import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.common.names import suggest
from lightning_forge.errors import ExportError
from lightning_forge.exporter import devices, diagnostics
from lightning_forge.exporter.model.interface import Tensors, copy_to
from lightning_forge.exporter.runtimes.pytorch import run_torchscript
from lightning_forge.exporter.torchscript.watcher import Watcher
from lightning_forge.exporter.tracing.base import (
    SIZE_ADVICE,
    Traced,
    Tracer,
    TraceRequest,
    check_skipped_assertions,
)
from lightning_forge.exporter.tracing.constraints import REFUSAL, ShapeConstraint
from lightning_forge.exporter.tracing.errors import NeedsWeightsError

_WHOLE = "."
_SIZE_ADVICE = f'{SIZE_ADVICE} Or keep it with `script=`, which takes a submodule\'s name, or "." for the model.'

_log = logging.getLogger(__name__)


def _trace_with_branches(request: TraceRequest) -> Traced:
    if request.fake:
        with request.portable(devices.CPU) as (model, _):
            _with_scripted(request, model)
        raise NeedsWeightsError("TorchScript was not traced, which needs the weights.")
    if problem := devices.torch_problem(request.device):  # a tensor that `forward` creates stays where it was traced
        raise devices.DeviceError(problem)
    first = _trace(request, unchecked=())
    branches = Branches(request, first.program, [constraint.text for constraint in first.constraints])
    constraints = [
        dataclasses.replace(constraint, excludes=functools.partial(branches.is_broken, constraint.text))
        for constraint in first.constraints
    ]
    return dataclasses.replace(first, program=branches, constraints=constraints)


TRACE = Tracer("torch.jit.trace", _trace_with_branches)


class Branches:
    """The model's branches on sizes. Each is traced as a check that raises, so a run shows which a call breaks.

    Args:
        checked: The trace that checks them all.
        texts: Their descriptions, which end the messages of those checks.
    """

    def __init__(self, request: TraceRequest, checked: Any, texts: Collection[str]) -> None:
        self._request, self._checked, self._texts = request, checked, set(texts)
        self._latest: tuple[set[str], Any] = (
            set(),
            checked,
        )  # only one more is kept, as it may hold a copy of the model
        self._broken: dict[tuple[torch.Size, ...], set[str]] = {}

    def traced(self, unchecked: set[str]) -> Any:
        """Return a trace that checks every branch but these."""
        if unchecked and unchecked != self._latest[0]:
            self._latest = (set(unchecked), _trace(self._request, unchecked).program)
        return self._latest[1] if unchecked else self._checked

    def is_broken(self, text: str, tensors: Tensors) -> bool:
        """Whether a call takes the other side of a branch."""
        request, shapes = self._request, tuple(tensor.shape for tensor in tensors.values())
        if shapes not in self._broken:
            broken = self._broken[shapes] = set()
            while self._texts - broken:
                try:
                    inputs = copy_to(tensors, request.device, request.settings.file_dtype)
                    run_torchscript(self.traced(broken), *request.interface.positional(inputs))
                    break
                except (RuntimeError, torch.jit.Error) as error:
                    if not (named := {text for text in self._texts - broken if str(error).rstrip().endswith(text)}):
                        _log.debug("The trace raised for the sizes %s.", shapes, exc_info=True)
                        break
                    broken |= named
        return text in self._broken[shapes]


def _raise_unless(condition: Tensor, message: str) -> Tensor:
    if not bool(condition):
        raise ValueError(message)
    return condition


def _trace(request: TraceRequest, unchecked: Collection[str]) -> Traced:
    """Trace with a check for each condition on sizes but `unchecked`, and without the weights that are not used."""

    def check(condition: Tensor, text: str) -> None:
        if text not in unchecked:
            raise_unless(condition, REFUSAL + text)

    def arrange(result: Any) -> Any:
        plain = trees.plain(result)
        return plain if _has_one_type(plain) else request.interface.outputs(result)

    watcher = Watcher(request, check)
    arguments = request.interface.positional(copy_to(request.tensors, request.device, request.settings.file_dtype))
    with request.portable(request.device) as (model, swaps):
        raise_unless = torch.jit.script(_raise_unless)
        wrapper = request.interface.wrap(_with_scripted(request, model), watcher.watching, arrange)
        try:
            module = torch.jit.trace(wrapper, arguments, check_trace=False, strict=False)
        except (ExportError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ExportError(
                f"{request.interface.target} cannot be traced{diagnostics.at(diagnostics.origin(error))}: "
                f"{diagnostics.summary(error)}. Replace that layer with `swaps=`, or export to .pt2."
            ) from error
    _drop_unused_state(module)
    constraints = [
        ShapeConstraint(text, lines, lambda _: False, text not in watcher.formatted, condition=text)
        for text, lines in watcher.branches.items()
    ]
    check_skipped_assertions(request, watcher.skipped)
    return Traced(request, module, constraints, swaps, watcher.frozen, _SIZE_ADVICE)


def _has_one_type(tree: Any) -> bool:
    """Whether each list and dict in `tree` holds tensors alone, as a trace requires."""
    if isinstance(tree, tuple):
        return all(map(_has_one_type, tree))
    return all(isinstance(child, Tensor) for child in trees.children(tree).values())


def _with_scripted(request: TraceRequest, root: nn.Module) -> nn.Module:
    """Put a scripted module in the place of each one in `script`, and return the model."""
    layers = dict(root.named_modules(remove_duplicate=False))
    for name in sorted(request.settings.script, key=lambda name: name == _WHOLE):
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
