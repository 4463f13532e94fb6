"""The hidden folders in which files are written and verified, and the locks between exports."""

import contextlib
import dataclasses
import glob
import hashlib
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator

import filelock

from lightning_forge.common.files import check_writable, is_local, located, resolve
from lightning_forge.errors import ExportError, safe_cause
from lightning_forge.exporter.report import REPORT_SUFFIX

_IN_USE = ".lock"  # in a staging folder, held by the export that works there

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stage:
    """The local `file` in which the export to `path` is prepared, alone in a folder of its own."""

    path: str
    file: str


@contextlib.contextmanager
def writing(path: str, caught: type[Exception] = OSError) -> Iterator[None]:
    """Report a failure of the filesystem as an `ExportError` that names `path`."""
    try:
        yield
    except ExportError:
        raise
    except (caught, ImportError) as error:
        raise ExportError(
            f"{path} cannot be written: {error}. Fix that, or choose another `path`. No earlier export was changed."
        ) from safe_cause(error)


def check_writable_path(path: str) -> None:
    """Raise `ExportError` unless the file and its report could be written."""
    with writing(path, Exception):
        check_writable(path)
        filesystem, inner = resolve(path)
        if filesystem.isdir(inner + REPORT_SUFFIX):
            raise IsADirectoryError(f"{path}{REPORT_SUFFIX}, where its report goes, is a folder")


@contextlib.contextmanager
def staged(path: str) -> Iterator[Stage]:
    """Give a place to prepare `path`: beside it if it is local, so that publishing is a rename. Removed on exit."""
    check_writable_path(path)
    parent = os.path.dirname(located(path)[1]) if is_local(path) else tempfile.gettempdir()
    # Locks may not reach other machines, so each clears away only its own folders.
    prefix = f".export-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6]}-"
    with contextlib.ExitStack() as stack:
        with writing(path), folder_lock(parent):
            for abandoned in glob.glob(os.path.join(glob.escape(parent), f"{prefix}*.partial")):
                with _locked(os.path.join(abandoned, _IN_USE), wait=False) as is_unused:
                    pass  # Windows cannot delete a file that is held
                if is_unused:
                    shutil.rmtree(abandoned, ignore_errors=True)
            folder = tempfile.mkdtemp(".partial", prefix, parent)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(_locked(os.path.join(folder, _IN_USE)))
        yield Stage(path, os.path.join(folder, os.path.basename(path)))


def folder_lock(folder: str) -> contextlib.AbstractContextManager[bool]:
    """Hold the lock that orders this user's exports to a folder. It is kept elsewhere, to leave nothing there."""
    key = hashlib.sha256(os.fsencode(f"{os.path.expanduser('~')}:{folder}")).hexdigest()[:16]
    return _locked(os.path.join(tempfile.gettempdir(), f"lightning-forge-{key}.lock"))


@contextlib.contextmanager
def _locked(file: str, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock file, and give whether that worked. A filesystem without locks must not stop an export."""
    lock = filelock.FileLock(file)
    try:
        lock.acquire(blocking=wait)
    except (OSError, NotImplementedError):
        _log.debug("%s could not be locked.", file, exc_info=True)
    try:
        yield lock.is_locked
    finally:
        lock.release()
