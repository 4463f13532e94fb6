"""`validate_export`, and the validation of a model that was exported for generation."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_forge import Export, ExportError, export_model, validate_export
from tests.exporter.generation import models
from tests.helpers import make_trainer

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.*is not faster in int")]
ROWS = torch.linspace(-1, 1, 48).view(12, 4)


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def validation_step(self, batch):
        self.log("mse", self.net(batch).square().mean())

    def setup(self, stage):
        self.rows = ROWS

    def val_dataloader(self):
        return DataLoader(self.rows, 4)


class Rows(pl.LightningDataModule):
    setup, val_dataloader = Regressor.setup, Regressor.val_dataloader


@pytest.mark.parametrize("data", [None, Rows(), DataLoader(ROWS, 5)])
def test_a_file_is_scored_beside_a_module_that_has_changed_since(data):
    module = Regressor()
    export_model(module, "m.pt2", ROWS, method="net")
    of_file, before = module.net(ROWS).square().mean().item(), set(vars(module))
    module.net.bias.data += 1
    expected = pytest.approx((module.net(ROWS).square().mean().item(), of_file))
    assert validate_export(module, "m.pt2", data, device="cpu") == {"mse": expected}
    assert (set(vars(module)), module._trainer, module.training) == (before, None, True)


def test_what_cannot_be_scored():
    with pytest.raises(TypeError, match="validation_step"):
        validate_export(nn.Linear(1, 1), "m.pt2")
    export_model(module := LanguageModel(nn.Linear(4, 1)), "m.pt2", ROWS, method="model")
    with pytest.raises(ExportError, match="Give the validation data as `data`"):
        validate_export(module, "m.pt2")


class LanguageModel(models.Finetuner):
    def validation_step(self, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        self.log("val_loss", self.model(**batch, labels=labels).loss, batch_size=1)
        start = {name: tensor[:, :3] for name, tensor in batch.items()}
        tokens = self.model.generate(**start, max_new_tokens=3, min_new_tokens=3, do_sample=False)
        self.log("mean_token", tokens.float().mean(), batch_size=1)
        if self.model.config.is_encoder_decoder:  # whose encoder runs once for all beams
            tokens = self.model.generate(**start, max_new_tokens=3, min_new_tokens=3, num_beams=2)
            self.log("mean_of_beams", tokens.float().mean(), batch_size=1)


@pytest.mark.parametrize("build", [lambda: models.decoder("llama"), pytest.param(models.t5, marks=pytest.mark.slow)])
def test_the_loss_and_the_generated_tokens_come_from_the_decoding_files(build):
    module, data = LanguageModel(build()), models.text_batches()
    export_model(module, "m.onnx", generate=True)
    other = copy.deepcopy(module)
    nn.init.normal_(other.model.lm_head.weight)
    (of_file,), (of_other,) = (make_trainer().validate(each, data, verbose=False) for each in (module, other))
    found = validate_export(other, "m.onnx", data)
    names = ["val_loss", "mean_token", *["mean_of_beams"] * module.model.config.is_encoder_decoder]
    assert found == {name: pytest.approx((of_other[name], of_file[name]), 1e-4) for name in names}


@pytest.mark.parametrize("limit", [10.0, pytest.param(0.0, marks=pytest.mark.slow)])
def test_a_limit_on_the_loss_decides_for_a_quantized_decoder(limit):
    """With these weights, 4 bits miss the default limit by far."""
    module, data = LanguageModel(models.decoder("llama", initializer_range=0.5)), models.text_batches()
    export = Export("m.onnx", generate=True, quantize="int4", validate={"val_loss": limit}, preflight=False)
    trainer = make_trainer(export, max_epochs=1)
    if not limit:
        with pytest.raises(ExportError, match=r"`val_loss` is .* with the file"):
            trainer.fit(module, data, data)
        return
    trainer.fit(module, data, data)
    (report,) = export.reports
    assert (report.quantization, report.forms[-1].wider_layers) == ("int4, blocks", 0)
    assert 0 < abs(report.metrics["val_loss"][0] - report.metrics["val_loss"][1]) < 1
