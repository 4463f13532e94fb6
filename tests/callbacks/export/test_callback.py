"""What `Export` writes. Most tests write `.pt2`, which is quickest."""

import gc
import pickle
import weakref

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import yaml
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_forge.callbacks.export.callback import Export
from lightning_forge.errors import ExportError, ForgeWarning
from lightning_forge.exporter import ExportReport
from tests.callbacks.export_models import Classifier, Steps, assert_file_matches, loader
from tests.exporter.swaps import stand_ins
from tests.helpers import make_trainer


@pytest.mark.heavy
def test_the_default_path_is_in_the_log_folder(tmp_path):
    model, export = Classifier(), Export()
    make_trainer(export, logger=CSVLogger(tmp_path)).fit(model, loader())
    folder = tmp_path / "lightning_logs" / "version_0"
    assert [(report.path, report.passed) for report in export.reports] == [(str(folder / "model.onnx"), True)]
    assert not list(tmp_path.rglob("*.ckpt"))
    assert model.training
    assert_file_matches(folder / "model.onnx", model.eval())


@pytest.mark.heavy
def test_two_callbacks_and_several_formats(tmp_path):
    model, first, second = Classifier(), Export(["a b/é.PT2", "m.ts"]), Export(tmp_path / "net.pt2", method="net")
    make_trainer(first, second).fit(model, loader())
    assert [report.format for report in (*first.reports, *second.reports)] == ["pt2", "torchscript", "pt2"]
    assert_file_matches("net.pt2", model.eval())


@pytest.mark.heavy
def test_the_report_names_a_flag_that_the_step_passed():
    class Flagged(Classifier):
        def forward(self, x, raw=False):
            return self.net(x) if raw else self.net(x).softmax(1)

        def logits(self, x):
            return self(x, raw=True)

    model, export = Flagged(), Export("model.pt2", preflight=False)
    make_trainer(export).fit(model, loader())
    assert "fixed to these flags, as the step passed them: `raw=True`" in str(export.reports[0])
    assert_file_matches("model.pt2", model.eval().logits)


def test_two_callbacks_may_not_share_a_file():
    with pytest.raises(ExportError, match=r"both write .*model\.onnx"):
        make_trainer(Export(), Export("model.onnx")).fit(Classifier(), loader())


@pytest.mark.parametrize("where", ["inputs", "example_input_array"])
@pytest.mark.heavy
def test_an_example_is_preferred_to_the_batches(where):
    class Scaled(Classifier):
        def forward(self, x, scale=None):
            return self.net(x) * (1 if scale is None else scale)

    model, example = Scaled(), {"x": torch.randn(1, 6), "scale": torch.tensor(2.0)}
    model.example_input_array = example if where == "example_input_array" else None
    export = Export("m.pt2", inputs=example if where == "inputs" else None)
    make_trainer(export).fit(model, loader())
    assert [spec.name for spec in export.reports[0].inputs] == ["x", "scale"]


@pytest.mark.parametrize("example", [None, torch.randn(2, 6)])
@pytest.mark.usefixtures("accelerator")
@pytest.mark.heavy
def test_without_forward_the_child_that_the_steps_call_is_exported(example):
    model = Steps()
    make_trainer(Export("m.pt2", inputs=example)).fit(model, loader())
    assert_file_matches("m.pt2", model.net.eval())


@pytest.mark.usefixtures("accelerator")
@pytest.mark.heavy
def test_submodules_get_the_inputs_that_they_receive():
    export = Export("m.pt2", submodules=["net.0", "net.3"])
    make_trainer(export).fit(Classifier(), loader())
    shapes = {report.path: report.inputs[0].shape[1] for report in export.reports}
    assert shapes == {"net.0-m.pt2": 6, "net.3-m.pt2": 8}
    assert all("No exported file holds `net.1`, or" in str(report) for report in export.reports)


def served(module, x, bias):
    return {"probabilities": (module.net(x) + bias).softmax(1), "logits": module.net(x)}


@pytest.mark.parametrize("method", [served, f"{__name__}.served"], ids=["function", "import path"])
@pytest.mark.heavy
def test_a_function_of_the_module_is_exported_with_the_outputs_that_are_named(method):
    model, x, bias = Steps(), torch.randn(7, 6), torch.randn(7, 3)
    inputs = {"x": x[:2], "bias": bias[:2]}
    export = Export("m.pt2", method=method, inputs=inputs, outputs={"probabilities": "p"}, preflight=False)
    make_trainer(export).fit(model, loader())
    expected = {"p": served(model.eval(), x, bias)["probabilities"]}
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x=x, bias=bias), expected)
    assert export.reports[0].method == "served"


