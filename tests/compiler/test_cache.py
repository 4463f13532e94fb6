"""`cache_dir`: a real restart, and faults, for which plain files stand in for what Inductor builds."""

import errno
import json
import multiprocessing
import os
import signal
import sys
import types
import uuid
import zipfile
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._inductor.codecache import FxGraphHashDetails

import lightning_forge
from lightning_forge.callbacks.compile import Compile
from lightning_forge.common import files
from lightning_forge.compiler import _torch, cache, compile_model
from lightning_forge.compiler.cache import CompileCache
from lightning_forge.errors import CompileError, ForgeWarning
from tests.compiler.models import Block, Classifier, data, fit, fit_like_eager
from tests.helpers import run_python

SAMPLE = Path(__file__).parent / "samples" / "compile-cache.zip"
STORED = Path("cache", cache.FILE_NAME)
FIRST, SECOND = {"fxgraph/ab/first/entry": b"1" * 999}, {"ab/second.so": b"2" * 999}

forks = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

RESTART = """
import torch
from torch._inductor.cpp_builder import CppBuilder
from lightning_forge import Compile
from tests.compiler.models import Classifier, fit

del CppBuilder.build  # nothing may reach the C++ compiler
torch.manual_seed(0)
torch.save(fit(Classifier(1), callback := Compile(cache_dir="my cache/é")), "restarted.pt")
assert (callback.report.cache_hits, callback.report.cache_misses) == (2, 0), callback.report
"""


class Preemption(pl.Callback):
    def on_train_batch_end(self, *args):
        raise SystemExit


@pytest.mark.slow
@pytest.mark.inductor
def test_a_preempted_job_restarts_on_a_new_machine_without_building_anything(tmp_path):
    with pytest.raises(SystemExit):
        fit(Classifier(1), Compile(cache_dir="my cache/é"), Preemption())
    Path("restart.py").write_text(RESTART)
    (empty := tmp_path / "new machine").mkdir()
    done = run_python("restart.py", TORCHINDUCTOR_CACHE_DIR=str(empty / "inductor"), TMPDIR=str(empty))
    assert "ForgeWarning" not in done.stderr
    torch.manual_seed(0)
    torch.testing.assert_close(torch.load("restarted.pt"), fit(Classifier(1)))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that moves to a new machine, on which the given files have been built."""

    def move(built=None):
        folder = tmp_path / "machines" / uuid.uuid4().hex / "inductor"
        folder.mkdir(parents=True)
        for name, content in (built or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        monkeypatch.setattr(_torch, "inductor_folder", lambda: folder)
        monkeypatch.setattr(_torch, "used_cache_files", lambda: {folder / name for name in built or {}})
        return folder

    return move


def save(machine, built, folder="cache"):
    machine(built)
    CompileCache(folder).save()


def load(machine, folder="cache"):
    """Return every file that loading writes on a new machine, in Inductor's folder or beside it."""
    inductor = machine()
    CompileCache(folder).load()
    written = (path for path in inductor.parent.rglob("*") if path.is_file())
    return {os.path.relpath(path, inductor): path.read_bytes() for path in written}


def rewrite(extra=None, **manifest):
    with zipfile.ZipFile(STORED) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    entries["manifest.json"] = json.dumps(json.loads(entries["manifest.json"]) | manifest)
    with zipfile.ZipFile(STORED, "w") as archive:
        for name, content in (entries | (extra or {})).items():
            archive.writestr(name, content)


def test_a_relative_folder_does_not_follow_a_change_of_directory(machine, tmp_path, monkeypatch):
    opened = CompileCache("cache")
    monkeypatch.chdir(machine(FIRST))
    opened.save()
    assert load(machine, str(tmp_path / "cache")) == FIRST


def test_the_sample_of_format_1_loads(machine, monkeypatch):
    built_for = {"torch": "2.13.0", "Python": "3.11", "platform": "linux-x86_64-glibc-2.36", "CPU": "AVX2-00000000"}
    monkeypatch.setattr(cache, "_machine", lambda: built_for)
    assert load(machine, str(SAMPLE.parent)) == FIRST | SECOND


@pytest.mark.parametrize("remote", [False, True])
def test_runs_add_to_one_cache(machine, remote):
    folder = f"memory://{uuid.uuid4().hex}/cache" if remote else "missing/parents/"
    assert load(machine, folder) == {}
    save(machine, FIRST, folder)
    save(machine, SECOND, folder)
    assert load(machine, folder) == FIRST | SECOND
    filesystem, inner = fsspec.core.url_to_fs(folder)
    assert [Path(name).name for name in filesystem.ls(inner, detail=False)] == [cache.FILE_NAME]


def test_each_local_rank_gets_its_own_code_back(machine):
    for rank, built in enumerate([FIRST, SECOND]):
        machine(built)
        CompileCache("cache", rank).save()
    inductor = machine()
    CompileCache("cache", 1).load()
    assert [name for name in FIRST | SECOND if (inductor / name).exists()] == list(SECOND)
    assert load(machine) == FIRST


