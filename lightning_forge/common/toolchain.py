"""What torch's compilers need of this machine, and whether the package has been tested with this torch."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch
from packaging.version import Version

from lightning_forge.common import _torch

TESTED_TORCH = ("2.11", "2.13", "2.14", "2.16")
NEWEST_TESTED_TORCH = TESTED_TORCH[-1]


def is_tested(torch_version: str) -> bool:
    """Whether the tests have run on this minor release. A nightly build or a container's own is none of them."""
    version = Version(torch_version)
    return f"{version.major}.{version.minor}" in TESTED_TORCH and not version.is_prerelease


def is_newer_than_tested(torch_version: str) -> bool:
    """Whether torch is a later minor release than any that the tests have run on."""
    return Version(torch_version).release[:2] > Version(NEWEST_TESTED_TORCH).release


def inductor_problem(device: torch.device, *, has_own_compiler: bool = False) -> str | None:
    """Return what Inductor lacks to build kernels for `device`, with the fix, or None."""
    if device.type == "cpu" and not has_own_compiler and (problem := _cpp_problem()):
        return problem
    if device.type in ("cuda", "xpu") and not _torch.has_triton():
        return (
            "Inductor needs Triton on a GPU, and it is missing or does not support this one. Install the version "
            "that your torch requires (`pip install triton`)."
        )
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # those that Triton looks for
    if device.type == "cuda" and not any(map(shutil.which, c_compilers)):
        return (
            "Triton builds its GPU launcher with a C compiler, and none was found. Install one (`apt install gcc`), "
            "or point the CC variable at one."
        )
    if device.type in ("cpu", "cuda") and python_headers() is None:
        return "Inductor needs Python.h, which was not found. Install Python's headers (`apt install python3-dev`)."
    return None


def aoti_problem(device: torch.device) -> str | None:
    """Return what AOTInductor lacks to build a package for `device`, with the fix, or None."""
    if device.type == "cuda" and torch.version.cuda is not None and cuda_toolkit() is None:
        return (
            f"AOTInductor needs the CUDA toolkit on a GPU, and none was found. Install CUDA {torch.version.cuda}, or "
            "point the CUDA_HOME variable at it."
        )
    return _cpp_problem() or inductor_problem(device)


def python_headers() -> Path | None:
    """Return the folder in which the compilers will find Python.h."""
    folders = [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")]
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    return next((Path(folder) for folder in folders if folder and Path(folder, "Python.h").exists()), None)


def cuda_toolkit() -> Path | None:
    """Return the CUDA toolkit that torch has found, if it is there."""
    from torch.utils import cpp_extension

    home = cpp_extension.CUDA_HOME
    return Path(home) if home and Path(home).is_dir() else None


def _cpp_problem() -> str | None:
    if _torch.cpp_compiler() is not None:
        return None
    return (
        "Inductor needs a C++ compiler, and none was found. Install one (`apt install g++`, or "
        "`xcode-select --install` on macOS), or point the CXX variable at one."
    )
