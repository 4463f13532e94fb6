"""Ordinary steps: each is compared with the eager run, and its graphs are counted."""

import collections
import functools
import inspect

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_forge.callbacks.compile import Compile
from lightning_forge.errors import CompileError, ForgeWarning
from tests.compiler.models import Classifier, Counting, data, fit, fit_like_eager
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy
STEPS = {"regions": "steps"}


def accuracy():
    return torchmetrics.Accuracy("multiclass", num_classes=3)


class Logs(Classifier):
    def log_parts(self, logits):
        for index in range(3):
            self.log(f"logit_{index}", logits[:, index].mean(), sync_dist=True, batch_size=len(logits))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = functional.cross_entropy(logits, batch[1])
        self.log_parts(logits)
        self.log_dict({"plain": loss, "constant": 2.0}, on_epoch=True, prog_bar=True)
        self.log(name="before_penalty", value=loss)
        loss += logits.square().mean()
        return {"loss": loss, "size": len(logits)}


class Metrics(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy, self.twice, self.mean = accuracy(), accuracy(), torchmetrics.MeanMetric()
        scores = {"acc": accuracy(), "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro")}
        self.scores = torchmetrics.MetricCollection(scores)
        self.more = self.scores.clone(prefix="more_")

    def training_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1]
        loss = functional.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("first", self.twice(logits, labels))
        second = self.twice(-logits, labels)
        self.mean.update(loss)
        self.log("running", self.mean.compute())
        self.log_dict(self.scores(logits, labels))
        self.more.update(logits, labels)
        self.log_dict(self.more, on_step=False, on_epoch=True)
        return {"loss": loss, "second": second}


class Progress(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("step", self.global_step * 1.0)
        return self.loss(batch) * (1 + self.global_step + self.current_epoch + batch_idx) / 50


class Counters(Progress):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def training_step(self, batch, batch_idx):
        self.seen += len(batch[0])
        return super().training_step(batch, batch_idx) * self.seen / 10


class Outputs(Classifier):
    def __init__(self):
        super().__init__()
        self.outputs, self.by_name, self.accuracy = [], collections.defaultdict(list), accuracy()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = functional.cross_entropy(logits, batch[1])
        self.outputs.append({"loss": loss.detach(), "accuracy": self.accuracy(logits, batch[1])})
        self.by_name["logits"].extend([logits.detach()])
        return loss

    def on_train_epoch_end(self):
        self.log("mean", torch.stack([found["loss"] + found["accuracy"] for found in self.outputs]).mean())
        self.log("logits", torch.cat(self.by_name["logits"]).sum())
        self.outputs.clear()


def doubled(step):
    @functools.wraps(step)
    def wrapper(*args, **kwargs):
        return 2 * step(*args, **kwargs)

    return wrapper


class Decorated(Classifier):
    @doubled
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)


class DecoratedWithoutIndex(Classifier):
    @doubled
    def training_step(self, batch):
        return self.loss(batch)


class Checkpointed(Classifier):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


class CallsAChild(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        self.save_hyperparameters({"scale": 0.5})

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.net(batch[0].to(self.device)), batch[1]) * self.hparams.scale

    configure_optimizers = Classifier.configure_optimizers


@pytest.mark.parametrize(
    "model", [Classifier, Logs, Progress, Decorated, DecoratedWithoutIndex, Checkpointed, CallsAChild]
)
@pytest.mark.parametrize("regions", ["auto", "steps"])
def test_an_ordinary_step_has_one_graph(model, regions):
    backend = Counting()
    report, _ = fit_like_eager(model(), {"backend": backend, "fullgraph": True, "regions": regions}, max_epochs=3)
    assert (len(backend.graphs), backend.runs) == (1, 18)
    assert (report.graphs, report.graph_breaks, report.recompiles, report.fallbacks) == (1, (), (), ())
    assert (report.compiled == ("training_step",), report.compiled_share) == (regions == "steps", 1)


def test_a_counter_becomes_symbolic_after_one_recompile():
    report, _ = fit_like_eager(Counters(), STEPS | {"backend": "aot_eager"}, max_epochs=2, tolerance=1e-6)
    assert (report.graphs, report.graph_breaks, report.fallbacks) == (2, (), ())


