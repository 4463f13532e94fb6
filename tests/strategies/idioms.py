"""Ordinary things that modules do to their weights and gradients, each as a module that trains under DDP."""

import copy
import io
from types import MappingProxyType

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning, EMAWeightAveraging, ModelPruning
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_forge.strategies.fsdp2.layout import LARGE

WIDTH, STEPS = 5, 3  # five rows do not split evenly
ROWS = LARGE // WIDTH + 1
DATA = torch.randn(STEPS, 4, WIDTH, generator=torch.Generator().manual_seed(3))
IDIOMS = {}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def network(block=Block):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), block(), block(), nn.Linear(WIDTH, WIDTH))


class Plain(pl.LightningModule):
    """`seen` collects numbers that must be the same too."""

    block, trainer_arguments = Block, {}

    def __init_subclass__(cls):
        if cls.__module__ == __name__:
            IDIOMS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.seen = []
        self.net = network(self.block)
        self.prepare()

    def prepare(self):
        pass

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.mse_loss(self(batch), batch.flip(1))

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.see(F.mse_loss(self(batch), batch))

    def see(self, value):
        self.seen.append(float(value.detach()))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, eps=1e-3, weight_decay=0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(DATA[:, self.global_rank :: self.trainer.world_size], batch_size=None)

    val_dataloader = train_dataloader


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.before_step()
        self.optimizers().step()
        self.after_step()

    def before_step(self):
        pass

    def after_step(self):
        pass


# Writes to weights


class Teacher(Plain):
    def prepare(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def update(self, average, weight):
        average.lerp_(weight, 0.5)

    def loss(self, batch):
        with torch.no_grad():
            for average, weight in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                self.update(average, weight)
        return F.mse_loss(self.net(batch), self.teacher(batch) + 1)


class TeacherByData(Teacher):
    def update(self, average, weight):
        average.data = average.data * 0.5 + weight.data * 0.5


class TeacherCopiedLate(Plain):
    def on_fit_start(self):
        vars(self)["teacher"] = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teacher.parameters()), list(self.net.parameters()), 0.5)

    def loss(self, batch):
        return F.mse_loss(self.net(batch), self.teacher(batch) + 1)


class ClipsWeights(Manual):
    def after_step(self):
        for weight in self.parameters():
            weight.data.clamp_(-0.2, 0.2)


class NormalizesInAHook(Plain):
    @torch.no_grad()
    def on_train_batch_start(self, *_):
        for layer in (self.net[0], self.net[1].up):
            layer.weight.copy_(F.normalize(layer.weight, dim=0))


class WritesThroughViews(Plain):
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        weight = self.net[1].up.weight
        weight[6].zero_()
        weight.view(-1)[::9] = 0.3
        weight.data[:, 1].mul_(0.5)
        weight.mul_(torch.arange(WIDTH) != 3)


class Constrained(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.bias.clamp_(-0.1, 0.1)
        self.up.weight.data = torch.renorm(self.up.weight.data, 2, 0, 0.4)
        self.down.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class BlockWritesToItself(Plain):
    block = Constrained


class LoadsItsBestWeights(Plain):
    def on_train_epoch_start(self):
        self.best = copy.deepcopy(self.state_dict())

    def on_train_epoch_end(self):
        self.load_state_dict({key: (value + self.best[key]) / 2 for key, value in self.state_dict().items()})


class Reinitializes(Plain):
    def on_train_epoch_end(self):
        torch.manual_seed(1)
        self.net[2].up.reset_parameters()


class Prunes(Plain):
    def configure_callbacks(self):
        return ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)


class AveragesWeights(Plain):
    def configure_callbacks(self):
        return EMAWeightAveraging(decay=0.5)


# Manual optimization


