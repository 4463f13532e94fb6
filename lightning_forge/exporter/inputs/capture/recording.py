"""Watching which of a model's methods a step calls itself."""

import functools
import logging
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from lightning_forge.common import trees
from lightning_forge.common._torch import COMPILED_CALL
from lightning_forge.common.methods import Interceptor
from lightning_forge.exporter import huggingface
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.model.targets import Target, has_forward

_WRAPPER = re.compile(r"(^|\.)_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\b")

logger = logging.getLogger(__name__)


class MethodPath(NamedTuple):
    """A method of the submodule at `path`."""

    path: str
    method: str = "forward"

    @classmethod
    def of(cls, target: Target) -> Self:
        """Return the method that `target` is. For a function, which no step calls, that is a name of no method."""
        return cls(target.owner_name, target.method if target.function is None else "")

    def __str__(self) -> str:
        return self.path if self.path and self.method == "forward" else f"{self.path}.{self.method}".lstrip(".")


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules by their plain paths, and as `ema[0]` those that the model keeps out of its own tree."""
    layers: dict[str, nn.Module] = {}
    for path, layer in module.named_modules():  # a wrapper comes first, and is what a step calls
        layers.setdefault(_WRAPPER.sub("", path).lstrip("."), layer)
    known = set(map(id, module.modules()))
    for name, value in vars(module).items():
        is_holder = not name.startswith("_") and not callable(value) and len(getattr(value, "__dict__", ())) < 32
        is_small = not isinstance(value, list | tuple | dict) or len(value) <= 4
        inside = trees.children(value) if is_holder and is_small else {}
        layers |= {f"{name}[{key}]": x for key, x in inside.items() if isinstance(x, nn.Module) and id(x) not in known}
    return layers


def methods_of(module: nn.Module, named: Collection[MethodPath]) -> dict[MethodPath, nn.Module]:
    """Return the methods that are `named`, and the `forward` of the model and of each part with weights."""
    layers = layers_of(module)
    found = [where for where in named if where.path in layers and where.method not in ("", "forward")]
    for path, layer in layers.items():
        is_wanted = not path or MethodPath(path) in named or next(layer.parameters(), None) is not None
        found += [MethodPath(path)] if is_wanted and has_forward(layer) else []
        found += [MethodPath(path, "generate")] if huggingface.can_generate(layer) else []
    return {where: layers[where.path] for where in found}


class CallRecorder:
    """From `start` to `stop`, tells `before` and `after` of each call that is not inside another.

    The methods are wrapped, because hooks miss `layer.forward(x)`. For the length of a call the wrappers inside it are
    taken off, so that compiled code never meets one.
    """

    def __init__(
        self,
        methods: dict[MethodPath, nn.Module],
        before: Callable[[MethodPath, Call], None],
        after: Callable[[], None] = lambda: None,
    ) -> None:
        self._methods, self._before, self._after = methods, before, after
        self._wrappers: dict[MethodPath, Interceptor] = {}
        self._is_on = self._is_in_call = False

    def start(self) -> None:
        """Wrap the methods."""
        self._is_on = True
        self._wrap(self._methods)

    def stop(self) -> None:
        """Unwrap the methods."""
        self._is_on = False
        while self._wrappers:
            self._wrappers.popitem()[1].uninstall()

    def _wrap(self, methods: Iterable[MethodPath]) -> None:
        for where in methods:
            owner = self._methods[where]
            is_compiled = where.method == "forward" and vars(owner).get(COMPILED_CALL)  # `Module.compile`
            name = COMPILED_CALL if is_compiled else where.method
            self._wrappers[where] = Interceptor(owner, name, functools.partial(self._run, where)).install()

    def _run(self, where: MethodPath, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_call:
            return method(*args, **kwargs)
        self._before(where, Call(args, kwargs))
        inside = [other for other in self._wrappers if other.path.startswith(where.path)]
        unwrapped = [other for other in inside if self._wrappers.pop(other).uninstall()]
        self._is_in_call = True
        try:
            result = method(*args, **kwargs)
        finally:
            self._is_in_call = False
            self._wrap(unwrapped if self._is_on else ())
        self._after()
        return result


def copied(call: Call) -> Call | None:
    """Return a copy on the CPU, or None: a training step must not fail for the sake of a copy."""
    try:
        with torch.inference_mode(False):
            return call.snapshot()
    except Exception:
        logger.debug("A batch or the arguments of a call could not be copied.", exc_info=True)
        return None
