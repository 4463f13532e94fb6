"""Exporting a checkpoint's weights. The oracle is a second model from `load_from_checkpoint`."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_forge import Export, ExportError, ForgeWarning, export_model
from tests.callbacks.export_models import loader
from tests.helpers import make_trainer

X = torch.linspace(-2, 2, 30).view(5, 6)


class Worsening(pl.LightningModule):
    """Its first epoch is its best."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.encoder, self.head, self.temperature = nn.Linear(6, 4), nn.Linear(4, 1), 1.0

    def forward(self, x):
        return self.head(self.encoder(x)) / self.temperature

    def training_step(self, batch):
        self.log("score", float(self.current_epoch))
        return (self(batch[0]) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class SavesCopies(Worsening):
    def state_dict(self, *args, **kwargs):
        return {name: weight.detach().half() for name, weight in self.named_parameters()}


class SavesTemperature(Worsening):
    def on_train_epoch_start(self):
        self.temperature = 2.0 + self.current_epoch

    def on_save_checkpoint(self, checkpoint):
        checkpoint["temperature"] = self.temperature

    def on_load_checkpoint(self, checkpoint):
        self.temperature = checkpoint["temperature"]


class DerivesOnLoad(Worsening):
    def __init__(self):
        super().__init__()
        self.register_buffer("norm", torch.ones(()), persistent=False)
        self.register_load_state_dict_post_hook(self.derive)

    @staticmethod
    def derive(module, keys):
        module.norm.copy_(module.head.weight.detach().norm())

    def forward(self, x):
        return super().forward(x) / self.norm


class MergesInEvalMode(Worsening):
    """As loralib's layers do."""

    def __init__(self):
        super().__init__()
        self.delta, self.merged = nn.Parameter(torch.ones(1)), False
        self.shift = nn.Parameter(torch.zeros(1))

    def train(self, mode=True):
        if self.merged == mode:
            self.shift.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.shift + (0 if self.merged else self.delta)


class SavesTrainable(Worsening):
    def __init__(self):
        super().__init__()
        self.encoder.requires_grad_(False)
        self.strict_loading = False

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if "encoder" not in key}


class DropsOnSave(SavesTrainable):
    state_dict = Worsening.state_dict

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "head" in key}


@pytest.mark.parametrize(
    "cls", [SavesCopies, SavesTemperature, DerivesOnLoad, MergesInEvalMode, SavesTrainable, DropsOnSave]
)
@pytest.mark.filterwarnings("ignore:Found keys that are in the model state dict but not in the checkpoint")
@pytest.mark.heavy
def test_best_is_what_loading_the_checkpoint_gives_and_the_live_model_keeps_its_own(cls):
    model, plain, keeper = cls(), cls(), ModelCheckpoint("kept", monitor="score")
    export = Export("m.pt", weights="best", preflight=False)
    make_trainer(export, keeper, max_epochs=2, enable_checkpointing=True).fit(model, loader())
    make_trainer(max_epochs=2).fit(plain, loader())
    best = cls.load_from_checkpoint(keeper.best_model_path).eval()
    torch.testing.assert_close(torch.jit.load("m.pt")(X), best(X))
    assert torch.equal(model(X), plain(X))
    assert not torch.allclose(best(X), plain(X), atol=1e-3)
    assert any("lacks encoder.weight" in note for note in export.reports[0].notes) == issubclass(cls, SavesTrainable)


def test_missing_weights_are_refused_if_they_train_and_warned_of_if_they_are_frozen():
    model = Worsening()
    torch.save({key: value + 1 for key, value in model.state_dict().items() if "head" in key}, "head.pt")
    with pytest.raises(ExportError, match=r"Missing from the file: encoder\.weight"):
        export_model(model, "m.pt", X, weights="head.pt")
    model.encoder.requires_grad_(False)
    with pytest.raises(ExportError, match="Missing from the file"):
        export_model(copy.deepcopy(model).to("meta"), "m.pt", X, weights="head.pt")
    with pytest.warns(ForgeWarning, match=r"lacks encoder\.weight, encoder\.bias"):
        export_model(model, "m.pt", X, weights="head.pt")
    model.load_state_dict(torch.load("head.pt"), strict=False)
    torch.testing.assert_close(torch.jit.load("m.pt")(X), model(X))


def test_a_load_hook_that_raises_publishes_nothing(tmp_path):
    trainer = make_trainer()
    trainer.fit(Worsening(), loader())
    trainer.save_checkpoint("other.ckpt")
    with pytest.raises(ExportError, match="raised KeyError: 'temperature'"):
        export_model(SavesTemperature(), "m.pt", X, weights="other.ckpt")
    assert not (tmp_path / "m.pt").exists()
