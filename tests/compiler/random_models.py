"""LightningModules composed at random from kinds of block and from things that steps do.

All have the same widths, so that Inductor can reuse its kernels from one model to the next.
"""

import dataclasses
import random

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 4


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


BLOCKS = (
    *(Residual, Normalized, Dropping, BatchNormed, Checkpointed),
    *(WritesWithOut, WritesInPlace, WritesToData, Queued, Reassigns),
    *(TwoOutputs, StoresASingularValue, Teacher),
)
IDIOMS = (
    *("returns an idle head", "returns a singular value", "uses the head later", "breaks the graph"),
    *("logs", "logs an item", "reads what it logged", "overrides log", "calls a metric"),
    *("appends", "counts", "draws from its own generator", "freezes a block"),
    *("retains a gradient", "penalizes a gradient", "optimizes by hand"),
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    block: type
    depth: int
    side_by_side: bool
    idioms: tuple[str, ...]
    regions: str

    @classmethod
    def from_seed(cls, seed):
        rng = random.Random(seed)
        regions = rng.choice(["auto", "auto", "steps", "blocks"])
        block = BLOCKS[seed % len(BLOCKS)]
        idioms = tuple(rng.sample(IDIOMS, rng.randint(1, 3)))
        if block is Dropping:  # it has no layers, so it is no block; and a recomputation draws in another order
            regions, idioms = "auto", tuple(idiom for idiom in idioms if idiom != "penalizes a gradient")
        return cls(block, 4 if regions == "auto" else 2, rng.random() < 0.3, idioms, regions)

    def build(self):
        torch.manual_seed(0)
        return (Prefixing if "overrides log" in self.idioms else Composed)(self)


class Composed(pl.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.idioms, self.side_by_side = recipe.idioms, recipe.side_by_side
        self.stem, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.blocks = nn.ModuleList(recipe.block() for _ in range(recipe.depth))
        if recipe.block is Dropping:
            self.blocks = nn.ModuleList(map(nn.Sequential, self.blocks))
        self.blocks[1].requires_grad_("freezes a block" not in self.idioms)
        self.automatic_optimization = "optimizes by hand" not in self.idioms
        self.error, self.rng = torchmetrics.MeanAbsoluteError(), random.Random(0)
        self.history, self.count, self.prefix, self.retained = [], 0, "", None

    def forward(self, x):
        x = first = self.stem(x)
        total = 0
        for block in self.blocks:
            x = block(first if self.side_by_side else x)
            x = x[0] if isinstance(x, tuple) else x
            total = total + x if self.side_by_side else x
        return total, self.head(total)

    def training_step(self, batch, batch_idx):
        idioms, extras = self.idioms, {}
        if "penalizes a gradient" in idioms:
            batch = batch.clone().requires_grad_()
        features, predicted = self(batch)
        loss = features.tanh().square().mean()
        if "retains a gradient" in idioms:
            features.retain_grad()
            self.retained = features
        if "breaks the graph" in idioms:
            print(end="")
        if "uses the head later" in idioms and batch_idx >= 2:
            loss = loss + predicted.tanh().square().mean()
        if "returns an idle head" in idioms:
            extras["predicted"] = predicted
        if "returns a singular value" in idioms:
            extras["root"] = features.relu().sqrt()
        if "penalizes a gradient" in idioms:
            loss = loss + 0.01 * torch.autograd.grad(features.sum(), batch, create_graph=True)[0].tanh().square().mean()
        loss = self.keep_books(loss, features, batch)
        if self.automatic_optimization:
            return {"loss": loss, **extras}
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return extras

    def keep_books(self, loss, features, batch):
        idioms = self.idioms
        if "logs" in idioms or "overrides log" in idioms:
            self.prefix = "first_"
            self.log("loss", loss)
            self.prefix = "second_"
            self.log_dict({"twice": 2 * loss})
            self.prefix = ""
        if "logs an item" in idioms:
            self.log("item", loss.item())
        if "reads what it logged" in idioms:
            self.log("read", loss)
            loss = loss * self.trainer.callback_metrics["read"]
        if "calls a metric" in idioms:
            loss = loss + 0.1 * self.error(features, batch.detach())
        if "appends" in idioms:
            self.history.append(loss.detach())
            loss = loss + loss * self.history[0]
        if "counts" in idioms:
            self.count += 1
            loss = loss / self.count
        if "draws from its own generator" in idioms:
            loss = loss * self.rng.random()
        return loss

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