class Forecaster(Classifier):
    def predict_step(self, batch):
        return self(batch[0] / batch[0].abs().amax(1, keepdim=True)).exp()


@pytest.mark.heavy
def test_the_report_says_what_predict_step_does_around_the_method():
    export = Export("m.pt", preflight=False)
    with pytest.warns(ForgeWarning, match=r"`predict_step` computes `x` before it calls Forecaster\.forward"):
        make_trainer(export).fit(Forecaster(), loader())
    assert "goes on to apply `exp`" in str(ExportReport.load("m.pt"))
    model, x = Forecaster(), torch.randn(7, 6)
    make_trainer(Export("m.pt", method=lambda module, x: module.predict_step([x]))).fit(model, loader())
    torch.testing.assert_close(torch.jit.load("m.pt")(x), model.eval().predict_step([x]))


@pytest.mark.usefixtures("accelerator")
@pytest.mark.heavy
def test_best_weights_are_exported_and_the_model_keeps_its_last():
    class Worsening(Classifier):
        def on_train_epoch_end(self):
            self.log("score", float(self.current_epoch))

    model, keeper = Worsening(), ModelCheckpoint("kept", monitor="score")
    make_trainer(Export("m.pt2", weights="best"), keeper, max_epochs=3, enable_checkpointing=True).fit(model, loader())
    best = Worsening.load_from_checkpoint(keeper.best_model_path, map_location="cpu")
    assert not torch.equal(best.net[0].weight, model.net[0].weight)
    assert_file_matches("m.pt2", best.eval())


@pytest.mark.heavy
def test_weights_may_name_a_checkpoint_that_the_run_will_write():
    keeper = ModelCheckpoint("kept", "{epoch}", save_top_k=-1)
    export = Export("m.pt2", weights="kept/epoch=0.ckpt")
    make_trainer(export, keeper, max_epochs=2, enable_checkpointing=True).fit(Classifier(), loader())
    assert_file_matches("m.pt2", Classifier.load_from_checkpoint("kept/epoch=0.ckpt").eval())


@pytest.mark.parametrize(
    "other",
    [
        lambda: EMAWeightAveraging(decay=0.5),
        lambda: StochasticWeightAveraging(0.05, swa_epoch_start=1),
        lambda: ModelPruning("l1_unstructured", amount=0.3),
    ],
    ids=["ema", "swa", "pruning"],
)
@pytest.mark.heavy
def test_weights_that_another_callback_sets_at_the_end_are_exported(other):
    plain, model = Classifier(), Classifier()
    model.load_state_dict(plain.state_dict())
    for module, callbacks in ((plain, []), (model, [Export("m.pt2")])):
        torch.manual_seed(1)
        make_trainer(*callbacks, other(), max_epochs=2).fit(module, loader())
    assert_file_matches("m.pt2", plain.eval())


@pytest.mark.heavy
def test_the_best_checkpoint_of_an_averaged_run_gives_its_averages():
    keeper = ModelCheckpoint("kept", monitor="loss")
    callbacks = Export("m.pt2", weights="best", preflight=False), EMAWeightAveraging(decay=0.5), keeper
    make_trainer(*callbacks, enable_checkpointing=True).fit(Classifier(), loader())
    checkpoint, averaged = torch.load(keeper.best_model_path), Classifier()
    averaged.load_state_dict(checkpoint["state_dict"])
    assert not torch.equal(averaged.net[0].weight, checkpoint["current_model_state"]["net.0.weight"])
    assert_file_matches("m.pt2", averaged.eval())


@pytest.mark.heavy
def test_fused_layers_train_as_they_are_and_are_swapped_in_the_file():
    model, export = Classifier(), Export("m.pt2")
    model.net.insert(1, norm := stand_ins.apex_norm("FusedRMSNorm"))
    make_trainer(export).fit(model, loader())
    assert [swap.path for swap in export.reports[0].swaps] == ["net.1"]
    assert model.net[1] is norm
    assert_file_matches("m.pt2", model.eval())


@pytest.mark.cuda_provider
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_gpu_run_is_verified_on_its_gpu_with_its_fused_layers(precision):
    class OnlyOnGpu(nn.Module):
        def forward(self, x):
            assert x.is_cuda
            return x.tanh()

    model, export = Classifier(), Export(["m.onnx", "m.pt2"], swaps={OnlyOnGpu: nn.Tanh})
    model.net.append(OnlyOnGpu())
    make_trainer(export, accelerator="cuda", devices=1, precision=precision).fit(model, loader())
    assert [(report.passed, report.device) for report in export.reports] == [(True, "cuda:0")] * 2


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
@pytest.mark.usefixtures("accelerator")
@pytest.mark.heavy
def test_any_precision_gives_a_float32_file(precision):
    model = Classifier()
    make_trainer(Export("m.pt2"), precision=precision).fit(model, loader())
    assert_file_matches("m.pt2", model.float().eval())


