"""A CUDA provider that starts and then misbehaves. The CPU provider does its arithmetic."""

import onnxruntime
import pytest
import torch
from torch import nn

from lightning_forge import ExportError, ForgeWarning, export_model
from lightning_forge.exporter import ExportRequest, ExportSettings, Run, run_export
from lightning_forge.exporter.runtimes import onnx_runtime, onnx_session
from tests.exporter.models import rows

CUDA = torch.device("cuda", 0)


@pytest.fixture
def provider(monkeypatch):
    """Returns a function that installs a CUDA provider which calls `before_run(input names)` at each run."""

    def install(before_run):
        class Session(onnx_session.Session):
            def __init__(self, build, model, gpu, threads, spins):
                super().__init__(model, None, threads)
                self.is_cuda = gpu is not None

            def describe(self):
                provider, *rest = super().describe()
                return onnx_session.CUDA if self.is_cuda else provider, *rest

            def run(self, inputs):
                if self.is_cuda:
                    before_run(list(inputs))
                return super().run(inputs)

            def placement(self):
                return {}

            def close(self):
                pass

        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [onnx_session.CUDA, onnx_session.CPU])
        monkeypatch.setattr(onnx_runtime, "Remote", Session)

    return install


@pytest.mark.parametrize("fails_on", ["x", "input"], ids=["probe", "file"])
@pytest.mark.heavy
def test_a_provider_that_fails_when_it_runs_is_blamed(provider, fails_on):
    def before_run(names):
        if fails_on in names:
            raise RuntimeError("NOT_IMPLEMENTED : cuDNN is unavailable or disabled for CUDA Execution Provider")

    provider(before_run)
    assert ("cuDNN is unavailable" in (onnx_runtime.device_problem(CUDA) or "")) == (fails_on == "x")
    request = ExportRequest(nn.Linear(6, 2), ("m.onnx",), ExportSettings(), inputs=rows(), run=Run(device=CUDA))
    with pytest.warns(ForgeWarning, match="on the CPU, not on cuda:0.*cuDNN is unavailable"):
        (report,) = run_export(request)
    assert (report.passed, report.device) == (True, "cpu")
    with pytest.raises(ExportError, match=r"could not be verified on cuda:0.*CUDA.*failed"):
        export_model(nn.Linear(6, 2), "m.onnx", rows(), device="cuda")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_thread_keeps_its_gpu(provider):
    provider(lambda names: torch.cuda.set_device(1))
    torch.cuda.set_device(0)
    assert onnx_runtime.device_problem(torch.device("cuda", 1)) is None
    assert torch.cuda.current_device() == 0
