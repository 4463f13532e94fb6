"""AOTInductor packages, ours and those that users compile from our `.pt2` files."""

import zipfile

import pytest
import torch
import torch._inductor

from lightning_forge import Export, ExportError, export_model, load_export, verify_export
from lightning_forge.common import toolchain
from tests.callbacks.export_models import Classifier, loader
from tests.exporter.models import mlp, module_of, rows
from tests.helpers import make_trainer


@pytest.mark.slow
@pytest.mark.inductor
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_a_package_is_verified_and_checks_its_constraints(device):
    if problem := toolchain.aoti_problem(torch.device(device)):
        pytest.skip(problem)

    def forward(self, x, *, shift):
        return {"y": (self.net(x) + shift).tanh() * (2 if x.shape[0] < 5000 else 3)}

    model, example = module_of(forward), (rows(), {"shift": torch.randn(4, 3)})
    report = export_model(model, ["m.pt2", "m.pt"], example, format="aoti", device=device)
    assert (report.format, report.provider, report.limits) == ("aoti", "AOTInductor", ("batch <= 4999",))
    assert report.others[0].format == "torchscript"
    package = torch._inductor.aoti_load_package("m.pt2")
    for count in (1, 9):
        x, shift = rows(count), torch.randn(count, 3)
        for loaded in (package, load_export("m.pt2")):
            actual = loaded(x.to(device), shift=shift.to(device))
            torch.testing.assert_close(actual, model(x, shift=shift), check_device=False)
    if device == "cpu":
        with pytest.raises(RuntimeError):
            package(rows(5000), shift=torch.randn(5000, 3))
        for other in (torch.randn(6, 4).T, torch.randn(4, 12)[:, ::2], torch.randn(4, 7), rows(4).double()):
            with pytest.raises(RuntimeError):
                package(other, shift=torch.randn(4, 3))
    assert verify_export(model, "m.pt2", example, device=device).format == "aoti"
    model.net.weight.data *= 1.1
    assert not verify_export(model, "m.pt2", example, device=device).passed


@pytest.mark.inductor
@pytest.mark.slow
def test_a_pt2_file_can_be_compiled_later():
    model, x = mlp().eval(), rows(9)
    export_model(model, "m.pt2", rows())
    package = torch._inductor.aoti_compile_and_package(torch.export.load("m.pt2"), package_path="compiled.pt2")
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), model(x))


@pytest.mark.inductor
@pytest.mark.slow
def test_a_transposed_batch_is_one_matrix_product_and_the_model_stays_frozen():
    model = module_of(lambda self, x: self.net(x.transpose(0, 1))).requires_grad_(False)
    export_model(model, "m.pt2", torch.randn(4, 5, 6), format="aoti", device="cpu")
    with zipfile.ZipFile("m.pt2") as package:
        (source,) = (package.read(name) for name in package.namelist() if name.endswith("wrapper.cpp"))
    assert b"mm_out(" in source
    assert b"bmm_out(" not in source
    assert not any(weight.requires_grad for weight in model.parameters())


def test_the_example_in_a_pt2_file_is_zeros():
    export_model(mlp(), "m.pt2", rows())
    (example,), _ = torch.export.load("m.pt2").example_inputs
    assert (example.shape[1:], example.any()) == ((6,), False)


@pytest.mark.heavy
def test_a_compiler_that_fails_is_named(monkeypatch, tmp_path):
    def fail(*args, **kwargs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", fail)
    with pytest.raises(ExportError, match=r"AOTInductor cannot compile it.*C\+\+ compiler.*Without `format`"):
        export_model(mlp(), "m.pt2", rows(), format="aoti")
    assert not list(tmp_path.iterdir())


def test_the_format_must_be_known_and_fit_a_path():
    with pytest.raises(ValueError, match="Did you mean 'aoti'"):
        export_model(mlp(), "m.pt2", rows(), format="aot")
    with pytest.raises(ValueError, match=r"needs a path that ends in \.pt2"):
        export_model(mlp(), "m.onnx", rows(), format="aoti")


def test_a_missing_compiler_is_found_when_the_fit_starts():
    trainer = make_trainer(Export("m.pt2", format="aoti"))
    trainer.callbacks[0].on_train_start = lambda *args: pytest.fail("it trains")
    no_compiler = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with no_compiler, pytest.raises(ExportError, match=r"needs a C\+\+ compiler"):
        trainer.fit(Classifier(), loader())


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_gpu_needs_the_cuda_toolkit(monkeypatch, tmp_path, is_installed):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path) if is_installed else None)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("lightning_forge.common._torch.has_triton", lambda: True)
    assert ("CUDA_HOME" in str(toolchain.aoti_problem(torch.device("cuda")))) != is_installed
