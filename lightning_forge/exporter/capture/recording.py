"""Recording the calls that a step makes to a model and to its children."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_forge.common.names import child_name
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.targets import Target, has_forward


class Place(NamedTuple):
    """A method of the submodule at `path`."""

    path: str
    method: str = "forward"


Calls = dict[Place, Call]


class Enough(BaseException):
    """Ends a replayed step. It is no `Exception`, so that the step's own `except` clauses let it through."""


class Recording:
    """From `start` to `stop`, keeps a copy of the first call at each of some places, in the order of the calls.

    The places are the targets and their owners' `forward`, whoever calls them, and the `forward` of the model and of
    its children where the step itself calls them. Methods are wrapped, because hooks miss `layer.forward(x)`.
    """

    def __init__(self, module: nn.Module, targets: Collection[Target], until: Collection[Place] = ()) -> None:
        """With `until`, the call that completes those places raises `Enough` and is not run."""
        self.calls: Calls = {}
        self._module, self._until = module, set(until)
        self._named = {Place(each.owner_name, method) for each in targets for method in (each.method, "forward")}
        self._depth = 0
        self._taps: list[tuple[dict[str, Any], str, Any, _Tap]] = []

    def start(self) -> None:
        """Wrap the methods."""
        for place in self._named | set(map(Place, _outer_paths(self._module, ""))):
            owner = self._module.get_submodule(place.path)
            if place.method != "forward" or has_forward(owner):
                tap = _Tap(self, place, getattr(owner, place.method))
                self._taps.append((vars(owner), place.method, vars(owner).get(place.method), tap))
                vars(owner)[place.method] = tap

    def stop(self) -> None:
        """Unwrap the methods. A wrapper that other code has kept hold of records nothing more."""
        while self._taps:
            attributes, name, covered, tap = self._taps.pop()
            tap.recording = None
            if attributes.get(name) is tap:
                del attributes[name]
                attributes.update({} if covered is None else {name: covered})

    def run(self, place: Place, method: Callable[..., Any], call: Call) -> Any:
        """Record a call, and make it."""
        if place not in self.calls and (place in self._named or not self._depth):
            # A training step must not fail for the sake of a copy. Without one, the inputs are reported as not found.
            with contextlib.suppress(Exception), torch.inference_mode(False):
                self.calls[place] = call.snapshot()
            if self._until and self._until <= self.calls.keys():
                raise Enough
        self._depth += 1
        try:
            return method(*call.args, **call.kwargs)
        finally:
            self._depth -= 1


class _Tap:
    def __init__(self, recording: Recording, place: Place, method: Callable[..., Any]) -> None:
        self.recording: Recording | None = recording
        self.place = place
        self.__wrapped__ = method  # which is where `inspect.signature` looks

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.recording is None:
            return self.__wrapped__(*args, **kwargs)
        return self.recording.run(self.place, self.__wrapped__, Call(args, kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # A copy of the model that is made during the step gets its own method, and not this wrapper of the original's.
        return _itself, (self.__wrapped__,)


def _itself(method: Callable[..., Any]) -> Callable[..., Any]:
    return method


def _outer_paths(module: nn.Module, path: str) -> Iterator[str]:
    """The model and its children, where a container that cannot be called gives way to what it holds."""
    yield path
    if not path or not has_forward(module):
        for name, child in module.named_children():
            yield from _outer_paths(child, child_name(path, name))
