"""Running a step again on a replica of the finished model, to see how it calls the methods to export."""

import collections
import contextlib
import dataclasses
import functools
import logging
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common import trees
from lightning_forge.common.methods import Interceptor
from lightning_forge.common.randomness import rewound
from lightning_forge.exporter import _torch, compare, devices
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture.recording import CallRecorder, MethodPath, copied, methods_of
from lightning_forge.exporter.inputs.capture.samples import Sample, Source, set_state
from lightning_forge.exporter.model.inference import watch_state
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.model.replica import Replica

_KEEP_VALUES = {
    *("__get__", "__getitem__", "to", "cpu", "cuda", "float", "double", "detach", "clone", "contiguous"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "unbind", "split"),
}
_LEAVE_TORCH = {"numpy", "tolist", "item", "__array__", "__reduce_ex__"}
_MOST_CALLS = 64

logger = logging.getLogger(__name__)


class _Stop(BaseException):
    """Ends a replayed step. It is no `Exception`, so that the step's own `except` clauses let it through."""


@dataclasses.dataclass
class StepReplay:
    """Replays one step on its batches, each on a new replica of `module`, and only as far as is needed.

    Attributes:
        errors: What the step raised.
        state: The model as it was at the first call of a target, if the step had changed it by then.
        changes: What the step had changed by then.
        conflicts: What the step had changed when a later call gave another result than the model in that state.
        has_called: Whether a target has been called.
        operation: The first function with which the step changed the values of a target's result.
    """

    reference: ReferenceModel
    module: nn.Module
    targets: Sequence[MethodPath]
    errors: list[Exception] = dataclasses.field(default_factory=list)
    state: nn.Module | None = None
    changes: list[str] = dataclasses.field(default_factory=list)
    conflicts: list[str] = dataclasses.field(default_factory=list)
    operation: str = ""
    has_called: bool = False

    def run(self, sample: Sample, step: Callable[[nn.Module, Any], object]) -> Sample:
        """Return the sample with the calls that `step(module, batch)` makes. Those of a target may be inside others.

        The step is ended once it has made the calls that the real one made. If those are not known, it is ended before
        a result leaves PyTorch, as it must to be written to a file.
        """
        replica, counts, results = Replica(self.module), collections.Counter[MethodPath](), _Results()
        changed, source = watch_state(replica.module), Source("", self.targets)
        played = source.begin(None, sample.index)
        set_state(replica.module, sample.state)
        methods, running = methods_of(replica.module, self.targets), set[MethodPath]()

        def before(where: MethodPath, call: Call) -> None:
            counts[where] += 1
            if where not in self.targets:
                source.add(where, call)
                if not self.has_called and self.state is None and counts.total() == 1:
                    self._keep_if_swapped(replica, changed())
            if where.method == "generate":
                played.counts[where] = counts[where]
                after(is_known=True)
                running.update(self.targets)

        def after(is_known: bool = bool(sample.counts)) -> None:
            running.clear()
            if (is_known and counts >= sample.counts) or counts.total() > max(_MOST_CALLS, sample.counts.total()):
                raise _Stop

        def around(where: MethodPath, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if where in running:
                return method(*args, **kwargs)
            earlier, results.tensors = results.tensors, []  # the step is not ended in the middle of a call
            source.add(where, call := Call(args, kwargs))
            names = changed()
            expected = self._in_first_state(replica, where, call, names)
            running.add(where)
            try:
                result = method(*args, **kwargs)
            except Exception:  # so this is no call to answer
                played.calls.clear()
                played.counts.clear()
                raise
            finally:
                running.discard(where)
            outputs, self.has_called = [tensor for _, tensor in trees.tensors(result)], True
            if expected is not None and not compare.agree(
                expected, outputs, compare.TOLERANCES[self.reference.accuracy]
            ):
                self.conflicts += names or self.changes or ["the model"]
            results.tensors = [*earlier, *outputs]
            return result

        for where in self.targets:
            if where in methods:
                Interceptor(methods[where], where.method, functools.partial(around, where)).install()
        CallRecorder(methods, before, after).start()
        replica.guard.checks_values = self.reference.device.type != "cpu" and not sample.counts
        try:
            batch = sample.batch.map(self.reference.place).args[0]
            watching = contextlib.nullcontext() if sample.counts else results
            with contextlib.suppress(_Stop), self.reference.running(replica.guard), watching:
                step(replica.module, batch)
        except Exception as error:
            if devices.is_out_of_memory(error) and not self.reference.skips_if_full:
                raise
            logger.debug("A replay of %s raised.", sample.step, exc_info=True)
            traceback.clear_frames(error.__traceback__)  # which would keep the device's memory
            self.errors.append(error)
        self.operation = self.operation or results.operation
        calls = [(where, call.map(_torch.zeros_if_fake)) for where, call in played.calls]
        return dataclasses.replace(sample, calls=calls, counts=played.counts)

    def inside(self, sample: Sample) -> Sample:
        """Return the sample with the calls of the targets that the recorded calls lead to."""
        if not sample.calls or all(sample.calls_of(where) for where in self.targets):
            return sample
        outer = [
            (where, call.map(self.reference.place))
            for where, call in sample.calls
            if any(target.path.startswith(where.path) for target in self.targets)
        ]

        def step(module: nn.Module, batch: Any) -> None:
            for where, call in outer:
                owner = module.get_submodule(where.path)
                (owner if where.method == "forward" else getattr(owner, where.method))(*call.args, **call.kwargs)

        counts = collections.Counter(where for where, _ in outer)
        found = self.run(dataclasses.replace(sample, batch=Call((None,)), counts=counts), step) if outer else sample
        inner = [(where, call) for where, call in found.calls if not sample.calls_of(where)]
        return dataclasses.replace(sample, calls=[*sample.calls, *inner])

    def _keep(self, replica: Replica, changed: list[str]) -> None:
        kept = Replica(replica.module)
        replica.guard.share_with(kept.guard)
        self.state, self.changes = kept.module, changed
        for layer in self.state.modules():  # `functional_call` puts plain tensors there
            for name, weight in layer._parameters.items():
                if type(weight) is Tensor:
                    layer._parameters[name] = nn.Parameter(weight)

    def _keep_if_swapped(self, replica: Replica, changed: list[str]) -> None:
        """A step that calls the parts itself may have put other weights into them."""
        if self.reference.fake is None and not dict(self.module.named_parameters()).keys().isdisjoint(changed):
            self._keep(replica, changed)

    def _in_first_state(
        self, replica: Replica, where: MethodPath, call: Call, changed: list[str]
    ) -> dict[str, Tensor] | None:
        """Keep the model's state at the first call. For a later call in another state, return its result in that."""
        if self.reference.fake is not None or (not changed and self.state is None) or (given := copied(call)) is None:
            return None
        if not self.has_called:
            self._keep(replica, changed)
            return None
        first, given = Replica(self.module if self.state is None else self.state), given.map(self.reference.place)
        with rewound([self.reference.device]), first.guard:
            result = getattr(first.module.get_submodule(where.path), where.method)(*given.args, **given.kwargs)
        return {str(path): tensor.cpu() for path, tensor in trees.tensors(result)}


class _Results(TorchFunctionMode):
    """Follows the results of the targets, and ends the step when a tensor leaves PyTorch after one has returned."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.operation = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self.tensors and name in _LEAVE_TORCH:
            raise _Stop
        value = func(*args, **(kwargs or {}))
        made = [tensor for _, tensor in trees.tensors(value)] if self.tensors and not self.operation else []
        if made and any(tensor is result for _, tensor in trees.tensors((args, kwargs)) for result in self.tensors):
            self.operation = "" if name in _KEEP_VALUES else name.strip("_")
            self.tensors += made
        return value
