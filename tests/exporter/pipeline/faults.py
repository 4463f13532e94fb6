"""Faults that need a process of their own. Run as a module, this forks one for each, and checks the files."""

import contextlib
import errno
import os
import resource
import signal
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch

from lightning_forge import ExportError, ExportReport, export_model, verify_export
from lightning_forge.exporter.formats.onnx import storage
from lightning_forge.exporter.pipeline.reporting import checksum
from tests.exporter.models import files_in, mlp, rows

OLD, NEW = mlp(300), mlp(300)
NOBODY = 65534


def start(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return child


def status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed(path, signal_number, function, call):
    """Export, and die just before that call of `os.<function>`."""
    stock, calls = getattr(os, function), []

    def deadly(*args):
        calls.append(args)
        if len(calls) == call:
            os.kill(os.getpid(), signal_number)
        return stock(*args)

    def work():
        with mock.patch.object(os, function, deadly):
            export_model(NEW, path, rows())

    assert status(start(work)) == -signal_number


def kills():
    export_model(OLD, "m.onnx", rows())
    before = files_in(Path())
    # The renames are: the data within the stage, then the data, the graph and the report into place.
    for moment in ((signal.SIGTERM, "fsync", 1), (signal.SIGKILL, "replace", 3)):
        killed("m.onnx", *moment)
        assert before.items() <= files_in(Path()).items()
        assert verify_export(OLD, "m.onnx", rows()).passed
    killed("m.onnx", signal.SIGKILL, "replace", 4)
    assert verify_export(NEW, "m.onnx", rows()).passed
    assert ExportReport.load("m.onnx").sha256 != checksum("m.onnx")
    assert list(Path().glob(".*.partial"))
    export_model(NEW, "m.onnx", rows())
    assert not list(Path().glob(".*"))


def refused(paths, prepare, code):
    def work():
        prepare()
        for path in paths:
            try:
                export_model(NEW, path, rows())
            except ExportError as error:
                assert f"{path} cannot be written" in str(error), error  # noqa: PT017
                assert os.strerror(code) in str(error), error  # noqa: PT017
            else:
                raise AssertionError(f"{path} was written")

    export_model(OLD, paths, rows())
    before = files_in(Path())
    assert status(start(work)) == 0
    assert files_in(Path()) == before


def full_disk():
    def limit():  # the kernel then fails a write part of the way through, as it does on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    refused(["m.onnx", "m.pt2", "m.pt"], limit, errno.EFBIG)


def read_only_folder():
    def lock_out():
        os.chmod(".", 0o555)
        if os.getuid() == 0:  # who may write anywhere
            os.setuid(NOBODY)

    refused(["m.pt"], lock_out, errno.EACCES)
    os.chmod(".", 0o755)


def two_jobs():
    def job(model):
        return lambda: [export_model(model, "m.pt", rows()) for _ in range(8)] and export_model(model, "m.onnx", rows())

    assert [status(child) for child in [start(job(OLD)), start(job(NEW))]] == [0, 0]
    for path in ("m.pt", "m.onnx"):
        assert ExportReport.load(path).sha256 == checksum(path)
        assert sorted(verify_export(model, path, rows()).passed for model in (OLD, NEW)) == [False, True]
    assert len(os.listdir()) == 5


if __name__ == "__main__":
    torch.set_num_threads(1)
    storage.ONE_FILE_BYTES = 0
    for fault in (kills, full_disk, read_only_folder, two_jobs):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            fault()
        print(fault.__name__, "passed", flush=True)
