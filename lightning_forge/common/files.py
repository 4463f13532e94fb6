"""Local and fsspec paths, and writing files so that a reader sees the old content or the new, never a part."""

import contextlib
import hashlib
import logging
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from typing import IO
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]

MAX_CONFIG_BYTES = 8 << 20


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


def located(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    """Like `resolve`, and a symbolic link is followed, as `open` does."""
    filesystem, inner = resolve(path)
    return filesystem, os.path.realpath(inner).replace(os.sep, "/") if is_local(path) else inner


def is_model_folder(path: str) -> bool:
    """Whether `path` ends in a slash, and so stands for a folder with an exported model and its side files."""
    return path.endswith(("/", os.sep))


def name_of(path: str) -> str:
    """Return the last part of a path or URL, which says nothing of this machine and holds no query."""
    return PurePath(urlsplit(path).path if "://" in path else path).name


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
    return posixpath.join(folder, name)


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


def duplicate(filesystem: fsspec.AbstractFileSystem, source: str, target: str) -> None:
    """Give a file a second name: a hard link, or an object store's own copy, or where there is neither a plain copy."""
    try:
        (os.link if isinstance(filesystem, LocalFileSystem) else filesystem.cp_file)(source, target)
    except (OSError, NotImplementedError):
        with filesystem.open(source, "rb") as reader, filesystem.open(target, "wb") as writer:
            shutil.copyfileobj(reader, writer)


def read_small(filesystem: fsspec.AbstractFileSystem, path: str, limit: int = MAX_CONFIG_BYTES) -> bytes:
    """Return a file's content, or raise `ValueError` without reading more than `limit` bytes."""
    with filesystem.open(path, "rb") as file:
        if len(content := bytes(file.read(limit + 1))) > limit:
            raise ValueError(f"it is larger than {limit >> 20} MiB")
    return content


def checksum(file: PathLike) -> str:
    """Return the SHA-256 of a local file."""
    with open(file, "rb") as reader:
        return hashlib.file_digest(reader, "sha256").hexdigest()


@contextlib.contextmanager
def fetching(path: str) -> Iterator[Callable[[str], str]]:
    """Give a function that returns a local path of the file `path` for "", and of a file beside it for its name."""
    filesystem, target = located(path)
    with tempfile.TemporaryDirectory() as scratch:

        def fetch(name: str) -> str:
            source = join_inside(posixpath.dirname(target), name := name or posixpath.basename(target))
            if not isinstance(filesystem, LocalFileSystem):
                os.makedirs(os.path.dirname(local := join_inside(scratch, name)), exist_ok=True)
                filesystem.get_file(source, local)
                return local
            os.stat(source)
            return source

        yield fetch


def remove_if_possible(filesystem: fsspec.AbstractFileSystem, path: str) -> None:
    """Remove a file that is no longer needed. If that fails, it is left where it is."""
    try:
        filesystem.rm_file(path)
    except Exception:  # each remote filesystem has errors of its own
        logging.getLogger(__name__).debug("%s was not removed.", path, exc_info=True)


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a temporary file beside `path` that replaces it when the block ends well. Creates missing folders."""
    (filesystem, target), local = located(path), is_local(path)
    folder, name = posixpath.split(target)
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