@pytest.mark.parametrize("model", [Metrics, Outputs, Counters])
def test_by_default_bookkeeping_is_never_traced(model):
    report, _ = fit_like_eager(model(), {"fullgraph": True}, max_epochs=2)
    assert (report.compiled, report.graphs) == (("forward",), 1)
    assert (report.graph_breaks, report.recompiles, report.fallbacks) == ((), (), ())


class LogsInABlock(Classifier):
    @torch.enable_grad()
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("model", [Metrics, LogsInABlock])
def test_a_step_whose_logging_cannot_wait_runs_eagerly_around_its_compiled_forward_even_with_fullgraph(model):
    report, _ = fit_like_eager(model(), STEPS | {"fullgraph": True}, max_epochs=2)
    assert (report.compiled, report.recompiles) == (("forward",), ())
    assert [event.region for event in report.fallbacks] == ["training_step"]


@pytest.mark.parametrize(
    "arguments", [{"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}, {"precision": "64-true"}], ids=str
)
def test_trainer_settings(arguments):
    report, _ = fit_like_eager(Logs(), STEPS | {"fullgraph": True}, **arguments)
    assert report.graphs == 1


@pytest.mark.parametrize(
    "rate",
    [lambda self: self.optimizers().param_groups[0]["lr"], lambda self: self.lr_schedulers().get_last_lr()[0]],
    ids=["optimizer", "scheduler"],
)
@pytest.mark.parametrize("regions", ["auto", "steps"])
def test_logging_a_scheduled_learning_rate_leaves_the_optimizer_alone(rate, regions):
    class Scheduled(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("rate", rate(self))
            return self.loss(batch)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    report, _ = fit_like_eager(model := Scheduled(), {"regions": regions}, max_epochs=2)
    assert (report.compiled, report.graphs) == (("forward",), 1)
    assert not model.trainer.optimizers[0].param_groups[0]["capturable"]


def test_logging_now_and_then():
    class Sparing(Classifier):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx % 3 == 0 and self.global_step > 2:
                self.log("loss", loss)
            return loss

    report, _ = fit_like_eager(Sparing(), STEPS, max_epochs=3)
    assert (report.graphs <= 3, report.fallbacks, report.graph_breaks) == (True, (), ())


def test_a_short_last_batch_recompiles_once():
    report, _ = fit_like_eager(Logs(), STEPS, train=data(22), max_epochs=3)
    (recompile,) = report.recompiles
    assert report.graphs == 2
    assert "batch[0]" in recompile.reason
    assert recompile.file == __file__


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
def test_varying_lengths(dynamic, graphs):
    class Pooled(Classifier):
        def forward(self, x):
            return super().forward(x).mean(1)

    batches = [(torch.randn(2, length, 4), torch.tensor([0, 1])) for length in range(5, 17)]
    report, _ = fit_like_eager(Pooled(), {"dynamic": dynamic}, train=DataLoader(batches, batch_size=None))
    assert report.graphs == graphs


def test_several_dataloaders():
    class PerLoader(Classifier):
        def __init__(self):
            super().__init__()
            self.outputs = [[], []]

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            loss = self.loss(batch)
            self.outputs[dataloader_idx].append(loss)
            self.log("val_loss", loss)

    model = PerLoader()
    report, eager = fit_like_eager(model, {"fullgraph": True}, val=[data(), data(8)], max_epochs=2)
    torch.testing.assert_close(model.outputs, eager.outputs)
    assert (report.graphs <= 4, report.recompiles) == (True, ())


def test_stages_in_any_sequence_reuse_their_graphs():
    def stages(model, *callbacks):
        results = []
        for stage in ("test", "fit", "predict", "validate", "fit", "test", "validate", "predict"):
            results.append(
                getattr(make_trainer(*callbacks, limit_val_batches=2 * (stage != "fit")), stage)(model, data())
            )
        return results

    backend, model, eager = Counting(), Classifier(), Classifier()
    eager.load_state_dict(model.state_dict())
    torch.testing.assert_close(stages(model, Compile(backend=backend, fullgraph=True)), stages(eager), rtol=0, atol=0)
    assert len(backend.graphs) == 2
    assert vars(model).keys() == vars(eager).keys()


class Printing(Classifier):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        print(end="")
        loss = functional.cross_entropy(logits, batch[1])
        self.log("loss", loss.item())
        return loss


@pytest.mark.parametrize(("model", "regions"), [(Classifier, "steps"), (Printing, "steps"), (Printing, "auto")])
def test_ten_models_in_one_process(model, regions):
    for blocks in range(10):
        backend = Counting()
        fit(model(blocks % 2), Compile(backend=backend, regions=regions), max_steps=1)
        assert len(backend.graphs) == backend.runs == 1


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def test_a_graph_break_is_reported_at_its_line():
    report, _ = fit_like_eager(Printing(), STEPS, max_epochs=2)
    line = line_of(Printing.training_step, "print(")
    assert [(event.file, event.line) for event in report.graph_breaks] == [(__file__, line)]
    assert "print" in report.graph_breaks[0].reason
    assert f"{__file__}:{line}" in str(report)
    assert report.compiled == ("forward",)


def test_fullgraph_names_the_line_of_the_break():
    with pytest.raises(CompileError, match=rf"{__file__}:{line_of(Printing.training_step, 'print(')}"):
        fit(Printing(), Compile(backend="eager", fullgraph=True, **STEPS))


class MetricInLoss(Metrics):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return functional.cross_entropy(logits, batch[1]) * (2 - self.accuracy(logits, batch[1]))


class MetricAsLoss(Classifier):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        return self.error(self(batch[0]), batch[0][:, :3].contiguous())


class ReadsMetricState(Metrics):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean.update(loss.detach())
        return loss / self.mean.weight


class BranchesOnMetric(Metrics):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return functional.cross_entropy(logits, batch[1]) * (1 if self.accuracy(logits, batch[1]) else 3)


class StoresMetric(Metrics):
    def __init__(self):
        super().__init__()
        self.state = {}

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.last = self.accuracy(logits, batch[1])
        self.state["pair"] = (self.last, 1)
        return functional.cross_entropy(logits, batch[1])

    def on_train_batch_end(self, *args):
        self.log("stored", self.last + self.state["pair"][0])


@pytest.mark.parametrize("model", [MetricInLoss, MetricAsLoss, ReadsMetricState, BranchesOnMetric, StoresMetric])
def test_a_step_that_uses_a_metrics_value_gets_the_real_one(model):
    report, _ = fit_like_eager(model(), STEPS, max_epochs=2)
    assert 1 <= report.graphs <= 4


def test_bookkeeping_works_where_dynamo_is_switched_off():
    with torch.compiler.set_stance("force_eager"), pytest.warns(ForgeWarning, match="Nothing was compiled"):
        fit_like_eager(ReadsMetricState())


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(optimizer):
                loss = sign * (self.critic(self.generator(torch.randn(4, 2))) - self.critic(batch[0])).mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
            self.log(f"loss_{sign}", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.generator, self.critic)]


@pytest.mark.parametrize("regions", ["auto", "steps"])
def test_manual_optimization_compiles_the_networks(regions):
    backend = Counting()
    report, _ = fit_like_eager(Gan(), {"backend": backend, "fullgraph": True, "regions": regions}, max_epochs=2)
    assert report.compiled == ("generator", "critic")
    assert backend.runs == 12 * 6
    assert report.graphs <= 5
    assert ["manual optimization" in event.reason for event in report.fallbacks] == [True] * (regions == "steps")


@pytest.mark.filterwarnings("ignore:.*`dataloader_iter`")
@pytest.mark.parametrize("regions", ["auto", "steps"])
def test_networks_are_compiled_when_they_are_called_through_other_methods(regions):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(4, 2), nn.Linear(2, 4)

        def encode(self, x):
            return self.encoder(x)

        def forward(self, x):
            return self.decoder(self.encode(x))

    class Fetching(Classifier):
        def __init__(self):
            super().__init__()
            self.coder = Coder()

        def training_step(self, dataloader_iter):
            batch, *_ = next(dataloader_iter)
            self.log("loss", loss := self.coder.encode(batch[0]).square().mean(), batch_size=4)
            return loss

    report, _ = fit_like_eager(Fetching(), {"regions": regions})
    assert (report.compiled, report.graphs) == (("coder.encode",), 1)


def test_a_value_that_changes_every_step_stops_the_recompiles():
    class Window(Classifier):
        def __init__(self):
            super().__init__()
            self.weights = []

        def on_train_batch_start(self, *args):
            self.weights.append(torch.rand(()))

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * torch.stack(self.weights).mean()

    backend = Counting()
    with pytest.warns(ForgeWarning, match=r"keeps changing.*self\.weights"):
        report, _ = fit_like_eager(Window(), STEPS | {"backend": backend}, max_epochs=3)
    assert (len(backend.graphs), backend.runs) == (3, 18)
    assert not report.recompile_limit_hit


def test_a_value_that_changes_every_epoch_ends_with_the_networks_compiled():
    class Named(Classifier):
        def on_train_epoch_start(self):
            self.label = "x" * (self.current_epoch + 1)

        def training_step(self, batch, batch_idx):
            self.log(self.label, loss := self.loss(batch))
            return loss

    with pytest.warns(ForgeWarning, match="keeps changing.*self.label"):
        report, _ = fit_like_eager(Named(), STEPS, max_epochs=4)
    assert report.compiled == ("training_step", "forward")
    assert report.fallbacks[0].file == __file__


def test_too_many_static_shapes_warn_once():
    batches = [(torch.randn(rows, 4), torch.zeros(rows, dtype=torch.long)) for rows in range(2, 8)]
    with torch._dynamo.config.patch(recompile_limit=3), pytest.warns(ForgeWarning, match="dynamic=True") as caught:
        report, _ = fit_like_eager(Classifier(), {"dynamic": False}, train=DataLoader(batches, batch_size=None))
    assert (report.graphs, report.recompile_limit_hit) == (3, True)
    assert sum(warning.category is ForgeWarning for warning in caught) == 1


def test_a_break_in_a_loop_leaves_the_submodules_compiled():
    class Looping(CallsAChild):
        def training_step(self, batch, batch_idx):
            loss = 0
            for shift in range(2):
                loss = loss + self.net(batch[0] + shift).square().mean()
                self.log(f"loss_{shift}", loss.item())
            return loss

    backend = Counting()
    report, _ = fit_like_eager(Looping(), STEPS | {"backend": backend})
    assert "net" in report.compiled
    assert backend.runs >= 10
    assert report.graph_breaks[0].line == line_of(Looping.training_step, ".item()")


@pytest.mark.parametrize("regions", ["auto", "steps"])
def test_disable_is_honoured(regions):
    class Partly(Classifier):
        @torch.compiler.disable
        def penalty(self, x):
            return self.stem.weight.sin().mean()

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.penalty(batch[0])

        @torch.compiler.disable
        def validation_step(self, batch, batch_idx):
            self.log("val", self(batch[0]).cos().mean())

    backend = Counting()
    report, _ = fit_like_eager(Partly(), {"backend": backend, "regions": regions}, val=data())
    assert (backend.count("sin"), backend.runs, report.compiled) == (0, 6, ("forward",))


class OwnWeights(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := functional.cross_entropy(batch[0] @ self.weight, batch[1]))
        return loss

    configure_optimizers = Classifier.configure_optimizers


class OwnWeightsInForward(OwnWeights):
    def forward(self, x):
        return x @ self.weight

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])


