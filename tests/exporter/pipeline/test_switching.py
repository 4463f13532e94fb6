"""Publishing is interrupted at each of its steps, and the files of one export still belong together."""

import hashlib
import itertools
import os
import posixpath
from pathlib import Path

import fsspec
import pytest

from lightning_forge import ExportError, ExportReport
from lightning_forge.exporter.pipeline import publishing

MODELS = ("model.onnx", "encoder-model.onnx")
WRITES = ("put_file", "pipe_file", "cp_file", "rm_file")


class Dead(BaseException):
    """Stands for a kill: from this step on, the process changes no file."""


def publish(folder, age, side=("genai_config.json",)):
    """Publish two graphs with data, and side files, whose content tells their age."""
    drafts = []
    for name in MODELS:
        here = Path("staged", age, name)
        here.mkdir(parents=True, exist_ok=True)
        data, own = f"{name}.{hashlib.sha256(age.encode()).hexdigest()[:16]}.data", side * (name == MODELS[0])
        sums = {}
        for each in (name, data, *own):
            (here / each).write_text(f"{age} {each}")
            sums[each] = hashlib.sha256((here / each).read_bytes()).hexdigest()
        facts = {"side_files": own, "side_checksums": {each: sums[each] for each in own}}
        report = ExportReport(
            f"{folder}/{name}", True, "cpu", sha256=sums[name], external_data={data: sums[data]}, **facts
        )
        drafts.append((publishing.Stage(report.path, str(here / name)), report))
    publishing.publish(drafts)


def content(folder):
    filesystem, inner = fsspec.url_to_fs(folder)
    filesystem.invalidate_cache()
    return {posixpath.basename(path): filesystem.cat_file(path) for path in filesystem.find(inner)}


def ages(files):
    """Those of the files that a reader opens. A graph that is there has its data."""
    found = {name: files[name].split()[0] for name in (*MODELS, "genai_config.json", "stale.txt") if name in files}
    for name in found.keys() & MODELS:
        assert f"{name}.{hashlib.sha256(found[name]).hexdigest()[:16]}.data" in files
    return set(found.values())


def failing(patch, filesystem, step, fault, is_after):
    """Make one write raise, before or after it takes effect. After `Dead`, all do. Returns the writes that began."""
    calls, depth = [], []

    def wrap(owner, name):
        stock = getattr(owner, name)

        def write(*args, **kwargs):
            if depth:
                return stock(*args, **kwargs)
            calls.append(name)
            if (len(calls) == step and not is_after) or (len(calls) > step and fault is Dead):
                raise fault
            depth.append(name)
            try:
                stock(*args, **kwargs)
            finally:
                depth.pop()
            if len(calls) == step:
                raise fault

        patch.setattr(owner, name, write)

    for name in WRITES:
        wrap(filesystem, name)
    for name in ("replace", "link") if "file" in filesystem.protocol else ():
        wrap(os, name)
    return calls


def check_every_step(root, fault, is_after, stride=1):
    filesystem, outcomes = fsspec.url_to_fs(root)[0], set()
    for step in itertools.count(stride, stride):
        if "file" in filesystem.protocol:
            os.mkdir(f"{root}/{step}")
        publish(folder := f"{root}/{step}", "old", ("genai_config.json", "stale.txt"))
        before, error = content(folder), None
        with pytest.MonkeyPatch.context() as patch:
            calls = failing(patch, filesystem, step, fault, is_after)
            try:
                publish(folder, "new")
            except (ExportError, KeyboardInterrupt, Dead) as raised:
                error = raised
        if len(calls) < step:
            break
        files = content(folder)
        (age,) = ages(files)
        outcomes.add(age)
        if fault is not Dead:
            assert files.keys() >= {*MODELS, "genai_config.json"}
            assert all(
                ExportReport.load(f"{folder}/{x}").sha256 == hashlib.sha256(files[x]).hexdigest() for x in MODELS
            )
        if fault is not Dead and age == b"old":
            assert error is not None
            assert files == before
        assert not isinstance(error, ExportError) or age == b"old"
        publish(folder, "third")  # which is not refused
        assert ages(content(folder)) == {b"third"}
    assert outcomes == {b"old", b"new"}
    assert len(content(folder)) == 7


@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, ConnectionResetError, Dead])
def test_a_local_folder(tmp_path, fault, is_after):
    check_every_step(str(tmp_path), fault, is_after)


@pytest.mark.slow
@pytest.mark.heavy
def test_some_steps_in_an_object_store(s3):
    check_every_step(s3.url, ConnectionResetError, is_after=False, stride=10)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [KeyboardInterrupt, ConnectionResetError, Dead])
def test_every_step_in_an_object_store(s3, fault):
    check_every_step(s3.url, fault, is_after=False)


def test_a_fault_that_also_stops_the_way_back_leaves_the_old_files_aside(tmp_path, monkeypatch):
    os.mkdir(folder := str(tmp_path / "out"))
    publish(folder, "old")
    stock = os.replace

    def replace(source, target):
        if target.endswith("/encoder-model.onnx"):
            raise PermissionError("it is in use")
        stock(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(ExportError, match="could not be undone: it is in use"):
        publish(folder, "new")
    assert ages(content(folder)) == {b"old"}
    assert content(folder)[".encoder-model.onnx.earlier"] == b"old encoder-model.onnx"
