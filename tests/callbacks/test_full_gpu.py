"""A run that just fits on its GPU without the callbacks finishes with them."""

import gc

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_forge import Compile, Export, MetaInit
from tests.helpers import make_trainer

pytestmark = [pytest.mark.real_gpu, pytest.mark.filterwarnings("ignore::lightning_forge.ForgeWarning")]


class Stack(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.width, self.net, self.losses = width, None, []

    def configure_model(self):
        if self.net is None:
            blocks = (nn.Sequential(nn.Linear(self.width, self.width), nn.Tanh()) for _ in range(8))
            self.net = nn.Sequential(*blocks)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self(batch).float().square().mean()

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(width, rows, precision, *callbacks):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    model, batches = Stack(width), DataLoader([torch.randn(rows, width)] * 3, None)
    make_trainer(*callbacks, accelerator="cuda", precision=precision).fit(model, batches)
    return model


@pytest.mark.parametrize(
    ("width", "rows", "precision"),
    [(2048, 8, "32"), (2048, 8, "bf16-true"), (256, 2**15, "32")],
    ids=["weights", "half weights", "activations"],
)
def test_the_callbacks_need_no_more_memory_than_eager(width, rows, precision):
    expected = fit(width, rows, precision).losses
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(1.05 * torch.cuda.max_memory_reserved() / total)
    try:
        model = fit(width, rows, precision, MetaInit(), Compile(), Export("m.pt2"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(model.losses, expected, rtol=2e-2 if "bf16" in precision else 1e-4, atol=0)
    x = torch.randn(5, width)
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x), model.float()(x), rtol=1e-4, atol=1e-4)
