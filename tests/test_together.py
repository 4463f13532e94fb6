"""All three callbacks in one Trainer, against a Trainer with none."""

import gc
import itertools
import weakref
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import onnxruntime
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_forge import Compile, Export, MetaInit, is_compiled, is_meta_init
from tests.helpers import make_trainer, run_python

pytestmark = pytest.mark.heavy

DATA = torch.utils.data.TensorDataset(
    torch.randn(22, 6, generator=torch.Generator().manual_seed(1)),
    torch.randint(3, (22,), generator=torch.Generator().manual_seed(2)),
)


class Classifier(pl.LightningModule):
    def __init__(self, dropout=0.2, lr=0.05, batch_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.history = []

    def configure_model(self):
        if not hasattr(self, "backbone"):
            self.backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6))
            self.backbone[3].weight = self.backbone[0].weight
            self.head = nn.Sequential(nn.Dropout(self.hparams.dropout), nn.Linear(6, 3))
            self.register_buffer("offset", torch.rand(6), persistent=False)

    def forward(self, x):
        return self.head(self.backbone(x + self.offset))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": nn.functional.cross_entropy(self(batch[0]), batch[1])})

    def on_train_batch_end(self, *args):
        self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.hparams.lr, momentum=0.9)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(DATA, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(DATA, 11)


def three(path="model.pt2", backend="eager", fullgraph=True, **export):
    return [MetaInit(), Compile(backend=backend, fullgraph=fullgraph), Export(path, **export)]


def train(callbacks, module=Classifier, before=None, ckpt_path=None, **arguments):
    torch.manual_seed(0)
    model = module()
    trainer = make_trainer(*callbacks, **{"max_epochs": 2} | arguments)
    if before:
        before(trainer, model)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model


def assert_same(model, expected, tolerance=0.0):
    assert model.history
    for got, wanted in [(model.state_dict(), expected.state_dict()), (model.history, expected.history)]:
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def assert_onnx_is(model):
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    x = torch.randn(5, 6)
    torch.testing.assert_close(torch.tensor(session.run(None, {"x": x.numpy()})[0]), model.eval()(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_every_order_is_bit_identical_to_no_callbacks(order):
    callbacks = three("model.onnx")
    model = train([callbacks[index] for index in order], num_sanity_val_steps=1)
    state = torch.get_rng_state()
    expected = train([], num_sanity_val_steps=1)
    assert_same(model, expected)
    assert torch.equal(state, torch.get_rng_state())
    assert callbacks[1].report.graphs
    assert_onnx_is(expected)


@pytest.mark.slow
def test_inductor_agrees_within_float_tolerance():
    without_dropout = partial(Classifier, dropout=0.0, batch_size=11)
    callbacks = three("model.onnx", backend="inductor")
    model, expected = train(callbacks, without_dropout), train([], without_dropout)
    assert_same(model, expected, tolerance=1e-4)
    assert not callbacks[1].report.graph_breaks
    assert_onnx_is(expected)


def tune(trainer, model):
    Tuner(trainer).lr_find(model, num_training=14, early_stop_threshold=None)
    Tuner(trainer).scale_batch_size(model, init_val=4, max_trials=1, steps_per_trial=1)


NEIGHBOURS = {
    "checkpoint_and_stopping": lambda: {
        "others": [stock.ModelCheckpoint(monitor="val_loss"), stock.EarlyStopping("val_loss", min_delta=9, patience=1)],
        "enable_checkpointing": True,
        "max_epochs": 5,
    },
    "averaging": lambda: {"others": [stock.EMAWeightAveraging(decay=0.7)]},
    "swa": lambda: {"others": [stock.StochasticWeightAveraging(0.05, swa_epoch_start=2, device=None)], "max_epochs": 3},
    "finetuning": lambda: {"others": [stock.BackboneFinetuning(unfreeze_backbone_at_epoch=1)]},
    "pruning": lambda: {"others": [stock.ModelPruning("l1_unstructured", parameter_names=["bias"], amount=0.2)]},
    "summary_and_bar": lambda: {
        "others": [stock.ModelSummary(2), stock.RichProgressBar()],
        "enable_progress_bar": True,
    },
    "tuner": lambda: {"others": [], "before": tune},
    "simple_profiler": lambda: {"others": [], "profiler": "simple"},
    "advanced_profiler": lambda: {"others": [], "profiler": "advanced"},
    "pytorch_profiler": lambda: {"others": [], "profiler": "pytorch"},
}


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::UserWarning:torch")
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_lightnings_own_callbacks_work_as_without_ours(name, ours_first):
    def run(ours):
        arguments = NEIGHBOURS[name]()
        if not ours and name in (
            "swa",
            "finetuning",
            "pruning",
        ):  # alone, they need the layers before `configure_model`
            arguments["before"] = lambda trainer, model: model.configure_model()
        others = arguments.pop("others")
        return train(ours + others if ours_first else others + ours, **arguments)

    # SWA turns BatchNorm's momentum off, and torch then reads a number from a tensor.
    ours = three(fullgraph=name != "swa", preflight=ours_first)
    model, expected = run(ours), run([])
    assert_same(model, expected)
    assert ours[1].report.graphs
    x = torch.randn(3, 6)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected.eval()(x))


PLAIN_LIGHTNING = """
import sys, torch, lightning.pytorch as pl
from torch import nn

sys.modules["lightning_forge"] = None
class Plain(pl.LightningModule):
    def __init__(self, dropout, lr, batch_size):
        super().__init__()
    def configure_model(self):
        self.backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(6, 3))
torch.save(Plain.load_from_checkpoint("ours.ckpt", weights_only=True).state_dict(), "loaded.pt")
"""


def test_checkpoints_pass_between_plain_lightning_and_ours():
    model = train(three(preflight=False))
    model.trainer.save_checkpoint("ours.ckpt")
    run_python("-c", PLAIN_LIGHTNING)
    torch.testing.assert_close(torch.load("loaded.pt"), model.state_dict(), rtol=0, atol=0)

    def reseed(trainer, model):
        model.on_train_start = lambda: torch.manual_seed(1)

    train([]).trainer.save_checkpoint("plain.ckpt")
    resume = partial(train, before=reseed, max_epochs=3)
    assert_same(resume(three(preflight=False), ckpt_path="plain.ckpt"), resume([], ckpt_path="ours.ckpt"))


HOOKS = ["setup", "configure_model", "configure_optimizers", "on_fit_start", "on_train_start", "on_train_batch_start"]
HOOKS += ["on_before_optimizer_step", "on_train_batch_end", "on_validation_start", "on_train_end", "on_fit_end"]


def hooks_on(model):
    return sum(len(value) for part in model.modules() for key, value in vars(part).items() if key.endswith("_hooks"))


@pytest.mark.parametrize("hook", [*HOOKS, "teardown"])
def test_an_exception_in_any_hook_arrives_as_itself_and_leaves_no_trace(hook):
    def failing(self, *args, **kwargs):
        getattr(Classifier, hook)(self, *args, **kwargs)
        raise LookupError(f"raised in {hook}")

    model, callbacks = type("Failing", (Classifier,), {hook: failing})(), three(preflight=False)
    with pytest.raises(LookupError, match=hook):
        make_trainer(*callbacks).fit(model)
    assert not is_compiled(model)
    assert not is_meta_init()
    assert not hooks_on(model)
    assert not [name for name in vars(model) if callable(getattr(Classifier, name, None))]
    assert Path("model.pt2").exists() == (hook == "teardown")
    assert_same(train(callbacks[:2]), train([]))


@pytest.mark.slow
def test_twenty_fits_leak_neither_memory_nor_hooks():
    callbacks, weights, tensors = three(preflight=False), [], []
    for _ in range(20):
        model = train(callbacks, max_epochs=1, limit_val_batches=0, limit_train_batches=2)
        assert not hooks_on(model)
        weights.append(weakref.ref(model.head[1].weight))
        del model
        if len(weights) in (5, 20):
            gc.collect()
            tensors.append(sum(type(each) in (torch.Tensor, nn.Parameter) for each in gc.get_objects()))
    assert sum(weight() is not None for weight in weights) <= 1
    assert tensors[1] <= tensors[0]
