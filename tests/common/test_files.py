import os
from pathlib import Path

import fsspec
import pytest

from lightning_forge.common import files


@pytest.mark.parametrize("path", ["new folder/modèle::1.bin", "~/sub/a.bin", "memory://files/new/a.bin"])
def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with files.atomic_write(path) as file:
        file.write(b"old")

    def interrupted():
        with files.atomic_write(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    filesystem, inner = files.resolve(path)
    assert filesystem.cat_file(inner) == b"old"
    assert len(filesystem.ls(os.path.dirname(inner))) == 1


def test_a_symbolic_link_is_written_through():
    Path("target").write_bytes(b"old")
    Path("link").symlink_to("target")
    with files.atomic_write("link") as file:
        file.write(b"new")
    assert Path("link").is_symlink()
    assert Path("target").read_bytes() == b"new"


def test_check_writable():
    files.check_writable("memory://probe/a.onnx")
    assert not fsspec.filesystem("memory").find("/probe")
    Path("file").touch()
    with pytest.raises(OSError, match="file"):
        files.check_writable("file/a.onnx")
    with pytest.raises(IsADirectoryError):
        files.check_writable(".")


@pytest.mark.heavy
def test_the_mock_counts_what_is_fetched(s3):
    s3.other_client.pipe_file(f"{s3.url}/a", b"x" * 100)
    s3.server.bytes_sent = 0
    filesystem, inner = files.resolve(f"{s3.url}/a")
    assert filesystem.cat_file(inner, start=10, end=30) == b"x" * 20
    assert s3.server.bytes_sent == 20


@pytest.mark.parametrize("store", ["memory", "s3"])
def test_brackets_in_a_remote_path_are_no_pattern(store, request):
    root = "memory://brackets" if store == "memory" else request.getfixturevalue("s3").url
    path = f"{root}/run[1]/model[a].bin"
    files.check_writable(path)
    for content in (b"old", b"new"):
        with files.atomic_write(path) as file:
            file.write(content)
    filesystem, inner = files.resolve(path)
    assert filesystem.cat_file(inner) == b"new"
    assert filesystem.find(root) == [inner]


def test_a_mistyped_bucket_is_not_created(s3):
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        files.check_writable(f"{s3.url}-typo/run/a.bin")
    with (
        pytest.raises(FileNotFoundError, match="bucket does not exist"),
        files.atomic_write(f"{s3.url}-typo/a") as file,
    ):
        file.write(b"new")
    assert not s3.other_client.exists(f"{s3.url}-typo")


def test_a_file_that_another_client_has_just_written_is_found(s3):
    s3.other_client.pipe_file(f"{s3.url}/run/first", b"1")
    filesystem, folder = files.resolve(f"{s3.url}/run")
    assert len(filesystem.ls(folder)) == 1
    s3.other_client.pipe_file(f"{s3.url}/run/second", b"2")
    filesystem, inner = files.resolve(f"{s3.url}/run/second")
    assert filesystem.info(inner)["size"] == 1