class TwoOptimizers(Manual):
    def prepare(self):
        self.critic = network()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1, momentum=0.5) for part in (self.net, self.critic)]

    def critic_loss(self, real, fake):
        return (F.softplus(self.critic(fake)) + F.softplus(-self.critic(real))).mean()

    def training_step(self, batch):
        losses = (
            lambda: F.softplus(-self.critic(self.net(batch))).mean(),
            lambda: self.critic_loss(batch, self.net(batch).detach()),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


def penalty(net, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return (gradient.norm(dim=1) - 1).square().mean()


class CriticWithPenalty(TwoOptimizers):
    def critic_loss(self, real, fake):
        return penalty(self.critic, (real + fake) / 2) + super().critic_loss(real, fake)


class ZeroesThroughTheModule(Manual):
    def training_step(self, batch):
        loss = self.loss(batch)
        self.zero_grad(set_to_none=False)
        self.manual_backward(loss)
        self.optimizers().step()


class ClipsWithTorch(Manual):
    def before_step(self):
        self.see(nn.utils.clip_grad_norm_(self.parameters(), 0.05))


class ClipsValues(Manual):
    def before_step(self):
        nn.utils.clip_grad_value_(self.parameters(), 0.01)


class TwoBackwardPasses(Manual):
    def training_step(self, batch):
        self.optimizers().zero_grad()
        output = self(batch)
        self.manual_backward(output.square().mean(), retain_graph=True)
        self.manual_backward(output.sin().mean())
        self.optimizers().step()


class SharpnessAware(Manual):
    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        norm = torch.stack([weight.grad.norm() for weight in self.parameters()]).norm()
        steps = [0.1 * weight.grad / norm for weight in self.parameters()]
        for weight, step in zip(self.parameters(), steps, strict=True):
            weight.data += step
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        for weight, step in zip(self.parameters(), steps, strict=True):
            weight.data -= step
        self.optimizers().step()


# Gradients


class GradientPenalty(Plain):
    def loss(self, batch):
        return super().loss(batch) + penalty(self.net, batch)


class PenalizesWeightGradients(Plain):
    def loss(self, batch):
        loss = super().loss(batch)
        gradients = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)


class PenalizesWeights(Plain):
    def loss(self, batch):
        size = sum(weight.abs().sum() + weight.norm() for weight in self.parameters())
        return super().loss(batch) + 0.01 * batch.abs().mean() * size


class LogsGradientNorms(Plain):
    trainer_arguments = MappingProxyType({"gradient_clip_val": 0.1, "accumulate_grad_batches": 2})

    def on_before_optimizer_step(self, optimizer):
        for order in (2, "inf"):
            self.seen += [float(value) for value in grad_norm(self, order).values()]


class EditsGradients(Plain):
    def on_before_optimizer_step(self, optimizer):
        self.net[1].up.weight.grad[2] = 0
        self.net[1].down.weight.grad -= self.net[1].down.weight.grad.mean(0)
        self.net[2].up.weight.grad = None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        total = torch.zeros_like(weight)
        total += gradient.T @ x
        return -gradient @ weight, total


class GivesAWeightToAFunction(Plain):
    def loss(self, batch):
        return Reversed.apply(self(batch), self.net[1].up.weight).square().mean()


# What the constructor attaches to parameters


class ListsItsGroupsEarly(Plain):
    def prepare(self):
        self.slow = tuple(self.net[1].parameters())
        self.slow_ids = {id(weight) for weight in self.slow}

    def configure_optimizers(self):
        rest = [weight for weight in self.parameters() if id(weight) not in self.slow_ids]
        return torch.optim.SGD([{"params": self.slow, "lr": 0.01}, {"params": rest}], 0.1)


class HooksGradients(Plain):
    def prepare(self):
        for layer in (self.net[0], self.net[1].up):
            layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) * torch.ones_like(gradient).tril())
            layer.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.clamp_(0, 1) is None or None)


class MarksWeights(Plain):
    def prepare(self):
        self.net[0].weight.no_decay = self.net[1].up.weight.no_decay = True

    def configure_optimizers(self):
        decays = [
            {"params": [each], "weight_decay": 0.5 * (not hasattr(each, "no_decay"))} for each in self.parameters()
        ]
        return torch.optim.SGD(decays, 0.1)


class CallsItselfBeforeTheOptimizer(Plain):
    def configure_optimizers(self):
        self.see(self(DATA[0]).sum())
        return super().configure_optimizers()


# Ranks that take different paths


class HeadForEachRank(Plain):
    def head(self):
        return nn.Linear(WIDTH, WIDTH)

    def prepare(self):
        self.heads = nn.ModuleList(self.head() for _ in range(4))

    def loss(self, batch):
        return self.heads[(self.global_rank + self.global_step % 2) % 4](self.net(batch)).square().mean()


class BlockForEachRank(HeadForEachRank):
    def head(self):
        return Block()