@pytest.mark.heavy
def test_fast_dev_run_overwrites_nothing(tmp_path):
    (tmp_path / "m.pt2").write_text("earlier")
    make_trainer(Export("m.pt2", weights="best"), fast_dev_run=True).fit(Classifier(), loader())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.pt2", "earlier")]


@pytest.mark.usefixtures("accelerator")
@pytest.mark.heavy
def test_a_resumed_run_with_nothing_left_to_train_still_exports():
    trainer, model = make_trainer(), Steps()
    trainer.fit(model, loader())
    trainer.save_checkpoint("done.ckpt")
    make_trainer(Export("m.pt2")).fit(Steps(), loader(), ckpt_path="done.ckpt")
    assert_file_matches("m.pt2", model.net.eval())


@pytest.mark.heavy
def test_the_tuner_and_other_stages_export_nothing(tmp_path):
    model, export = Classifier(), Export("m.pt2")
    model.lr, model.predict_step = 0.1, lambda batch, batch_idx: batch[0]
    trainer = make_trainer(export)
    Tuner(trainer).lr_find(model, loader(), num_training=4, update_attr=False)
    trainer.predict(model, loader())
    assert not (tmp_path / "m.pt2").exists()
    trainer.fit(model, loader())
    assert export.reports[0].passed


@pytest.mark.heavy
def test_the_other_namespace_a_remote_folder_and_lazy_layers():
    class Lazy(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.LazyLinear(3)

        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        configure_optimizers = Steps.configure_optimizers

    export = Export()
    make_trainer(export, namespace=pytorch_lightning, default_root_dir="memory://run").fit(Lazy(), loader())
    assert [(report.path, report.passed) for report in export.reports] == [("memory://run/model.onnx", True)]


@pytest.mark.heavy
def test_the_callback_pickles_during_a_fit_and_keeps_nothing_of_it():
    class Pickler(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            assert pickle.loads(pickle.dumps(export)).reports == []

    export, model = Export("m.pt2"), Classifier()
    names = [set(vars(module)) for module in model.net.modules()]
    make_trainer(export, Pickler()).fit(model, loader())
    assert [set(vars(module)) for module in model.net.modules()] == names
    assert "forward" not in vars(model)
    assert pickle.loads(pickle.dumps(export)).reports == export.reports
    reference = weakref.ref(model.trainer)
    model.trainer = None
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"path": "model.onxx"}, ValueError, "Did you mean '.onnx'"),
        ({"weights": "bset"}, ValueError, "Did you mean 'best'"),
        ({"on_failure": "warning"}, ValueError, "Did you mean 'warn'"),
        ({"preflight": "false"}, TypeError, "True or False"),
        ({"inputs": 3}, TypeError, "holds no tensor"),
        ({"script": "net"}, ValueError, "TorchScript"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Export(**arguments)


def example():
    return torch.randn(2, 6)


@pytest.mark.heavy
def test_every_argument_works_from_yaml_and_survives_print_config(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    settings = {
        "path": ["memory://out/m.onnx", "m.ts"],
        "inputs": f"{__name__}.example",
        "submodules": "net",
        "outputs": {"output": "logits"},
        "metadata": {"team": "vision"},
        "validate": {"val_acc": 0.01},
        "weights": "best",
        "dynamic": {"input": {0: "rows"}},
        "dtype": "fp16",
        "opset": 18,
        "swaps": {"torch.nn.Dropout": "torch.nn.Identity"},
        "tolerance": 1e-3,
        "device": "cpu",
        "preflight": False,
        "on_failure": "warn",
        "script": ["net.0"],
        "check_inputs": [f"{__name__}.example"],
    }
    callback = {"class_path": "lightning_forge.callbacks.export.Export", "init_args": settings}
    (tmp_path / "first.yaml").write_text(yaml.safe_dump({"seed_everything": 0, "trainer": {"callbacks": [callback]}}))
    with pytest.raises(SystemExit):
        LightningCLI(Classifier, run=False, args=["--config=first.yaml", "--print_config"])
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    cli = LightningCLI(Classifier, run=False, args=["--config=printed.yaml"])
    (built,) = (each for each in cli.trainer.callbacks if isinstance(each, Export))
    assert vars(built) | {"_address": ""} == vars(Export(**settings)) | {"_address": ""}
