"""Comparing a compiled method with eager, over two calls with the arguments of its first."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.common.names import child_name
from lightning_forge.common.randomness import RandomState
from lightning_forge.common.sandbox import copy_arguments, devices_of, differences, sandbox, snapshot
from lightning_forge.compiler import _torch
from lightning_forge.compiler.tracing.runner import Arguments
from lightning_forge.errors import CompileError

Run = Callable[[Arguments], Any]

# The relative error allowed in a tensor's norm, by the least precise dtype in use.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
# A larger error passes if it is within this multiple of what rounding the weights does to eager itself.
_NOISE_FACTOR = 4
_NOISE_TRIALS = 4  # several, because rounding changes a count such as an accuracy only now and then
_MISSING = object()


@dataclasses.dataclass
class EagerComparison:
    """One call of `name`, a method of `module`, which is at `path` in the model."""

    module: nn.Module
    path: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _logged: list[tuple[str, Any]] = dataclasses.field(default_factory=list)

    def log(self, name: Any = None, value: Any = None, *args: Any, **kwargs: Any) -> None:
        """Take the place of `log` and `log_dict`. A Metric is compared as part of the module's state."""
        values = kwargs.get("dictionary", name)
        for key, item in values.items() if hasattr(values, "items") else [(name, value)]:
            if isinstance(item, Tensor | float | int):
                self._logged.append((key, _read(item)))

    def compare(self, eager: Run, compiled: Run, *, has_own_randomness: bool) -> bool:
        """Raise `CompileError` on a mismatch, and return whether there was anything to compare. Leaves no trace."""

        def with_eager_randomness(arguments: Arguments) -> Any:
            with _torch.eager_randomness():
                return compiled(dataclasses.replace(arguments, variant="check"))

        expected, is_random = self._observe(eager)
        actual, _ = self._observe(with_eager_randomness if is_random and has_own_randomness else compiled)
        precision = self._precision()
        errors = {name: _error(name, actual, expected) for name in expected | actual}
        wrong = [name for name, error in errors.items() if error > _TOLERANCES[precision]]
        if wrong:  # leave out what eager does not repeat itself, such as a time
            unsteady = differences(expected, self._observe(eager)[0])
            wrong = [name for name in wrong if name not in unsteady or isinstance(expected.get(name), Tensor)]
        for seed in range(_NOISE_TRIALS):
            if wrong:
                rounded, _ = self._observe(eager, torch.finfo(precision).eps, seed)
                allowed = {name: _NOISE_FACTOR * _error(name, rounded, expected) for name in wrong}
                wrong = [name for name in wrong if errors[name] > allowed[name] or math.isinf(errors[name])]
        if wrong:
            raise CompileError(self._message(wrong, errors, precision))
        return any(isinstance(value, Tensor) and not name.startswith("`") for name, value in expected.items())

    def _observe(self, run: Run, noise: float = 0.0, seed: int = 0) -> tuple[dict[str, Any], bool]:
        """Return, by name, what two calls returned, logged and left behind, and whether they drew random numbers."""
        results: dict[str, Any] = {}
        with sandbox(self.module):
            _perturb(list(self.module.parameters()), noise, seed)
            before = RandomState.now(devices_of(self.module))
            for is_first, suffix in ((True, ""), (False, " of the second call")):
                self._logged.clear()
                leaves = copy_arguments((self.args, self.kwargs), self.module)
                _perturb(inputs := _float_tensors(leaves), noise, seed)
                # The method may change its input in place, which a leaf does not allow.
                args, kwargs = trees.map_tensors(Tensor.clone, leaves)
                outputs = self._outputs(run(Arguments(args, kwargs, self.log)))
                # The first backward pass leaves the other outputs out, to see that they cause no gradients.
                _backward([tensor for tensor in outputs.values() if tensor.requires_grad][: 1 if is_first else None])
                results |= {f"{name}{suffix}": _read(tensor) for name, tensor in outputs.items()}
                results |= {f"the logged {key!r}{suffix}": value for key, value in self._logged}
                if is_first:
                    parameters = self.module.named_parameters(self.path)
                    results |= {f"whether `{name}` has a gradient": p.grad is not None for name, p in parameters}
            is_random = RandomState.now(devices_of(self.module)).of_torch != before.of_torch
            state = {child_name(self.path, name): value for name, value in snapshot(self.module, _read).items()}
            results |= {f"the gradient of `{name[:-5]}`": state[name] for name in state if name.endswith(".grad")}
            results |= {f"the gradient of input {index}": _read(tensor.grad) for index, tensor in enumerate(inputs)}
            results |= {f"`{name}`": value for name, value in state.items() if not name.endswith(".grad")}
        return {name: value for name, value in results.items() if value is not None}, is_random

    def _outputs(self, output: Any) -> dict[str, Tensor]:
        if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
            return {"the loss": output["loss"]}
        if self.name == "training_step" and isinstance(output, Tensor):
            return {"the loss": output}
        return {f"output {index}": tensor for index, tensor in enumerate(_float_tensors(output))}

    def _precision(self) -> torch.dtype:
        tensors = [*self.module.parameters(), *_float_tensors((self.args, self.kwargs))]
        dtypes = {tensor.dtype for tensor in tensors if tensor.dtype in _TOLERANCES} or {torch.float32}
        for device in {tensor.device.type for tensor in tensors}:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                dtypes.add(torch.get_autocast_dtype(device))
            if device == "cuda" and torch.float32 in dtypes:
                dtypes.add(torch.float16)  # convolutions use TF32 by default, which has as few digits
        return max(dtypes, key=_TOLERANCES.__getitem__)

    def _message(self, wrong: list[str], errors: dict[str, float], precision: torch.dtype) -> str:
        first_parameter = [name for name in wrong if "`" in name][:1]
        shown = ", and ".join(f"{name} by {errors[name]:.2g}" for name in dict.fromkeys(wrong[:1] + first_parameter))
        return (
            f"Compiled, `{self.name}` differs from eager: {shown} (relative error; {_TOLERANCES[precision]:g} is "
            f"allowed in {precision}; {len(wrong)} of {len(errors)} values differ). Keep the layer at fault eager "
            'with `exclude`, or try another backend: if "aot_eager" passes, the fault is in the generated kernels.'
        )


