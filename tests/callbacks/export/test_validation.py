"""`validate=`. The oracles are a Trainer's own validation, and metrics computed from the file in ONNX Runtime."""

import copy
import signal

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional

from lightning_forge import Export, ExportError, ExportReport, ForgeWarning
from tests.callbacks.export.test_run import history
from tests.callbacks.export_models import Classifier, Wrapper, loader, run_onnx, token_loader
from tests.helpers import make_trainer


class Validated(Classifier):
    def __init__(self, width=8):
        super().__init__(width)
        self.accuracy, self.peaks = torchmetrics.Accuracy("multiclass", num_classes=3), []

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        self.peaks.append(logits.max())
        self.log_dict(
            {"val_loss": functional.cross_entropy(logits, batch[1]), "val_acc": self.accuracy}, sync_dist=True
        )

    def on_validation_epoch_end(self):
        self.log("peak", max(self.peaks), sync_dist=True, reduce_fx="max")
        self.peaks.clear()

    def val_dataloader(self):
        return loader(22, 5)


def scaled(factor):
    """Arguments with which the file is the model's output times `factor`, and still passes its own checks."""

    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * factor

    return {"swaps": {"net": lambda net: Scaled(*net)}, "tolerance": 10}


def validated(model, *data, **arguments):
    (metrics,) = make_trainer(**arguments).validate(model, *data, verbose=False)
    return metrics


def side(report, index):
    return {name: pair[index] for name, pair in report.metrics.items()}


@pytest.mark.usefixtures("accelerator")
def test_each_metric_is_reported_for_the_best_weights_and_for_the_file():
    keeper = ModelCheckpoint("kept", monitor="step", mode="min")
    export = Export("m.pt", weights="best", validate={"val_acc": 0}, preflight=False, **scaled(2))
    trainer = make_trainer(export, keeper, max_epochs=2, enable_checkpointing=True)
    trainer.fit(Validated(), loader())
    report, best = ExportReport.load("m.pt"), Validated.load_from_checkpoint(keeper.best_model_path)
    assert side(report, 0) == pytest.approx(validated(best))
    best.net.register_forward_hook(lambda module, args, output: output * 2)
    assert side(report, 1) == pytest.approx(validated(best))
    assert trainer.callback_metrics["peak"] != pytest.approx(report.metrics["peak"][0])
    assert "the file answered 5 calls" in str(report)
    assert report.metadata == {"checkpoint": "epoch=0-step=4.ckpt", "global_step": "4", "epoch": "0"}


@pytest.mark.heavy
def test_a_file_that_misses_a_limit_is_not_published(tmp_path):
    export = Export("m.pt", validate={"val_acc": 0, "val_loss": 1e-3}, **scaled(2))
    with pytest.raises(ExportError, match=r"(?s)`val_loss` is [\d.]+ with the file.*weights are saved"):
        make_trainer(export).fit(Validated(), loader())
    assert not (tmp_path / "m.pt").exists()


@pytest.mark.heavy
def test_the_run_is_bit_identical_with_a_validated_export():
    assert history("with", Validated, Export("m.pt", validate=True)) == history("without", Validated)


def test_the_second_trainer_leaves_the_signal_handlers_alone():
    class Watching(Validated):
        def on_validation_start(self):
            handlers.append(signal.getsignal(signal.SIGTERM))

    handlers = []
    make_trainer(Export("m.pt", validate=True, preflight=False)).fit(Watching(), loader())
    assert len(set(handlers[1:])) == 1  # that of the export, in each of its validations
    assert signal.getsignal(signal.SIGTERM) not in handlers


def test_forward_hooks_and_the_data_module_s_hooks_apply_once():
    class Shifted(pl.LightningDataModule):
        def setup(self, stage):
            stages.append(stage)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1, batch[1]

        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return loader(6)

    stages, model, export = [], Validated(), Export("m.pt", validate=True, preflight=False)
    model.register_forward_hook(lambda module, args, output: output * 3)
    with pytest.warns(ForgeWarning, match="`on_after_batch_transfer` changes the batch"):
        make_trainer(export).fit(model, datamodule=Shifted())
    assert stages == ["fit"]
    expected = pytest.approx(validated(model, Shifted()))
    assert (side(export.reports[0], 0), side(export.reports[0], 1)) == (expected, expected)


class Labelled(Validated):
    def forward(self, x, labels=None):
        logits = self.net(x).contiguous()
        if labels is None:
            return {"logits": logits}
        return {"loss": functional.cross_entropy(logits.view(-1, 3), labels), "logits": logits}

    def training_step(self, batch):
        return self(*batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self(*batch)["loss"])

    on_validation_epoch_end = pl.LightningModule.on_validation_epoch_end


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_loss_inside_the_model_is_computed_from_the_file_s_outputs(precision):
    model, export = Labelled(), Export("m.pt", validate=True, preflight=False, **scaled(4))
    make_trainer(export, precision=precision).fit(model, loader())
    x, y = model.val_dataloader().dataset.tensors
    of_file = functional.cross_entropy(torch.jit.load("m.pt")(x)["logits"], y).item()
    of_model = validated(model, precision=precision)["val_loss"]
    assert export.reports[0].metrics["val_loss"] == pytest.approx((of_model, of_file), rel=1e-2)
    assert of_file != pytest.approx(of_model, rel=0.1)


