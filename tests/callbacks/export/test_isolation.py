"""A run is the same with and without `Export`: in its weights, its Python state, and how often its code is called."""

import collections
import itertools
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

from lightning_forge import Export, ExportError, ForgeWarning, export_model, load_export
from tests.callbacks.export_models import Classifier, loader
from tests.exporter.models import assert_matches, module_of, rows
from tests.helpers import make_trainer

HOOKS = [
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start", "on_validation_batch_end"),
    *("on_validation_end", "on_train_epoch_end", "on_train_end", "on_fit_end", "on_save_checkpoint", "setup"),
]
HABITS = ["manual", "iterator", "array", "memory", "scheduler", "jitter", "monitor", "predicts", "no forward"]


class Points(Dataset):
    def __init__(self, jitter):
        self.x, self.jitter, self.generator = torch.randn(20, 6), jitter, np.random.default_rng(0)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.x[index] + self.jitter * self.generator.normal()


def history(habits, size, sanity_steps, *callbacks):
    """All that a run leaves, and the calls of its code as they stood when training ended."""
    outside, during_training, activations = collections.Counter(), {}, []

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = "manual" not in habits
            self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
            self.calls, self.ticks = collections.Counter(), itertools.count()
            self.seen, self.memory = np.zeros(size), torch.zeros(size)

        def count(self, name):
            self.calls[name] += 1
            outside[name] += 1

        def loss(self, name, batch):
            self.count(name)
            self.seen[-1] += "array" in habits
            self.memory[-1:].add_("memory" in habits)
            weight = 1 + self.seen[-1] + self.memory[-1] + (next(self.ticks) if "iterator" in habits else 0)
            return (self.net if "no forward" in habits else self)(batch).square().mean() / weight

        def training_step(self, batch):
            loss = self.loss("training_step", batch) * (1 + random.random() + np.random.rand())
            if "manual" in habits:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.loss("validation_step", batch))

        def on_validation_epoch_end(self):
            if "scheduler" in habits and not self.trainer.sanity_checking:
                self.scheduler.step()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.count("on_before_batch_transfer")
            return batch

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05, 0.9)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return optimizer

    for hook in HOOKS:
        setattr(Model, hook, lambda self, *args, hook=hook, **kwargs: self.count(hook))
    if "no forward" not in habits:
        Model.forward = lambda self, x: self.net(x)
    if "predicts" in habits:
        Model.predict_step = lambda self, batch: self.count("predict_step") or self.net(batch)
    pl.seed_everything(0, verbose=False)
    model, points = Model(), Points(0.3 * ("jitter" in habits))
    if "monitor" in habits:
        model.net[0].register_forward_hook(lambda layer, args, output: activations.append(output.mean().item()))
    ending = pl.callbacks.LambdaCallback(on_train_end=lambda *_: during_training.update(outside))
    trainer = make_trainer(*callbacks, ending, max_epochs=2, num_sanity_val_steps=sanity_steps)
    trainer.fit(
        model, *(DataLoader(part, batch_size=4, shuffle=len(part) > 8) for part in random_split(points, [12, 8]))
    )
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    state = model.calls, next(model.ticks), model.seen.sum(), model.memory.sum(), model.scheduler.state_dict()
    draws = torch.rand(()).item(), random.random(), np.random.rand(), points.generator.random()
    return weights, state, draws, during_training, activations, dict(trainer.callback_metrics)


@settings(max_examples=25, phases=[Phase.generate])
@given(st.sets(st.sampled_from(HABITS)), st.sampled_from([2, 200_000]), st.sampled_from([0, 2]), st.booleans())
@pytest.mark.heavy
def test_runs_with_and_without_an_export_are_identical(habits, size, sanity_steps, validate):
    export = Export("m.pt", validate=validate)
    assert history(habits, size, sanity_steps, export) == history(habits, size, sanity_steps)
    assert export.reports[0].passed


SEEN = []


def watch(layer, args, output):
    SEEN.append(output.mean().item())


@pytest.mark.parametrize("path", ["m.pt", "m.pt2"])
def test_observers_see_no_trial_and_do_not_stop_a_trace(path):
    class Monitor(pl.Callback):
        def on_fit_start(self, trainer, pl_module):
            self.outputs = []
            pl_module.net[0].register_forward_hook(self.keep)

        def keep(self, layer, args, output):
            self.outputs.append(output.detach().numpy())

    SEEN.clear()
    model, monitor, everywhere = Classifier(), Monitor(), []
    model.net[3].register_forward_hook(watch)
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: everywhere.append(layer)):
        make_trainer(Export(path), monitor).fit(model, loader())
    assert (len(SEEN), len(monitor.outputs), everywhere.count(model), len(everywhere)) == (4, 4, 4, 4 * 6)


def test_a_callback_s_observer_is_not_even_tried():
    class Monitor(pl.Callback):
        def on_fit_start(self, trainer, pl_module):
            pl_module.net[0].register_forward_hook(self.write)

        def write(self, layer, args, output):
            with open("means", "a") as file:
                print(output.mean().item(), file=file)

    make_trainer(Export("m.pt"), Monitor()).fit(Classifier(), loader())
    assert len(Path("means").read_text().splitlines()) == 4


