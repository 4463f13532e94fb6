"""Local and fsspec paths, and writing files so that a reader sees the old content or the new, never a part."""

import contextlib
import logging
import os
import posixpath
import uuid
from collections.abc import Iterator
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]


def as_path(argument: str, value: object) -> str:
    """Return a path as a string with `~` expanded, or raise. URLs such as `s3://bucket/key` are kept as they are."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"`{argument}` must be a path, not {value!r}.")
    path = str(os.fspath(value))
    if not path.strip():
        raise ValueError(f"`{argument}` is an empty path.")
    return path if "://" in path else os.path.expanduser(path)


def resolve(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the filesystem of `path` and the path within it. A missing fsspec plugin raises `ImportError`."""
    text = os.fspath(path)
    if "://" not in text:  # fsspec would read `::` in a local name as a chain of URLs
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
    filesystem, inner = fsspec.core.url_to_fs(text)
    filesystem.invalidate_cache()  # a listing from earlier would hide what other clients have written since
    return filesystem, inner


def absolute(path: str) -> str:
    """Return a local path as an absolute one, and a URL as it is."""
    return path if "://" in path else resolve(path)[1]


def is_local(path: PathLike) -> bool:
    """Whether `path` is on this machine's own filesystem."""
    return isinstance(resolve(path)[0], LocalFileSystem)


def join_inside(folder: str, name: str) -> str:
    """Join a file name that was read from a file onto `folder`. Raises `ValueError` if it would lead outside."""
    forms = (PurePosixPath(name), PureWindowsPath(name))
    if not name or "://" in name or "\0" in name or any(form.anchor or ".." in form.parts for form in forms):
        raise ValueError(f"the file name {name!r} leads outside its folder")
    return f"{folder.rstrip('/')}/{name}"


def make_folder(filesystem: fsspec.AbstractFileSystem, folder: str) -> None:
    """Create a folder and its parents, but never a bucket."""
    # A path in an object store starts with its bucket, which `makedirs` would create, and needs no folders.
    if isinstance(filesystem, LocalFileSystem) or folder.startswith("/"):
        filesystem.makedirs(folder, exist_ok=True)


def move(filesystem: fsspec.AbstractFileSystem, source: str, target: str) -> None:
    """Move one file over `target`. fsspec's own `mv` would read `[`, `*` and `?` in `source` as a pattern."""
    if isinstance(filesystem, LocalFileSystem):
        return os.replace(source, target)
    try:
        filesystem.cp_file(source, target)
    except NotImplementedError:  # such as SFTP, whose `mv` is a plain rename
        filesystem.mv(source, target)
    else:
        filesystem.rm_file(source)


def remove_if_possible(filesystem: fsspec.AbstractFileSystem, path: str) -> None:
    """Remove a file that is no longer needed. If that fails, it is left where it is."""
    try:
        filesystem.rm_file(path)
    except OSError:
        logging.getLogger(__name__).debug("%s was not removed.", path, exc_info=True)


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a temporary file beside `path` that replaces it when the block ends well. Creates missing folders."""
    filesystem, target = resolve(path)
    local = isinstance(filesystem, LocalFileSystem)
    if local:
        target = os.path.realpath(target)  # write through a symbolic link, as open() does
    folder, name = os.path.split(target) if local else posixpath.split(target)
    make_folder(filesystem, folder)
    temporary = f"{folder}/.{name[:64]}.{uuid.uuid4().hex[:12]}.partial"
    try:
        with open(temporary, "wb") if local else filesystem.open(temporary, "wb") as file:
            yield file
            if local:
                file.flush()
                os.fsync(file.fileno())
        move(filesystem, temporary, target)
    except BaseException:
        remove_if_possible(filesystem, temporary)
        raise


def check_writable(path: PathLike) -> None:
    """Raise `OSError` unless a file could be written at `path`. Creates missing folders, and leaves no file."""
    filesystem, target = resolve(path)
    if filesystem.isdir(target):
        raise IsADirectoryError(f"{os.fspath(path)} is a folder")
    folder = posixpath.dirname(target)
    make_folder(filesystem, folder)
    probe = f"{folder}/.{uuid.uuid4().hex[:12]}.partial"
    try:
        filesystem.pipe_file(probe, b"\0")
    finally:
        remove_if_possible(filesystem, probe)
