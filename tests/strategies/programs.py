"""Modules that are put together at random from ordinary parts."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F

from tests.strategies import idioms
from tests.strategies.idioms import ROWS, WIDTH


class Composed(idioms.Plain):
    """`traits` says what the seed has chosen."""

    def __init__(self, seed, without=()):
        choose = random.Random(seed)
        names = (
            "frozen",
            "tied",
            "unused",
            "large",
            "manual",
            "teacher",
            "clamps",
            "penalty",
            "heads",
            "decay",
            "clips",
        )
        self.traits = {name for name in names if choose.random() < 0.35} - set(without)
        kinds = [idioms.Block, idioms.Constrained, idioms.Mixture, idioms.Normalized]
        self.block = choose.choice([kind for kind in kinds if kind.__name__ not in without])
        self.depth, self.frozen = choose.randint(2, 4), choose.randint(0, 2)
        self.optimizer = choose.choice(["SGD", "AdamW", "RMSprop"])
        self.resumes, self.is_deferred = choose.random() < 0.5, choose.random() < 0.5
        self.trainer_arguments = {}
        if "manual" not in self.traits:
            self.trainer_arguments["accumulate_grad_batches"] = choose.choice([1, 2, 3])
            self.trainer_arguments["gradient_clip_val"] = 0.2 if "clips" in self.traits else None
        super().__init__()

    def prepare(self):
        self.automatic_optimization = "manual" not in self.traits
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(self.block() for _ in range(self.depth)))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3 if "heads" in self.traits else 1))
        if "tied" in self.traits:
            self.heads[0].weight = self.net[0].weight
        if "unused" in self.traits:
            self.spare, self.net[1].spare = nn.Linear(WIDTH, 3), nn.Linear(3, 3)
        if "large" in self.traits:
            self.table = nn.Embedding(ROWS, WIDTH)
        if "frozen" in self.traits:
            self.net[self.frozen].requires_grad_(False)
        if "teacher" in self.traits:
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, x):
        if "large" in self.traits:
            x = x + self.table((x[:, 0].abs() * 9000).long())
        return self.heads[(self.global_rank + self.global_step) % len(self.heads)](self.net(x))

    def loss(self, batch):
        target = batch.flip(1)
        if "teacher" in self.traits:
            with torch.no_grad():
                for average, weight in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                    average.lerp_(weight, 0.3)
                target = target + self.teacher(batch)
        loss = F.mse_loss(self(batch), target)
        if "penalty" in self.traits:
            loss = loss + 0.1 * idioms.penalty(self.net, batch)
        if "decay" in self.traits:  # last, since a call of the network may write to these weights
            loss = loss + 0.01 * sum(weight.square().sum() for weight in self.net.parameters())
        return loss

    def training_step(self, batch):
        if self.automatic_optimization:
            return self.loss(batch)
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        if "clips" in self.traits:
            nn.utils.clip_grad_norm_(self.parameters(), 0.2)
        return self.optimizers().step()

    def on_train_batch_end(self, *_):
        for weight in self.net.parameters() if "clamps" in self.traits else ():
            weight.data.clamp_(-0.4, 0.4)

    def configure_optimizers(self):
        options = {"momentum": 0.5} if self.optimizer == "SGD" else {"eps": 1e-2}
        return getattr(torch.optim, self.optimizer)(self.parameters(), 0.01, weight_decay=0.1, **options)
