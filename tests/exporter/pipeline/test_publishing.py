"""Where files go, and what is left when writing them fails."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import fsspec
import onnx
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from lightning_forge import ExportError, ExportReport, export_model, verify_export
from lightning_forge.exporter.formats.onnx import storage
from tests.exporter.models import assert_matches, files_in, mlp, module_of, rows
from tests.helpers import run_python

pytestmark = pytest.mark.heavy


@pytest.fixture
def external(monkeypatch):
    """Small models get the data file that those over 2 GB get."""
    monkeypatch.setattr(storage, "ONE_FILE_BYTES", 0)


@pytest.fixture
def remote(tmp_path):
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


def test_odd_names_a_home_folder_and_a_link(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("latest.pt").symlink_to("real.pt")
    paths = ["~/new [1]/模型 é.onnx", "~/new [1]/模型 é.pt2", "~/new [1]/模型 é.pt", Path("latest.pt")]
    export_model(model := mlp(), paths, rows())
    assert verify_export(model, paths, rows()).passed
    assert len(os.listdir("new [1]")) == 6
    assert Path("latest.pt").is_symlink()
    assert ExportReport.load("latest.pt").sha256 == hashlib.sha256(Path("real.pt").read_bytes()).hexdigest()


def test_when_one_of_several_files_fails_none_is_replaced(tmp_path):
    export_model(mlp(), ["m.pt2", "m.pt"], rows())
    before = files_in(tmp_path)
    with pytest.raises(ExportError, match="script"):
        export_model(mlp(), ["m.pt2", "m.pt"], rows(), script="missing")
    assert files_in(tmp_path) == before


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    def forward(self, x):
        if torch.jit.is_tracing():
            raise KeyboardInterrupt
        return x * 2

    model = module_of(forward)
    with pytest.raises(KeyboardInterrupt):
        export_model(model, "m.pt", rows())
    assert (os.listdir(), model.training) == ([], True)


@pytest.mark.parametrize("path", ["folder.pt", "file/m.pt", "m.pt", "unknown://bucket/m.pt"])
def test_a_path_that_cannot_be_written_is_refused_before_the_model_runs(path):
    Path("folder.pt").mkdir(), Path("m.pt.json").mkdir(), Path("file").touch()
    with pytest.raises(ExportError, match="cannot be written"):
        export_model(module_of(lambda self, x: pytest.fail("it ran")), path, rows())


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
def test_a_renamed_or_copied_graph_keeps_its_weights_and_a_replaced_one_loses_them(external, keep):
    first, second, third = mlp(300), mlp(300), mlp(300)
    (kept,) = export_model(first, "m.onnx", rows()).external_data
    keep("m.onnx", "old.onnx")
    export_model(second, "m.onnx", rows())
    report = export_model(third, "m.onnx", rows())
    assert {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in Path().glob("*.data")} == {
        kept: verify_export(first, "old.onnx", rows()).external_data[kept],
        **report.external_data,
    }
    onnx.checker.check_model("m.onnx")
    assert_matches("old.onnx", first, rows())
    assert_matches("m.onnx", third, rows())
    os.remove(kept)
    with pytest.raises(ExportError, match=kept):
        verify_export(first, "old.onnx", rows())


def test_a_remote_path_with_external_data_and_a_failed_upload(external, remote, monkeypatch):
    filesystem, path, model = fsspec.filesystem("memory"), f"{remote}/m.onnx", mlp(300)
    export_model(mlp(300), path, rows())
    report = export_model(model, path, rows())
    before = filesystem.cat(filesystem.find(remote))
    assert sorted(map(os.path.basename, before)) == sorted(["m.onnx", "m.onnx.json", *report.external_data])

    def put_file(self, source, target):
        self.pipe_file(target, b"part")
        if source.endswith(".onnx"):
            raise ConnectionError("the connection broke")

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_file)
    with pytest.raises(ExportError, match="the connection broke"):
        export_model(mlp(300), path, rows())
    assert filesystem.cat(filesystem.find(remote)) == before
    assert verify_export(model, path, rows()).passed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
def test_kills_a_full_disk_a_read_only_folder_and_two_jobs():
    assert run_python("-m", "tests.exporter.pipeline.faults").stdout.count("passed") == 4


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "data_files"), [(6, 0), (9, 1)], ids=["1.6GB", "2.4GB"])
def test_onnx_is_one_file_up_to_two_gigabytes(layers, data_files):
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(layers)))
    report = export_model(model, "m.onnx", torch.randn(2, 8192))
    assert (len(report.external_data), len(os.listdir())) == (data_files, 2 + data_files)
    assert report.size_bytes > layers * 4 * 8192**2
    assert_matches("m.onnx", model, torch.randn(3, 8192))
    for name in os.listdir():
        os.remove(name)


def test_an_object_store_with_brackets_in_the_path_and_no_new_bucket(s3, monkeypatch):
    monkeypatch.setattr(storage, "ONE_FILE_BYTES", 0)
    path, model = f"{s3.url}/run[1]/m.onnx", mlp(300)
    export_model(mlp(300), path, rows())
    report = export_model(model, path, rows())
    stored = {name.rpartition("/")[2] for name in s3.other_client.find(s3.url)}
    assert stored == {"m.onnx", "m.onnx.json", *report.external_data}
    assert verify_export(model, path, rows()).passed

    buckets = s3.other_client.ls("", refresh=True)
    with pytest.raises(ExportError, match="cannot be written"):
        export_model(model, f"{s3.url}-mistyped/m.onnx", rows())
    assert s3.other_client.ls("", refresh=True) == buckets
