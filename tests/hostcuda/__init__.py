"""Two stand-in CUDA devices for a CPU build of torch: host memory and CPU kernels behind the CUDA dispatch key.

Tensors on them have real values, per-device generators, autocast, autograd threads and the error for mixed devices.
That proves placement and control flow. It proves nothing about kernels or speed, and there is no Triton, cuDNN, CUDA
graph, NCCL or CUDA provider of ONNX Runtime.

    HOSTCUDA=1 python -m pytest -m gpu      # tests
    python -m tests.hostcuda script.py      # a script, or `-m module`
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock

SOURCE = Path(__file__).with_name("hostcuda.cpp")


def is_active():
    """Whether `torch.cuda` is the stand-in in this process."""
    return f"{__name__}.torch_cuda" in sys.modules


def why_unavailable():
    """Return why the stand-in cannot run here, or None if it can."""
    if sys.platform != "linux":
        return "the stand-in CUDA devices need Linux"
    if any(_torch_folder().glob("lib/libtorch_cuda*")):
        return "the stand-in CUDA devices need a CPU build of torch"
    if not shutil.which("g++"):
        return "the stand-in CUDA devices need g++"
    return None


def activate():
    """Make the devices appear. torch asks once whether CUDA exists, so this must come before `import torch`."""
    if is_active():
        return
    if "torch" in sys.modules:
        raise RuntimeError("The stand-in CUDA devices must be activated before torch is imported.")
    library = ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
    from . import torch_cuda

    torch_cuda.install(library)
    sys.modules["bitsandbytes"] = None  # which PEFT would import, and which would load real CUDA libraries


def build():
    """Return the compiled library, which is cached for each source and installation of torch."""
    torch_folder = _torch_folder()
    identity = f"{SOURCE.read_text()} {torch_folder} {importlib.metadata.version('torch')}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-forge-tests"
    library = cache / f"hostcuda-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial, libraries = library.with_suffix(".partial"), torch_folder / "lib"
            compiling = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch_folder / 'include'}", SOURCE]
            linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu", "-o", partial]
            subprocess.run([*compiling, *linking], check=True)
            partial.replace(library)
    return library


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent
