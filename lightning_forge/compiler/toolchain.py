"""Whether this machine can compile at all."""

import torch

from lightning_forge.compiler import internals
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.errors import CompileError

_WAY_OUT = 'To run eagerly where compiling cannot work, set `on_unsupported="warn"`.'


def check_toolchain(settings: CompileSettings, device: torch.device) -> None:
    """Raise `CompileError` if a model on `device` cannot be compiled with `settings`."""
    if settings.compiler is None and (problem := internals.dynamo_problem() or _backend_problem(settings, device)):
        raise CompileError(f"{problem} {_WAY_OUT}" if settings.on_unsupported == "error" else problem)


def _backend_problem(settings: CompileSettings, device: torch.device) -> str | None:
    if settings.backend != "inductor":
        return None
    if device.type == "cpu" and "cpp.cxx" not in (settings.options or {}) and internals.cpp_compiler() is None:
        return (
            "Inductor needs a C++ compiler, and none was found. Install one (`apt install g++`, or "
            '`xcode-select --install` on macOS), point the CXX variable at one, or use `backend="aot_eager"`.'
        )
    if device.type in ("cuda", "xpu") and not internals.has_triton():
        return (
            "Inductor needs Triton on a GPU, and it is missing or does not support this one. Install the version "
            'that your torch requires (`pip install triton`), or use `backend="aot_eager"`.'
        )
    if device.type == "xla":
        return 'Inductor cannot compile for XLA devices. Use `backend="openxla"`.'
    return None
