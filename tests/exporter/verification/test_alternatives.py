"""A file that is as right as the model is not refused, and the report says what it was compared with."""

import pytest
import torch
from torch import nn

from lightning_forge import ExportError, ForgeWarning, export_model, verify_export
from tests.exporter.models import module_of, rows, run_file


@pytest.mark.heavy
def test_ties_may_be_broken_by_the_lowest_index():
    model = module_of(lambda self, x: self.net(x).relu().topk(15).indices, net=nn.Linear(6, 20))
    assert "breaks ties" in str(export_model(model, "m.onnx", rows()))
    x = rows(9)
    scores = model.net(x).relu()
    assert torch.equal(scores.gather(1, run_file("m.onnx", x)[0]), scores.topk(15).values)
    model.net.weight.data[0] *= -1
    assert not verify_export(model, "m.onnx", rows()).passed


def test_a_file_that_rounds_less_than_the_model_passes_and_a_wrong_one_does_not():
    noisy = module_of(lambda self, x: (x + 3e4) - 3e4)
    for name, forward in {"exact.pt": lambda self, x: x * 1, "wrong.pt": lambda self, x: x * 1.02}.items():
        torch.jit.save(torch.jit.trace(module_of(forward), rows()), name)
    report = verify_export(noisy, "exact.pt", rows())
    assert (report.passed, "own rounding error" in str(report)) == (True, True)
    assert max(report.errors.values()) < report.tolerance == 1e-4
    assert not verify_export(noisy, "wrong.pt", rows()).passed
    assert not verify_export(noisy, "exact.pt", rows(), tolerance=1e-4).passed


@pytest.mark.heavy
def test_nan_that_the_model_gives_by_design_must_be_in_the_same_places():
    def blanked(above):
        return module_of(lambda self, x: x.masked_fill(x > above, torch.nan))

    assert "in the same places" in str(export_model(blanked(0.5), "m.pt", rows()))
    assert not verify_export(blanked(0.2), "m.pt", rows()).passed


def test_nan_from_a_diverged_weight_is_refused():
    model = nn.Linear(6, 3)
    model.weight.data[0, 0] = torch.nan
    with pytest.raises(ExportError, match="Check the weights"):
        export_model(model, "m.pt", rows())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.heavy
def test_the_reference_takes_the_encoder_s_fast_path_if_the_user_s_code_does():
    def forward(self, x, padding):
        return self.net(x, src_key_padding_mask=padding).mean(1)

    model = module_of(forward, net=nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1))
    x, padding = torch.randn(3, 5, 6), torch.arange(5) >= torch.tensor([[5], [3], [2]])
    with pytest.warns(ForgeWarning, match="writes zeros at padded positions"):
        export_model(model, "m.pt2", (x, padding))
    torch.testing.assert_close(run_file("m.pt2", x, padding)[0], model.eval()(x, padding))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert "padded positions" not in str(verify_export(model, "m.pt2", (x, padding)))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.gpu
def test_a_region_under_cuda_autocast_is_exported_as_a_cpu_computes_it():
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            return self.net(x).float()

    model, x = module_of(forward), rows()
    report = export_model(model.cuda(), "m.pt2", rows())
    assert (report.tolerance, "torch.autocast" in str(report)) == (1e-4, True)
    torch.testing.assert_close(run_file("m.pt2", x)[0], model.cpu()(x))
