"""Carrying Inductor's graphs and built kernels from one machine to the next.

The cache is one zip file for each local rank: `manifest.json`, and files named by their place in Inductor's own folder.
Ranks need files of their own because Inductor's keys hold the index of the GPU. A file is replaced atomically, so a
reader never sees half of a save, and when two jobs save at once, the file of one of them is kept.
"""

import contextlib
import hashlib
import json
import logging
import platform
import posixpath
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from lightning_forge.common import files
from lightning_forge.common.console import warn
from lightning_forge.compiler import _torch
from lightning_forge.errors import CompileError

FORMAT = 1
FILE_NAME = "compile-cache.zip"
_log = logging.getLogger(__name__)
_MANIFEST = "manifest.json"


class CompileCache:
    """One local rank's file in a `cache_dir`. Once the folder has been found writable, no fault in it ends a run."""

    def __init__(self, folder: str, local_rank: int = 0) -> None:
        folder = files.absolute(folder)  # the program may change its directory
        name = FILE_NAME.replace(".", f"-{local_rank}.") if local_rank else FILE_NAME
        self.path = posixpath.join(folder, name)
        self._first_rank = posixpath.join(folder, FILE_NAME)
        self._stored: set[str] = set()
        self._is_read_only = self._save_failed = False

    def check_access(self) -> None:
        """Raise `CompileError` if the folder can be neither written nor read."""
        try:
            filesystem, inner = files.resolve(self._first_rank)
            try:
                files.check_writable(self.path)
            except OSError as error:
                if not filesystem.isfile(inner):
                    raise
                warn(f"The compile cache {self.path} will be read but not updated: {error}.")
                self._is_read_only = True
        except (OSError, ImportError, ValueError) as error:
            raise CompileError(
                f"The compile cache {self.path} cannot be written: {error}. Choose another `cache_dir`, or none."
            ) from error

    def load(self) -> None:
        """Copy the cache into Inductor's folder, or warn that it is stale or damaged."""
        try:
            with self._open() as archive:
                if archive is not None:
                    self._stored = set(_unpack(archive, _torch.inductor_folder()))
        except Exception as error:  # a damaged zip file and a remote filesystem raise errors of many kinds
            warn(f"The compile cache {self.path} is ignored, and compiling starts afresh: {_describe(error)}.")

    def save(self) -> None:
        """Add what this process has compiled, unless it is all there. A failure warns once and keeps the old file."""
        if self._is_read_only:
            return
        folder = _torch.inductor_folder()
        used = {path.relative_to(folder).as_posix(): path for path in _torch.used_cache_files()}
        if used.keys() <= self._stored:
            return
        try:
            with files.atomic_write(self.path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(_MANIFEST, json.dumps({"format": FORMAT, "built_for": _machine()}, indent=1))
                for name, path in sorted(used.items()):
                    archive.writestr(name, path.read_bytes(), compresslevel=1)
                for name, content in self._saved_entries():
                    if name not in used:
                        archive.writestr(name, content, compresslevel=1)
        except Exception as error:
            if not self._save_failed:
                warn(f"The compile cache {self.path} could not be saved, and the run goes on: {_describe(error)}.")
            self._save_failed = True
        else:
            self._stored |= used.keys()

    def _saved_entries(self) -> Iterator[tuple[str, bytes]]:
        """Yield what other runs have saved, if it is sound."""
        try:
            with self._open() as archive:
                if archive is not None:
                    yield from ((name, archive.read(name)) for name in _entries(archive))
        except Exception:
            _log.debug("The entries of %s are dropped.", self.path, exc_info=True)

    @contextlib.contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile | None]:
        """Give the checked archive, or None if there is none yet."""
        filesystem, inner = files.resolve(self.path)
        filesystem.invalidate_cache()
        if not filesystem.exists(inner):
            yield None
            return
        with tempfile.TemporaryFile() as copy:
            with filesystem.open(inner, "rb") as file:
                shutil.copyfileobj(file, copy)
            with zipfile.ZipFile(copy) as archive:
                _verify(archive)
                yield archive


def _verify(archive: zipfile.ZipFile) -> None:
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != FORMAT:
        raise ValueError(f"it has format {manifest['format']}, and this version reads format {FORMAT}")
    for name in _entries(archive):
        files.join_inside("", name)
    if damaged := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    has_kernels = any(name.endswith(_torch.KERNEL_SUFFIXES) for name in _entries(archive))  # seldom on a GPU
    for part, here in _machine().items():
        if (there := manifest["built_for"].get(part)) != here and (has_kernels or part != "CPU"):
            raise ValueError(f"it is stale, having been built for {part} {there}, where this is {here}")


def _entries(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in dict.fromkeys(archive.namelist()) if name != _MANIFEST]


def _unpack(archive: zipfile.ZipFile, folder: Path) -> Iterator[str]:
    for name in _entries(archive):
        if not (path := folder / name).exists():
            with files.atomic_write(path) as file:  # the other ranks of this machine are doing the same
                file.write(archive.read(name))
        _torch.announce_kernel(path)
        yield name


def _machine() -> dict[str, str]:
    """What built code depends on. Kernels are built with `-march=native`, so that includes the CPU's features."""
    return {
        "torch": str(torch.__version__),
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "platform": "-".join(filter(None, [sys.platform, platform.machine(), *platform.libc_ver()])),
        "CPU": _cpu(),
    }


def _cpu() -> str:
    features = platform.processor()
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as info:
        flags = next(line for line in info if line.startswith(("flags", "Features"))).partition(":")[2].split()
        # The other flags tell of the kernel and the hypervisor, and differ between machines of one type.
        prefixes = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "gfni", "vaes", "asimd", "sve", "bf16", "i8mm")
        features = " ".join(sorted(flag for flag in flags if flag.startswith(prefixes)))
    return f"{torch.backends.cpu.get_cpu_capability()}-{hashlib.sha256(features.encode()).hexdigest()[:8]}"


def _describe(error: Exception) -> str:
    damaged = not isinstance(error, OSError) and type(error) is not ValueError
    return f"it is damaged ({type(error).__name__}: {error})" if damaged else str(error)
