"""The preflight, and what is left when an export fails."""

import collections
import copy
import csv
import errno
import os
import random
import re
import shutil
import signal
import types

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional

from lightning_forge import Compile, Export, ExportError, ForgeWarning, cli, export_model, is_compiled
from tests.callbacks.export_models import (
    Branching,
    Classifier,
    Steps,
    assert_file_matches,
    loader,
)
from tests.exporter.models import files_in
from tests.helpers import make_trainer, run_python


class Busy(Steps):
    """Its step changes every kind of state before and after it calls its child."""

    def __init__(self, manual):
        super().__init__()
        self.automatic_optimization = not manual
        self.average = nn.Parameter(torch.zeros(200, 100), requires_grad=False)
        self.rebound = nn.Parameter(torch.zeros(200, 100), requires_grad=False)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.recent, self.losses, self.count = collections.deque(maxlen=9), [], 0
        self.generator, self.rng = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.count += 1
        self.recent.append(x)
        self.average.add_(1)
        self.rebound.data = self.rebound.data + 1
        x += (
            torch.randn(x.shape, generator=self.generator).to(x)
            + self.rng.random()
            + random.random()
            + np.random.rand()
        )
        logits = self.net(x + torch.rand(()) * len(self.recent))
        loss = functional.cross_entropy(logits, y)
        self.losses.append(loss.item())
        self.log_dict({"loss": loss, "accuracy": self.accuracy(logits, y)}, on_epoch=True)
        self.logger.log_metrics({"count": self.count}, self.global_step)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            self.lr_schedulers().step()
        return loss

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def history(name, make_model, *callbacks):
    pl.seed_everything(0, verbose=False)
    model, logger = make_model(), CSVLogger(name)
    trainer = make_trainer(*callbacks, logger=logger, log_every_n_steps=1, max_epochs=2)
    trainer.fit(model, loader(shuffle=True))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logs = [(row["step"], name, row[name]) for row in csv.DictReader(file) for name in row]
    logs = [entry for entry in logs if entry[2] and entry[1] != "step" and not re.match("export/|.*compile", entry[1])]
    weights = {key: value.tolist() for key, value in model.state_dict().items()}
    return weights, logs, getattr(model, "losses", None), torch.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("manual", [False, True], ids=["automatic", "manual"])
@pytest.mark.usefixtures("accelerator")
@pytest.mark.heavy
def test_the_run_is_bit_identical(manual):
    assert history("with", lambda: Busy(manual), Export("m.pt2")) == history("without", lambda: Busy(manual))


@pytest.mark.heavy
def test_a_step_that_can_be_watched_is_never_run_again():
    seen = []

    class Counting(Classifier):
        def training_step(self, batch, batch_idx):
            seen.append(batch_idx)
            return super().training_step(batch, batch_idx)

    make_trainer(Export("m.pt2")).fit(Counting(), loader())
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.heavy
def test_compiled_steps_are_not_disturbed(order):
    def run(name, *others):
        graphs = []
        torch.compiler.reset()
        compiling = Compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True)
        return history(name, Classifier, *[compiling, *others][::order]), len(graphs)

    export = Export("m.pt2")
    assert run("with", export) == run("without")
    assert export.reports[0].passed


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Branching, {}, r"export_models\.py"),
        (Classifier, {"path": "taken/m.pt2"}, "taken"),
        (Classifier, {"path": "nosuchprotocol://bucket/m.pt2"}, "nosuchprotocol"),
        (Classifier, {"method": "nett"}, "Did you mean 'net'"),
        (Classifier, {"weights": "missing.ckpt"}, "does not exist"),
    ],
)
def test_the_preflight_fails_before_the_first_optimizer_step(model, arguments, message, tmp_path):
    (tmp_path / "taken").touch()
    module, trainer = model(), make_trainer(Export(**{"path": "m.pt2"} | arguments))
    before = copy.deepcopy(list(module.parameters()))
    with pytest.raises(ExportError, match=f"(?s){message}.*preflight=False"):
        trainer.fit(module, loader())
    assert trainer.global_step == 0
    assert all(map(torch.equal, before, module.parameters()))
    assert "forward" not in vars(module)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_best_needs_a_monitored_checkpoint(checkpointing):
    trainer = make_trainer(Export(weights="best", preflight=False), enable_checkpointing=checkpointing)
    with pytest.raises(ExportError, match=r"ModelCheckpoint\(monitor="):
        trainer.fit(Classifier(), loader())
    assert trainer.global_step == 0


@pytest.mark.heavy
def test_a_mismatch_before_training_only_warns():
    trainer = make_trainer(Export("m.pt2", swaps={"net.3": lambda layer: nn.Sequential(layer, nn.Softshrink(1e-3))}))
    with pytest.warns(ForgeWarning, match="untrained"), pytest.raises(ExportError, match="trained weights are saved"):
        trainer.fit(Classifier(), loader())
    assert trainer.global_step == 4


