"""Which device really verifies a file."""

import importlib.metadata
import operator

import onnxruntime
import pytest
import torch
from torch import nn

from lightning_forge import ExportError, ForgeWarning, export_model, verify_export
from lightning_forge.exporter import ExportRequest, ExportSettings, Run, check_destination, run_export, run_verify
from lightning_forge.exporter.devices import DeviceRequest, full_precision
from lightning_forge.exporter.formats import pt2
from lightning_forge.exporter.runtimes import onnx_runtime
from tests.exporter.models import assert_matches, checking, every_format, mlp, module_of, rows, run_file

CUDA = torch.device("cuda", 0)
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
gpu_wheel = pytest.mark.skipif(onnx_runtime.installed_wheels() != ["onnxruntime-gpu"], reason="needs onnxruntime-gpu")


@no_gpu
@gpu_wheel
@every_format
@pytest.mark.heavy
def test_without_a_gpu_auto_warns_and_cuda_raises(path):
    """The real GPU wheel lists the CUDA provider, and gives a CPU session without raising."""
    assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    model, cause = mlp(), r"built for CUDA \d+" if path == "m.onnx" else "PyTorch"
    for function in (run_export, run_verify):
        with pytest.warns(ForgeWarning, match=f"on the CPU, not on cuda:0.*{cause}") as caught:
            (report,) = function(ExportRequest(model, (path,), inputs=rows(), run=Run(device=CUDA)))
        assert (report.passed, report.device, report.notes[0]) == (True, "cpu", str(caught[0].message))
        assert "CUDA" not in report.provider
    with pytest.raises(ExportError, match=f"could not be verified on cuda:1.*{cause}"):
        verify_export(model, path, rows(), device="cuda:1")
    with pytest.raises(ExportError, match=cause):
        check_destination([path], ExportSettings(device="cuda"), torch.device("cpu"))


@no_gpu
def test_a_file_that_the_required_gpu_did_not_verify_is_not_published(tmp_path):
    with pytest.raises(ExportError, match="could not be verified on cuda:0"):
        export_model(mlp(), "m.pt2", rows(), device="cuda")
    assert not list(tmp_path.iterdir())


