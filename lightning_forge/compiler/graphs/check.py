"""Comparing a compiled graph with the same graph run eagerly, on copies of its inputs."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, fx, nn

from lightning_forge.common.randomness import rewound
from lightning_forge.compiler import _torch
from lightning_forge.compiler.graphs import safety
from lightning_forge.compiler.graphs.backward import exact_copy

# The relative error allowed in a tensor's norm, by the least precise dtype in use.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
# A larger error passes if it is within this multiple of what rounding the inputs does to eager itself.
_NOISE_FACTOR = 4
_NOISE_TRIALS = 4  # several, because rounding changes a sign or a maximum only now and then
NO_ROOM = (MemoryError, torch.OutOfMemoryError)
_MASK_VALUE = 1e4  # values of this size would hide the errors of ordinary ones


class GraphCheck:
    """Runs a graph both ways, forward and backward. Make it while the graph still has its fake tensors."""

    def __init__(self, graph: fx.GraphModule, input_names: list[str]) -> None:
        self._names = input_names
        self._statistics = safety.running_statistics(graph)
        inputs = [value for value in safety.input_values(graph) if isinstance(value, Tensor)]
        values = inputs + safety.tensor_values(graph)
        self._devices = list({value.device for value in values})
        dtypes = {value.dtype for value in values}
        if torch.float32 in dtypes and any(device.type != "cpu" for device in self._devices):
            dtypes.add(torch.float16)  # convolutions use TF32 by default, which has as few digits
        self._precision = max(dtypes & _TOLERANCES.keys(), key=_TOLERANCES.__getitem__, default=torch.float64)

    def mismatch(self, eager: Callable[..., Any], compiled: Callable[..., Any], args: Sequence[Any]) -> str | None:
        """Return how `compiled` differs from `eager`, or None. Raises one of `NO_ROOM` if there is no room to tell."""
        # On the CPU, running out of memory ends the process. Each side has its gradients, and comparing takes a copy.
        on_cpu = (value for value in args if isinstance(value, Tensor) and value.is_cpu and value.requires_grad)
        if 3 * sum(value.numel() * value.itemsize for value in on_cpu) > psutil.virtual_memory().available:
            raise MemoryError
        cotangents: list[Tensor] = []
        expected, tolerance = self._observe(eager, args, cotangents), _TOLERANCES[self._precision]
        errors = _errors(self._observe(compiled, args, cotangents), expected)
        wrong = {name: error for name, error in errors.items() if error > tolerance}
        noise = max(torch.finfo(self._precision).eps, tolerance / 100)
        for seed in range(_NOISE_TRIALS):
            if wrong and math.inf not in wrong.values():
                of_eager = _errors(self._observe(eager, _perturbed(args, noise, seed), cotangents), expected)
                excused = {name for name in wrong if wrong[name] <= _NOISE_FACTOR * of_eager[name] < math.inf}
                wrong = {name: error for name, error in wrong.items() if name not in excused}
        found = (f"{name}: relative error {error:.2g}, where {tolerance:g} is allowed" for name, error in wrong.items())
        return next(found, None)

    def _observe(self, run: Callable[..., Any], args: Sequence[Any], cotangents: list[Tensor]) -> dict[str, Any]:
        """Return, by name, the outputs, the running statistics and the gradients of one call."""
        inputs = list(map(_stand_in, args))
        with contextlib.ExitStack() as stack:
            stack.enter_context(rewound(self._devices))
            if _torch.has_saved_tensor_hooks():  # activation checkpointing must not count this call
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            outputs = run(*inputs)
            gradients = _gradients(outputs, inputs, cotangents)
        results = {f"output {index}": output for index, output in enumerate(outputs)}
        results |= {f"`{self._names[index]}`": inputs[index] for index in self._statistics}
        results |= {f"the gradient of `{self._names[index]}`": gradient for index, gradient in gradients.items()}
        # A write to one output must not change another tensor.
        sharers = collections.Counter(map(safety.memory_of, [*inputs, *outputs]))
        shared = [sharers[safety.memory_of(output)] > 1 and output.numel() > 0 for output in _tensors(outputs)]
        return results | {"the memory that outputs share": shared}


def _gradients(outputs: Sequence[Any], inputs: list[Any], cotangents: list[Tensor]) -> dict[int, Tensor | None]:
    """Backpropagate `cotangents`. The first call fills them with noise: a normalized output's sum has no gradient."""
    roots = [output for output in _tensors(outputs) if output.requires_grad]
    leaves = {index: value for index, value in enumerate(inputs) if getattr(value, "requires_grad", False)}
    if not roots or not leaves:
        return {}
    cotangents[:] = cotangents or map(torch.randn_like, roots)
    with torch.autocast(roots[0].device.type, enabled=False):
        found = torch.autograd.grad(roots, [*leaves.values()], cotangents, allow_unused=True)
    return dict(zip(leaves, found, strict=True))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _stand_in(value: Any) -> Any:
    """Return a leaf without the hooks of `value`. Weights share their memory, since no graph writes to them."""
    if not isinstance(value, Tensor):
        return value
    copy = value.detach() if isinstance(value, nn.Parameter) else exact_copy(value)
    return copy.requires_grad_(value.requires_grad)


def _perturbed(args: Sequence[Any], noise: float, seed: int) -> list[Any]:
    generator = torch.Generator().manual_seed(seed)

    def perturbed(value: Any) -> Any:
        if safety.memory_of(value) is None or not (value.is_floating_point() or value.is_complex()):
            return value
        factor = 1 + noise * torch.randn(value.shape, generator=generator, dtype=torch.float64, device="cpu")
        return (value.detach() * factor.to(value)).requires_grad_(value.requires_grad)

    return list(map(perturbed, args))


@torch.no_grad()
def _errors(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    return {name: _error(actual.get(name), value) for name, value in expected.items()}


def _error(actual: Any, expected: Any) -> float:
    """Return the norm of the difference over that of the reference. Other values are either equal or infinitely off."""
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return 0.0 if type(actual) is type(expected) and actual == expected else math.inf
    if any(getattr(actual, name) != getattr(expected, name) for name in ("shape", "dtype", "layout", "requires_grad")):
        return math.inf
    wide = expected.dtype if expected.dtype in (torch.float64, torch.complex64, torch.complex128) else torch.float32
    actual, expected = actual.to_dense().to(wide), expected.to_dense().to(wide)
    if (size := expected.norm().item()) < _MASK_VALUE:
        return _ratio((actual - expected).norm().item(), size)
    if not torch.equal(finite := expected.isfinite(), actual.isfinite()):
        return math.inf
    small = expected.abs() < _MASK_VALUE
    parts = ((actual[part] / _MASK_VALUE, expected[part] / _MASK_VALUE) for part in (small, finite & ~small))
    return max(_ratio((found - wanted).norm().item(), wanted.norm().item()) for found, wanted in parts)


def _ratio(difference: float, size: float) -> float:
    return difference / max(size, torch.finfo(torch.float32).tiny) if math.isfinite(difference) else math.inf
