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
