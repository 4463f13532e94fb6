"""Whether this machine can compile at all."""

import os
import shutil

import torch

from lightning_forge.compiler import _torch
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.errors import CompileError

_WAY_OUT = 'To run eagerly where compiling cannot work, set `on_unsupported="warn"`.'


def check_toolchain(settings: CompileSettings, device: torch.device) -> None:
    """Raise `CompileError` if a model on `device` cannot be compiled with `settings`."""
    if settings.compiler is None and (problem := _torch.dynamo_problem() or _backend_problem(settings, device)):
        raise CompileError(f"{problem} {_WAY_OUT}" if settings.on_unsupported == "error" else problem)


def _backend_problem(settings: CompileSettings, device: torch.device) -> str | None:
    if settings.backend != "inductor":
        return None
    if device.type == "cpu" and "cpp.cxx" not in (settings.options or {}) and _torch.cpp_compiler() is None:
        return (
            "Inductor needs a C++ compiler, and none was found. Install one (`apt install g++`, or "
            '`xcode-select --install` on macOS), point the CXX variable at one, or use `backend="aot_eager"`.'
        )
    if device.type in ("cuda", "xpu") and not _torch.has_triton():
        return (
            "Inductor needs Triton on a GPU, and it is missing or does not support this one. Install the version "
            'that your torch requires (`pip install triton`), or use `backend="aot_eager"`.'
        )
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # those that Triton looks for
    if device.type == "cuda" and not any(map(shutil.which, c_compilers)):
        return (
            "Triton builds its GPU launcher with a C compiler, and none was found. Install one (`apt install gcc`), "
            'point the CC variable at one, or use `backend="aot_eager"`.'
        )
    if device.type == "xla":
        return 'Inductor cannot compile for XLA devices. Use `backend="openxla"`.'
    return None
