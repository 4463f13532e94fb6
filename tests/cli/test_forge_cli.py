import sys

import lightning.pytorch as pl
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_forge import MetaInit, is_meta_init, is_on_meta_device
from lightning_forge.cli.forge_cli import ForgeCLI

pytestmark = pytest.mark.filterwarnings("ignore:Attribute 'body' is an instance of `nn.Module`")


class Body(nn.Linear):
    def __init__(self, width: int = 4):
        super().__init__(4, width)


class Model(pl.LightningModule):
    def __init__(self, body: nn.Module, rate: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = body, nn.Linear(body.out_features, 1)

    def training_step(self, batch):
        return self.head(nn.functional.dropout(self.body(batch))).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


class Data(pl.LightningDataModule):
    def __init__(self, transform: nn.Module):
        super().__init__()
        assert not is_meta_init()
        self.transform, self.rows = transform, torch.randn(8, 4)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.transform(self.rows).detach(), batch_size=4, shuffle=True)


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


def config(*callbacks, subclass_mode=False):
    body = {"class_path": f"{__name__}.Body"}
    model = {"body": body | {"init_args": {"width": 5}}}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {
        "seed_everything": 0,
        "model": {"class_path": f"{__name__}.Model", "init_args": model} if subclass_mode else model,
        "data": {"transform": body},
        "trainer": {"accelerator": "cpu", "max_epochs": 1, "callbacks": list(callbacks), **quiet},
    }
    with open("run.yaml", "w") as file:
        yaml.safe_dump(settings, file)
    return "--config=run.yaml"


@pytest.mark.parametrize("subclass_mode", [False, True])
@pytest.mark.heavy
def test_a_model_from_yaml_is_deferred_and_trains_as_eager(subclass_mode):
    def fit(cli, *callbacks):
        arguments = ["fit", config(*callbacks, subclass_mode=subclass_mode)]
        return cli(Model, Data, args=arguments, subclass_mode_model=subclass_mode, save_config_callback=None)

    ours = fit(ForgeCLI, {"class_path": "lightning_forge.MetaInit"})
    assert ours.trainer.callbacks[0].report.tensors == 4
    loaded = Model.load_from_checkpoint(ours.trainer.checkpoint_callback.best_model_path)
    expected = fit(LightningCLI).model
    assert ours.model.hparams == expected.hparams
    for model in (ours.model, loaded):
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("support", [True, False])
@pytest.mark.parametrize("defers", [True, False])
def test_only_the_model_of_a_trainer_with_the_callback_is_deferred(defers, support):
    defaults = {"callbacks": [MetaInit()] if defers else []}
    options = {"trainer_defaults": defaults, "load_from_checkpoint_support": support, "run": False}
    cli = ForgeCLI(Model, Data, args=[config()], **options)
    parts = cli.model.head, cli.model.body, cli.datamodule.transform
    assert list(map(is_on_meta_device, parts)) == [defers, defers, False]
