"""Writing files aside, and moving them into place so that a failure or a kill leaves the earlier export whole.

A graph and its data file cannot be replaced in one step. So data is named after its content and goes first, the one
rename of the graph switches over, and the data of the earlier graph is deleted last.
"""

import contextlib
import dataclasses
import glob
import hashlib
import json
import logging
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator, Sequence

import filelock

from lightning_forge.common.files import check_writable, is_local, move, remove_if_possible, resolve
from lightning_forge.errors import ExportError
from lightning_forge.exporter.formats.base import DATA_FILE
from lightning_forge.exporter.report import REPORT_SUFFIX, ExportReport

_IN_USE = ".lock"  # in a staging folder, held by the export that works there

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stage:
    """The local `file` in which the export to `path` is prepared, alone in a folder of its own."""

    path: str
    file: str


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Report a failure of the filesystem as an `ExportError` that names `path`."""
    try:
        yield
    except (OSError, ImportError) as error:
        raise ExportError(
            f"{path} cannot be written: {error}. Fix that, or choose another `path`. No earlier export was changed."
        ) from error


def check_path(path: str) -> None:
    """Raise `ExportError` unless the file and its report could be written."""
    with writing(path):
        try:
            check_writable(path)
        except ValueError as error:  # an unknown protocol
            raise OSError(error) from error
        filesystem, inner = resolve(path)
        if filesystem.isdir(inner + REPORT_SUFFIX):
            raise IsADirectoryError(f"{path}{REPORT_SUFFIX}, where its report goes, is a folder")


@contextlib.contextmanager
def staged(path: str) -> Iterator[Stage]:
    """Give a place to prepare `path`: beside it if it is local, so that publishing is a rename. Removed on exit."""
    check_path(path)
    target = _real(path)
    parent = os.path.dirname(target) if is_local(path) else tempfile.gettempdir()
    # Locks may not reach other machines, so each clears away only its own folders.
    prefix = f".export-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6]}-"
    with contextlib.ExitStack() as stack:
        with writing(path), _locked(_folder_lock(parent)):
            for abandoned in glob.glob(os.path.join(glob.escape(parent), f"{prefix}*.partial")):
                with _locked(os.path.join(abandoned, _IN_USE), wait=False) as is_unused:
                    pass  # Windows cannot delete a file that is held
                if is_unused:
                    shutil.rmtree(abandoned, ignore_errors=True)
            folder = tempfile.mkdtemp(".partial", prefix, parent)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(_locked(os.path.join(folder, _IN_USE)))
        yield Stage(path, os.path.join(folder, os.path.basename(path)))


def publish(drafts: Sequence[tuple[Stage, ExportReport]]) -> None:
    """Move verified files and their reports into place. All that needs room on a disk is done before any move."""
    with contextlib.ExitStack() as stack:
        moves = []
        for stage, report in drafts:
            with writing(stage.path):
                moves.append(_prepare(stage, report, stack))
        for (stage, report), pairs in zip(drafts, moves, strict=True):
            filesystem, folder = resolve(stage.path)[0], os.path.dirname(_real(stage.path))
            with writing(stage.path), _locked(_folder_lock(folder)):
                replaced = _data_in_use(stage.path) - report.external_data.keys()
                for source, target in pairs:
                    move(filesystem, source, target)
                for name in replaced:
                    remove_if_possible(filesystem, f"{folder}/{name}")


def _prepare(stage: Stage, report: ExportReport, stack: contextlib.ExitStack) -> list[tuple[str, str]]:
    """Bring each file safely to the target's filesystem, and return the moves that are left, in order."""
    filesystem, inner = resolve(stage.path)
    here, there = os.path.dirname(stage.file), os.path.dirname(_real(stage.path))
    written = os.path.join(here, "report")
    with open(written, "w", encoding="utf-8") as file:
        file.write(json.dumps(report.to_dict() | {"path": os.path.basename(inner)}, indent=1) + "\n")
    pairs = [(os.path.join(here, name), f"{there}/{name}") for name in report.external_data]
    pairs += [(stage.file, _real(stage.path)), (written, _real(stage.path) + REPORT_SUFFIX)]
    pairs += [(os.path.join(here, name), f"{there}/{name}") for name in report.side_files]
    if is_local(stage.path):
        for source, _ in pairs:
            with open(source, "rb+") as reader:
                os.fsync(reader.fileno())
        return pairs
    uploads = [f"{there}/.{uuid.uuid4().hex[:12]}.partial" for _ in pairs]
    for (source, _), upload in zip(pairs, uploads, strict=True):
        stack.callback(remove_if_possible, filesystem, upload)
        filesystem.put_file(source, upload)
    return [(upload, target) for upload, (_, target) in zip(uploads, pairs, strict=True)]


def _data_in_use(path: str) -> set[str]:
    """The data files of the export at `path`. If that file has been renamed or replaced, its data is not ours."""
    try:
        report, (filesystem, inner) = ExportReport.load(path), resolve(path)
        if report.external_data and hashlib.sha256(filesystem.cat_file(inner)).hexdigest() == report.sha256:
            return set(filter(DATA_FILE.fullmatch, report.external_data))
    except (ExportError, OSError):
        _log.debug("There is no readable earlier export at %s.", path, exc_info=True)
    return set()


def _real(path: str) -> str:
    """The path within its filesystem. A symbolic link is written through, as `open` does."""
    inner = resolve(path)[1]
    return os.path.realpath(inner) if is_local(path) else inner


def _folder_lock(folder: str) -> str:
    """The file that orders this user's exports to a folder. It is kept elsewhere, to leave nothing there."""
    key = hashlib.sha256(os.fsencode(f"{os.path.expanduser('~')}:{folder}")).hexdigest()[:16]
    return os.path.join(tempfile.gettempdir(), f"lightning-forge-{key}.lock")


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
