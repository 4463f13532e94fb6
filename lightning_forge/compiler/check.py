"""Comparing a compiled method with eager, on the arguments of its first call."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lightning_forge.common.pytree import tree_leaves, tree_map_only
from lightning_forge.common.randomness import RandomState
from lightning_forge.compiler.sandbox import copy_arguments, devices_of, sandbox
from lightning_forge.errors import CompileError

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# The relative error allowed in a tensor's norm, by the least precise dtype in use.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
# A larger error passes if it is within this multiple of what rounding the weights does to eager itself.
_NOISE_FACTOR = 4


@dataclasses.dataclass(frozen=True)
class Check:
    """One call of `name`, a method of `module`, which is at `path` in the model."""

    module: nn.Module
    path: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def compare(self, eager: Run, compiled: Run, compiled_with_eager_randomness: Run) -> bool:
        """Raise `CompileError` on a mismatch, and return whether there was anything to compare. Leaves no trace."""
        expected, drew = self._observe(eager)
        actual, _ = self._observe(compiled_with_eager_randomness if drew else compiled)
        precision = self._precision()
        tolerance = _TOLERANCES[precision]
        errors = {name: _error(actual.get(name), expected.get(name)) for name in expected | actual}
        if suspects := [name for name, error in errors.items() if error > tolerance]:
            rounded, _ = self._observe(eager, noise=torch.finfo(precision).eps)
            allowed = {name: _NOISE_FACTOR * _error(rounded.get(name), expected.get(name)) for name in suspects}
            if wrong := [name for name in suspects if errors[name] > allowed[name] or math.isinf(errors[name])]:
                raise CompileError(self._message(wrong, errors, precision))
        return bool(expected)

    def _observe(self, run: Run, noise: float = 0.0) -> tuple[dict[str, torch.Tensor], bool]:
        """Return the outputs and gradients of one run, and whether it drew random numbers."""
        generator = torch.Generator().manual_seed(0)
        with sandbox(self.module):
            leaves = copy_arguments((self.args, self.kwargs), self.module)
            if noise:
                _perturb([*self.module.parameters(), *_float_tensors(leaves)], noise)
            # The method may change its input in place, which a leaf does not allow.
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.clone, leaves)
            devices = devices_of(self.module)
            before = RandomState.now(devices)
            outputs = self._outputs(run(args, kwargs))
            drew = RandomState.now(devices).of_torch != before.of_torch
            if differentiable := [tensor for tensor in outputs.values() if tensor.requires_grad]:
                with torch.autocast(differentiable[0].device.type, enabled=False):
                    torch.autograd.backward(differentiable, [_cotangent(each, generator) for each in differentiable])
            results = outputs | dict(self._gradients(_float_tensors(leaves)))
            return {name: _local(tensor.detach()).to("cpu", copy=True) for name, tensor in results.items()}, drew

    def _outputs(self, output: Any) -> dict[str, torch.Tensor]:
        if isinstance(output, Mapping) and isinstance(output.get("loss"), torch.Tensor):
            return {"the loss": output["loss"]}
        if self.name == "training_step" and isinstance(output, torch.Tensor):
            return {"the loss": output}
        return {f"output {index}": tensor for index, tensor in enumerate(_float_tensors(output))}

    def _gradients(self, inputs: list[torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        named = {f"`{name}`": tensor for name, tensor in self.module.named_parameters(self.path)}
        for name, tensor in (named | {f"input {index}": each for index, each in enumerate(inputs)}).items():
            if tensor.is_leaf and tensor.grad is not None:
                yield f"the gradient of {name}", tensor.grad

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
            f"allowed in {precision}; {len(wrong)} of {len(errors)} tensors differ). Keep the layer at fault eager "
            'with `exclude`, or try another backend: if "aot_eager" passes, the fault is in the generated kernels.'
        )


def _float_tensors(tree: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, and a sparse tensor as a dense one."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to_dense()


def _cotangent(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return ones for a loss, and otherwise noise: the plain sum of a normalized output has no gradient."""
    cotangent = torch.ones_like(output)
    if output.numel() > 1:
        _local(cotangent).copy_(torch.randn(_local(cotangent).shape, generator=generator))
    return cotangent


@torch.no_grad()
def _perturb(tensors: list[torch.Tensor], noise: float) -> None:
    generator = torch.Generator().manual_seed(1)
    for tensor in map(_local, _float_tensors(tensors)):
        tensor.mul_((1 + noise * torch.randn(tensor.shape, generator=generator, dtype=torch.float64)).to(tensor))


def _error(actual: torch.Tensor | None, expected: torch.Tensor | None) -> float:
    """Return the norm of the difference over that of `expected`. A missing gradient counts as zeros."""
    if actual is None or expected is None:
        return math.inf if any(each is not None and each.any() for each in (actual, expected)) else 0.0
    if actual.shape != expected.shape or not torch.equal(finite := expected.isfinite(), actual.isfinite()):
        return math.inf
    wide = torch.promote_types(expected.dtype, torch.float64)
    actual, expected = actual[finite].to(wide), expected[finite].to(wide)
    difference: float = (actual - expected).norm().item()
    return difference and difference / float(max(expected.norm().item(), torch.finfo(torch.float32).tiny))