@no_gpu
@gpu_wheel
def test_each_cause_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "9.2")
    assert "PyTorch brings CUDA 9.2" in onnx_runtime.device_problem(CUDA)
    assert "cudnn]" not in onnx_runtime.device_problem(CUDA)  # that extra would overwrite PyTorch's cuDNN
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert "the CPU wheel" in onnx_runtime.device_problem(CUDA)
    (tmp_path / "onnxruntime-1.0.dist-info").mkdir()
    (tmp_path / "onnxruntime-1.0.dist-info" / "METADATA").write_text("Name: onnxruntime\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version("onnxruntime") == "1.0"
    assert "both installed" in onnx_runtime.device_problem(CUDA)
    assert onnx_runtime.device_problem(torch.device("cpu")) is None


@no_gpu
@gpu_wheel
def test_the_cuda_provider_is_asked_for_the_run_s_gpu_without_tf32(monkeypatch):
    asked = []

    def session(model, options, providers, stock=onnxruntime.InferenceSession, **keywords):
        asked.append((providers[0], keywords))
        return stock(model, options, ["CPUExecutionProvider"], **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnx_runtime.load, "__kwdefaults__", {"in_child": False, "spins": True})
    onnx_runtime.device_problem(DeviceRequest.choose("cuda", nn.Module(), torch.device("cuda", 3)).device)
    (((_, options), keywords),) = asked
    assert (options["device_id"], options["use_tf32"], keywords) == ("3", "0", {"enable_fallback": 0})


@pytest.mark.heavy
def test_a_file_that_does_not_fit_the_gpu_is_verified_on_the_cpu(monkeypatch):
    def load(file, device, in_child, stock=pt2.load):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return stock(file, device)

    monkeypatch.setattr(pt2, "load", load)
    monkeypatch.setattr(pt2, "device_problem", lambda device: None)
    with pytest.warns(ForgeWarning, match="does not fit"):
        (report,) = run_export(ExportRequest(mlp(), ("m.pt2",), ExportSettings(), inputs=rows(), run=Run(device=CUDA)))
    assert (report.device, "does not fit" in report.notes[0]) == ("cpu", True)


@pytest.mark.parametrize(
    "call",
    [
        lambda index: nn.functional.embedding(index, rows()),
        lambda index: rows()[index],
        lambda index: rows().gather(0, index[None]),
        lambda index: nn.functional.cross_entropy(torch.randn(1, 4), index),
    ],
)
def test_an_invented_index_never_reaches_a_kernel_that_would_assert(call):
    with checking():
        call(torch.tensor([3]))
        with pytest.raises(IndexError, match="outside an axis of size 4"):
            call(torch.tensor([4]))


@pytest.mark.gpu
@pytest.mark.parametrize("path", [pytest.param("m.onnx", marks=pytest.mark.cuda_provider), "m.pt2", "m.pt"])
def test_the_last_gpu_verifies_without_tf32(path):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    layers = nn.Sequential(nn.Conv1d(6, 256, 1), nn.Flatten(), nn.Linear(256, 256))
    model = module_of(lambda self, x: self.net(x[..., None]) + torch.arange(256, device=x.device), net=layers)
    before = torch.cuda.memory_allocated(device)
    (report,) = run_export(
        ExportRequest(
            model, (path,), ExportSettings(device="cuda", tolerance=1e-5), inputs=rows(), run=Run(device=device)
        )
    )
    assert report.device == str(device)
    assert path != "m.onnx" or report.provider == "CUDAExecutionProvider"
    assert torch.cuda.memory_allocated(device) - before < 64 << 20  # cuBLAS keeps a workspace
    assert model.net[0].weight.device.type == "cpu"


@pytest.mark.gpu
def test_a_kernel_that_needs_the_gpu_gives_the_reference_there():
    class Fused(nn.Module):
        def forward(self, x):
            assert x.is_cuda
            return x.tanh()

    settings = ExportSettings(swaps={Fused: lambda layer: nn.Tanh()}, device="cpu")
    (report,) = run_export(
        ExportRequest(nn.Sequential(mlp(), Fused()), ("m.onnx",), settings, inputs=rows(), run=Run(device=CUDA))
    )
    assert (report.passed, report.device) == (True, "cpu")


@pytest.mark.gpu
def test_a_model_on_the_gpu_stays_there_and_survives_lengths_that_it_cannot_take():
    model = module_of(
        lambda self, ids: self.net(ids + torch.arange(ids.shape[1], device=ids.device)), net=nn.Embedding(8, 2)
    )
    report = export_model(model.cuda(), "m.pt2", torch.zeros(2, 8, dtype=torch.long), dynamic={"ids": [0, 1]})
    assert (report.device, model.net.weight.is_cuda) == ("cuda:0", True)
    assert_matches("m.pt2", model.cpu(), torch.ones(3, 4, dtype=torch.long))


@pytest.mark.gpu
@every_format
def test_a_model_that_names_its_gpu_gives_the_file_of_a_cpu_run(path):
    def forward(self, x):
        x = x + torch.arange(6, device="cuda") + torch.ones(6).to(self.where) + torch.ones(6).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            return self.net(x).float()

    model, x = module_of(forward, where="cuda:0").cuda(), rows(3)
    export_model(model, path, rows(), device="cpu")
    torch.testing.assert_close(run_file(path, x)[0], model.cpu().net(x + torch.arange(6) + 2))


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["m.pt2", "m.pt"])
def test_cuda_autocast_stays_out_of_a_file_that_runs_on_the_gpu(path):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return self.net(x).float()

    report = export_model(module_of(forward).cuda(), path, rows(), tolerance=1e-5)
    assert (report.passed, report.device) == (True, "cuda:0")


TF32_FLAGS = [
    *(f"backends.{name}fp32_precision" for name in ("", "cudnn.", "cudnn.conv.", "cudnn.rnn.", "cuda.matmul.")),
    "backends.mkldnn.matmul.fp32_precision",
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_tf32",
]


def tf32_flags():
    def read(name):
        try:
            return operator.attrgetter(name)(torch)
        except RuntimeError:
            return "raises"

    return [read(name) for name in TF32_FLAGS]


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_both_sets_of_tf32_flags_are_off_readable_and_restored(choose):
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return self.net(x)

    with full_precision():  # which also undoes `choose`
        torch.backends.cudnn.allow_tf32 = True
        choose()
        before = tf32_flags()
        with full_precision():
            assert set(tf32_flags()) <= {"none", "ieee", False}
        assert tf32_flags() == before
        assert export_model(module_of(forward), "m.pt2", rows()).passed
        assert tf32_flags() == before