def retry(error, *options):
    """Export from the checkpoint that the error names, as it advises."""
    pytest.importorskip("jsonargparse")
    saved = re.search(r"saved in (.*?\.ckpt)", str(error))[1]
    assert cli.main(["export", "--checkpoint", saved, "--path=out/m.pt2", *options]) == 0


def fail_after_training(tmp_path, model, *data, **arguments):
    blocker = LambdaCallback(on_train_end=lambda *_: (tmp_path / "out").touch())
    with pytest.raises(ExportError) as caught:
        make_trainer(Export("out/m.pt2", preflight=False, **arguments), blocker).fit(model, *data)
    (tmp_path / "out").unlink()
    return caught.value


@pytest.mark.heavy
def test_on_failure_warn_carries_on(tmp_path):
    export = Export("m.pt2", on_failure="warn")
    trainer = make_trainer(export)
    with pytest.warns(ForgeWarning) as caught:
        trainer.fit(Branching(), loader())
    first, last = (str(each.message) for each in caught if each.category is ForgeWarning)
    assert "preflight=False" in first
    assert "`lightning-forge export` as `--checkpoint`" in last
    assert (trainer.global_step, export.reports, (tmp_path / "m.pt2").exists()) == (4, [], False)


@pytest.mark.heavy
def test_the_saved_weights_serve_for_a_retry(tmp_path):
    ended = []

    class Blocker(pl.Callback):
        def on_train_end(self, trainer, pl_module):
            (tmp_path / "out").rmdir()
            (tmp_path / "out").touch()

        def on_fit_end(self, trainer, pl_module):
            ended.append(True)

    model, other = Steps(width=5), Export("other.pt2", preflight=False)
    with pytest.raises(ExportError) as caught:
        make_trainer(Export("out/m.pt2"), other, Blocker()).fit(model, loader())
    assert ended
    assert other.reports[0].passed
    path = re.search(r"saved in (.*\.ckpt)", str(caught.value))[1]
    saved = Steps.load_from_checkpoint(path, weights_only=True)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    (tmp_path / "out").unlink()
    export_model(Steps(width=5), "out/m.pt2", torch.randn(2, 6), method="net", weights=path)
    assert_file_matches(next(tmp_path.glob("out/*.pt2")), model.net.eval())


class Rows(pl.LightningDataModule):
    def __init__(self, size):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(self.hparams.size)


def probabilities(module, x):
    return {"probabilities": module.net(x).softmax(1)}


@pytest.mark.heavy
def test_the_retry_draws_batches_from_the_data_module(tmp_path):
    model = Steps(width=5)
    error = fail_after_training(tmp_path, model, Rows(8), method=probabilities)
    retry(error, f"--model={Steps.__module__}.Steps", f"--data={__name__}.Rows", f"--method={__name__}.probabilities")
    assert not list(tmp_path.glob("*.pt"))
    program, x = torch.export.load("out/m.pt2").module(), torch.randn(7, 6)
    torch.testing.assert_close(program(x), {"probabilities": model.eval().net(x).softmax(1)})


def test_the_saved_weights_have_what_the_module_s_own_hook_adds(tmp_path):
    class Local(Classifier):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["threshold"] = 3

    error = fail_after_training(tmp_path, Local(), loader())
    assert torch.load(re.search(r"saved in (.*\.ckpt)", str(error))[1])["threshold"] == 3


class Detector(pl.LightningModule):
    """Its `forward` needs a mean that is known only after the first epoch."""

    def __init__(self, mean):
        super().__init__()
        self.net = nn.Linear(6, 3)
        self.register_buffer("mean", mean)

    def forward(self, x):
        return self.net(x) - self.mean

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def on_train_epoch_end(self):
        self.mean = torch.arange(3.0)

    configure_optimizers = Steps.configure_optimizers


@pytest.mark.heavy
def test_the_preflight_waits_until_the_model_is_fitted(caplog):
    model = Detector(torch.empty(0))
    with caplog.at_level("INFO"):
        make_trainer(Export("m.pt2"), max_epochs=3).fit(model, loader())
    assert re.findall(r"running the preflight|preflight waits|`mean` is still empty|preflight passed", caplog.text) == [
        "running the preflight",
        "preflight waits",
        "`mean` is still empty",
        "preflight passed",
    ]
    assert_file_matches("m.pt2", model)


@pytest.mark.heavy
def test_a_preflight_that_had_to_wait_never_ends_the_run():
    class BranchingDetector(Detector):
        def forward(self, x):
            distance = super().forward(x)
            return distance if distance.sum() > 0 else -distance

    trainer = make_trainer(Export("m.pt2"), max_epochs=2)
    with pytest.warns(ForgeWarning) as caught, pytest.raises(ExportError, match="trained weights are saved"):
        trainer.fit(BranchingDetector(None), loader())
    waiting, failing = (str(warning.message) for warning in caught if warning.category is ForgeWarning)
    assert ("`on_train_epoch_end` has to fit it" in waiting, "Training goes on" in failing) == (True, True)
    assert trainer.global_step == 8