class ReadsALayersWeight(CallsAChild):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 3, bias=False)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(batch[0] @ self.net.weight.T, batch[1])


class RunsLayersOneByOne(CallsAChild):
    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(functools.reduce(lambda x, layer: layer(x), self.net, batch[0]), batch[1])


class FindsItsNetworkByName(Classifier):
    def training_step(self, batch, batch_idx):
        return self.get_submodule("stem")(batch[0]).square().mean()


@pytest.mark.parametrize(
    ("model", "compiled"),
    [
        (OwnWeights, "training_step"),
        (OwnWeightsInForward, "forward"),
        (ReadsALayersWeight, "training_step"),
        (RunsLayersOneByOne, "net.0 net.1 net.3"),
        (FindsItsNetworkByName, "stem"),
    ],
)
def test_the_work_is_compiled_however_the_step_reaches_it(model, compiled):
    report, _ = fit_like_eager(model())
    assert (" ".join(report.compiled), report.compiled_share) == (compiled, 1)


def test_a_network_that_is_called_both_directly_and_through_forward_keeps_its_graphs_from_fit_to_fit():
    class Twice(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.stem(batch[0]).mean()

    model, callback = Twice(), Compile(backend="eager")
    for _ in range(2):
        fit(model, callback, max_steps=1)
    assert (callback.report.compiled, callback.report.graphs) == (("forward", "stem"), 2)
