"""LightningModules composed at random from kinds of block, from habits of steps, and from `idioms`.

All have the same widths, so that Inductor can reuse its kernels from one model to the next.
"""

import dataclasses
import random
import re

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_forge import Compile
from tests.compiler import idioms
from tests.compiler.idioms import WIDTH
from tests.helpers import make_trainer


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Normalized(Residual):
    def forward(self, x):
        return super().forward(functional.layer_norm(x, (WIDTH,)))


class Dropping(nn.Module):
    """Its backward pass is elementwise, so Inductor is tempted to write a result over the weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH, WIDTH) + 0.5)

    def forward(self, x):
        return functional.dropout(x * self.weight, 0.25)


class BatchNormed(Residual):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


class WritesWithOut(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.ones(WIDTH, WIDTH))

    def forward(self, x):
        with torch.no_grad():
            torch.add(self.state, x, alpha=0.1, out=self.state)
        return super().forward(x) * self.state.clone()


class WritesInPlace(WritesWithOut):
    def forward(self, x):
        self.state.add_(x.detach(), alpha=0.1)
        return Residual.forward(self, x)


class Queued(WritesWithOut):
    """It uses the old value of a buffer that it then overwrites, as a contrastive queue does."""

    def forward(self, x):
        y = Residual.forward(self, x) * self.state.clone()
        self.state.copy_(x.detach().cos())
        return y


class WritesToData(WritesWithOut):
    def forward(self, x):
        self.state.data.add_(x.detach(), alpha=0.1)
        return Residual.forward(self, x)


class Reassigns(WritesWithOut):
    def forward(self, x):
        self.state = self.state + 0.1 * x.detach()
        return Residual.forward(self, x)


class TwoOutputs(Residual):
    """Nobody uses the second output."""

    def __init__(self):
        super().__init__()
        self.side = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return super().forward(x), self.side(x)


class StoresASingularValue(Residual):
    """What it stores has an infinite derivative, and is not in the loss."""

    def forward(self, x):
        self.spread = x.relu().sqrt()
        return super().forward(x)


class Teacher(TwoOutputs):
    def forward(self, x):
        return Residual.forward(self, x) + self.side(x).detach()


class Checkpointed(Residual):
    def forward(self, x):
        return checkpoint(Residual.forward, self, x, use_reentrant=False)


class SometimesCausal(Residual):
    """Blocks of one class and size that compute different functions."""

    def __init__(self):
        super().__init__()
        self.causal = torch.rand(()).item() < 0.5

    def forward(self, x):
        query = self.linear(x)[None]
        return x + functional.scaled_dot_product_attention(query, query, query, is_causal=self.causal)[0]


BLOCKS = (
    *(Residual, Normalized, Dropping, BatchNormed, Checkpointed, SometimesCausal),
    *(WritesWithOut, WritesInPlace, WritesToData, Queued, Reassigns),
    *(TwoOutputs, StoresASingularValue, Teacher),
)
HABITS = (
    *("returns an idle head", "returns a singular value", "uses the head later", "breaks the graph"),
    *("logs", "logs an item", "reads what it logged", "overrides log", "calls a metric"),
    *("appends", "counts", "draws from its own generator", "freezes a block"),
    *("retains a gradient", "penalizes a gradient", "optimizes by hand"),
    *("logs its learning rate", "sets its learning rate"),
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    block: type
    depth: int
    regions: str
    side_by_side: bool = False
    habits: tuple[str, ...] = ()
    in_step: tuple[str, ...] = ()
    in_network: tuple[str, ...] = ()

    @classmethod
    def from_seed(cls, seed):
        rng = random.Random(seed)
        regions, side_by_side = rng.choice(["auto", "auto", "auto", "steps", "blocks"]), rng.random() < 0.3
        habits = tuple(rng.sample(HABITS, rng.randint(0, 3)))
        in_step, in_network = (tuple(rng.sample(list(idioms.IDIOMS), rng.randint(0, 2))) for _ in range(2))
        return cls(BLOCKS[seed % len(BLOCKS)], 2, regions, side_by_side, habits, in_step, in_network)

    def build(self):
        torch.manual_seed(0)
        random.seed(0)
        return (Prefixing if "overrides log" in self.habits else Composed)(self)


class Composed(pl.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.habits, self.side_by_side = recipe.habits, recipe.side_by_side
        self.stem, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.blocks = nn.ModuleList(recipe.block() for _ in range(recipe.depth))
        if recipe.block is Dropping:
            self.blocks = nn.ModuleList(map(nn.Sequential, self.blocks))
        self.blocks[1:].requires_grad_("freezes a block" not in self.habits)
        self.in_step, self.parts = recipe.in_step, idioms.Parts() if recipe.in_step else None
        self.network = idioms.Network(recipe.in_network) if recipe.in_network else nn.Identity()
        self.automatic_optimization = "optimizes by hand" not in self.habits
        self.error, self.rng = torchmetrics.MeanAbsoluteError(), random.Random(0)
        self.has_head = any("head" in habit for habit in self.habits)
        self.history, self.count, self.prefix, self.retained = [], 0, "", None

    def forward(self, x):
        x = first = self.stem(x)
        total = 0 if self.blocks else x
        for block in self.blocks:
            x = block(first if self.side_by_side else x)
            x = x[0] if isinstance(x, tuple) else x
            total = total + x if self.side_by_side else x
        return total, self.head(total) if self.has_head else None

    def training_step(self, batch, batch_idx):
        habits, extras = self.habits, {}
        if "penalizes a gradient" in habits:
            batch = batch.clone().requires_grad_()
        if "logs its learning rate" in habits:
            self.log("rate", self.optimizers().param_groups[0]["lr"])
        if "sets its learning rate" in habits:
            self.optimizers().param_groups[0]["lr"] = 0.05 / (1 + batch_idx)
        features, predicted = self(batch)
        result = self.network(features.tanh())
        for name in self.in_step:
            result = idioms.IDIOMS[name](self.parts, result.tanh())
        loss = result.tanh().square().mean()
        if "retains a gradient" in habits:
            features.retain_grad()
            self.retained = features
        if "breaks the graph" in habits:
            print(end="")
        if "uses the head later" in habits and batch_idx >= 2:
            loss = loss + predicted.tanh().square().mean()
        if "returns an idle head" in habits:
            extras["predicted"] = predicted
        if "returns a singular value" in habits:
            extras["root"] = features.relu().sqrt()
        if "penalizes a gradient" in habits:
            loss = loss + 0.01 * torch.autograd.grad(features.sum(), batch, create_graph=True)[0].tanh().square().mean()
        loss = self.keep_books(loss, features, batch)
        if self.automatic_optimization:
            return {"loss": loss, **extras}
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return extras

    def keep_books(self, loss, features, batch):
        habits = self.habits
        if "logs" in habits or "overrides log" in habits:
            self.prefix = "first_"
            self.log("loss", loss)
            self.prefix = "second_"
            self.log_dict({"twice": 2 * loss})
            self.prefix = ""
        if "logs an item" in habits:
            self.log("item", loss.item())
        if "reads what it logged" in habits:
            self.log("read", loss)
            loss = loss * self.trainer.callback_metrics["read"]
        if "calls a metric" in habits:
            loss = loss + 0.1 * self.error(features, batch.detach())
        if "appends" in habits:
            self.history.append(loss.detach())
            loss = loss + loss * self.history[0]
        if "counts" in habits:
            self.count += 1
            loss = loss / self.count
        if "draws from its own generator" in habits:
            loss = loss * self.rng.random()
        return loss

    def on_train_batch_end(self, *args):
        for parts in filter(lambda part: isinstance(part, idioms.Parts), self.children()):
            parts.rate += 0.1

    def configure_optimizers(self):
        # With weight decay, a zero gradient moves a weight that no gradient leaves alone.
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.5)


class Prefixing(Composed):
    def log(self, name, *args, **kwargs):
        super().log(self.prefix + name, *args, **kwargs)


class Trajectory(pl.Callback):
    """All that can be seen of the model after each step."""

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.steps.append(
            {
                "state": {name: tensor.clone() for name, tensor in model.state_dict().items()},
                "gradients": {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None},
                "logged": dict(trainer.callback_metrics),
                "returned": dict(outputs or {}),
                "python": [*model.history, model.count, model.rng.getstate()[1][-1], model.error.update_count],
                "retained": [] if model.retained is None else [model.retained.grad],
            }
        )


def train(recipe, *callbacks):
    model, trajectory = recipe.build(), Trajectory()
    batches = torch.utils.data.DataLoader(torch.randn(4 * WIDTH, WIDTH), batch_size=WIDTH)
    make_trainer(trajectory, *callbacks).fit(model, batches)
    return trajectory.steps


def assert_trains_like_eager(recipe, backend):
    # Scalar kernels build faster, and the tensors are too small for vector instructions anyway.
    options = {"cpp.simdlen": 1} if backend == "inductor" else None
    callback = Compile(regions=recipe.regions, backend=backend, options=options)
    expected, actual = train(recipe), train(recipe, callback)
    print(recipe, callback.report, sep="\n")
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert callback.report.graphs or recipe.regions == "blocks"
    reasons = [event.reason for event in callback.report.fallbacks if "linalg.cholesky" not in event.reason]
    assert not [reason for reason in reasons if re.search("could not be compiled|raised|differs from eager", reason)]
