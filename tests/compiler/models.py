"""Tiny models, and running them eagerly and compiled."""

import copy
import traceback

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_forge.callbacks.compile import Compile
from lightning_forge.compiler import compile_model, compile_report
from tests.helpers import make_trainer


class Counting:
    """A backend that runs graphs as they are, and keeps them. `runs` leaves out the runs that check a graph."""

    def __init__(self):
        self.graphs = []
        self.runs = 0

    def __call__(self, graph, inputs, **options):
        self.graphs.append(graph)
        self.options = options

        def run(*args):
            self.runs += not any(frame.f_code.co_name == "mismatch" for frame, _ in traceback.walk_stack(None))
            return graph(*args)

        return run

    def count(self, operation):
        return sum(operation in str(node.target) for graph in self.graphs for node in graph.graph.nodes)


def miscompiling(graph, inputs):
    """A backend that takes every `tanh` for a sine."""
    for node in graph.graph.find_nodes(op="call_method", target="tanh"):
        node.target = "sin"
    graph.recompile()
    return graph


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


class Classifier(pl.LightningModule):
    def __init__(self, blocks=2):
        super().__init__()
        self.stem = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class History(pl.Callback):
    """What had been logged, and what the step returned, after each training batch."""

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.steps.append((dict(trainer.callback_metrics), outputs))


def data(rows=24, batch_size=4):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=batch_size)


def attributes(module):
    """Every submodule's `vars()`."""
    return {name: dict(vars(inner)) for name, inner in module.named_modules()}


def run_like_eager(model, *args, pick=lambda output: output, **settings):
    """Run forward and backward twice, compiled and eagerly, and return the report and the default backend."""
    eager, backend = copy.deepcopy(model), Counting()
    compile_model(model, **{"backend": backend} | settings)
    results = []
    for each in (model, eager):
        torch.manual_seed(0)
        for _ in range(2):
            (output := pick(each(*args))).square().sum().backward()
        results.append((output, [parameter.grad for parameter in each.parameters()], each.state_dict()))
    torch.testing.assert_close(*results)
    return compile_report(model), backend


def fit(model, *callbacks, train=None, val=None, **arguments):
    torch.manual_seed(2)
    history = History()
    trainer = make_trainer(history, *callbacks, **{"limit_val_batches": 1.0 if val else 0} | arguments)
    trainer.fit(model, train or data(), val)
    return history.steps, dict(trainer.callback_metrics), model.state_dict()


def fit_like_eager(model, settings=None, *, callbacks=list, tolerance=0.0, **arguments):
    """Fit `model` compiled and a copy eagerly, compare all that they logged and learned, and return the report."""
    eager = copy.deepcopy(model)
    callback = Compile(**{"backend": "eager"} | (settings or {}))
    expected = fit(eager, *callbacks(), **arguments)
    actual = fit(model, callback, *callbacks(), **arguments)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return callback.report, eager
