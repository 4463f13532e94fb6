"""Whether this machine can compile at all."""

import torch

from lightning_forge.common.toolchain import NEWEST_TESTED_TORCH, inductor_problem, is_tested
from lightning_forge.compiler import _torch, probes
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.errors import CompileError

_WAY_OUT = 'To run eagerly where compiling cannot work, set `on_unsupported="warn"`.'


class UntestedTorchError(CompileError):
    """A correction does not work with this torch. No setting can change that, so the model runs eagerly."""


def check_toolchain(settings: CompileSettings, device: torch.device) -> None:
    """Raise `CompileError` if a model on `device` cannot be compiled with `settings`."""
    if settings.compiler is None and (problem := _torch.dynamo_problem() or _backend_problem(settings, device)):
        raise CompileError(f"{problem} {_WAY_OUT}" if settings.on_unsupported == "error" else problem)
    if not is_tested(torch.__version__) and (failed := probes.first_failure()):
        raise UntestedTorchError(
            f"With torch {torch.__version__}, compiled code differs from eager in the test `{failed}`. Upgrade "
            f"lightning-forge, or install torch {NEWEST_TESTED_TORCH}."
        )


def _backend_problem(settings: CompileSettings, device: torch.device) -> str | None:
    if settings.backend != "inductor":
        return None
    if device.type == "xla":
        return 'Inductor cannot compile for XLA devices. Use `backend="openxla"`.'
    problem = inductor_problem(device, has_own_compiler="cpp.cxx" in (settings.options or {}))
    return problem and f'{problem} `backend="aot_eager"` does not need that.'
