"""`doctor`: what is installed, what really works, and the fix for what does not."""

import dataclasses
import importlib.metadata
import logging
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

import torch
from packaging.requirements import Requirement
from packaging.version import Version

from lightning_forge import __version__
from lightning_forge.cli.outcome import Outcome
from lightning_forge.common import toolchain
from lightning_forge.common._torch import cpp_compiler
from lightning_forge.compiler import CompileSettings, check_toolchain
from lightning_forge.errors import CompileError
from lightning_forge.exporter import import_format

_PACKAGES = (
    *("torch", "lightning", "pytorch_lightning", "onnx", "onnxscript", "onnxruntime"),
    *("safetensors", "fsspec", "jsonargparse"),
)
_SECONDS_FOR_DRIVER = 30
_ONE_RUNTIME = "Run `pip uninstall onnxruntime onnxruntime-gpu`, then install one of the two."


@dataclasses.dataclass(frozen=True)
class Finding:
    """What one check found. `problem` holds the cause and the fix, or None."""

    name: str
    found: str
    problem: str | None = None

    def __str__(self) -> str:
        line = f"{'FAIL' if self.problem else 'ok':6}{self.name:24}{self.found}"
        return f"{line}\n{'':6}{self.problem}" if self.problem else line


def doctor() -> Outcome:
    """Run every check."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    checks = [
        Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        Finding("lightning-forge", __version__),
        *map(_package, _PACKAGES),
        Finding("C++ compiler", cpp_compiler() or "none", _compile_problem(torch.device("cpu"))),
        Finding("Python headers", str(toolchain.python_headers() or "none")),
        *_gpus(device),
        _provider(device),
    ]
    passed = not any(check.problem for check in checks)
    return Outcome(passed, "\n".join(map(str, checks)), {"checks": list(map(dataclasses.asdict, checks))})


def _package(name: str) -> Finding:
    try:
        version = str(importlib.import_module(name).__version__)
    except Exception as error:  # a broken installation can raise anything
        fix = _ONE_RUNTIME if name == "onnxruntime" else f"Run `pip install --force-reinstall --no-deps {name}`."
        return Finding(name, "none", f"It cannot be imported ({type(error).__name__}: {error}). {fix}")
    for needed in _requirements():
        is_for_it = needed.name.replace("-", "_").removesuffix("_gpu") == name
        if is_for_it and not needed.specifier.contains(Version(version).base_version):
            return Finding(name, version, f"It is too old. Run `pip install '{needed.name}{needed.specifier}'`.")
    return Finding(name, version)


def _requirements() -> list[Requirement]:
    try:
        declared = map(Requirement, importlib.metadata.requires("lightning-forge") or ())
    except importlib.metadata.PackageNotFoundError:  # run from a source tree
        return []
    return [each for each in declared if each.marker is None or each.marker.evaluate({"extra": ""})]


def _compile_problem(device: torch.device) -> str | None:
    try:
        check_toolchain(CompileSettings(on_unsupported="warn"), device)
    except CompileError as error:
        return str(error)
    return None


def _gpus(device: torch.device) -> Iterator[Finding]:
    if device.type == "cuda":
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        yield Finding("GPU", f"{', '.join(names)} (CUDA {torch.version.cuda})")
        problem = _compile_problem(device)
        yield Finding("Triton", "unusable" if problem else "usable", problem)
        yield Finding("CUDA toolkit", str(toolchain.cuda_toolkit() or 'none, which only `format="aoti"` needs'))
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (names := _gpus_of_driver()):
        yield Finding("GPU", "none")
    elif torch.version.cuda is None:
        yield Finding("GPU", ", ".join(names), "This torch has no CUDA. Install a CUDA build of torch.")
    else:
        problem = (
            f"torch was built for CUDA {torch.version.cuda} and cannot use it. Check CUDA_VISIBLE_DEVICES, update the "
            "driver, or install a torch for the CUDA version that `nvidia-smi` shows."
        )
        yield Finding("GPU", ", ".join(names), problem)


def _gpus_of_driver() -> list[str]:
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    try:
        command = [program, "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=_SECONDS_FOR_DRIVER).splitlines()
    except (OSError, subprocess.SubprocessError):  # the program is there, but no driver or no GPU
        logging.getLogger(__name__).debug("nvidia-smi failed.", exc_info=True)
        return []


def _provider(device: torch.device) -> Finding:
    """Run a Conv and a MatMul. The providers that ONNX Runtime lists are only those that it was built with."""
    name = "ONNX Runtime provider"
    try:
        onnx: Any = import_format("onnx")
        problem = onnx.device_problem(device)
    except Exception as error:
        return Finding(name, "none", f"No model could be run ({type(error).__name__}: {error}). {_ONE_RUNTIME}")
    provider = "CUDAExecutionProvider" if device.type == "cuda" and problem is None else "CPUExecutionProvider"
    if problem is None and len(wheels := onnx.installed_wheels()) > 1:
        problem = f"{' and '.join(wheels)} are both installed, and overwrite each other's files. {_ONE_RUNTIME}"
    return Finding(name, provider, problem)
