import sys

import pytest
import torch

from tests.helpers import run_python


def test_doctor_reports_what_really_loads(command):
    found = {check["name"]: check["found"] for check in command("doctor")["checks"]}
    assert found["torch"] == torch.__version__
    assert found["ONNX Runtime provider"] == ("CUDA" if torch.cuda.is_available() else "CPU") + "ExecutionProvider"


@pytest.mark.slow
@pytest.mark.heavy
def test_doctor_fails_with_the_fix_when_there_is_no_compiler():
    done = run_python("-m", "lightning_forge", "doctor", check=False, CXX="no-such-compiler")
    assert done.returncode == 1
    assert "CXX" in done.stdout


def problems(command):
    return {check["name"]: check["problem"] for check in command("doctor")["checks"] if check["problem"]}


def test_doctor_names_broken_and_old_packages(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("lightning.__version__", "2.4.0")
    found = problems(command)
    assert "pip uninstall onnxruntime onnxruntime-gpu" in found["onnxruntime"]
    assert "lightning>=2.6" in found["lightning"]


def test_doctor_notices_both_onnx_runtime_wheels(command, monkeypatch, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"site/{name}-1.0.dist-info").mkdir(parents=True)
        (tmp_path / f"site/{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "both installed" in problems(command)["ONNX Runtime provider"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
@pytest.mark.parametrize(("script", "is_problem"), [("echo Some GPU", True), ("exit 9", False)])
def test_doctor_notices_a_gpu_that_torch_cannot_use(command, monkeypatch, tmp_path, script, is_problem):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert ("GPU" in problems(command)) == is_problem