def test_a_loss_that_does_not_come_from_the_file_is_warned_of():
    class FusedLoss(Labelled):
        def forward(self, x, labels=None):
            loss = {} if labels is None else {"loss": (self.net[0](x).sum(1) - labels).square().mean()}
            return loss | {"logits": self.net(x)}

    with pytest.warns(ForgeWarning, match=r"`loss` of FusedLoss\.forward did not come from the file|logs no metric"):
        make_trainer(Export("m.pt", validate=True, preflight=False)).fit(FusedLoss(), loader())


class Mixed(Validated):
    """Only `val_loss` and `best` follow from `forward` alone."""

    def __init__(self):
        super().__init__()
        self.best, self.record = torchmetrics.MaxMetric(), 1e9

    def validation_step(self, batch):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log_dict({"val_loss": loss, "of_child": self.net(batch[0]).mean(), "epochs": float(self.current_epoch)})
        self.best(loss + 100 * (self.current_epoch == 0))
        self.record = max(self.record, loss.item())

    def on_validation_epoch_end(self):
        self.log_dict({"best": self.best.compute(), "record": self.record})


@pytest.mark.parametrize("batch_size", [5, 1], ids=["all batches are probed", "some are"])
def test_only_metrics_that_the_file_produces_are_reported_and_they_start_afresh(batch_size):
    export = Export("m.pt", validate=True, preflight=False)
    make_trainer(export, max_epochs=2).fit(Mixed(), loader(), loader(22, batch_size))
    assert set(export.reports[0].metrics) == {"val_loss", "best"}
    assert max(export.reports[0].metrics["best"]) < 100
    assert "does not produce them: of_child, epochs, record" in str(export.reports[0])


@pytest.mark.parametrize("better", [min, max])
def test_a_record_is_left_out_although_other_outputs_would_beat_it(better):
    class Model(Validated):
        record = last = None

        def validation_step(self, batch):
            self.log("score", self(batch[0])[:, 0].mean())

        def on_validation_epoch_end(self):
            self.last = self.trainer.callback_metrics["score"].item()
            self.record = better(self.last, self.last if self.record is None else self.record)
            self.log("record", self.record)

    make_trainer(export := Export("m.pt", validate=True)).fit(Model(), loader(), loader(22))
    assert set(export.reports[0].metrics) == {"score"}


def test_a_limit_on_a_metric_that_the_file_does_not_produce_is_an_error(tmp_path):
    with pytest.raises(ExportError, match=r"limit on 'of_child', which does not follow.*These do: best, val_loss"):
        make_trainer(Export("m.pt", validate={"of_child": 1}, preflight=False)).fit(Mixed(), loader())
    assert not (tmp_path / "m.pt").exists()


@pytest.mark.slow
def test_an_encoder_decoder_gets_the_decoder_inputs_that_it_makes_from_the_labels():
    class Translator(Wrapper):
        def validation_step(self, batch):
            self.log("val_loss", self.model(**batch).loss, batch_size=2)

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 20}
    model = Translator(
        transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
    )
    export, data = Export("m.pt2", validate=True, preflight=False, dynamic=False), token_loader((5, 5))
    make_trainer(export).fit(model, data, data)
    expected = validated(copy.deepcopy(model), data)["val_loss"]
    assert export.reports[0].metrics["val_loss"] == pytest.approx((expected, expected), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Classifier, {"validate": True}, "`validation_step`, and it has none"),
        (Validated, {"validate": {"val_accc": 0.1}}, "does not log. Did you mean 'val_acc'"),
        (Validated, {"validate": True, "method": lambda module, x: module(x)}, "the validation never calls it"),
    ],
)
def test_what_cannot_be_validated_is_refused_before_the_first_step(model, arguments, message):
    trainer = make_trainer(Export("m.pt", **arguments), num_sanity_val_steps=1)
    with pytest.raises(ExportError, match=message):
        trainer.fit(model(), loader())
    assert trainer.global_step == 0


def test_without_a_preflight_the_first_validation_shows_an_unknown_metric():
    trainer = make_trainer(Export("m.pt", validate={"f1": 0.1}, preflight=False))
    with pytest.warns(ForgeWarning, match="limit on 'f1'"), pytest.raises(ExportError, match="limit on 'f1'"):
        trainer.fit(Validated(), loader())


@pytest.mark.parametrize(
    ("validate", "error"), [("val_acc", TypeError), ({"val_acc": -1}, ValueError), ({"val_acc": "low"}, ValueError)]
)
def test_wrong_limits(validate, error):
    with pytest.raises(error, match="validate"):
        Export(validate=validate)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*not faster:lightning_forge.ForgeWarning")
def test_an_int8_file_is_calibrated_on_the_run_and_validated_in_onnx_runtime():
    model, export = Validated(width=64), Export("m.onnx", quantize="int8", validate={"val_loss": 0.1}, preflight=False)
    make_trainer(export).fit(model, loader(512, 16))
    batches = model.val_dataloader()
    of_file = torch.cat([functional.cross_entropy(*run_onnx("m.onnx", x=x), y, reduction="none") for x, y in batches])
    assert export.reports[0].metrics["val_loss"] == pytest.approx((validated(model)["val_loss"], of_file.mean().item()))
    assert export.reports[0].quantization
