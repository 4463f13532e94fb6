import pytorch_lightning as pl
import torch
from lightly.embedding import SelfSupervisedEmbedding
from lightly.loss import NTXentLoss
from lightly.models import ResNetGenerator
from lightly.models.modules import SimCLRProjectionHead
from lightly.utils.benchmarking import LinearClassifier
from torch import nn
from torch.utils.data import DataLoader

from tests.libraries.checks import MARKS, TRAINER, assert_serves, train

pytestmark = MARKS


def backbone():
    *layers, head = ResNetGenerator("resnet-9", width=0.125).children()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), head.in_features


class SimCLR(nn.Module):
    def __init__(self, backbone, features):
        super().__init__()
        self.net = nn.Sequential(backbone, nn.Flatten(), SimCLRProjectionHead(features, 16, 8))

    def forward(self, x0, x1):
        return self.net(x0), self.net(x1)


def images(*rows):
    return torch.randn(*rows, 3, 16, 16)


def fit_module(module, loader, callbacks):
    pl.Trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **TRAINER).fit(module, loader)


def test_simclr():
    loader = DataLoader([((images(), images()), 0, f"{index}.png") for index in range(12)], batch_size=4)

    def fit(callbacks):
        model = SimCLR(*backbone())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        fit_module(SelfSupervisedEmbedding(model, NTXentLoss(), optimizer, loader), loader, callbacks)

    run = train(fit)
    for rows in (1, 7):
        assert_serves(run, images(rows), images(rows))


def test_linear_classifier():
    loader = DataLoader([(images(), index % 6) for index in range(12)], batch_size=4)

    def fit(callbacks):
        model, features = backbone()
        fit_module(LinearClassifier(model, 4, feature_dim=features, num_classes=6), loader, callbacks)

    run = train(fit)
    for rows in (1, 7):
        assert_serves(run, images(rows))