class ChoosesAmongLosses(BlockForEachRank):
    def loss(self, batch):
        features = self.net(batch)
        return [head(features).square().mean() for head in self.heads][self.global_rank]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 6), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(1).max(1)
        return x + torch.stack(
            [share * self.experts[index](row) for share, index, row in zip(shares, chosen, x, strict=True)]
        )


class ExpertsInsideBlocks(Plain):
    block = Mixture


class PenalizesAllExperts(ExpertsInsideBlocks):
    """Every weight gets a gradient on every rank, but in another order."""

    def loss(self, batch):
        return super().loss(batch) + 0.01 * sum(weight.square().sum() for weight in self.parameters())


class SkipsBlocks(Plain):
    def prepare(self):
        self.more = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for index, block in enumerate(self.more):
            x = x if index == (self.global_rank + self.global_step) % 4 else block(x)
        return self.net(x)


class GeneratesForAsLongAsItTakes(Plain):
    def validation_step(self, batch):
        for _ in range(1 + 2 * self.global_rank):
            batch = self(batch)
        self.see(batch.sum())
        self.log("total", batch.sum(), sync_dist=True, batch_size=1)


class LooksOnRankZero(Plain):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            torch.save(self.state_dict(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            for value in (self(DATA[0]).sum(), self.net[1].up.weight.norm(), saved["net.2.up.weight"].sum()):
                self.see(value)


# Layers


class LargeAndTied(Plain):
    def prepare(self):
        self.table, self.head = nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS)
        self.head.weight = self.table.weight

    def loss(self, batch):
        tokens = (batch[:, 0].abs() * 9000).long()
        return F.cross_entropy(self.head(self.net(self.table(tokens))[None])[0].div_(4), tokens)


class UsesALargeWeightDirectly(Plain):
    def prepare(self):
        self.table, self.positions = nn.Embedding(ROWS, WIDTH), nn.Parameter(torch.randn(ROWS, WIDTH))

    def loss(self, batch):
        tokens = (batch[:, 0].abs() * 9000).long()
        features = self.net(self.table(tokens) + self.positions[: len(batch)])
        return F.cross_entropy(F.linear(features, self.table.weight) / 4, tokens)


class Positions(nn.Embedding):
    def forward(self, count):
        return self.weight[:count]


class LayerReturnsItsRows(Plain):
    def prepare(self):
        self.positions = Positions(ROWS, WIDTH)

    def forward(self, x):
        return self.net(x * self.positions(len(x)))


class CallsInsideABlock(Plain):
    def loss(self, batch):
        return super().loss(batch) + self.net[1].up(batch).square().mean()


class SharesBetweenBlocks(Plain):
    def prepare(self):
        self.net[2].up.weight = self.net[1].up.weight
        self.net.append(self.net[1])
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.net(x) / self.temperature


class Recomputes(Plain):
    def forward(self, x):
        x = checkpoint(self.net[1], self.net[0](x), use_reentrant=False)
        return checkpoint(self.net[2:], x, use_reentrant=False)


class Normalized(Block):
    def __init__(self):
        super().__init__()
        self.up = nn.utils.parametrizations.spectral_norm(self.up)
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)  # with so few rows, a small one lets rounding errors explode

    def forward(self, x):
        return super().forward(x + self.norm(torch.cat([x, x.flip(1)]))[: len(x)])


class HasBuffers(Plain):
    block = Normalized


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[1])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[1], optimizer, lr=0.01)


class UnfreezesLater(Plain):
    def configure_callbacks(self):
        return Unfreeze()

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.02, eps=1e-3)

    def train_dataloader(self):  # DDP does not average a layer that was frozen when it started
        return torch.utils.data.DataLoader(DATA, batch_size=None)


class HasUnusedLayers(Plain):
    def prepare(self):
        self.spare = network()
        self.net[1].spare = nn.Linear(2, 2)


# Optimizers


class ForeachAdam(Plain):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02, eps=1e-3, weight_decay=0.1, amsgrad=True, foreach=True)


class FusedAdam(Plain):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, eps=1e-3, fused=True)


class Adafactor(Plain):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters(), 0.02)


class ReducesGradientsItself(Manual):
    def before_step(self):
        for weight in self.parameters():
            dist.all_reduce(weight.grad)
