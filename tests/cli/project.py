"""A user's project: the classes that a config names."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_forge import Export
from tests.callbacks.export_models import Classifier, Steps, Wrapper, loader, token_loader


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 4, width: int = 5):
        super().__init__()
        self.batch_size, self.width = batch_size, width

    def setup(self, stage):
        self.train = loader(batch_size=self.batch_size)

    def train_dataloader(self):
        return self.train

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0], "y": batch[1]}


class Model(pl.LightningModule):
    """Built in `configure_model`, with a nested class among its arguments, a linked one, and no `forward`."""

    def __init__(self, activation: nn.Module, width: int, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters(ignore="activation")
        self.activation, self.net = activation, None
        print("a model that talks")

    def configure_model(self):
        if self.net is None:
            self.net = nn.Sequential(
                nn.Linear(6, self.hparams.width), self.activation, nn.Linear(self.hparams.width, 3)
            )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


class SelfContained(Steps):
    """It has its own data, and makes a layer in `setup`."""

    def setup(self, stage):
        self.net.append(nn.Linear(3, 3))

    def train_dataloader(self):
        return loader()


class Plain(nn.Module):
    def __init__(self, width=3, scale=1):
        super().__init__()
        self.layer, self.scale = nn.Linear(6, width), scale

    def forward(self, x):
        return self.layer(x) * self.scale


def example():
    return torch.randn(2, 6)


class ExportToParts(Export):
    """A callback with a name and arguments of its own."""

    def __init__(self, name: str):
        super().__init__(f"{name}.pt2", tolerance=3e-3)


class TwoHeads(Plain):
    def forward(self, x):
        return {"logits": self.layer(x), "hidden": x.tanh()}


class Adapted(Steps):
    """Saves only what it trains. The rest is read from a file, or is random."""

    def __init__(self, pretrained: str | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.net[0].requires_grad_(False)
        if pretrained:
            self.net[0].load_state_dict(torch.load(pretrained, weights_only=True))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if not k.startswith("net.0.")}

    def train_dataloader(self):
        return loader()


class Rescaled(SelfContained):
    """Its checkpoints hold other values than its weights."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: value * 2 for key, value in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: value / 2 for key, value in checkpoint["state_dict"].items()}


class Scored(Classifier):
    """It has its own data and a validation. Its first epoch ranks best."""

    def training_step(self, batch, batch_idx):
        self.log("order", float(self.current_epoch))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(size=24)


class Unsaved(Scored):
    """It saves no hyperparameters, and none changes the shape of a weight."""

    def __init__(self, scale=1.0, slope=0.1, mode="sum", extra=0, gain=1.0):
        super().__init__()
        self.hparams.clear()
        self._scale, self.mode, self.extra = scale, mode, extra + 1
        self.last = nn.Sequential(nn.LeakyReLU(slope))
        self.gains = nn.Buffer(torch.full((3,), gain), persistent=False)
        self.noise = torch.randn(4)

    def forward(self, x):
        return self.last(self.net(x) * self.gains) * self._scale + (self.extra if self.mode == "sum" else 0)


class Tempered(Scored):
    def __init__(self, scale, lr=0.1, name="plain"):
        super().__init__()
        self.hparams.clear()
        self.scale, self.lr, self.name = scale, lr, name

    def forward(self, x):
        return self.net(x) * self.scale


class UnsavedData(pl.LightningDataModule):
    def __init__(self, size=16, split="a"):
        super().__init__()
        self.size, self.split = size, split

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(size=self.size + 8 * (self.split != "a"))


class Rounded(Scored):
    def on_fit_end(self):
        self.net[0].weight.data.round_(decimals=1)


class Speaking(Wrapper):
    def __init__(self):
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 20, "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 2}
        super().__init__(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)))

    def training_step(self, batch):
        self.log("order", float(self.current_epoch))
        return super().training_step(batch)

    def train_dataloader(self):
        return token_loader()


def doubled(module, x):
    return {"twice": module(x) * 2, "once": module(x)}


def identity(layer):
    return nn.Identity()