@pytest.mark.parametrize("suffix", [".so", ".pyd"])
def test_built_kernels_are_collected_on_linux_and_windows(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(_torch, "inductor_folder", lambda: tmp_path)
    (kernel := tmp_path / f"key.main{suffix}").touch()
    monkeypatch.setitem(sys.modules, "key.kernel", types.SimpleNamespace(__file__=str(kernel)))
    assert _torch.used_cache_files() == {kernel}


def test_graphs_that_another_version_cached_are_never_looked_up():
    def backend(graph, inputs):
        details.append(FxGraphHashDetails(None, [], {}, []).cache_key_tag)
        return graph

    details = []
    compile_model(Block(), backend=backend)(torch.ones(8))
    assert lightning_forge.__version__ in details[0]
    assert not FxGraphHashDetails(None, [], {}, []).cache_key_tag


def test_a_warm_run_does_not_write(machine):
    save(machine, FIRST)
    before = STORED.stat().st_ino
    fit(Classifier(), Compile(backend="eager", cache_dir="cache"))
    assert STORED.stat().st_ino == before


def test_without_a_trainer_each_new_graph_is_saved_at_once(machine):
    machine(FIRST)
    model = compile_model(Block(), backend="eager", cache_dir="cache")
    model(torch.ones(8))
    assert load(machine) == FIRST
    machine(SECOND)
    model(torch.ones(2, 8))
    assert load(machine) == FIRST | SECOND


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: STORED.write_bytes(STORED.read_bytes()[:-40]), "damaged"),
        (lambda: STORED.write_bytes(b""), "damaged"),
        (lambda: rewrite(built_for=cache._machine() | {"torch": "2.0.1"}), "stale.*torch 2.0.1"),
        (lambda: rewrite(built_for=cache._machine() | {"CPU": "other"}), "stale.*CPU other"),
        (lambda: rewrite(built_for=None), "damaged"),
        (lambda: rewrite(format=2), "format 2"),
    ],
    ids=["truncated", "empty", "torch", "cpu", "manifest", "format"],
)
def test_a_bad_cache_warns_once_and_is_replaced(machine, spoil, message):
    save(machine, SECOND)
    spoil()
    machine(FIRST)
    with pytest.warns(ForgeWarning, match=f"is ignored.*{message}") as caught:
        fit_like_eager(Classifier(), {"cache_dir": "cache"})
    assert sum(warning.category is ForgeWarning for warning in caught) == 1
    assert load(machine) == FIRST


def test_without_built_kernels_another_cpu_will_do(machine):
    save(machine, FIRST)
    rewrite(built_for=cache._machine() | {"CPU": "other"})
    assert load(machine) == FIRST


@pytest.mark.filterwarnings("ignore::lightning_forge.errors.ForgeWarning")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.integers(0, 10_000), bit=st.integers(0, 7))
def test_a_flipped_bit_never_gives_a_wrong_file(machine, place, bit):
    STORED.unlink(missing_ok=True)
    save(machine, FIRST | SECOND)
    content = bytearray(STORED.read_bytes())
    content[place % len(content)] ^= 1 << bit
    STORED.write_bytes(content)
    assert load(machine).items() <= (FIRST | SECOND).items()


@pytest.mark.parametrize("name", ["../outside", "ab/../../outside", "{folder}/outside", "..\\outside"])
def test_a_name_cannot_lead_outside_the_folder(machine, name, tmp_path):
    save(machine, FIRST)
    rewrite({name.format(folder=tmp_path): b"x"})
    with pytest.warns(ForgeWarning, match="leads outside its folder"):
        assert load(machine) == {}
    assert not list(tmp_path.rglob("*outside"))


def in_children(*functions):
    children = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


@forks
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_killed_while_saving_leaves_the_old_cache(machine, number):
    def job():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        zipfile.ZipFile.close = lambda archive: archive.mode == "w" and os.kill(os.getpid(), number)
        save(machine, SECOND)

    save(machine, FIRST)
    assert in_children(job) == [-number]
    assert load(machine) == FIRST
    save(machine, SECOND)
    assert load(machine) == FIRST | SECOND


@forks
def test_two_jobs_saving_at_once_leave_one_whole_cache(machine):
    both_written, fsync = multiprocessing.get_context("fork").Barrier(2, timeout=60), os.fsync

    def job(built):
        os.fsync = lambda descriptor: (both_written.wait(), fsync(descriptor))
        save(machine, built)

    assert in_children(lambda: job(FIRST), lambda: job(SECOND)) == [0, 0]
    assert load(machine) in (FIRST, SECOND)
    assert os.listdir("cache") == [cache.FILE_NAME]


def failing(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.heavy
def test_a_full_disk_warns_once_and_training_goes_on(machine, monkeypatch):
    save(machine, FIRST)
    before = STORED.read_bytes()
    machine(FIRST | SECOND)
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.warns(ForgeWarning, match="could not be saved.*No space") as caught:
        fit_like_eager(Classifier(), {"cache_dir": "cache"}, val=data())
    assert sum(warning.category is ForgeWarning for warning in caught) == 1
    assert os.listdir("cache") == [cache.FILE_NAME]
    assert STORED.read_bytes() == before


@pytest.mark.heavy
def test_a_read_only_folder_is_read_if_it_holds_a_cache_and_refused_if_not(machine, monkeypatch):
    save(machine, FIRST)
    before, inductor = STORED.read_bytes(), machine(SECOND)
    monkeypatch.setattr(files.LocalFileSystem, "pipe_file", failing(errno.EROFS))  # permissions do not bind root
    with pytest.warns(ForgeWarning, match="read but not updated.*Read-only"):
        fit_like_eager(Classifier(), {"cache_dir": "cache"})
    assert STORED.read_bytes() == before
    assert all((inductor / name).exists() for name in FIRST)
    with pytest.raises(CompileError, match=r"cannot be written.*Read-only"):
        fit(Classifier(), Compile(backend="eager", cache_dir="empty"))


@pytest.mark.parametrize("folder", ["file/cache", "nosuchprotocol://cache"])
def test_an_unusable_folder_is_refused_before_the_first_step(folder):
    Path("file").touch()
    with pytest.raises(CompileError, match=f"{folder}.*Choose another `cache_dir`"):
        fit(Classifier(), Compile(backend="eager", cache_dir=folder), Preemption())
