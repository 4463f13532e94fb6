"""Files run in a child process, and its crash is a failed attempt."""

import os
import signal

import onnxruntime
import psutil
import pytest
import torch

from lightning_forge import ExportError, export_model
from lightning_forge.exporter.runtimes import onnx_runtime
from lightning_forge.exporter.runtimes.child import CrashError, Remote, remote_module
from tests.exporter.models import assert_matches, mlp, rows
from tests.helpers import run_python


def test_results_errors_and_crashes_reach_the_parent():
    with remote_module("os") as child:
        assert child.getpid() != os.getpid()
        child.write(1, b"noise from native code")
        with pytest.raises(FileNotFoundError):
            child.stat("missing")
        with pytest.raises(RuntimeError, match="integer"):
            child.strerror("a")
        with pytest.raises(CrashError, match="Abort"):
            child.abort()


def test_the_child_leaves_a_job_s_signals_to_its_parent_and_imports_no_torch():
    with Remote(eval, "__import__('types').SimpleNamespace(run=lambda code: eval(code))", {}) as child:
        os.kill(child.run("__import__('os').getpid()"), signal.SIGTERM)
        module = "lightning_forge.exporter.runtimes.onnx_session"
        assert child.run(f"__import__('{module}') and 'torch' in __import__('sys').modules") is False


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*not faster:lightning_forge.ForgeWarning")
def test_an_export_loads_nothing_here_and_leaves_no_process(monkeypatch):
    before = psutil.Process().children()
    with monkeypatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "__init__", lambda *args, **kwargs: pytest.fail("loaded here"))
        assert export_model(mlp(64), "m.onnx", rows(64), quantize="int8").quantization
    assert psutil.Process().children() == before


@pytest.mark.parametrize("crashes", [1, 99])
@pytest.mark.heavy
def test_a_crash_is_a_failed_attempt(crashes, monkeypatch):
    def feed(self, inputs, stock=onnx_runtime.OnnxSession.feed):
        if len(killed) < crashes:
            killed.append(self._session._process.send_signal(signal.SIGSEGV))
        return stock(self, inputs)

    killed, model = [], mlp()
    monkeypatch.setattr(onnx_runtime.OnnxSession, "feed", feed)
    if crashes > 1:
        with pytest.raises(ExportError, match=r"its process crashed \(Segmentation fault\)"):
            export_model(model, "m.onnx", rows())
    else:
        assert "crashed" in " ".join(export_model(model, "m.onnx", rows()).notes)
        assert_matches("m.onnx", model, rows(3))


@pytest.mark.slow
@pytest.mark.heavy
def test_a_script_without_a_guard_runs_once(tmp_path):
    script = "import torch, lightning_forge as forge\nprint('ran')\n"
    script += "forge.export_model(torch.nn.Linear(2, 2), 'm.onnx', torch.randn(3, 2))"
    (tmp_path / "train.py").write_text(script)
    assert run_python("train.py").stdout.count("ran") == 1
    (output,) = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"]).run(
        None, {"input": torch.ones(5, 2).numpy()}
    )
    assert output.shape == (5, 2)