@pytest.mark.parametrize("hook", ["through_a_helper", "through_an_alias", "through_the_model", "in_place"])
def test_a_callback_s_hook_that_changes_the_result_stays(hook):
    class Model(Classifier):
        shift = 0

        def forward(self, x):
            return self.net(x) + self.shift

    class Meddler(pl.Callback):
        def on_fit_start(self, trainer, pl_module):
            self.model = pl_module
            pl_module.net[0].register_forward_hook(getattr(self, hook))

        def in_place(self, layer, args, output):
            output.mul_(2)

        def through_a_helper(self, layer, args, output):
            self.in_place(layer, args, output)

        def through_an_alias(self, layer, args, output):
            same = output
            same *= 2

        def through_the_model(self, layer, args, output):
            self.model.shift = output[:, :1]

    make_trainer(Export("m.pt"), Meddler()).fit(model := Model(), loader())
    assert_matches("m.pt", model.eval(), rows(3))


def test_a_data_set_counts_no_item_that_the_export_drew():
    class Counted(Points):
        count = 0

        def __getitem__(self, index):
            self.count += 1
            return self.x[index]

    class Model(Classifier):
        def validation_step(self, batch):
            self.log("score", self(batch).mean())

    make_trainer(Export("m.pt", validate=True)).fit(Model(), loader(), DataLoader(points := Counted(0), 5))
    assert points.count == 20


FEATURES = {}


@pytest.mark.parametrize("kind", ["returns", "in place", "attribute", "global"])
def test_hooks_that_the_model_computes_with_stay(kind):
    def forward(self, x):
        return self.net(x) + (FEATURES["net"] if kind == "global" else self.feature)

    def clamp(layer, args, output):
        output.data.clamp_(max=50)

    model, x = module_of(forward, feature=0), rows()
    hooks = {
        "returns": lambda layer, args, output: output * 2,
        "in place": clamp,
        "attribute": lambda layer, args, output: setattr(model, "feature", output.sin()),
        "global": lambda layer, args, output: FEATURES.update(net=output.sin()),
    }
    model.net.register_forward_hook(hooks[kind])
    with torch.no_grad():
        model(x)  # which leaves the right feature for the example
    export_model(model, "m.pt", x)
    assert_matches("m.pt", model, rows(3) * 500)


def test_a_function_that_names_the_live_model_gets_the_replica():
    model = Classifier()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    export_model(model, "m.pt", rows(), method=lambda module, x: model(x))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_matches("m.pt", model, rows(3))


class Detector(Classifier):
    """It finds nothing before it has trained."""

    def __init__(self, best_only):
        super().__init__()
        self.net, self.best_only = nn.Linear(6, 1), best_only
        nn.init.constant_(self.net.bias, -1000)

    def forward(self, x):
        scores = self.net(x)[:, 0]
        return scores[scores > 0].max() if self.best_only else scores[scores > 0]

    def training_step(self, batch):
        return -self.net.bias.sum() * 1500


@pytest.mark.parametrize("best_only", [False, True])
def test_the_preflight_does_not_stop_a_detector_that_has_found_nothing_yet(best_only):
    model = Detector(best_only)
    with pytest.warns(ForgeWarning, match="empty|preflight waits"):
        make_trainer(Export("m.pt", inputs=rows())).fit(model, loader())
    torch.testing.assert_close(load_export("m.pt")(x := rows(3)), model(x))


def test_the_preflight_does_not_stop_a_run_for_a_call_that_only_training_makes():
    class Forced(Classifier):
        def forward(self, x, noise=0.0):
            return self.net(x + torch.randn_like(x) * noise if noise else x)

        def logits(self, x):
            return self(x, 0.1)

        def validation_step(self, batch):
            self(batch[0])

    with pytest.warns(ForgeWarning, match="evaluation may make another"):
        make_trainer(export := Export("m.pt")).fit(Forced(), loader(), loader())
    assert export.reports[0].passed


def test_a_resumed_run_skips_the_trial():
    class Random(Classifier):
        def forward(self, x):
            return self.net(x) + torch.rand(())

    first = make_trainer()
    first.fit(Random(), loader())
    first.save_checkpoint("first.ckpt")
    resumed = make_trainer(Export("m.pt"), max_epochs=2)
    with pytest.raises(ExportError, match="trained weights are saved"):
        resumed.fit(Random(), loader(), ckpt_path="first.ckpt")
    assert resumed.global_step == 8


def test_what_is_kept_does_not_grow_with_the_number_of_blocks():
    class Deep(Classifier):
        def __init__(self, depth):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(depth))

        def training_step(self, batch):
            return self(batch[0]).mean() + sum(block(batch[0]).mean() for block in self.blocks)

        def on_train_end(self):
            kept.append(sum(len(sample.calls) for sample in export._run.sampler.samples))

    kept = []
    for depth in (4, 40):
        make_trainer(export := Export("m.pt", preflight=False)).fit(Deep(depth), loader())
    assert kept[0] == kept[1] > 0