def test_a_model_that_nothing_will_fit_is_stopped_at_once():
    class NeverFitted(Detector):
        on_train_epoch_end = pl.LightningModule.on_train_epoch_end

    with pytest.raises(ExportError, match=r"(?s)accepts nothing.*preflight=False"):
        make_trainer(Export("m.pt2")).fit(NeverFitted(None), loader())


def test_the_weights_go_elsewhere_when_the_log_folder_cannot_take_them(tmp_path):
    (tmp_path / "logs").touch()
    with pytest.raises(ExportError, match="saved in"):
        make_trainer(Export("m.pt2", preflight=False), default_root_dir="logs/run").fit(Branching(), loader())
    assert len(list(tmp_path.glob("before-export-step4-*.ckpt"))) == 1


def test_an_error_in_the_step_reaches_the_user_and_leaves_no_wrapper():
    class Failing(Classifier):
        def training_step(self, batch, batch_idx):
            raise KeyError("mine")

    model = Failing()
    with pytest.raises(KeyError, match="mine"):
        make_trainer(Export("m.pt2")).fit(model, loader())
    assert not any("forward" in vars(module) for module in model.modules())


def test_ctrl_c_during_the_export_says_where_the_weights_are(tmp_path, caplog, monkeypatch):
    class Interrupted(Classifier):
        def forward(self, x):
            if not self.training:
                raise KeyboardInterrupt
            return self.net(x)

    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # Lightning would ignore Ctrl-C from here on
    model = Interrupted()
    with caplog.at_level("INFO"), pytest.raises(SystemExit):
        make_trainer(Export("m.pt2", preflight=False)).fit(model, loader())
    (saved,) = tmp_path.glob("*.ckpt")
    assert f"saved in {saved}" in caplog.text
    assert model.training


def test_a_full_disk_leaves_the_earlier_file_and_says_that_the_weights_are_in_memory(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    export_model(Classifier(), "m.pt2", torch.randn(3, 6))
    before = files_in(tmp_path)
    filler = LambdaCallback(on_train_end=lambda *arguments: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(ExportError, match=r"(?s)No space left.*only in memory"):
        make_trainer(Export("m.pt2", preflight=False), filler).fit(Classifier(), loader())
    assert files_in(tmp_path) == before


@pytest.mark.heavy
def test_the_preflight_counts_the_recovery_checkpoint(monkeypatch):
    def fit(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=free))
        make_trainer(Export("m.pt")).fit(Classifier(1000), loader())

    size = sum(tensor.nbytes for tensor in Classifier(1000).state_dict().values())
    with pytest.raises(ExportError, match=r"(?s)with the recovery checkpoint.*before the first optimizer step"):
        fit(size * 1.9)
    fit(size * 2.1)


@pytest.mark.heavy
def test_the_errors_of_two_callbacks_both_reach_the_user():
    exports = [Export(path, preflight=False) for path in ("first.pt2", "second.pt2")]
    with pytest.raises(ExportError, match=r"(?s)first\.pt2.*failed as well.*second\.pt2"):
        make_trainer(*exports).fit(Branching(), loader())


@pytest.mark.heavy
def test_the_live_model_is_untouched():
    class Caching(Classifier):
        table = None

        def forward(self, x):
            if not self.training and self.table is None:
                self.table = torch.ones(3, dtype=x.dtype)
            return self.net(x) * (1 if self.training else self.table)

    def traits():
        tensors = [(id(each), each.dtype, each.requires_grad) for each in model.state_dict(keep_vars=True).values()]
        return tensors, [(id(each), each.training) for each in model.modules()], is_compiled(model), model.table

    model, seen = Caching(), []
    model.net[1].eval().requires_grad_(False)
    model.net[3].compile(backend="eager")
    watcher = LambdaCallback(on_train_end=lambda *arguments: seen.append(traits()))
    export = Export(["m.pt2", "m.ts"], dtype="float16", swaps={nn.Dropout: nn.Identity}, preflight=False)
    with pytest.warns(UserWarning, match="in eval mode at the start of training"):
        make_trainer(export, watcher).fit(model, loader())
    assert [report.dtype for report in export.reports] == ["float16"] * 2
    assert seen == [traits()]


KILLED = """
import os, sys
from lightning_forge import Export
from tests.callbacks.export_models import Classifier, loader
from tests.helpers import make_trainer

class Killed(Classifier):
    def forward(self, x):
        if not self.training:
            os.kill(os.getpid(), int(sys.argv[1]))
        return self.net(x)

make_trainer(Export("m.pt2", preflight=False)).fit(Killed(), loader())
"""


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
@pytest.mark.heavy
def test_a_kill_during_the_export_leaves_the_weights_and_the_earlier_file(kill, tmp_path):
    export_model(earlier := Classifier().eval(), "m.pt2", torch.randn(3, 6))
    # Not a fork: a CUDA build of torch refuses a backward pass in one.
    assert run_python("-c", KILLED, int(kill), check=False).returncode == (0 if kill == signal.SIGTERM else -kill)
    (saved,) = tmp_path.glob("*.ckpt")
    assert Classifier.load_from_checkpoint(saved).net[1].num_batches_tracked == 4
    assert_file_matches("m.pt2", earlier)