def _float_tensors(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in trees.tensors(tree) if tensor.is_floating_point() or tensor.is_complex()]


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, and a sparse tensor as a dense one."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to_dense()


def _read(value: Any) -> Any:
    return _local(value.detach()).to("cpu", copy=True) if isinstance(value, Tensor) else value


def _backward(outputs: list[Tensor]) -> None:
    """Backpropagate ones from a loss, and otherwise noise: the plain sum of a normalized output has no gradient."""
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.ones_like(output) for output in outputs]
    for cotangent in map(_local, cotangents):
        if cotangent.numel() > 1:
            cotangent.copy_(torch.randn(cotangent.shape, generator=generator))
    if outputs:
        with torch.autocast(outputs[0].device.type, enabled=False):
            torch.autograd.backward(outputs, cotangents)


@torch.no_grad()
def _perturb(tensors: list[Tensor], noise: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed + 1)
    for tensor in map(_local, _float_tensors(tensors) if noise else ()):
        tensor.mul_((1 + noise * torch.randn(tensor.shape, generator=generator, dtype=torch.float64)).to(tensor))


def _error(name: str, observed: dict[str, Any], reference: dict[str, Any]) -> float:
    """Return the norm of the difference over that of the reference. Other values are either equal or infinitely off."""
    actual, expected = observed.get(name, _MISSING), reference.get(name, _MISSING)
    if isinstance(actual, float) and isinstance(expected, float):
        actual, expected = torch.tensor([actual, expected], dtype=torch.float64)
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return 0.0 if type(actual) is type(expected) and actual == expected else math.inf
    if actual.shape != expected.shape or not torch.equal(finite := expected.isfinite(), actual.isfinite()):
        return math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual[finite].to(wide), expected[finite].to(wide)
    difference: float = (actual - expected).norm().item()
    return difference and difference / float(max(expected.norm().item(), torch.finfo(torch.float32).tiny))
