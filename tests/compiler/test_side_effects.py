"""A compiled step cannot tell that its bookkeeping is kept out of the graph."""

import collections
import copy
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics

from lightning_forge import Compile
from tests.compiler.models import Classifier, data, fit, fit_like_eager

# Some of these steps fall back to their submodules, and say so.
pytestmark = pytest.mark.filterwarnings("ignore::lightning_forge.errors.ForgeWarning")


class Stepping(Classifier):
    def __init__(self, step):
        super().__init__(blocks=0)
        self.step, self.error = step, torchmetrics.MeanSquaredError()
        self.losses = [torch.ones(())]
        self.helper = {"same list": self.losses}
        self.rng, self.prefix = random.Random(3), ""

    def training_step(self, batch, batch_idx):
        return self.step(self, self(batch[0]), batch[0][:, :3].contiguous())


def list_under_another_name(self, output, target):
    self.losses.append((loss := output.square().mean()).detach())
    return loss * self.helper["same list"][-1] / torch.stack(self.losses).mean()


def metric_is_a_tensor(self, output, target):
    terms = [self.error(output, target), output.square().mean()]
    return sum(term for term in terms if isinstance(term, torch.Tensor))


def metric_as_the_loss(self, output, target):
    return collections.OrderedDict(loss=self.error(output, target))


def metric_setting_changed_afterwards(self, output, target):
    self.error.squared = False
    self.log("root", self.error(output, target))
    self.error.squared = True
    return output.square().mean()


def composed_metric(self, output, target):
    self.error(output, target)
    self.log("twice", (self.error * 2).compute())
    return output.square().mean()


def copied_metric(self, output, target):
    self.log("copy", copy.deepcopy(self.error)(output.detach(), target))
    return output.square().mean() * (1 + self.error.update_count)


def reads_what_it_logged(self, output, target):
    self.log("size", output.abs().mean())
    return output.square().mean() * self.trainer.callback_metrics["size"]


def own_generator(self, output, target):
    return output.square().mean() * self.rng.random()


def shuffles(self, output, target):
    random.shuffle(columns := [0, 1, 2])
    return (output[:, columns] - target * random.choice([1, 2, 3])).square().mean()


def numpy_generator(self, output, target):
    return output.square().mean() * np.random.uniform(1, 2)


def logs_what_can_be_logged(self, output, target):
    for name, value in {"loss": output.mean(), "errors": output}.items():
        try:  # noqa: SIM105
            self.log(name, value)
        except ValueError:
            pass
    return output.square().mean()


def logs_a_metric_and_updates_it(self, output, target):
    self.error(output, target)
    self.log("error", self.error)
    self.error(-output, target)
    return output.square().mean()


class Seeding(pl.Callback):
    def on_fit_start(self, trainer, pl_module):
        pl.seed_everything(0, verbose=False)


@pytest.mark.parametrize(
    "step",
    [
        *(list_under_another_name, reads_what_it_logged, own_generator, shuffles, numpy_generator),
        *(metric_is_a_tensor, metric_as_the_loss, metric_setting_changed_afterwards, composed_metric, copied_metric),
        *(logs_what_can_be_logged, logs_a_metric_and_updates_it),
    ],
)
@pytest.mark.heavy
def test_the_step_sees_what_it_sees_in_eager(step):
    report, _ = fit_like_eager(
        Stepping(step), train=data(16), settings={"regions": "steps"}, callbacks=lambda: [Seeding()], tolerance=1e-6
    )
    assert report.graphs


@pytest.mark.heavy
def test_an_overridden_log_reads_the_module_as_it_is_at_the_call():
    class Prefixing(Stepping):
        def log(self, name, *args, **kwargs):
            super().log(self.prefix + name, *args, **kwargs)

    def step(self, output, target):
        self.prefix = "train_"
        self.log_dict({"loss": (loss := output.square().mean())})
        self.prefix = ""
        return loss

    _, logged, _ = fit(Prefixing(step), Compile(backend="eager", regions="steps", fullgraph=True), train=data(8))
    assert list(logged) == ["train_loss"]


@pytest.mark.heavy
def test_what_was_logged_before_an_error_is_kept():
    def step(self, output, target):
        self.log("before", output.mean())
        raise KeyError

    with pytest.raises(KeyError):
        fit(model := Stepping(step), Compile(backend="eager", regions="steps"))
    assert list(model.trainer.fit_loop.epoch_loop._results) == ["training_step.before"]


@pytest.mark.slow
def test_a_thousand_logging_calls_are_one_graph():
    def step(self, output, target):
        loss = output.square().mean()
        for number in range(1000):
            self.log(f"key{number}", loss if number % 100 == 0 else float(number))
        return loss

    report, _ = fit_like_eager(Stepping(step), {"regions": "steps"}, train=data(4))
    assert (report.graphs, report.graph_breaks, report.fallbacks) == (1, (), ())
